//! Gathers each container's judgements into records, at a limited rate.

use std::collections::BTreeMap;

use super::record::{QUIET_LIFE, WatchRecord};
use crate::ids::ContainerKey;
use crate::model::{Disturbances, SentKind, Watch};
use crate::rate_limit::TokenBucket;
use crate::status::{ContainerStatus, Resize, Status};
use crate::time::{Duration, between};

/// How long a record stays open while something happens that is not urgent.
const BUSY_LIFE: Duration = Duration::from_mins(1);
/// A stall or a resize closes its record at once, this many times in a row and then once in [`BUSY_LIFE`].
const BURST: u32 = 30;
/// A container with this many interrupts or IPIs in one record is not cleared, though none of them was timed.
const MANY_INTERRUPTS: u64 = 500;

#[derive(Clone, Debug, Default)]
pub struct WatchLog(BTreeMap<ContainerKey, ContainerLog>);

#[derive(Clone, Debug)]
struct ContainerLog {
    open: Option<WatchRecord>,
    resizes: Vec<Resize>,
    allowance: TokenBucket,
}

impl WatchLog {
    /// The records that this judgement closes; usually none.
    pub fn advance(&mut self, status: &Status) -> Vec<WatchRecord> {
        let (mut closed, mut earlier) = (Vec::new(), std::mem::take(&mut self.0));
        for container in &status.containers {
            let Some(watch) = container.stalls.as_ref().and_then(|stalls| stalls.latest.as_ref()) else { continue };
            let key = container.subject.key();
            let known = earlier.remove(&key);
            let log = self.0.entry(key).or_insert_with(|| known.unwrap_or_else(ContainerLog::new));
            log.advance(status, container, watch, &mut closed);
        }
        for (key, mut log) in earlier {
            closed.extend(log.open.take());
            // A container that restarts gets no new allowance.
            if !log.allowance.is_full(status.at) {
                self.0.insert(key, log);
            }
        }
        closed
    }

    pub fn open(&self) -> impl Iterator<Item = &WatchRecord> {
        self.0.values().filter_map(|log| log.open.as_ref())
    }
}

impl ContainerLog {
    fn new() -> Self {
        let allowance = TokenBucket::new(BURST, BUSY_LIFE);
        Self { open: None, resizes: Vec::new(), allowance }
    }

    fn advance(&mut self, status: &Status, container: &ContainerStatus, watch: &Watch, closed: &mut Vec<WatchRecord>) {
        let now = status.at;
        let differs = |open: &WatchRecord| {
            let known = &open.watch;
            known.until != watch.from
                || (&known.cpus, known.threshold, &known.not_seen) != (&watch.cpus, watch.threshold, &watch.not_seen)
        };
        if let Some(open) = self.open.as_mut()
            && differs(open)
        {
            if open.watch.from == open.watch.until {
                // It vouches for no time, so it can go on as the new one.
                open.watch = Watch { seen: std::mem::take(&mut open.watch.seen), ..watch.clone() };
            } else if self.allowance.take(now) {
                closed.extend(self.open.take());
            } else {
                merge_conservatively(&mut open.watch, watch);
            }
        }
        let record = self.open.get_or_insert_with(|| {
            let first = Watch { seen: Disturbances::default(), ..watch.clone() };
            WatchRecord { subject: container.subject.clone(), opened: now, watch: first, ..WatchRecord::default() }
        });
        (record.judged, record.watch.until) = (now, watch.until);
        if !watch.seen.is_empty() {
            let seen = &mut record.watch.seen;
            watch.seen.stalls.iter().for_each(|stall| seen.add_stall(stall.clone()));
            seen.add_counts(&watch.seen);
            seen.trim();
        }
        let slowing = status.findings.iter().filter(|one| one.kind.hinders() && one.subject == container.subject);
        record.advisories.extend(slowing.map(|finding| (finding.kind, finding.message.clone())));
        if self.resizes != container.resizes {
            for resize in container.resizes.iter().filter(|resize| !self.resizes.contains(resize)) {
                record.resizes.retain(|known| !known.is_same(resize));
                record.resizes.push(resize.clone());
            }
            record.resizes.drain(..record.resizes.len().saturating_sub(container.resizes.len()));
            self.resizes.clone_from(&container.resizes);
        }

        let seen = &record.watch.seen;
        let is_urgent = seen.stalls.iter().any(|stall| !stall.ongoing) || !record.resizes.is_empty();
        let is_busy = is_urgent || !seen.stalls.is_empty() || record.has_many_interrupts();
        let life = if is_busy { BUSY_LIFE } else { QUIET_LIFE };
        if (is_urgent && self.allowance.take(now)) || (!is_urgent && between(record.opened, now) >= life) {
            closed.extend(self.open.take());
        }
    }
}

/// Makes a record that may not close yet claim no more than holds for both its earlier part and `later`.
fn merge_conservatively(known: &mut Watch, later: &Watch) {
    if known.until != later.from {
        known.from = later.from;
    }
    known.cpus |= &later.cpus;
    known.threshold = known.threshold.max(later.threshold);
    known.not_seen.extend(&later.not_seen);
}

impl WatchRecord {
    pub(super) fn has_many_interrupts(&self) -> bool {
        let sum = |counts: &mut dyn Iterator<Item = u64>| counts.fold(0, u64::saturating_add);
        let seen = &self.watch.seen;
        // A TLB shootdown is in both counts.
        let ipis = seen.senders.iter().filter(|sent| sent.kind != SentKind::Work);
        sum(&mut seen.interrupts.values().copied()).max(sum(&mut ipis.map(|sent| sent.count))) >= MANY_INTERRUPTS
    }
}
