//! The journal's records. Each can be understood alone, and a later one with the same ID replaces an earlier one.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, IntoEnumIterator, IntoStaticStr};

use super::clock::ClockStep;
use crate::cpuset::CpuSet;
use crate::ids::{CgroupPath, ContainerId, NodeName};
use crate::labels::Labels;
use crate::model::Subject;
use crate::sealed;
use crate::status::{Finding, Incident, IncidentId, Verdict};
use crate::text::Text;
use crate::time::{Duration, Timestamp, between, seconds};

pub(super) const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, strum::VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Record {
    Span(Span),
    Incident(Incident),
    Write(Write),
    Alive(Alive),
}

impl Record {
    /// Encodes the record as a journal line, without a clock.
    pub fn line(&self) -> String {
        sealed::seal(VERSION, self)
    }

    /// Moves the record's timestamps across a step of the wall clock, with `to`.
    pub(super) fn retime(&mut self, to: &impl Fn(Timestamp) -> Timestamp) {
        match self {
            Self::Span(span) => span.retime(to),
            Self::Incident(incident) => retime_incident(incident, to),
            Self::Write(write) => write.at = to(write.at),
            Self::Alive(alive) => alive.retime(to),
        }
    }
}

/// How a sandbox, or a container that is not named yet, shows in a [`Write`]. No container can have this name.
pub const UNNAMED: &str = "(unnamed)";

/// Maps the incident's timestamps through `to`: between the steady and wall clocks, or across a step of the wall clock.
pub(super) fn retime_incident(incident: &mut Incident, to: &impl Fn(Timestamp) -> Timestamp) {
    (incident.opened, incident.closed) = (to(incident.opened), incident.closed.map(to));
    for finding in &mut incident.findings {
        finding.retime(to);
    }
}

