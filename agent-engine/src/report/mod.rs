//! What `report` says of one node: the journal and the stall journal, summed over a period.

mod scope;
mod summary;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::scope::Scope;
pub use self::summary::{Answer, Case, Summary};
use crate::cpuset::CpuSet;
use crate::ids::NodeName;
use crate::journal::{ClockStep, History, PromiseReport, Report};
use crate::model::{Account, Culprit, Stall, Subject, Tally};
use crate::stalls::{Period, StallReport, WatchRecord, WatchRecords};
use crate::status::{Incident, Resize, Status};
use crate::time::{Duration, Timestamp, seconds};
use crate::topology::Topology;

/// How many of a promise's stalls are listed.
const STALLS_LISTED: usize = 10;

/// The fields with defaults are those that an older agent leaves out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeReport {
    /// `None` if the journal does not name it.
    pub node: Option<NodeName>,
    #[serde(flatten)]
    pub report: Report,
    /// One for each of the report's promises, in their order.
    pub losses: Vec<Loss>,
    #[serde(default)]
    pub clock_steps: Vec<ClockStep>,
    #[serde(default)]
    pub lost_records: usize,
    /// The node's CPUs as they are now, if its agent runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<Machine>,
    /// What the report is limited to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scope: Option<Scope>,
    /// Promises that a selector leaves out because their pods' labels are not on record.
    #[serde(default)]
    pub unlabelled: usize,
}

/// What others took from a runnable container during one promise.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Loss {
    #[serde(flatten)]
    pub subject: Subject,
    pub from: Timestamp,
    #[serde(rename = "watched_seconds", with = "seconds")]
    pub watched: Duration,
    #[serde(rename = "lost_seconds", with = "seconds")]
    pub lost: Duration,
    pub stalled: Tally,
    pub worst: Option<Stall>,
    /// The longest, worst first.
    pub stalls: Vec<Stall>,
    pub account: Account,
    /// The largest cause that is blamed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub culprit: Option<Culprit>,
    pub resizes: Vec<Resize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    pub topology: Topology,
    pub reserved: CpuSet,
    pub shared: CpuSet,
}

impl NodeReport {
    /// Builds one node's report from its journals. `status` is the running agent's, for the map of the CPUs.
    pub fn new(
        history: &History,
        records: &WatchRecords,
        Period { from, to }: Period,
        status: Option<&Status>,
    ) -> Self {
        let report = history.report(from, to).ending_at(to);
        let mut by_subject = BTreeMap::<&Subject, Vec<&WatchRecord>>::new();
        records.iter().for_each(|record| by_subject.entry(&record.subject).or_default().push(record));
        let loss = |promise: &PromiseReport| {
            let period = Period { from: promise.from.max(from), to: promise.to.map_or(to, |end| end.min(to)) };
            let own = by_subject.get(&promise.subject).into_iter().flatten().copied();
            Loss::new(
                promise,
                StallReport::of(own.filter(|record| record.watch.cpus.intersects(&promise.cpus)), period),
            )
        };
        let machine = |Status { topology, reserved, shared, .. }: &Status| Machine {
            topology: topology.clone(),
            reserved: reserved.clone(),
            shared: shared.clone(),
        };
        Self {
            node: history.node().cloned(),
            losses: report.promises.iter().map(loss).collect(),
            report,
            clock_steps: history.clock_steps(from),
            lost_records: history.lost_records(from),
            machine: status.map(machine),
            scope: None,
            unlabelled: 0,
        }
    }

    /// Each promise in the report, with the time that it lost to others.
    pub fn rows(&self) -> impl Iterator<Item = (&PromiseReport, &Loss)> {
        self.report.promises.iter().zip(&self.losses)
    }

    /// The incidents that touched the container while it had this promise.
    pub fn incidents_of<'a>(&'a self, promise: &'a PromiseReport) -> impl Iterator<Item = &'a Incident> {
        self.report.incidents.iter().filter(move |incident| {
            incident.findings.iter().any(|finding| finding.subject == promise.subject)
                && promise.to.is_none_or(|end| incident.opened < end)
                && incident.closed.is_none_or(|closed| closed > promise.from)
        })
    }
}

impl Loss {
    /// Sums the stalls and the time that one promise lost to others.
    fn new(promise: &PromiseReport, seen: StallReport) -> Self {
        let (watched, lost) = (seen.watched_time(), seen.lost());
        let stalls: Vec<_> = seen.stalls.into_iter().take(STALLS_LISTED).map(|one| one.stall).collect();
        Self {
            subject: promise.subject.clone(),
            from: promise.from,
            watched,
            lost,
            stalled: seen.stalled,
            worst: stalls.first().cloned(),
            stalls,
            account: seen.account,
            culprit: seen.causes.into_iter().next().map(|cause| cause.culprit),
            resizes: seen.resizes.into_iter().map(|one| one.resize).collect(),
        }
    }
}
