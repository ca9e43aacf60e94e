//! Sums watches over a period, and says whether they clear the CPUs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::causes::{CauseTotal, CauseTotals};
use super::ledger::{Key, RowPart};
use super::record::{WatchRecord, WatchRecords};
use crate::account::{MATERIAL_PART, share};
use crate::cpuset::CpuSet;
use crate::ids::{ContainerId, ContainerName};
use crate::model::{
    Account, CulpritClass, CulpritTotal, Disturbances, FindingKind, Migration, NotSeen, Sent, Stall, Subject, Tally,
};
use crate::status::Resize;
use crate::text::Text;
use crate::time::{Duration, Timestamp, after, between, seconds};

/// How far beyond each end of its period a figure can reach.
pub(crate) const EDGE: Duration = Duration::from_secs(2);
/// Rows are dated to the millisecond, so adjoining ones of two records can be this far apart.
const ROUNDING: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Period {
    pub from: Timestamp,
    pub to: Timestamp,
}

impl Period {
    pub fn length(self) -> Duration {
        between(self.from, self.to)
    }

    /// Whether the time from `from` to `to` overlaps or adjoins this period.
    pub fn touches(self, from: Timestamp, to: Timestamp) -> bool {
        from <= self.to && to >= self.from
    }

    /// This period, extended by `by` at both ends.
    fn widened(self, by: Duration) -> Self {
        Self { from: self.from.checked_sub(by).unwrap_or(self.from), to: after(self.to, by) }
    }

    /// The part of this period that lies in `outer`; `None` if there is none.
    pub(super) fn within(self, outer: Self) -> Option<Self> {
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

/// Every figure is of the period, to within 2 s at each end.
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
    /// Whether interrupts or IPIs are among the `causes`, by their rate.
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
    pub account: Account,
    /// `account.waited` by culprit, worst first.
    pub waits: Vec<CauseTotal>,
    /// All that is large enough to blame, worst first.
    pub causes: Vec<CauseTotal>,
    pub also_seen: Vec<CauseTotal>,
    /// Oldest first. In a storm they are a sample of `migration_count`.
    pub migrations: Vec<Migration>,
    pub migration_count: u64,
    /// The part of `watched` for which the kernel's own count was read too.
    pub accounted: Vec<Period>,
}

/// One run of one container.
type ContainerRun<'a> = (&'a Subject, Option<&'a ContainerId>);

/// The sums of a report that is being made.
#[derive(Default)]
struct Sums<'a> {
    counts: Disturbances,
    waits: CauseTotals,
    slowdowns: CauseTotals,
    stalls: CauseTotals,
    watched: BTreeMap<ContainerRun<'a>, Vec<Period>>,
    accounted: BTreeMap<ContainerRun<'a>, Vec<Period>>,
}

/// There was no stall in the time that was watched, no other sign of trouble, and the kernel's count of waits agrees.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Acquittal {
    pub watched: Vec<Period>,
    #[serde(rename = "threshold_seconds", with = "seconds")]
    pub threshold: Duration,
    pub not_seen: BTreeSet<NotSeen>,
}

impl StallReport {
    /// Sums the stalls and accounts of the `wanted` records over `period`, and counts the records that were unreadable.
    pub fn new(records: &WatchRecords, period: Period, wanted: impl Fn(&WatchRecord) -> bool) -> Self {
        Self { skipped_records: records.skipped, ..Self::of(records.iter().filter(|record| wanted(record)), period) }
    }

