//! Findings, and the incidents that group those with one cause.

use serde::{Deserialize, Serialize};

use crate::cpuset::CpuSet;
use crate::model::{Cause, FindingKind, ResizeStage, Severity, Subject, Tally};
use crate::text::Text;
use crate::time::{Duration, Timestamp};

/// Unique on its node, also across restarts of the agent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct IncidentId(pub u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub severity: Severity,
    /// The container whose promise is affected.
    #[serde(flatten)]
    pub subject: Subject,
    /// The CPUs that are wrong.
    pub cpus: CpuSet,
    pub since: Timestamp,
    /// The evidence, in a sentence.
    pub message: Text,
    /// The latest cause seen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// Earlier, different causes, such as the other of two controllers that take turns.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_causes: Vec<Cause>,
    /// The time involved, for findings about what ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<Tally>,
    pub next_step: Text,
    /// Every violation is part of an incident; an advisory only if it shares a violation's cause.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub incident: Option<IncidentId>,
}

impl Finding {
    /// Whether both findings have the same kind, severity and container.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.kind, self.severity, self.subject.key()) == (other.kind, other.severity, other.subject.key())
    }

    /// Maps the times of the finding and its causes through `to`: between the steady and wall clocks, or across a step
    /// of the wall clock.
    pub(crate) fn retime(&mut self, to: &impl Fn(Timestamp) -> Timestamp) {
        self.since = to(self.since);
        for cause in self.cause.iter_mut().chain(&mut self.other_causes) {
            cause.at = cause.at.map(to);
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    pub id: IncidentId,
    pub opened: Timestamp,
    pub closed: Option<Timestamp>,
    /// Each finding that has been part of it, as last seen; causes first.
    pub findings: Vec<Finding>,
}

impl Incident {
    /// How long the incident lasted or, while it is open, has lasted by `now`.
    pub fn length(&self, now: Timestamp) -> Duration {
        crate::time::between(self.opened, self.closed.unwrap_or(now))
    }

    /// The incident's finding from which the others follow.
    pub fn root(&self) -> Option<&Finding> {
        self.findings.iter().min_by_key(|finding| finding.kind)
    }

    /// The process to blame, if any finding names one.
    pub fn cause(&self) -> Option<&Cause> {
        let blaming = self.findings.iter().filter(|finding| finding.cause.is_some());
        blaming.min_by_key(|finding| finding.kind)?.cause.as_ref()
    }
}

/// Something that happened in one judgement, for counters, the journal and Events.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    FindingOpened(Finding),
    FindingClosed(Finding),
    IncidentOpened(Incident),
    /// The incident gained a finding or a cause.
    IncidentGrew(Incident),
    IncidentClosed(Incident),
    /// Given once for each bad value.
    BadAnnotation {
        pod: Subject,
        problem: Text,
    },
    ResizeReached {
        subject: Subject,
        stage: ResizeStage,
        since_request: Duration,
    },
}
