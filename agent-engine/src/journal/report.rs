//! Sums a history over a period.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use super::record::Span;
use super::{History, Seconds, Write};
use crate::cpuset::CpuSet;
use crate::labels::Labels;
use crate::model::Subject;
use crate::status::{Incident, Verdict};
use crate::text::Text;
use crate::time::{Duration, Timestamp, between, seconds};

/// A record this recent comes from a running agent, whose next one is on its way.
const FRESH: Duration = Duration::from_secs(3);

/// What `held` says nothing about.
pub const NOT_COVERED: [&str; 4] = [
    "Host processes, kernel threads and interrupts may use a held CPU; that is noise, and breaks a promise only past a budget.",
    "Others may share the core's other thread, the caches and the memory bus.",
    "Time taken by firmware or a hypervisor, and changes of CPU frequency, are not seen.",
    "A container that is not running has no verdict, and that time is in no column.",
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub from: Timestamp,
    pub to: Timestamp,
    /// When the agent last recorded anything.
    pub last_record: Option<Timestamp>,
    pub promises: Vec<PromiseReport>,
    pub incidents: Vec<Incident>,
    pub exemptions: Vec<Exemption>,
    pub writes: Vec<Write>,
    /// What `held` says nothing about.
    #[serde(skip_deserializing, default = "not_covered")]
    pub not_covered: [&'static str; 4],
    pub damaged_records: usize,
    /// Records that a newer pinwarden wrote, and that this one skipped.
    #[serde(default)]
    pub newer_records: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PromiseReport {
    #[serde(flatten)]
    pub subject: Subject,
    pub cpus: CpuSet,
    pub from: Timestamp,
    pub to: Option<Timestamp>,
    /// The time under each verdict, within the report's period.
    pub seconds: Seconds,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unknown_because: BTreeSet<Text>,
    /// Its verdicts within the period, oldest first. The container was not running in a gap.
    #[serde(default)]
    pub timeline: Vec<Stretch>,
    #[serde(skip)]
    pub labels: Option<Labels>,
}

/// A time in which a promise had one verdict.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stretch {
    pub from: Timestamp,
    pub to: Timestamp,
    pub verdict: Verdict,
}

/// The list of what no report covers, as a default for deserializing.
fn not_covered() -> [&'static str; 4] {
    NOT_COVERED
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exemption {
    #[serde(flatten)]
    pub subject: Subject,
    pub reason: Option<Text>,
    #[serde(with = "seconds")]
    pub seconds: Duration,
}

#[derive(Clone, Copy)]
struct Period {
    from: Timestamp,
    to: Timestamp,
}

impl Period {
    /// How much of the time from `from` to `to` lies in this period.
    fn overlap(self, from: Timestamp, to: Timestamp) -> Duration {
        between(from.max(self.from), to.min(self.to))
    }
}

impl Report {
    /// Cuts the report off at the end of a period in the past, leaving out what began later.
    pub fn ending_at(mut self, end: Timestamp) -> Self {
        self.promises.retain(|promise| promise.from <= end);
        self.incidents.retain(|incident| incident.opened <= end);
        self.writes.retain(|write| write.at <= end);
        self
    }
}

impl History {
    /// Sums each promise's time from `since` to `now`, or to a running agent's last record. Lists the incidents and
    /// writes from `since` on, even those after `now`, which [`Report::ending_at`] drops.
    pub fn report(&self, since: Timestamp, now: Timestamp) -> Report {
        let last_record = self.last_record();
        let to = last_record.filter(|&last| between(last, now) <= FRESH).map_or(now, |last| last.min(now));
        let period = Period { from: since, to };
        let incidents =
            self.incidents.values().map(|incident| Incident { closed: self.closed(incident), ..incident.clone() });
        let mut incidents: Vec<_> = incidents.filter(|incident| incident.closed.is_none_or(|at| at >= since)).collect();
        incidents.sort_by_key(|incident| incident.opened);
        let promises = self.promises(period);
        Report {
            from: since,
            to,
            last_record,
            exemptions: self.exemptions(&promises),
            promises,
            incidents,
            writes: self.writes.values().filter(|write| write.at >= since).cloned().collect(),
            not_covered: NOT_COVERED,
            damaged_records: self.damaged,
            newer_records: self.newer,
        }
    }

    /// A row for each promise in `period`, with its time under each verdict.
    fn promises(&self, period: Period) -> Vec<PromiseReport> {
        let open: BTreeSet<_> = self.open_spans().map(|span| span.id).collect();
        let mut by_promise = BTreeMap::<_, Vec<&Span>>::new();
        for span in self.spans.values() {
            by_promise.entry((span.promise.subject.key(), span.promise.from)).or_default().push(span);
        }
        let mut rows = Vec::<PromiseReport>::new();
        for spans in by_promise.values() {
            let Some(last) = spans.last() else { continue };
            let promise = &last.promise;
            let to = promise.to.or((!open.contains(&last.id)).then_some(last.until));
            let (seconds, unknown_because) = account(spans, promise.from, to.unwrap_or(period.to), period);
            let timeline = timeline(spans, promise.from, to.unwrap_or(period.to), period);
            let labels = spans.iter().rev().find_map(|span| span.promise.labels.clone());
            match rows.last_mut() {
                // A container that restarts keeps its promise.
                Some(row) if row.subject == promise.subject && row.cpus == promise.cpus => {
                    row.to = to;
                    Verdict::iter().for_each(|verdict| row.seconds.add(verdict, seconds.of(verdict)));
                    row.unknown_because.extend(unknown_because);
                    row.timeline.extend(timeline);
                    row.labels = labels.or(row.labels.take());
                }
                _ => rows.push(PromiseReport {
                    subject: promise.subject.clone(),
                    cpus: promise.cpus.clone(),
                    from: promise.from,
                    to,
                    seconds,
                    unknown_because,
                    timeline,
                    labels,
                }),
            }
        }
        rows.retain(|row| row.to.is_none_or(|to| to >= period.from));
        rows.sort_by(|a, b| (&a.subject, a.from).cmp(&(&b.subject, b.from)));
        rows
    }

    /// The promises that were exempt for some of the period, each with the reason.
    fn exemptions(&self, promises: &[PromiseReport]) -> Vec<Exemption> {
        let exempt = self.spans.values().filter(|span| span.verdict == Verdict::Exempt);
        let reasons: BTreeMap<_, _> = exempt.map(|span| (&span.promise.subject, &span.reason)).collect();
        let exemption = |row: &PromiseReport| Exemption {
            subject: row.subject.clone(),
            reason: reasons.get(&row.subject).and_then(|&reason| reason.clone()),
            seconds: row.seconds.exempt,
        };
        promises.iter().filter(|row| !row.seconds.exempt.is_zero()).map(exemption).collect()
    }
}

/// One promise's time within `period`, and why any of it is unknown.
fn account(spans: &[&Span], from: Timestamp, to: Timestamp, period: Period) -> (Seconds, BTreeSet<Text>) {
    let (mut seconds, mut reasons) = (Seconds::default(), BTreeSet::new());
    let (mut reached, mut totals) = (from, Seconds::default());
    for span in spans {
        // Where spans are missing, the running totals say how much each verdict had but not when. So only the time
        // that cannot have fallen outside the period counts.
        let outside = between(reached, span.from).saturating_sub(period.overlap(reached, span.from));
        for verdict in Verdict::iter().filter(|&verdict| verdict != Verdict::Unknown) {
            seconds.add(verdict, span.before.of(verdict).saturating_sub(totals.of(verdict)).saturating_sub(outside));
        }
        let time = period.overlap(span.from, span.until);
        seconds.add(span.verdict, time);
        if span.verdict == Verdict::Unknown && !time.is_zero() {
            reasons.extend(span.reason.clone());
        }
        (reached, totals) = (span.until, span.totals());
    }
    let unrecorded = period.overlap(from, to).saturating_sub(seconds.total());
    // Less than this is rounding in the stored totals.
    if unrecorded >= Duration::from_millis(1) {
        seconds.add(Verdict::Unknown, unrecorded);
        reasons.insert("the agent was not running, or its records are gone".into());
    }
    (seconds, reasons)
}

/// One promise's verdicts within `period`. Time that no span covers is unknown.
fn timeline(spans: &[&Span], from: Timestamp, to: Timestamp, period: Period) -> Vec<Stretch> {
    let (mut stretches, mut reached) = (Vec::<Stretch>::new(), from.max(period.from));
    let ends = spans.iter().flat_map(|span| [(span.from, Verdict::Unknown), (span.until, span.verdict)]);
    for (end, verdict) in ends.chain([(to, Verdict::Unknown)]) {
        let end = end.min(period.to);
        match stretches.last_mut() {
            _ if end <= reached => continue,
            Some(last) if last.verdict == verdict => last.to = end,
            _ => stretches.push(Stretch { from: reached, to: end, verdict }),
        }
        reached = end;
    }
    stretches
}
