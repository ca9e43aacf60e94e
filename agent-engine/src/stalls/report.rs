//! Sums watches over a period, and says whether they clear the CPUs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::record::{WatchRecord, WatchRecords};
use crate::cpuset::CpuSet;
use crate::ids::ContainerName;
use crate::model::{CulpritTotal, Disturbances, FindingKind, NotSeen, Sent, Stall, Subject, Tally};
use crate::status::Resize;
use crate::text::Text;
use crate::time::{Duration, Timestamp, between, seconds};

/// Stretches too short to be stalls still keep the CPUs from being cleared, from one part in this many of their time.
const NOISY_PART: u128 = 100;
/// Without these, something is missing that the agent should have seen.
const NEEDED_TO_CLEAR: [NotSeen; 3] = [NotSeen::InterruptCounts, NotSeen::Throttling, NotSeen::Siblings];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Period {
    pub from: Timestamp,
    pub to: Timestamp,
}

impl Period {
    pub fn length(self) -> Duration {
        between(self.from, self.to)
    }

    pub fn touches(self, from: Timestamp, to: Timestamp) -> bool {
        from <= self.to && to >= self.from
    }

    fn within(self, outer: Self) -> Option<Self> {
        Some(Self { from: self.from.max(outer.from), to: self.to.min(outer.to) }).filter(|part| part.from < part.to)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ContainerStall {
    pub container: ContainerName,
    #[serde(flatten)]
    pub stall: Stall,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ContainerResize {
    pub container: ContainerName,
    #[serde(flatten)]
    pub resize: Resize,
}

/// Counts are of whole records, so they can include up to five minutes beyond each end of the period.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct StallReport {
    #[serde(flatten)]
    pub period: Period,
    /// Worst first.
    pub stalls: Vec<ContainerStall>,
    /// Those, and the ones that were only counted.
    pub stalled: Tally,
    #[serde(rename = "shorter_seconds", with = "seconds")]
    pub shorter: Duration,
    pub culprits: Vec<CulpritTotal>,
    pub senders: Vec<Sent>,
    pub interrupts: BTreeMap<Text, u64>,
    /// Whether interrupts or IPIs came so thick at some time that they could be the trouble.
    pub many_interrupts: bool,
    pub advisories: BTreeMap<FindingKind, Text>,
    pub resizes: Vec<ContainerResize>,
    pub cpus: CpuSet,
    /// When all of the containers were watched, oldest first.
    pub watched: Vec<Period>,
    /// The highest in that time.
    #[serde(rename = "threshold_seconds", with = "seconds")]
    pub threshold: Duration,
    #[serde(rename = "lowest_threshold_seconds", with = "seconds")]
    pub lowest_threshold: Duration,
    pub not_seen: BTreeSet<NotSeen>,
    /// Damaged, or from a newer pinwarden. Their time is not in `watched`.
    pub skipped_records: usize,
}

/// There was no stall, and no other sign of trouble, in the time that was watched.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Acquittal {
    pub watched: Vec<Period>,
    #[serde(rename = "threshold_seconds", with = "seconds")]
    pub threshold: Duration,
    pub not_seen: BTreeSet<NotSeen>,
}

impl StallReport {
    pub fn new(records: &WatchRecords, period: Period, wanted: impl Fn(&WatchRecord) -> bool) -> Self {
        let mut report = Self { period, skipped_records: records.skipped, ..Self::default() };
        let (mut counts, mut watched) = (Disturbances::default(), BTreeMap::<&Subject, Vec<Period>>::new());
        for record in records.iter().filter(|record| wanted(record)) {
            let (watch, container) = (&record.watch, &record.subject.container);
            for stall in watch.seen.stalls.iter().filter(|stall| period.touches(stall.at, stall.end())) {
                report.stalls.push(ContainerStall { container: container.clone(), stall: stall.clone() });
            }
            watched.entry(&record.subject).or_default().push(Period { from: watch.from, to: watch.until });
            if period.touches(watch.from.min(record.opened), record.judged) {
                counts.add_counts(&watch.seen);
                report.add_details(record);
            }
        }
        // The last word on a stall that was ongoing is its end, or else its longest.
        report.stalls.sort_by_key(|one| (one.stall.at, one.stall.cpu, one.stall.ongoing, Reverse(one.stall.length)));
        report.stalls.dedup_by(|later, kept| later.stall.ongoing && later.stall.is_same(&kept.stall));
        report.stalls.sort_by_key(|one| Reverse(one.stall.length));
        counts.stalls = report.stalls.iter().map(|one| one.stall.clone()).collect();
        counts.senders.sort_by_key(|sent| Reverse(sent.count));
        (report.stalled, report.culprits) = (counts.stalled(), counts.culprits());
        (report.shorter, report.senders, report.interrupts) = (counts.shorter, counts.senders, counts.interrupts);
        report.watched = watched_for_all(watched.into_values()).filter_map(|part| part.within(period)).collect();
        report
    }

