//! Gathers each container's judgements into records, at a limited rate.

use std::collections::BTreeMap;

use super::ledger::Key;
use super::record::{QUIET_LIFE, WatchRecord};
use super::report::Period;
use crate::ids::ContainerKey;
use crate::model::{AccountSlice, Charge, Disturbances, FindingKind, Sent, Stall, Tally, Watch};
use crate::rate_limit::TokenBucket;
use crate::status::{ContainerStatus, Resize, StallStatus, Status};
use crate::text::Text;
use crate::time::{Duration, Timestamp, between};

/// How long a record stays open while a stall goes on.
const BUSY_LIFE: Duration = Duration::from_mins(1);
/// A stall or a resize closes its record at once, this many times in a row and then once in [`BUSY_LIFE`]. A change of
/// CPUs or of coverage has the same allowance again.
const BURST: u32 = 30;
/// Stalls are listed one by one this many in a row, and then one in each refill. So are migrations.
const LISTED_BURST: u32 = 256;
const LISTED_REFILL: Duration = Duration::from_secs(10);
/// A row ends with each sample, or after this long if none comes.
const LONGEST_ROW: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default)]
pub struct WatchLog(BTreeMap<ContainerKey, ContainerLog>);

#[derive(Clone, Debug)]
struct ContainerLog {
    open: Option<WatchRecord>,
    row: OpenRow,
    resizes: Vec<Resize>,
    urgent_closes: TokenBucket,
    change_closes: TokenBucket,
    listed_stalls: TokenBucket,
    listed_migrations: TokenBucket,
}

/// What has been seen since the last row of the open record.
#[derive(Clone, Debug, Default)]
struct OpenRow {
    from: Timestamp,
    counts: Disturbances,
    advisories: BTreeMap<FindingKind, Text>,
}

impl WatchLog {
    /// Adds a judgement's stalls to the open records, and returns those that it closes; usually none.
    pub fn advance(&mut self, status: &Status) -> Vec<WatchRecord> {
        let (mut closed, mut earlier) = (Vec::new(), std::mem::take(&mut self.0));
        for container in &status.containers {
            let Some(StallStatus { latest: Some(watch), latest_slice, .. }) = &container.stalls else { continue };
            let key = container.subject.key();
            let known = earlier.remove(&key);
            let log = self.0.entry(key).or_insert_with(|| known.unwrap_or_else(ContainerLog::new));
            closed.extend(log.close_if_changed(watch, status.at));
            log.add(status, container, watch, latest_slice.as_ref());
            closed.extend(log.close_if_due(status.at));
        }
        for (key, mut log) in earlier {
            closed.extend(log.close());
            // A container that restarts gets no new allowance.
            if !log.urgent_closes.is_full(status.at) {
                self.0.insert(key, log);
            }
        }
        closed
    }

    /// The open stall records, as they would be if they closed now.
    pub fn open(&self) -> impl Iterator<Item = WatchRecord> {
        self.0.values().filter_map(|log| log.clone().close())
    }
}

impl ContainerLog {
    fn new() -> Self {
        let (closes, listed) = (TokenBucket::new(BURST, BUSY_LIFE), TokenBucket::new(LISTED_BURST, LISTED_REFILL));
        Self {
            open: None,
            row: OpenRow::default(),
            resizes: Vec::new(),
            urgent_closes: closes,
            change_closes: closes,
            listed_stalls: listed,
            listed_migrations: listed,
        }
    }

    /// Closes the container's open stall record, and returns it.
    fn close(&mut self) -> Option<WatchRecord> {
        let mut record = self.open.take()?;
        self.row.end(&mut record, None);
        Some(record)
    }

    /// Closes and returns the open stall record if `watch` follows a gap, or has other CPUs, another threshold or other
    /// blind spots. A record that covers no time, or is over the rate limit on closes, takes in the change instead.
    fn close_if_changed(&mut self, watch: &Watch, now: Timestamp) -> Option<WatchRecord> {
        let known = &mut self.open.as_mut()?.watch;
        if known.until == watch.from
            && (&known.cpus, known.threshold, &known.not_seen) == (&watch.cpus, watch.threshold, &watch.not_seen)
        {
            return None;
        }
        if known.from == known.until {
            // It covers no time, so it can go on as the new one.
            *known = Watch { seen: std::mem::take(&mut known.seen), ..watch.clone() };
        } else if self.change_closes.take(now) {
            return self.close();
        } else {
            merge_conservatively(known, watch);
        }
        None
    }

    /// Closes the open stall record if it is old enough, or has a finished stall or a resize that should reach the disk
    /// soon.
    fn close_if_due(&mut self, now: Timestamp) -> Option<WatchRecord> {
        let record = self.open.as_ref()?;
        let stalls = &record.watch.seen.stalls;
        let is_urgent = stalls.iter().any(|stall| !stall.ongoing) || !record.resizes.is_empty();
        let life = if stalls.is_empty() { QUIET_LIFE } else { BUSY_LIFE };
        let is_due = if is_urgent { self.urgent_closes.take(now) } else { between(record.opened, now) >= life };
        is_due.then(|| self.close()).flatten()
    }

