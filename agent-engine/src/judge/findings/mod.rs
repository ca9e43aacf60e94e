//! Turns evidence into findings that open and clear.

mod incident_index;
pub(super) mod incidents;
pub(super) mod key;
pub(super) mod next_steps;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use self::incidents::{Filing, Incidents};
use self::key::FindingKey;
use self::next_steps::next_step;
use super::context::RuleContext;
use super::evidence::{CAUSES_KEPT, Evidence, RuleOutput, named};
use crate::ids::ContainerKey;
use crate::model::{Cause, Severity};
use crate::status::{Change, Finding, Incident, IncidentId};
use crate::time::{Timestamp, after, format_duration};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct OpenFindings {
    #[serde(with = "pairs")]
    entries: BTreeMap<FindingKey, Entry>,
    /// When each state that has not yet lasted its `min_duration` was first seen.
    #[serde(with = "pairs")]
    waiting: BTreeMap<FindingKey, Timestamp>,
    incidents: Incidents,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Entry {
    finding: Finding,
    last_seen: Timestamp,
}

impl OpenFindings {
    /// Reopens the incidents that an earlier run of the agent left open.
    pub(super) fn resume(&mut self, incidents: Vec<Incident>, now: Timestamp) {
        self.incidents.resume(incidents, now);
    }

    /// The open findings, violations first. Noise that is over its budget is not also listed as an advisory.
    pub(super) fn active(&self) -> Vec<Finding> {
        let raised = |(severity, kind, key): &FindingKey| {
            *severity == Severity::Advisory && self.entries.contains_key(&(Severity::Violation, *kind, key.clone()))
        };
        self.entries
            .iter()
            .filter(|(finding_key, _)| !raised(finding_key))
            .map(|(_, entry)| entry.finding.clone())
            .collect()
    }

    /// When each open incident opened.
    pub(super) fn incidents_opened(&self) -> BTreeMap<IncidentId, Timestamp> {
        self.incidents.opened()
    }

    /// The containers with a violation.
    pub(super) fn violated(&self) -> BTreeSet<&ContainerKey> {
        self.entries.keys().filter(|(severity, ..)| *severity == Severity::Violation).map(|(.., key)| key).collect()
    }

    /// Opens, refreshes and closes findings and incidents from one judgement's evidence, and returns the changes.
    pub(super) fn update(&mut self, context: &RuleContext, output: &mut RuleOutput) -> Vec<Change> {
        let mut changes = std::mem::take(&mut output.changes);
        // The agent writes only kubelet's value or its own assignment, so it is never the cause of a fault.
        for evidence in &mut output.evidence {
            evidence.causes.retain(|cause| Some(cause.pid) != context.view.enforcer);
        }
        let evidence = merge(std::mem::take(&mut output.evidence));
        self.waiting.retain(|finding_key, _| evidence.contains_key(finding_key));
        self.entries.retain(|finding_key, entry| {
            let lingers =
                finding_key.1.is_event() && after(entry.last_seen, context.settings.clear_after) > context.now;
            let stays = evidence.contains_key(finding_key) || (lingers && context.pins_cpus());
            if !stays {
                changes.push(Change::FindingClosed(entry.finding.clone()));
            }
            stays
        });
        let mut incidents = std::mem::take(&mut self.incidents);
        let mut filing = incidents.filing(context);
        for (finding_key, evidence) in evidence {
            let open_since = self.entries.get(&finding_key).map(|entry| entry.finding.since);
            let Some(since) = open_since.or_else(|| self.has_lasted(&finding_key, &evidence, context)) else {
                if evidence.severity == Severity::Violation {
                    output.settling.entry(finding_key.2).or_insert(evidence.message);
                }
                continue;
            };
            let earlier = self.entries.remove(&finding_key).map(|entry| entry.finding);
            let is_new = earlier.is_none();
            let finding = file(&mut filing, &finding_key, &evidence, earlier.as_ref(), since, context);
            changes.extend(is_new.then(|| Change::FindingOpened(finding.clone())));
            self.entries.insert(finding_key, Entry { finding, last_seen: context.now });
        }
        let violations = self.entries.values().filter(|entry| entry.finding.severity == Severity::Violation);
        let violated = violations.filter_map(|entry| entry.finding.incident).collect();
        let active = |finding_key: &FindingKey| self.entries.get(finding_key).map(|entry| &entry.finding);
        incidents.conclude(context, active, &violated, &mut changes);
        self.incidents = incidents;
        changes
    }

    /// When the state was first seen, once it has lasted long enough to be a finding.
    fn has_lasted(
        &mut self,
        finding_key: &FindingKey,
        evidence: &Evidence,
        context: &RuleContext,
    ) -> Option<Timestamp> {
        // With no history, a state may be as old as the checkpoint.
        let dates_back = context.history.is_fresh();
        let first_seen = if dates_back { context.history.changed() } else { context.now };
        let began = self.waiting.remove(finding_key).unwrap_or(first_seen);
        if after(began, evidence.min_duration) > context.now {
            self.waiting.insert(finding_key.clone(), began);
            return None;
        }
        Some(if dates_back { context.now } else { began })
    }
}

/// Builds the finding for `evidence`, and adds it to its incident.
fn file(
    filing: &mut Filing,
    finding_key: &FindingKey,
    evidence: &Evidence,
    earlier: Option<&Finding>,
    since: Timestamp,
    context: &RuleContext,
) -> Finding {
    let own = earlier.and_then(|earlier| filing.position_of(earlier.incident?));
    let position = own.or_else(|| filing.related(finding_key, since, &evidence.roots));
    // The finding may have cleared, or the agent restarted, while its incident stayed open.
    let mut finding = build_finding(evidence, earlier.or_else(|| filing.member(position?, finding_key)), since);
    filing.file(position, &mut finding, &evidence.roots);
    finding.next_step = next_step(&finding, context).into();
    finding
}

/// Merges the evidence for each finding key. The message comes from evidence with a writer, then with the most time.
fn merge(found: Vec<Evidence>) -> BTreeMap<FindingKey, Evidence> {
    let mut groups = BTreeMap::<FindingKey, Vec<Evidence>>::new();
    for evidence in found {
        groups.entry((evidence.severity, evidence.kind, evidence.subject.key())).or_default().push(evidence);
    }
    let merged = groups.into_iter().filter_map(|(finding_key, mut group)| {
        group.sort_by_key(|evidence| {
            std::cmp::Reverse((!evidence.causes.is_empty(), evidence.time.map(|tally| tally.time)))
        });
        let others = group.iter().map(|evidence| evidence.alike + 1).sum::<usize>() - 1;
        let mut evidence = group.into_iter().reduce(|mut first, other| {
            first.cpus |= &other.cpus;
            first.causes.extend(other.causes);
            first.roots.extend(other.roots);
            if let (Some(total), Some(time)) = (&mut first.time, other.time) {
                total.add(time);
            }
            first
        })?;
        if others > 0 && !evidence.kind.is_event() {
            evidence.message = format!("{} (and {others} more like it)", evidence.message);
        }
        Some((finding_key, evidence))
    });
    merged.collect()
}

/// Builds a finding from `evidence`, keeping the writers of `earlier` and, for an event, its CPUs and time.
fn build_finding(evidence: &Evidence, earlier: Option<&Finding>, since: Timestamp) -> Finding {
    let (mut cpus, mut time) = (evidence.cpus.clone(), evidence.time);
    if let Some(earlier) = earlier.filter(|_| evidence.kind.is_event()) {
        cpus |= &earlier.cpus;
        if let (Some(total), Some(before)) = (&mut time, earlier.time) {
            total.add(before);
        }
    }
    let message = match time.filter(|tally| !tally.longest.is_zero()) {
        Some(tally) => format!(
            "{}: {} on {}, at most {} at a stretch",
            evidence.message,
            format_duration(tally.time),
            named(&cpus),
            // The longest stretch can have begun while settling.
            format_duration(tally.longest.min(tally.time))
        ),
        None => evidence.message.clone(),
    };
    let earlier_causes = earlier.into_iter().flat_map(|finding| finding.cause.iter().chain(&finding.other_causes));
    let mut causes = Vec::<Cause>::new();
    for cause in evidence.causes.iter().chain(earlier_causes) {
        if causes.len() < CAUSES_KEPT && !causes.iter().any(|kept| kept.is_same_writer(cause)) {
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

    use super::FindingKey;

    /// Serializes a map with finding keys as a list of pairs, since JSON keys must be strings.
    pub(super) fn serialize<V: Serialize, S: Serializer>(
        map: &BTreeMap<FindingKey, V>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(map)
    }

    /// Deserializes a list of pairs into a map with finding keys.
    pub(super) fn deserialize<'de, V: Deserialize<'de>, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<BTreeMap<FindingKey, V>, D::Error> {
        Ok(Vec::<(FindingKey, V)>::deserialize(deserializer)?.into_iter().collect())
    }
}
