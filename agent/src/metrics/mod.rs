//! Prometheus metrics. Counters of events live in [`Metrics`]; everything about the present is rendered from the
//! latest judgement at each scrape, so a pod's series go when the pod does.

mod catalog;
mod counts;
mod labels;
mod present;
mod scrape;
mod stalls;
#[cfg(test)]
pub(crate) mod tests;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use agent_engine::status::{Change, Status};
use agent_engine::time::Timestamp;

use self::counts::Counts;
pub(crate) use self::labels::{CgroupWriteResult, EventResult, PredictionResult, RepairResult, WrittenFile};
pub(crate) use self::scrape::Format;
use self::scrape::Scrape;

/// A handle to the agent's counters. Clones share them, and no call waits for more than a copy of them.
#[derive(Clone, Debug, Default)]
pub struct Metrics(Arc<Mutex<Counts>>);

impl Metrics {
    /// Counts what happened in one judgement.
    pub(crate) fn record(&self, changes: &[Change]) {
        let mut counts = self.counts();
        for change in changes {
            counts.record(change);
        }
    }

    /// Adds a judgement's stalls to the histogram of their lengths.
    pub(crate) fn record_stalls(&self, status: &Status) {
        let mut counts = self.counts();
        for watch in status.containers.iter().filter_map(|container| container.stalls.as_ref()?.latest.as_ref()) {
            counts.stalls.record(&watch.seen);
        }
    }

    /// Counts a write to a cgroup file that the probes saw.
    pub(crate) fn count_write(&self, file: WrittenFile, result: CgroupWriteResult) {
        *self.counts().writes.entry((file, result)).or_default() += 1;
    }

    /// Counts one of the agent's own cpuset writes, or a repair that was given up against another writer.
    pub(crate) fn count_repair(&self, result: RepairResult) {
        *self.counts().repairs.entry(result).or_default() += 1;
    }

    /// Counts whether the allocator predicted one of kubelet's admissions.
    pub(crate) fn count_prediction(&self, result: PredictionResult) {
        *self.counts().predictions.entry(result).or_default() += 1;
    }

    /// Counts a Kubernetes Event as sent or dropped, or one failed attempt to send it.
    pub(crate) fn count_event(&self, result: EventResult) {
        *self.counts().events.entry(result).or_default() += 1;
    }

    /// Counts a record that did not reach the journal.
    pub(crate) fn count_journal_failure(&self) {
        self.counts().journal_failures += 1;
    }

    /// Sets the probes' totals of drops by reason. Give the zeros too, so that each series starts at 0.
    pub(crate) fn set_probe_drops(&self, totals: impl IntoIterator<Item = (impl Into<&'static str>, u64)>) {
        self.counts().probe_drops.extend(totals.into_iter().map(|(reason, total)| (reason.into(), total)));
    }

    /// Renders the page for one scrape. `status` is `None` before the first judgement.
    pub(crate) fn render(&self, status: Option<&Status>, now: Timestamp, format: Format) -> String {
        let counts = self.counts().clone();
        let mut scrape = Scrape::default();
        counts.export(&mut scrape);
        present::export(status, &counts.leads, now, &mut scrape);
        scrape.encode(format)
    }

    /// Locks the counters.
    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