    fn add_details(&mut self, record: &WatchRecord) {
        let lowest = if self.cpus.is_empty() { Duration::MAX } else { self.lowest_threshold };
        self.lowest_threshold = lowest.min(record.watch.threshold);
        self.cpus |= &record.watch.cpus;
        self.threshold = self.threshold.max(record.watch.threshold);
        self.not_seen.extend(&record.watch.not_seen);
        self.many_interrupts |= record.has_many_interrupts();
        self.advisories.extend(record.advisories.clone());
        let container = &record.subject.container;
        for resize in &record.resizes {
            self.resizes.retain(|known| known.container != *container || !known.resize.is_same(resize));
            self.resizes.push(ContainerResize { container: container.clone(), resize: resize.clone() });
        }
    }

    /// All the time in which a container was runnable and did not have a CPU of its promise.
    pub fn lost(&self) -> Duration {
        self.stalled.time.saturating_add(self.shorter)
    }

    pub fn watched_time(&self) -> Duration {
        self.watched.iter().map(|part| part.length()).fold(Duration::ZERO, Duration::saturating_add)
    }

    /// Whether others took enough of the CPUs to be the trouble.
    pub(crate) fn is_disturbed(&self) -> bool {
        let promised = self.watched_time().as_micros() * self.cpus.len() as u128;
        let is_nibbled = promised > 0 && self.shorter.as_micros() * NOISY_PART >= promised;
        self.stalled.count > 0 || self.many_interrupts || is_nibbled
    }

    pub fn acquittal(&self) -> Option<Acquittal> {
        let is_clear = !self.watched.is_empty()
            && !self.is_disturbed()
            && self.advisories.is_empty()
            && !NEEDED_TO_CLEAR.iter().any(|needed| self.not_seen.contains(needed));
        is_clear.then(|| Acquittal {
            watched: self.watched.clone(),
            threshold: self.threshold,
            not_seen: self.not_seen.clone(),
        })
    }
}

/// The time in which some container was watched, and none was between two of its own watches.
fn watched_for_all(containers: impl Iterator<Item = Vec<Period>>) -> impl Iterator<Item = Period> {
    let (mut watched, mut gaps) = (Vec::new(), Vec::new());
    for parts in containers.map(joined) {
        gaps.extend(parts.array_windows().map(|[earlier, later]| Period { from: earlier.to, to: later.from }));
        watched.extend(parts);
    }
    let gaps = joined(gaps);
    joined(watched).into_iter().flat_map(move |whole| {
        let (mut parts, mut from) = (Vec::new(), whole.from);
        for gap in gaps.iter().filter_map(|gap| gap.within(whole)) {
            parts.push(Period { from, to: gap.from });
            from = gap.to;
        }
        parts.into_iter().chain([Period { from, to: whole.to }])
    })
}

fn joined(mut parts: Vec<Period>) -> Vec<Period> {
    parts.retain(|part| part.from < part.to);
    parts.sort_unstable();
    parts.dedup_by(|later, kept| {
        let follows = later.from <= kept.to;
        if follows {
            kept.to = kept.to.max(later.to);
        }
        follows
    });
    parts
}
