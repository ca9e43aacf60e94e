//! Turns evidence into findings that open and clear.

pub(super) mod incidents;
pub(super) mod key;
pub(super) mod next_steps;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use self::incidents::Incidents;
use self::key::Slot;
use self::next_steps::next_step;
use super::context::Scene;
use super::evidence::{Dossier, Evidence, named};
use crate::ids::ContainerKey;
use crate::model::{Cause, FindingKind, Severity};
use crate::status::{Change, Finding, Incident};
use crate::time::{Timestamp, after, spoken};

/// Bounds a finding whose writers keep changing their names.
const OTHER_CAUSES_KEPT: usize = 15;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Book {
    #[serde(with = "pairs")]
    entries: BTreeMap<Slot, Entry>,
    /// States that have not lasted long enough yet, and since when.
    #[serde(with = "pairs")]
    waiting: BTreeMap<Slot, Timestamp>,
    incidents: Incidents,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Entry {
    finding: Finding,
    last_seen: Timestamp,
}

/// A finding about an event outlasts the event; one about a state clears with the state.
fn is_event(kind: FindingKind) -> bool {
    matches!(kind, FindingKind::Escape | FindingKind::Intrusion | FindingKind::Noise | FindingKind::PromiseMoved)
}

impl Book {
    pub fn resume(&mut self, incidents: Vec<Incident>, now: Timestamp) {
        self.incidents.resume(incidents, now);
    }

    /// Violations first. Noise that is over its budget is not also listed as an advisory.
    pub fn active(&self) -> Vec<Finding> {
        let raised = |(severity, kind, key): &Slot| {
            *severity == Severity::Advisory && self.entries.contains_key(&(Severity::Violation, *kind, key.clone()))
        };
        self.entries.iter().filter(|(slot, _)| !raised(slot)).map(|(_, entry)| entry.finding.clone()).collect()
    }

    pub fn has_violation(&self, key: &ContainerKey) -> bool {
        let mut slot = (Severity::Violation, FindingKind::Noise, key.clone());
        FindingKind::iter().any(|kind| {
            slot.1 = kind;
            self.entries.contains_key(&slot)
        })
    }

    pub fn update(&mut self, scene: &Scene, dossier: &mut Dossier) -> Vec<Change> {
        let mut changes = std::mem::take(&mut dossier.changes);
        let evidence = merge(std::mem::take(&mut dossier.evidence));
        self.waiting.retain(|slot, _| evidence.contains_key(slot));
        self.entries.retain(|slot, entry| {
            let lingers = is_event(slot.1) && after(entry.last_seen, scene.settings.clear_after) > scene.now;
            let stays = evidence.contains_key(slot) || (lingers && scene.pins_cpus());
            if !stays {
                changes.push(Change::FindingClosed(entry.finding.clone()));
            }
            stays
        });
        for (slot, evidence) in evidence {
            let open_since = self.entries.get(&slot).map(|entry| entry.finding.since);
            let Some(since) = open_since.or_else(|| self.has_lasted(&slot, &evidence, scene)) else {
                if evidence.severity == Severity::Violation {
                    dossier.settling.entry(slot.2).or_insert(evidence.message);
                }
                continue;
            };
            self.enter(slot, &evidence, since, scene, &mut changes);
        }
        self.incidents.conclude(scene, |slot| self.entries.get(slot).map(|entry| &entry.finding), &mut changes);
        changes
    }

    /// When the state was first seen, once it has lasted long enough to be a finding.
    fn has_lasted(&mut self, slot: &Slot, evidence: &Evidence, scene: &Scene) -> Option<Timestamp> {
        // With no history, a state may be as old as the checkpoint.
        let dates_back = scene.history.is_fresh();
        let began =
            *self.waiting.entry(slot.clone()).or_insert(if dates_back { scene.history.changed() } else { scene.now });
        if after(began, evidence.patience) > scene.now {
            return None;
        }
        self.waiting.remove(slot);
        Some(if dates_back { scene.now } else { began })
    }

    fn enter(&mut self, slot: Slot, evidence: &Evidence, since: Timestamp, scene: &Scene, changes: &mut Vec<Change>) {
        let earlier = self.entries.remove(&slot).map(|entry| entry.finding);
        // It may have cleared, or the agent restarted, while its incident stayed open.
        let told = earlier.as_ref().or_else(|| self.incidents.member(&slot, since, &evidence.roots, scene));
        let mut finding = describe(evidence, told, since);
        self.incidents.file(&mut finding, &evidence.roots, scene);
        finding.next_step = next_step(finding.kind, finding.cause.as_ref()).into();
        if earlier.is_none() {
            changes.push(Change::FindingOpened(finding.clone()));
        }
        self.entries.insert(slot, Entry { finding, last_seen: scene.now });
    }
}

/// One piece of evidence for each slot, told by the first that was found.
fn merge(found: Vec<Evidence>) -> BTreeMap<Slot, Evidence> {
    let mut groups = BTreeMap::<Slot, Vec<Evidence>>::new();
    for evidence in found {
        groups.entry((evidence.severity, evidence.kind, evidence.subject.key())).or_default().push(evidence);
    }
    let merged = groups.into_iter().filter_map(|(slot, mut group)| {
        group.sort_by_key(|evidence| {
            std::cmp::Reverse((!evidence.causes.is_empty(), evidence.time.map(|tally| tally.time)))
        });
        let others = group.len() - 1;
        let mut evidence = group.into_iter().reduce(|mut first, other| {
            first.cpus |= &other.cpus;
            first.causes.extend(other.causes);
            first.roots.extend(other.roots);
            if let (Some(total), Some(time)) = (&mut first.time, other.time) {
                total.add(time);
            }
            first
        })?;
        if others > 0 && !is_event(evidence.kind) {
            evidence.message = format!("{} (and {others} more like it)", evidence.message);
        }
        Some((slot, evidence))
    });
    merged.collect()
}

fn describe(evidence: &Evidence, earlier: Option<&Finding>, since: Timestamp) -> Finding {
    let (mut cpus, mut time) = (evidence.cpus.clone(), evidence.time);
    if let Some(earlier) = earlier.filter(|_| is_event(evidence.kind)) {
        cpus |= &earlier.cpus;
        if let (Some(total), Some(before)) = (&mut time, earlier.time) {
            total.add(before);
        }
    }
    let message = match time.filter(|tally| !tally.longest.is_zero()) {
        Some(tally) => format!(
            "{}: {} on {}, at most {} at a stretch",
            evidence.message,
            spoken(tally.time),
            named(&cpus),
            // The longest stretch can have begun while settling.
            spoken(tally.longest.min(tally.time))
        ),
        None => evidence.message.clone(),
    };
    let earlier_causes = earlier.into_iter().flat_map(|finding| finding.cause.iter().chain(&finding.other_causes));
    let mut causes = Vec::<Cause>::new();
    for cause in evidence.causes.iter().chain(earlier_causes) {
        if causes.len() <= OTHER_CAUSES_KEPT && !causes.iter().any(|kept| kept.is_same_writer(cause)) {
            causes.push(cause.clone());
        }
    }
    let mut causes = causes.into_iter();
    Finding {
        kind: evidence.kind,
        severity: evidence.severity,
        subject: evidence.subject.clone(),
        cpus,
        since,
        message: message.into(),
        cause: causes.next(),
        other_causes: causes.collect(),
        time,
        next_step: "".into(),
        incident: earlier.and_then(|finding| finding.incident),
    }
}

/// JSON has only strings for keys, so these maps are stored as lists of pairs.
mod pairs {
    use std::collections::BTreeMap;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::Slot;

    pub fn serialize<V: Serialize, S: Serializer>(map: &BTreeMap<Slot, V>, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(map)
    }

    pub fn deserialize<'de, V: Deserialize<'de>, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<BTreeMap<Slot, V>, D::Error> {
        Ok(Vec::<(Slot, V)>::deserialize(deserializer)?.into_iter().collect())
    }
}
