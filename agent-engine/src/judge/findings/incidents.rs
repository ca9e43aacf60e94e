//! Groups findings that share a root into incidents: one cause, one story, one page.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::key::{FindingKey, key_of};
use crate::judge::context::RuleContext;
use crate::judge::evidence::Root;
use crate::model::{FindingKind, Severity};
use crate::status::{Change, Finding, Incident, IncidentId};
use crate::time::{Timestamp, after};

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
    /// Since when none of its violations has been active.
    quiet_since: Option<Timestamp>,
    /// When one of its violations was last seen to happen or to hold.
    last_seen: Timestamp,
    origin: OpenedBy,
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

impl Incidents {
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

    pub(super) fn opened(&self) -> BTreeMap<IncidentId, Timestamp> {
        self.open.iter().map(|open| (open.incident.id, open.incident.opened)).collect()
    }

    /// What the incident that a new finding belongs to already holds under that finding's key.
    pub(super) fn member(
        &self,
        finding_key: &FindingKey,
        since: Timestamp,
        roots: &[Root],
        context: &RuleContext,
    ) -> Option<&Finding> {
        self.open[self.related(finding_key, since, roots, context)?].member(finding_key)
    }

    fn related(
        &self,
        finding_key: &FindingKey,
        since: Timestamp,
        roots: &[Root],
        context: &RuleContext,
    ) -> Option<usize> {
        let is_young = |open: &Open| after(open.incident.opened, context.settle.saturating_mul(2)) >= since;
        let shares =
            |open: &Open, root: &Root| open.roots.contains(root) && (*root != Root::Checkpoint || is_young(open));
        let by_root = self.open.iter().position(|open| roots.iter().any(|root| shares(open, root)));
        by_root.or_else(|| self.open.iter().position(|open| open.member(finding_key).is_some()))
    }

    /// Puts a finding in the incident that it belongs to. A violation that belongs to none opens one.
    pub(super) fn file(&mut self, finding: &mut Finding, roots: &[Root], context: &RuleContext) {
        let (finding_key, now) = (key_of(finding), context.now);
        let own = self.open.iter().position(|open| Some(open.incident.id) == finding.incident);
        let index = match own.or_else(|| self.related(&finding_key, finding.since, roots, context)) {
            Some(index) => index,
            None if finding.severity == Severity::Violation => self.start(finding.since, now),
            None => {
                finding.incident = None;
                return;
            }
        };
        self.open[index].take_in(finding, roots, now);
    }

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

    /// Reports what opened or grew in this judgement, and closes what is over.
    pub(super) fn conclude<'a>(
        &mut self,
        context: &RuleContext,
        active: impl Fn(&FindingKey) -> Option<&'a Finding>,
        changes: &mut Vec<Change>,
    ) {
        let blind = context.pins_cpus() && context.assignments.is_none();
        self.open.retain_mut(|open| {
            let mut violated = false;
            for member in &mut open.incident.findings {
                if let Some(latest) = active(&key_of(member)).filter(|latest| latest.incident == Some(open.incident.id))
                {
                    violated |= latest.severity == Severity::Violation;
                    *member = Finding { since: member.since.min(latest.since), ..latest.clone() };
                }
            }
            changes.extend(open.news.take().map(|news| match news {
                Unreported::Opened => Change::IncidentOpened(open.incident.clone()),
                Unreported::Grew => Change::IncidentGrew(open.incident.clone()),
            }));
            // While the promises are unknown, nobody can say that it is over.
            if violated || blind {
                open.quiet_since = None;
                return true;
            }
            let quiet_since = *open.quiet_since.get_or_insert(context.now);
            // Staying open a while makes a fault that comes and goes one incident. After a restart, a fault that is
            // still there can take a settle window to show again.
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

impl Open {
    fn member(&self, finding_key: &FindingKey) -> Option<&Finding> {
        self.incident.findings.iter().find(|member| key_of(member) == *finding_key)
    }

    fn take_in(&mut self, finding: &mut Finding, roots: &[Root], now: Timestamp) {
        finding.incident = Some(self.incident.id);
        if finding.severity == Severity::Violation {
            (self.last_seen, self.origin) = (now, OpenedBy::ThisRun);
            self.roots.extend(roots.iter().take(ROOTS_KEPT.saturating_sub(self.roots.len())).cloned());
        }
        let findings = &mut self.incident.findings;
        match findings.binary_search_by_key(&story_order(finding), story_order) {
            Ok(index) => {
                let known = &findings[index];
                // A writer that was seen before a restart or a blind spell is still the cause.
                if finding.cause.is_none() {
                    finding.cause.clone_from(&known.cause);
                    finding.other_causes.clone_from(&known.other_causes);
                }
                let is_known =
                    |cause| known.cause.iter().chain(&known.other_causes).any(|seen| seen.is_same_writer(cause));
                if finding.cause.iter().chain(&finding.other_causes).all(is_known) {
                    return;
                }
            }
            Err(_) if findings.len() < FINDINGS_KEPT => {
                findings.push(finding.clone());
                findings.sort_by_key(story_order);
            }
            Err(_) => {
                // Make room by dropping the oldest, so that the incident stays open for as long as its cause is active.
                findings.sort_by_key(|member| member.since);
                findings[0] = finding.clone();
                findings.sort_by_key(story_order);
                return;
            }
        }
        self.news.get_or_insert(Unreported::Grew);
    }
}

fn story_order(finding: &Finding) -> (FindingKind, FindingKey) {
    (finding.kind, key_of(finding))
}
