//! The files of stalls: `stalls/HASH.N.jsonl`, a series for each pod, so that no pod pushes out another's first.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use agent_engine::journal::ClockReading;
use agent_engine::stalls::{Period, PodHash, WatchRecord, WatchRecords};
use agent_engine::time::{Duration, Timestamp, between};

use crate::journal::files::append_synced;
use crate::sources::optional;
use cli_common::input::{InputError, SizeLimit, read_bytes};

const DIR: &str = "stalls";
/// The records that were open a few seconds ago, so that a killed agent loses no more than that.
const CHECKPOINT: &str = "open.jsonl";
/// A file can pass its size by one batch of records.
const READ_LIMIT: SizeLimit = SizeLimit::mib(32);
/// Over a longer period, one pod's records too are read as totals.
const DETAILED_PERIOD: Duration = Duration::from_hours(6);
/// What even the smallest file takes on the disk.
const BLOCK: u64 = 4096;

pub(super) struct StallFiles {
    dir: PathBuf,
    file_size: SizeLimit,
    files_per_pod: usize,
    total: SizeLimit,
}

struct Entry {
    pod: PodHash,
    number: u64,
    path: PathBuf,
    size: u64,
    modified: SystemTime,
}

impl StallFiles {
    /// The stall journal's files in this state directory.
    pub(super) fn new(state_dir: &Path) -> Self {
        Self { dir: state_dir.join(DIR), file_size: SizeLimit::kib(512), files_per_pod: 64, total: SizeLimit::mib(256) }
    }

    /// Reads the stall records of one pod or of all, skipping the files that can have nothing from `period`. For all
    /// pods, or a period over `DETAILED_PERIOD`, the records well inside it keep only their totals.
    pub(super) fn read(
        &self,
        pod: Option<PodHash>,
        period: Period,
        clock: &ClockReading,
    ) -> Result<WatchRecords, InputError> {
        // Before the files, to which a record moves from here.
        let checkpoint = self.checkpoint()?;
        let mut entries = self.entries(pod)?;
        entries.retain(|entry| entry.modified >= SystemTime::UNIX_EPOCH + between(Timestamp::UNIX_EPOCH, period.from));
        entries.sort_by_key(|entry| (entry.modified, entry.number));
        let (mut records, mut ended) = (WatchRecords::default(), BTreeMap::new());
        for entry in entries {
            if ended.get(&entry.pod).is_none_or(|&number| entry.number < number) {
                let known = records.iter().count();
                records.read(&optional(read_bytes(&entry.path, READ_LIMIT))?.unwrap_or_default());
                if records.has_passed(known, period.to, clock) {
                    ended.insert(entry.pod, entry.number);
                }
                if pod.is_none() || period.length() > DETAILED_PERIOD {
                    records.keep_totals(known, period);
                }
            }
        }
        records.extend(checkpoint.into_iter().filter(|record| pod.is_none_or(|pod| pod == record.pod_hash())));
        Ok(records)
    }

    /// Reads the open stall records as they were last saved. That file is not synced, so a crash of the node can leave
    /// it empty or torn; its time is then unwatched.
    pub(super) fn checkpoint(&self) -> Result<Vec<WatchRecord>, InputError> {
        let mut records = WatchRecords::default();
        records.read(&optional(read_bytes(&self.dir.join(CHECKPOINT), READ_LIMIT))?.unwrap_or_default());
        Ok(records.iter().cloned().collect())
    }