    /// Adds one judgement's stalls and account to the container's open record, opening one if needed.
    fn add(&mut self, status: &Status, container: &ContainerStatus, watch: &Watch, slice: Option<&AccountSlice>) {
        let now = status.at;
        let record = self.open.get_or_insert_with(|| {
            self.row.from = watch.from.clamp(now.checked_sub(LONGEST_ROW).unwrap_or(now), now);
            let first = Watch { seen: Disturbances::default(), ..watch.clone() };
            WatchRecord {
                subject: container.subject.clone(),
                container_id: Some(container.id.clone()),
                opened: now,
                watch: first,
                ..WatchRecord::default()
            }
        });
        (record.judged, record.watch.until) = (now, watch.until);
        self.row.counts.add_counts(&watch.seen);
        for stall in &watch.seen.stalls {
            if is_always_listed(stall, &record.watch.seen.stalls) || self.listed_stalls.take(now) {
                record.watch.seen.add_stall(stall.clone());
            } else {
                self.row.counts.add_unlisted(&stall.culprit, Tally::of(stall.length));
            }
        }
        let slowing = status.findings.iter().filter(|one| one.kind.hinders() && one.subject == container.subject);
        self.row.advisories.extend(slowing.map(|finding| (finding.kind, finding.message.clone())));
        let migrations = slice.iter().flat_map(|slice| &slice.migrations);
        record.migrations.extend(migrations.filter(|_| self.listed_migrations.take(now)).cloned());
        if slice.is_some() || between(self.row.from, now) >= LONGEST_ROW {
            self.row.end(record, slice);
        }
        if self.resizes != container.resizes {
            for resize in container.resizes.iter().filter(|resize| !self.resizes.contains(resize)) {
                record.resizes.retain(|known| !known.is_same(resize));
                record.resizes.push(resize.clone());
            }
            record.resizes.drain(..record.resizes.len().saturating_sub(container.resizes.len()));
            self.resizes.clone_from(&container.resizes);
        }
    }
}

impl OpenRow {
    /// Adds the row to the record, with the account of the sample that ends it, and begins the next.
    fn end(&mut self, record: &mut WatchRecord, slice: Option<&AccountSlice>) {
        let Self { from, mut counts, advisories } =
            std::mem::replace(self, Self { from: record.judged, ..Self::default() });
        counts.trim();
        let count = |count| Tally { count, ..Tally::default() };
        let mut figures = Vec::new();
        figures.extend(counts.unlisted.into_iter().map(|total| (Key::Stalls(total.culprit), total.tally)));
        figures.extend(
            counts.senders.into_iter().map(|sent| (Key::Sent(Sent { count: 0, ..sent.clone() }), count(sent.count))),
        );
        figures.extend(counts.interrupts.into_iter().map(|(name, total)| (Key::Interrupts(name), count(total))));
        figures.extend(advisories.into_iter().map(|(kind, message)| (Key::Advisory(kind, message), count(0))));
        figures.extend((!counts.shorter.is_zero()).then(|| (Key::Shorter, Tally { time: counts.shorter, ..count(0) })));
        let mut period = Period { from, to: record.judged };
        if let Some(slice) = slice {
            let tally = |charge: &Charge| Tally { time: charge.time, ..count(charge.count) };
            let wait = |charge: &Charge| {
                (Key::Wait { culprit: charge.culprit.clone(), matters: charge.matters }, tally(charge))
            };
            let slowdown = |charge: &Charge| {
                (Key::Slowdown { culprit: charge.culprit.clone(), matters: charge.matters }, tally(charge))
            };
            figures.extend(slice.waits.iter().map(wait).chain(slice.slowdowns.iter().map(slowdown)));
            figures.extend(slice.not_seen.iter().map(|&what| (Key::NotSeen(what), count(0))));
            figures.extend((slice.migration_count > 0).then(|| (Key::Migrations, count(slice.migration_count))));
            period = Period { from: slice.from, to: slice.until };
        }
        record.ledger.add_row(record.opened, period, slice.map(|slice| &slice.account), figures);
    }
}

/// Whether a stall is listed regardless of the rate limit: one that goes on, the end of one that is listed, or one that
/// is over 1.5 times as long as every stall in `listed`.
fn is_always_listed(stall: &Stall, listed: &[Stall]) -> bool {
    stall.ongoing
        || listed.iter().any(|known| known.ongoing && known.is_same(stall))
        || listed.iter().all(|known| stall.length > known.length.saturating_add(known.length / 2))
}

/// Merges `later` into a record that may not close yet: keeps the higher threshold, and the CPUs and blind spots of
/// both. After a gap, the earlier time no longer counts as watched.
fn merge_conservatively(known: &mut Watch, later: &Watch) {
    if known.until != later.from {
        known.from = later.from;
    }
    known.cpus |= &later.cpus;
    known.threshold = known.threshold.max(later.threshold);
    known.not_seen.extend(&later.not_seen);
}
