//! Groups findings that share a root into incidents, so that one cause raises one alert.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::incident_index::IncidentIndex;
use super::key::{FindingKey, key_of};
use crate::ids::{ContainerName, PodUid};
use crate::judge::context::RuleContext;
use crate::judge::evidence::Root;
use crate::model::{FindingKind, Severity};
use crate::status::{Change, Finding, Incident, IncidentId};
use crate::time::{Duration, Timestamp, after};

/// Bounds an incident whose cause goes on while pods come and go.
const FINDINGS_KEPT: usize = 256;
const ROOTS_KEPT: usize = 1024;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Incidents {
    open: Vec<Open>,
    last_id: IncidentId,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Open {
    incident: Incident,
    roots: BTreeSet<Root>,
    /// Since when none of the incident's violations has been active.
    quiet_since: Option<Timestamp>,
    /// When one of the incident's violations was last observed.
    last_seen: Timestamp,
    origin: OpenedBy,
    /// The change to report at the end of this judgement.
    news: Option<Unreported>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum OpenedBy {
    ThisRun,
    /// Left open by an earlier run of the agent, and not seen since.
    EarlierRun,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Unreported {
    Opened,
    Grew,
}

/// The open incidents, indexed so that one judgement's findings can be added to them.
pub(super) struct Filing<'a> {
    incidents: &'a mut Incidents,
    by_id: BTreeMap<IncidentId, usize>,
    by_root: IncidentIndex<Root>,
    by_member: IncidentIndex<FindingKey>,
    /// How long after opening an incident accepts more findings through [`Root::Checkpoint`].
    checkpoint_window: Duration,
    now: Timestamp,
}

impl Incidents {
    /// Reopens the incidents that an earlier run of the agent left open.
    pub(super) fn resume(&mut self, incidents: Vec<Incident>, now: Timestamp) {
        for incident in incidents {
            let roots = (incident.findings.iter())
                .flat_map(|finding| {
                    let causes = finding.cause.iter().chain(&finding.other_causes);
                    causes.map(Root::writer).chain([Root::Container(finding.subject.key())])
                })
                .collect();
            self.last_id = self.last_id.max(incident.id);
            self.open.push(Open {
                incident,
                roots,
                quiet_since: Some(now),
                last_seen: now,
                origin: OpenedBy::EarlierRun,
                news: None,
            });
        }
    }

    /// When each open incident opened.
    pub(super) fn opened(&self) -> BTreeMap<IncidentId, Timestamp> {
        self.open.iter().map(|open| (open.incident.id, open.incident.opened)).collect()
    }

    /// Indexes the open incidents by ID, root cause and finding, so that this judgement's findings can be added to
    /// them.
    pub(super) fn filing(&mut self, context: &RuleContext) -> Filing<'_> {
        let (mut by_id, mut by_root, mut by_member) =
            (BTreeMap::new(), IncidentIndex::default(), IncidentIndex::default());
        for (position, open) in self.open.iter().enumerate() {
            by_id.insert(open.incident.id, position);
            open.roots.iter().for_each(|root| by_root.add(root.clone(), position));
            open.incident.findings.iter().for_each(|member| by_member.add(key_of(member), position));
        }
        Filing {
            incidents: self,
            by_id,
            by_root,
            by_member,
            checkpoint_window: context.settle.saturating_mul(2),
            now: context.now,
        }
    }

    /// Opens an empty incident and returns its position.
    fn start(&mut self, opened: Timestamp, now: Timestamp) -> usize {
        // The time makes an ID that no earlier run of the agent has used.
        self.last_id = IncidentId(now.as_microsecond().unsigned_abs().max(self.last_id.0.saturating_add(1)));
        self.open.push(Open {
            incident: Incident { id: self.last_id, opened, closed: None, findings: Vec::new() },
            roots: BTreeSet::new(),
            quiet_since: None,
            last_seen: now,
            origin: OpenedBy::ThisRun,
            news: Some(Unreported::Opened),
        });
        self.open.len() - 1
    }

    /// Reports the incidents that opened or grew in this judgement, and closes those that are over.
    ///
    /// `violated` lists the incidents that have an active violation.
    pub(super) fn conclude<'a>(
        &mut self,
        context: &RuleContext,
        active: impl Fn(&FindingKey) -> Option<&'a Finding>,
        violated: &BTreeSet<IncidentId>,
        changes: &mut Vec<Change>,
    ) {
        let blind = context.pins_cpus() && context.assignments.is_none();
        self.open.retain_mut(|open| {
            for member in &mut open.incident.findings {
                if let Some(latest) = active(&key_of(member)).filter(|latest| latest.incident == Some(open.incident.id))
                {
                    *member = Finding { since: member.since.min(latest.since), ..latest.clone() };
                }
            }
            changes.extend(open.news.take().map(|news| match news {
                Unreported::Opened => Change::IncidentOpened(open.incident.clone()),
                Unreported::Grew => Change::IncidentGrew(open.incident.clone()),
            }));
            // While the promises are unknown, an incident cannot be known to be over.
            if violated.contains(&open.incident.id) || blind {
                open.quiet_since = None;
                return true;
            }
            let quiet_since = *open.quiet_since.get_or_insert(context.now);
            // Waiting before closing keeps a flapping fault in one incident. After a restart, a fault that is still
            // there can take a settle window to show again.
            let wait = match open.origin {
                OpenedBy::ThisRun => context.settings.clear_after,
                OpenedBy::EarlierRun => context.settings.clear_after.max(context.settle),
            };
            let over = after(open.last_seen, wait) <= context.now;
            if over {
                changes.push(Change::IncidentClosed(Incident { closed: Some(quiet_since), ..open.incident.clone() }));
            }
            !over
        });
    }
}