    /// Saves the stall records that are still open, so that killing the agent loses little.
    pub(super) fn write_checkpoint(&self, open: &[WatchRecord]) -> Result<(), InputError> {
        let (path, new) = (self.dir.join(CHECKPOINT), self.dir.join("open.new"));
        if open.is_empty() {
            return optional(fs::remove_file(&path).map_err(|error| InputError::io(&path, error))).map(drop);
        }
        let write = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
            let mut file = fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&new)?;
            file.write_all(open.iter().map(WatchRecord::line).collect::<String>().as_bytes())?;
            fs::rename(&new, &path)
        };
        write().map_err(|error| InputError::io(&path, error))
    }

    /// Appends lines to a pod's newest file of stall records, starting another when it is full.
    pub(super) fn append(&self, pod: PodHash, lines: &[String]) -> Result<(), InputError> {
        let last = self.entries(Some(pod))?.into_iter().max_by_key(|entry| entry.number);
        let number = last.map_or(0, |last| last.number.saturating_add((last.size >= self.file_size.0).into()));
        append_synced(&self.dir.join(format!("{:08x}.{number}.jsonl", pod.0)), lines, Vec::new)
    }

    /// Deletes a pod's oldest files beyond its share, and then the node's oldest beyond the total.
    pub(super) fn prune(&self) -> Result<(), InputError> {
        let mut entries = self.entries(None)?;
        entries.sort_by_key(|entry| std::cmp::Reverse((entry.pod, entry.number)));
        let mut kept: Vec<&Entry> = Vec::new();
        let mut excess: Vec<&Entry> = Vec::new();
        for series in entries.chunk_by(|one, next| one.pod == next.pod) {
            let (newer, older) = series.split_at(self.files_per_pod.min(series.len()));
            kept.extend(newer);
            excess.extend(older);
        }
        kept.sort_by_key(|entry| std::cmp::Reverse(entry.modified));
        let mut size = 0;
        excess.extend(kept.into_iter().skip_while(|entry| {
            size += entry.size.max(BLOCK);
            size <= self.total.0
        }));
        excess
            .iter()
            .try_for_each(|entry| fs::remove_file(&entry.path).map_err(|error| InputError::io(&entry.path, error)))
    }

    /// Lists the stall journal's files, of one pod or of all.
    fn entries(&self, wanted: Option<PodHash>) -> Result<Vec<Entry>, InputError> {
        let listed = fs::read_dir(&self.dir).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let mut entries = Vec::new();
        for file in optional(listed.map_err(|error| InputError::io(&self.dir, error)))?.unwrap_or_default() {
            let named = file.file_name().to_str().and_then(parse_name);
            let Some((pod, number)) = named.filter(|(pod, _)| wanted.is_none_or(|wanted| wanted == *pod)) else {
                continue;
            };
            let path = file.path();
            let details = file.metadata().and_then(|details| Ok((details.len(), details.modified()?)));
            if let Some((size, modified)) = optional(details.map_err(|error| InputError::io(&path, error)))? {
                entries.push(Entry { pod, number, path, size, modified });
            }
        }
        Ok(entries)
    }
}

/// Parses a stall journal file's name into its pod's hash and its number.
fn parse_name(name: &str) -> Option<(PodHash, u64)> {
    let (pod, number) = name.strip_suffix(".jsonl")?.split_once('.')?;
    Some((PodHash(u32::from_str_radix(pod, 16).ok()?), number.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use agent_engine::stalls::Stall;

    use super::*;

    #[test]
    fn a_noisy_pod_pushes_out_its_own_records_and_the_total_is_bounded() {
        let dir = tempfile::tempdir().unwrap();
        let files = StallFiles {
            file_size: SizeLimit(1),
            files_per_pod: 3,
            total: SizeLimit(5 * BLOCK),
            ..StallFiles::new(dir.path())
        };
        let write =
            |pod| files.append(PodHash(pod), &[WatchRecord::default().line()]).and_then(|()| files.prune()).unwrap();
        let count = |pod: Option<u32>| {
            files.read(pod.map(PodHash), Period::default(), &ClockReading::default()).unwrap().iter().count()
        };
        [1].into_iter().chain([2; 20]).for_each(write);
        assert_eq!((count(Some(1)), count(Some(2))), (1, 3));
        (3..20).for_each(write);
        assert_eq!(count(None), 5);
    }

    #[test]
    fn an_open_record_is_read_from_the_checkpoint_until_none_is_open() {
        let dir = tempfile::tempdir().unwrap();
        let (files, open) = (StallFiles::new(dir.path()), WatchRecord::default());
        let count = |pod| files.read(Some(pod), Period::default(), &ClockReading::default()).unwrap().iter().count();
        files.write_checkpoint(std::slice::from_ref(&open)).unwrap();
        assert_eq!((count(open.pod_hash()), count(PodHash(1))), (1, 0));
        files.write_checkpoint(&[]).unwrap();
        assert_eq!(count(open.pod_hash()), 0);
    }

    #[test]
    fn later_files_are_read_only_while_they_can_tell_of_the_period() {
        let hour = |hour: i64| Timestamp::from_second(3600 * hour).unwrap();
        let clock = ClockReading { boot: "now".into(), ..ClockReading::default() };
        let files_read = |stalled_until, written_by: &ClockReading| {
            let dir = tempfile::tempdir().unwrap();
            let files = StallFiles { file_size: SizeLimit(1), ..StallFiles::new(dir.path()) };
            for number in 1..=9 {
                let (mut record, mut stall) = (WatchRecord::default(), Stall::default());
                (record.opened, stall.at, stall.ongoing) = (hour(number), hour(1), true);
                record.watch.seen.stalls.extend((number < stalled_until).then_some(stall));
                files.append(PodHash(1), &[record.dated(written_by).line()]).unwrap();
            }
            files.read(None, Period { from: hour(0), to: hour(2) }, &clock).unwrap().iter().count()
        };
        assert_eq!((files_read(0, &clock), files_read(6, &clock)), (3, 6));
        assert_eq!(files_read(0, &ClockReading { booted: hour(2), ..clock.clone() }), 5, "the clock was stepped back");
        assert_eq!(files_read(0, &ClockReading::default()), 9, "an earlier boot's steps are in its last record");
    }
}