    /// Sums the stalls and accounts of these records over `period`.
    pub(crate) fn of<'a>(records: impl Iterator<Item = &'a WatchRecord>, period: Period) -> Self {
        let mut report = Self { period, ..Self::default() };
        let mut sums = Sums::default();
        for record in records {
            let (watch, container) = (&record.watch, &record.subject.container);
            for stall in watch.seen.stalls.iter().filter(|stall| period.touches(stall.at, stall.end())) {
                report.stalls.push(ContainerStall { container: container.clone(), stall: stall.clone() });
            }
            let run = (&record.subject, record.container_id.as_ref());
            sums.watched.entry(run).or_default().push(Period { from: watch.from, to: watch.until });
            if period.touches(watch.from.min(record.opened), record.judged) {
                sums.counts.add_counts(&watch.seen);
                report.add_details(record);
            }
            for row in record.ledger.within(record.opened, period.widened(ROUNDING)).filter(|row| row.account.is_some())
            {
                sums.accounted.entry(run).or_default().push(row.period.widened(ROUNDING));
            }
            record.ledger.within(record.opened, period).for_each(|row| report.add_row(&row, &mut sums));
            report.migrations.extend(record.migrations.iter().filter(|one| period.touches(one.at, one.at)).cloned());
        }
        report.migrations.sort_by_key(|migration| migration.at);
        report.migration_count = report.migration_count.max(report.migrations.len() as u64);
        report.settle_stalls();
        report.finish(sums);
        report
    }

    /// Keeps one entry for each stall that was reported while ongoing, cuts the stalls to the period, and sorts them
    /// longest first.
    fn settle_stalls(&mut self) {
        self.stalls.sort_by_key(|one| (one.stall.at, one.stall.cpu, one.stall.ongoing, Reverse(one.stall.length)));
        self.stalls.dedup_by(|later, kept| later.stall.ongoing && later.stall.is_same(&kept.stall));
        self.stalls.iter_mut().for_each(|one| clip(&mut one.stall, self.period));
        self.stalls.sort_by_key(|one| Reverse(one.stall.length));
    }

    /// Adds the figures of one ledger row to the report's running sums.
    fn add_row(&mut self, row: &RowPart, sums: &mut Sums) {
        row.account.iter().for_each(|account| self.account.add(account));
        for &(key, tally) in &row.figures {
            match key {
                Key::Stalls(culprit) => {
                    sums.counts.add_unlisted(culprit, tally);
                    sums.stalls.add(culprit, tally, row.period, true);
                }
                Key::Shorter => sums.counts.shorter = sums.counts.shorter.saturating_add(tally.time),
                Key::Sent(sent) => sums.counts.add_sent(Sent { count: tally.count, ..sent.clone() }),
                Key::Interrupts(name) => sums.counts.add_interrupts(name, tally.count),
                Key::Wait { culprit, matters } => {
                    let unexplained =
                        if culprit.class == CulpritClass::Unexplained { tally.time } else { Duration::ZERO };
                    self.account.add(&Account { waited: tally.time, unexplained, ..Account::default() });
                    sums.waits.add(culprit, tally, row.period, *matters);
                }
                Key::Slowdown { culprit, matters } => {
                    self.many_interrupts |= *matters
                        && matches!(culprit.class, CulpritClass::Interrupt | CulpritClass::Ipi | CulpritClass::Softirq);
                    sums.slowdowns.add(culprit, tally, row.period, *matters);
                }
                Key::Migrations => self.migration_count = self.migration_count.saturating_add(tally.count),
                Key::Advisory(kind, message) => drop(self.advisories.insert(*kind, message.clone())),
                Key::NotSeen(what) => drop(self.not_seen.insert(*what)),
            }
        }
    }

    /// Turns the running sums into the report's ranked lists of culprits and causes.
    fn finish(&mut self, Sums { mut counts, waits, slowdowns, stalls: mut causes, watched, accounted }: Sums) {
        for ContainerStall { stall, .. } in &self.stalls {
            causes.add(&stall.culprit, Tally::of(stall.length), Period { from: stall.at, to: stall.end() }, true);
            counts.stalls.push(stall.clone());
        }
        counts.senders.sort_by_key(|sent| Reverse(sent.count));
        (self.stalled, self.culprits) = (counts.stalled(), counts.culprits());
        (self.shorter, self.senders, self.interrupts) = (counts.shorter, counts.senders, counts.interrupts);
        self.waits = waits.sorted();
        causes.merge(waits);
        causes.merge(slowdowns);
        (self.causes, self.also_seen) = causes.sorted().into_iter().partition(|cause| cause.next_step.is_some());

        // A container that was watched and never sampled leaves the whole pod without an account.
        let is_in_period = |parts: &[Period]| {
            parts.iter().any(|part| part.within(self.period).is_some_and(|part| part.length() > 2 * EDGE))
        };
        let has_all =
            watched.iter().all(|(run, parts)| accounted.contains_key(run) || !is_in_period(&joined(parts.clone())));
        self.watched = watched_for_all(watched.into_values()).filter_map(|part| part.within(self.period)).collect();
        let accounted = watched_for_all(accounted.into_values()).filter(|_| has_all);
        self.accounted =
            accounted.flat_map(|part| self.watched.iter().filter_map(move |watched| watched.within(part))).collect();
    }

    /// Adds a record's CPUs, threshold, blind spots and advisories to the report, with its resizes that are in or near
    /// the period.
    fn add_details(&mut self, record: &WatchRecord) {
        let lowest = if self.cpus.is_empty() { Duration::MAX } else { self.lowest_threshold };
        self.lowest_threshold = lowest.min(record.watch.threshold);
        self.cpus |= &record.watch.cpus;
        self.threshold = self.threshold.max(record.watch.threshold);
        self.not_seen.extend(&record.watch.not_seen);

        self.advisories.extend(record.advisories.clone());
        let container = &record.subject.container;
        let near = self.period.widened(EDGE);
        for resize in record
            .resizes
            .iter()
            .filter(|resize| resize.stages.last().is_none_or(|last| near.touches(last.at, last.at)))
        {
            self.resizes.retain(|known| known.container != *container || !known.resize.is_same(resize));
            self.resizes.push(ContainerResize { container: container.clone(), resize: resize.clone() });
        }
    }

    /// The time that others took from a runnable owner, in stalls and in shorter stretches.
    pub fn lost(&self) -> Duration {
        self.stalled.time.saturating_add(self.shorter)
    }

    /// How much of the period was watched for stalls.
    pub fn watched_time(&self) -> Duration {
        total_length(&self.watched)
    }

    /// How much of the period has an account of where the CPU time went.
    pub fn accounted_time(&self) -> Duration {
        total_length(&self.accounted)
    }

    /// Whether others took enough of the CPUs to be the trouble.
    pub(crate) fn is_disturbed(&self) -> bool {
        let promised = self.watched_time().as_micros() * self.cpus.len() as u128;
        let is_nibbled = promised > 0 && self.shorter.as_micros() * u128::from(MATERIAL_PART) >= promised;
        self.stalled.count > 0 || !self.causes.is_empty() || is_nibbled
    }

    /// The statement that the CPUs were not at fault, for the time that has an account. `None` if there is no such
    /// time, or if there was a disturbance, an advisory or a blind spot that bars it. Lesser blind spots are listed in
    /// the statement.
    pub fn acquittal(&self) -> Option<Acquittal> {
        let is_clear = !self.accounted.is_empty()
            && !self.is_disturbed()
            && self.advisories.is_empty()
            && !self.not_seen.iter().any(|what| what.bars_acquittal());
        is_clear.then(|| Acquittal {
            watched: self.accounted.clone(),
            threshold: self.threshold,
            not_seen: self.not_seen.clone(),
        })
    }
}

/// Cuts a stall to the period where it reaches more than [`EDGE`] beyond it, so that one which goes on growing does not
/// change an answer about the past.
fn clip(stall: &mut Stall, period: Period) {
    let (whole, near) = (Period { from: stall.at, to: stall.end() }, period.widened(EDGE));
    let from = if whole.from < near.from { period.from } else { whole.from };
    let to = if whole.to > near.to { period.to } else { whole.to };
    stall.length = share(stall.length, between(from, to), whole.length());
    (stall.at, stall.until) = (from, stall.until.map(|_| to));
    stall.ongoing |= to < whole.to;
}

/// The sum of the periods' lengths.
fn total_length(parts: &[Period]) -> Duration {
    parts.iter().map(|part| part.length()).fold(Duration::ZERO, Duration::saturating_add)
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

/// Sorts periods, and merges those that overlap or adjoin.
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
