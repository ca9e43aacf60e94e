//! Counters of what has happened since the agent started. Each is exported from 0, so that `increase` sees its
//! first step.

use std::collections::BTreeMap;

use agent_engine::status::{Change, FindingKind, IncidentId, ResizeStage, Severity, Subject};
use prometheus_client::metrics::histogram::Histogram;
use strum::IntoEnumIterator;

use super::catalog::{self, Metric};
use super::labels::{CgroupWriteResult, EventResult, PredictionResult, RepairResult, WrittenFile};
use super::scrape::{Scrape, Value};
use super::stalls::StallLengths;

/// Buckets in seconds for resize stages: from an immediate write, past kubelet's reconcile period, to a wait for room.
const STAGE_BUCKETS: [f64; 11] = [0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0];

/// The finding that heads each open incident. It is remembered because a cause can clear before its effects do,
/// and an alert whose labels changed then would page again.
pub(super) type Leads = BTreeMap<IncidentId, (Subject, FindingKind)>;

#[derive(Clone, Debug, Default)]
pub(super) struct Counts {
    findings: BTreeMap<(FindingKind, Severity), u64>,
    incidents: u64,
    stages: BTreeMap<ResizeStage, Histogram>,
    pub stalls: StallLengths,
    pub leads: Leads,
    pub writes: BTreeMap<(WrittenFile, CgroupWriteResult), u64>,
    pub repairs: BTreeMap<RepairResult, u64>,
    pub predictions: BTreeMap<PredictionResult, u64>,
    pub events: BTreeMap<EventResult, u64>,
    pub journal_failures: u64,
    pub probe_drops: BTreeMap<&'static str, u64>,
}

impl Counts {
    /// Counts one change of a judgement, such as a new finding, incident or stage of a resize.
    pub(super) fn record(&mut self, change: &Change) {
        match change {
            Change::FindingOpened(finding) => *self.findings.entry((finding.kind, finding.severity)).or_default() += 1,
            Change::IncidentOpened(incident) | Change::IncidentGrew(incident) => {
                self.incidents += u64::from(matches!(change, Change::IncidentOpened(_)));
                let lead = incident.findings.first();
                self.leads.extend(lead.map(|finding| (incident.id, (finding.subject.clone(), finding.kind))));
            }
            Change::IncidentClosed(incident) => {
                self.leads.remove(&incident.id);
            }
            Change::ResizeReached { stage, since_request, .. } => {
                self.stages.entry(*stage).or_insert_with(no_resizes).observe(since_request.as_secs_f64());
            }
            Change::FindingClosed(_) | Change::BadAnnotation { .. } => {}
        }
    }

    /// Adds every counter to a scrape, with zeros for what has not happened.
    pub(super) fn export(&self, scrape: &mut Scrape) {
        let usual = FindingKind::iter().map(|kind| (kind, kind.severity()));
        let over_budget = (FindingKind::Noise, Severity::Violation);
        for key in usual.chain([over_budget]).chain(self.findings.keys().copied()) {
            scrape.set(catalog::FINDINGS, &[key.0.into(), key.1.into()], count(&self.findings, &key));
        }
        for key in WrittenFile::iter().flat_map(|file| CgroupWriteResult::iter().map(move |result| (file, result))) {
            scrape.set(catalog::WRITES, &[key.0.into(), key.1.into()], count(&self.writes, &key));
        }
        for stage in ResizeStage::iter() {
            let histogram = self.stages.get(&stage).cloned().unwrap_or_else(no_resizes);
            scrape.set(catalog::RESIZE_STAGES, &[stage.into()], Value::Histogram(histogram));
        }
        for (reason, total) in &self.probe_drops {
            scrape.set(catalog::PROBE_DROPS, &[reason], *total);
        }
        self.stalls.export(scrape);
        export_results(catalog::REPAIRS, &self.repairs, scrape);
        export_results(catalog::PREDICTIONS, &self.predictions, scrape);
        export_results(catalog::EVENTS, &self.events, scrape);
        scrape.set(catalog::INCIDENTS, &[], self.incidents);
        scrape.set(catalog::JOURNAL_FAILURES, &[], self.journal_failures);
    }
}

/// An empty histogram of resize stages.
fn no_resizes() -> Histogram {
    Histogram::new(STAGE_BUCKETS)
}

/// The count under `key`, or zero.
fn count<K: Ord>(counts: &BTreeMap<K, u64>, key: &K) -> u64 {
    counts.get(key).copied().unwrap_or_default()
}

/// Adds a counter to a scrape, with a series for each possible result.
fn export_results<R>(metric: &Metric, counts: &BTreeMap<R, u64>, scrape: &mut Scrape)
where
    R: Copy + Ord + IntoEnumIterator + Into<&'static str>,
{
    for result in R::iter() {
        scrape.set(metric, &[result.into()], count(counts, &result));
    }
}