impl Filing<'_> {
    /// The position of the open incident with this ID.
    pub(super) fn position_of(&self, id: IncidentId) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    /// The position of the oldest incident that shares a root with a new finding, or else of one that already lists it.
    pub(super) fn related(&self, finding_key: &FindingKey, since: Timestamp, roots: &[Root]) -> Option<usize> {
        let is_recent =
            |position: &usize| after(self.incidents.open[*position].incident.opened, self.checkpoint_window) >= since;
        let oldest = |root: &Root| {
            self.by_root.of(root).iter().copied().find(|position| *root != Root::Checkpoint || is_recent(position))
        };
        roots.iter().filter_map(oldest).min().or_else(|| self.by_member.of(finding_key).first().copied())
    }

    /// The finding with this key in the incident at `position`.
    pub(super) fn member(&self, position: usize, finding_key: &FindingKey) -> Option<&Finding> {
        let findings = &self.incidents.open[position].incident.findings;
        let is_there = self.by_member.of(finding_key).contains(&position);
        is_there.then(|| findings.iter().find(|member| key_of(member) == *finding_key))?
    }

    /// Adds a finding to the incident at `position`. A violation with no incident opens one.
    pub(super) fn file(&mut self, position: Option<usize>, finding: &mut Finding, roots: &[Root]) {
        let is_violation = finding.severity == Severity::Violation;
        let Some(position) = position.or_else(|| is_violation.then(|| self.incidents.start(finding.since, self.now)))
        else {
            finding.incident = None;
            return;
        };
        let open = &mut self.incidents.open[position];
        finding.incident = Some(open.incident.id);
        if is_violation {
            (open.last_seen, open.origin) = (self.now, OpenedBy::ThisRun);
            for root in roots {
                if open.roots.len() < ROOTS_KEPT && !open.roots.contains(root) {
                    open.roots.insert(root.clone());
                    self.by_root.add(root.clone(), position);
                }
            }
        }
        let findings = &mut open.incident.findings;
        let has_grown = match findings.binary_search_by_key(&sort_key(finding), sort_key) {
            Ok(index) => has_new_writer(finding, &findings[index]),
            Err(index) if findings.len() < FINDINGS_KEPT => {
                findings.insert(index, finding.clone());
                self.by_member.add(key_of(finding), position);
                true
            }
            Err(index) => {
                let older = findings.iter().enumerate().filter(|(_, member)| member.since < finding.since);
                if let Some((oldest, _)) = older.min_by_key(|(_, member)| member.since) {
                    self.by_member.remove(&key_of(&findings.remove(oldest)), position);
                    findings.insert(index - usize::from(oldest < index), finding.clone());
                    self.by_member.add(key_of(finding), position);
                }
                false
            }
        };
        if has_grown {
            open.news.get_or_insert(Unreported::Grew);
        }
    }
}

/// Whether `finding` names a writer that `known` does not.
///
/// A finding with no writer first inherits those of `known`: a writer seen before a restart or a blind spell is still
/// the cause.
fn has_new_writer(finding: &mut Finding, known: &Finding) -> bool {
    if finding.cause.is_none() {
        finding.cause.clone_from(&known.cause);
        finding.other_causes.clone_from(&known.other_causes);
    }
    let is_known = |cause| known.cause.iter().chain(&known.other_causes).any(|seen| seen.is_same_writer(cause));
    !finding.cause.iter().chain(&finding.other_causes).all(is_known)
}

/// The sort key of the findings within an incident.
fn sort_key(finding: &Finding) -> (FindingKind, Severity, &PodUid, &ContainerName) {
    (finding.kind, finding.severity, &finding.subject.pod_uid, &finding.subject.container)
}