/// Copies the time, CPUs and message of `latest` into the incident, if its tally is larger. Tallies only grow.
pub(super) fn update_figures(incident: &mut Incident, latest: &Finding) {
    let figures = |finding: &Finding| finding.time.map(|tally| (tally.time, tally.count));
    let member = incident.findings.iter_mut().find(|member| member.is_same(latest));
    if let Some(member) = member.filter(|member| figures(member) < figures(latest)) {
        (member.time, member.cpus, member.message) = (latest.time, latest.cpus.clone(), latest.message.clone());
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SpanId(pub u64);

/// A period in which one promise had one verdict. Written when it begins and again when it ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub id: SpanId,
    pub promise: Promise,
    pub container_id: ContainerId,
    pub verdict: Verdict,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<Text>,
    pub from: Timestamp,
    /// The last moment at which the verdict is known to have stood.
    pub until: Timestamp,
    /// The promise's totals up to `from`, so that they outlast the earlier records.
    pub before: Seconds,
}

impl Span {
    /// Moves the span's timestamps across a step of the wall clock, with `to`.
    pub(super) fn retime(&mut self, to: &impl Fn(Timestamp) -> Timestamp) {
        (self.from, self.until) = (to(self.from), to(self.until));
        (self.promise.from, self.promise.to) = (to(self.promise.from), self.promise.to.map(to));
    }

    /// The time that the span's promise has spent under each verdict, up to the span's end.
    pub(super) fn totals(&self) -> Seconds {
        let mut totals = self.before;
        totals.add(self.verdict, between(self.from, self.until));
        totals
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Promise {
    #[serde(flatten)]
    pub subject: Subject,
    pub cpus: CpuSet,
    pub baseline: CpuSet,
    pub from: Timestamp,
    pub to: Option<Timestamp>,
    /// The pod's labels, for a report by selector. `None` if they were not known, or too large.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub labels: Option<Labels>,
}

/// A heartbeat: the agent was judging at `at`. It lists spans by ID, so a lost change of verdict never reads as `held`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Alive {
    pub at: Timestamp,
    pub spans: Vec<SpanId>,
    pub incidents: Vec<IncidentId>,
    /// The open incidents' findings that have a time tally, which grows between the incidents' own records.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<Finding>,
    /// The clock steps noticed since the previous judgement.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clock_steps: Vec<ClockStep>,
    /// How many records could not be written to disk before this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lost: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<NodeName>,
}

impl Alive {
    /// Moves the times of the heartbeat, its findings and its clock steps across a step of the wall clock, with `to`.
    pub(super) fn retime(&mut self, to: &impl Fn(Timestamp) -> Timestamp) {
        let (findings, steps) = (self.findings.iter_mut(), self.clock_steps.iter_mut());
        let times = findings.map(|finding| &mut finding.since).chain(steps.map(|step| &mut step.at));
        times.chain([&mut self.at]).for_each(|time| *time = to(*time));
    }
}

/// A cpuset that `repair` or `manage` wrote, or would have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Write {
    pub at: Timestamp,
    #[serde(flatten)]
    pub subject: Subject,
    pub cgroup: CgroupPath,
    pub purpose: Purpose,
    pub was: CpuSet,
    pub cpus: CpuSet,
    pub result: WriteResult,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<Text>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Purpose {
    /// Undoes a drift.
    Mend,
    /// Takes a shared container off newly promised CPUs.
    Evict,
    /// Returns CPUs to a shared container.
    GiveBack,
    /// Gives a container what `manage` assigned.
    Place,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, Display, EnumIter, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum WriteResult {
    Ok,
    Failed,
    DryRun,
}

impl Write {
    /// Whether the cpuset write was to a `QoS` slice, and so names no container.
    pub fn is_to_slice(&self) -> bool {
        crate::cgroup_path::is_qos_slice(&self.cgroup)
    }
}

impl std::fmt::Display for Write {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let verb = match self.result {
            WriteResult::Ok => "set",
            WriteResult::Failed => "could not set",
            WriteResult::DryRun => "would set",
        };
        let why = match self.purpose {
            Purpose::Mend => "to undo a drift",
            Purpose::Evict => "to clear promised CPUs",
            Purpose::GiveBack => "to give back CPUs that are shared again",
            Purpose::Place => "as assigned",
        };
        let target: &dyn std::fmt::Display = if self.is_to_slice() { &self.cgroup } else { &self.subject };
        write!(out, "{verb} the cpuset of {target} to {} (from {}) {why}", self.cpus, self.was)?;
        self.error.iter().try_for_each(|error| write!(out, ": {error}"))
    }
}

/// Time by verdict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seconds {
    #[serde(with = "seconds")]
    pub held: Duration,
    #[serde(with = "seconds")]
    pub settling: Duration,
    #[serde(with = "seconds")]
    pub broken: Duration,
    #[serde(with = "seconds")]
    pub unknown: Duration,
    #[serde(default, with = "seconds", skip_serializing_if = "Duration::is_zero")]
    pub exempt: Duration,
}

impl Seconds {
    /// The time spent under `verdict`.
    pub(crate) fn of(mut self, verdict: Verdict) -> Duration {
        *self.slot(verdict)
    }

    /// Adds time spent under `verdict`.
    pub(crate) fn add(&mut self, verdict: Verdict, time: Duration) {
        let slot = self.slot(verdict);
        *slot = slot.saturating_add(time);
    }

    /// The time under all verdicts together.
    pub(crate) fn total(self) -> Duration {
        Verdict::iter().fold(Duration::ZERO, |sum, verdict| sum.saturating_add(self.of(verdict)))
    }

    /// The field that counts the time of `verdict`.
    fn slot(&mut self, verdict: Verdict) -> &mut Duration {
        match verdict {
            Verdict::Held => &mut self.held,
            Verdict::Settling => &mut self.settling,
            Verdict::Broken => &mut self.broken,
            Verdict::Unknown => &mut self.unknown,
            Verdict::Exempt => &mut self.exempt,
        }
    }
}
