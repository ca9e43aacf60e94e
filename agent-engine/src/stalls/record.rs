//! One container's watch as it is stored, and reading such lines back.
//!
//! The time that was watched and the stalls in it are one line. So a line that is lost leaves time unwatched, and never
//! clean.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::ledger::Ledger;
use super::report::Period;
use crate::ids::{ContainerId, Namespace, PodName};
use crate::journal::ClockReading;
use crate::model::{FindingKind, Migration, Subject, Watch};
use crate::sealed::{self, SealError};
use crate::status::Resize;
use crate::text::Text;
use crate::time::{Duration, Shift, Timestamp, after};

/// Version 1 has no ledger: its counts are in `watch` and `advisories`, for the whole record.
const VERSION: u32 = 2;
/// How long a record stays open while nothing happens.
pub(super) const QUIET_LIFE: Duration = Duration::from_mins(5);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WatchRecord {
    pub subject: Subject,
    /// Tells one run of the container from the next, so that the time between them is no gap in the watch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container_id: Option<ContainerId>,
    /// When the record was begun, which tells it from the container's others.
    pub opened: Timestamp,
    /// The last judgement in it.
    pub judged: Timestamp,
    pub watch: Watch,
    #[serde(skip_serializing_if = "Ledger::is_empty")]
    pub ledger: Ledger,
    /// In a storm, only a sample.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub migrations: Vec<Migration>,
    /// Only in version 1.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub advisories: BTreeMap<FindingKind, Text>,
    /// Those that got further in this time.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub resizes: Vec<Resize>,
    /// The boot's ID and its time by the clock that these times are on, by which steps of that clock are measured.
    pub boot: Text,
    pub booted: Timestamp,
}

/// What the files of a pod's records are named by. Its own name can be too long for that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodHash(pub u32);

impl PodHash {
    /// Hashes a pod's namespace and name, to name its files of stall records.
    pub fn of(namespace: &Namespace, pod: &PodName) -> Self {
        Self(sealed::checksum(format!("{}/{}", namespace.raw(), pod.raw()).as_bytes()))
    }
}

impl WatchRecord {
    /// Converts the record's times from the judge's steady clock to the wall clock.
    pub fn dated(mut self, clock: &ClockReading) -> Self {
        self.shift(clock.to_wall);
        Self { boot: clock.boot.clone(), booted: clock.booted, ..self }
    }

    /// The hash that names the files of this record's pod.
    pub fn pod_hash(&self) -> PodHash {
        PodHash::of(&self.subject.namespace, &self.subject.pod)
    }

    /// Encodes the record as a checksummed line of the stall journal.
    pub fn line(&self) -> String {
        sealed::seal(VERSION, self)
    }

    /// Converts one of the record's times to the wall clock as it is set now, in the same boot.
    fn by_clock(&self, time: Timestamp, now: &ClockReading) -> Timestamp {
        Shift::between(self.booted, now.booted).apply(time)
    }

    /// Moves all of the record's times by `by`.
    fn shift(&mut self, by: Shift) {
        (self.opened, self.judged) = (by.apply(self.opened), by.apply(self.judged));
        self.watch.retime(&|time| by.apply(time));
        self.migrations.iter_mut().for_each(|migration| migration.at = by.apply(migration.at));
        let stages = self.resizes.iter_mut().flat_map(|resize| &mut resize.stages);
        stages.for_each(|reached| reached.at = by.apply(reached.at));
    }
}

/// Records in the order in which they were written.
#[derive(Clone, Debug, Default)]
pub struct WatchRecords {
    records: Vec<WatchRecord>,
    /// Damaged, or from a newer pinwarden.
    pub(super) skipped: usize,
}

impl WatchRecords {
    /// Decodes the lines of one stall journal file, and counts those that are damaged or too new.
    pub fn read(&mut self, bytes: &[u8]) {
        for line in bytes.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty()) {
            match sealed::unseal(VERSION, line) {
                Ok(record) => self.records.push(record),
                Err(SealError::Newer(_) | SealError::Checksum | SealError::Shape(_)) => self.skipped += 1,
            }
        }
    }

    /// Keeps only the totals of the records after the first `known` that lie well inside `period`. That bounds the memory
    /// of a reader that wants a day of every pod.
    pub fn keep_totals(&mut self, known: usize, period: Period) {
        let is_inside = |record: &&mut WatchRecord| {
            after(period.from, QUIET_LIFE) < record.opened && after(record.judged, QUIET_LIFE) < period.to
        };
        self.records.iter_mut().skip(known).filter(is_inside).for_each(|record| record.ledger.merge_rows());
    }

    /// Whether a reader can stop: the records after the first `known`, which are one pod's, show that its later ones
    /// have nothing from before `end`.
    pub fn has_passed(&self, known: usize, end: Timestamp, now: &ClockReading) -> bool {
        let latest: BTreeMap<_, _> = self.records.iter().skip(known).map(|record| (&record.subject, record)).collect();
        let is_over = |record: &&WatchRecord| {
            let mut stalls = record.watch.seen.stalls.iter();
            record.boot == now.boot && !stalls.any(|stall| stall.ongoing && record.by_clock(stall.at, now) <= end)
        };
        // Another of its containers can have a record open for this long, and so can have a stall yet to tell of.
        let is_later = |record: &WatchRecord| record.by_clock(record.opened, now) > after(end, 2 * QUIET_LIFE);
        latest.values().all(is_over) && latest.values().any(|record| is_later(record))
    }

    /// Adds the records that the running agent has not written to disk yet.
    pub fn extend(&mut self, unwritten: impl IntoIterator<Item = WatchRecord>) {
        self.records.extend(unwritten);
    }

    /// Finishes reading: puts the times of each boot on its clock as that was last set, and keeps the latest state of
    /// each record.
    pub fn settle(&mut self, now: &ClockReading) {
        let mut booted: BTreeMap<Text, Timestamp> =
            self.records.iter().map(|record| (record.boot.clone(), record.booted)).collect();
        booted.insert(now.boot.clone(), now.booted);
        let mut latest = BTreeMap::new();
        for mut record in std::mem::take(&mut self.records) {
            let identity = (record.subject.clone(), record.boot.clone(), record.opened.duration_since(record.booted));
            let step = Shift::between(record.booted, booted[&record.boot]);
            if step.is_step() {
                record.shift(step);
                record.booted = step.apply(record.booted);
            }
            if latest.get(&identity).is_none_or(|known: &WatchRecord| known.judged <= record.judged) {
                latest.insert(identity, record);
            }
        }
        self.records = latest.into_values().collect();
        self.records.sort_by_key(|record| record.opened);
    }

    pub fn iter(&self) -> impl Iterator<Item = &WatchRecord> {
        self.records.iter()
    }
}
