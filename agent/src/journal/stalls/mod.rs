//! The record of stalls and resizes. It has its own files and its own thread, so that it costs the incidents nothing.

mod files;

use std::collections::BTreeMap;
use std::path::Path;

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use agent_engine::ids::PodRef;
use agent_engine::stalls::{Period, PodHash, WatchLog, WatchRecord, WatchRecords};
use agent_engine::status::Status;
use agent_engine::text::Text;

use agent_engine::view::SourceState;

use self::files::StallFiles;
use super::writer::WriterThread;
use crate::clock;
use crate::metrics::Metrics;
use cli_common::input::InputError;

/// Records kept in memory while the disk takes none; then later ones are dropped, and their time is not watched.
const BACKLOG: usize = 1024;

/// Reads the stall records of one pod or of all, with their times on the current wall clock. `unwritten` has those
/// still in the agent's memory; fetch it before this call, so that a record written meanwhile is not missed.
pub(crate) fn read(
    state_dir: &Path,
    pod: Option<&PodRef>,
    period: Period,
    unwritten: Vec<WatchRecord>,
) -> Result<WatchRecords, InputError> {
    let (pod, clock) = (pod.map(|pod| PodHash::of(&pod.namespace, &pod.name)), clock::reading());
    let mut records = StallFiles::new(state_dir).read(pod, period, &clock)?;
    records.extend(unwritten);
    records.settle(&clock);
    Ok(records)
}

/// The records that are not on the disk yet. Clones share them, and they are never locked across I/O.
#[derive(Clone, Default)]
pub struct UnwrittenStalls(Arc<Mutex<Pending>>);

#[derive(Default)]
struct Pending {
    log: WatchLog,
    closed: Vec<WatchRecord>,
    failure: Option<Text>,
}

impl UnwrittenStalls {
    /// Locks the stall records that are not on disk yet.
    fn lock(&self) -> MutexGuard<'_, Pending> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Copies the stall records that are not on disk yet, open ones included.
    pub(crate) fn records(&self) -> Vec<WatchRecord> {
        let (clock, pending) = (clock::reading(), self.lock());
        pending.closed.iter().cloned().chain(pending.log.open().map(|open| open.dated(&clock))).collect()
    }

    /// Queues the stall records that a killed agent left open, before their file is written again.
    fn recover(&self, files: &StallFiles) -> Result<(), InputError> {
        let left_open = files.checkpoint()?;
        self.lock().closed.splice(..0, left_open);
        Ok(())
    }

    /// Appends the closed stall records to their files, and deletes the files beyond the limits. Returns the records
    /// that were still open when the closed ones were copied.
    fn write_closed(&self, files: &StallFiles) -> Result<Vec<WatchRecord>, InputError> {
        let mut by_pod = BTreeMap::<PodHash, Vec<String>>::new();
        let (clock, pending) = (clock::reading(), self.lock());
        let (closed, open): (_, Vec<_>) =
            (pending.closed.clone(), pending.log.open().map(|open| open.dated(&clock)).collect());
        drop(pending);
        for record in &closed {
            by_pod.entry(record.pod_hash()).or_default().push(record.line());
        }
        // A record that is written twice is read once.
        let written = by_pod.iter().try_for_each(|(&pod, lines)| files.append(pod, lines));
        if written.is_ok() {
            self.lock().closed.drain(..closed.len());
        }
        let pruned = if closed.is_empty() { Ok(()) } else { files.prune() };
        written.and(pruned).map(|()| open)
    }
}

pub(crate) struct StallJournal {
    unwritten: UnwrittenStalls,
    metrics: Metrics,
    writer: WriterThread,
}

impl StallJournal {
    /// Starts the thread that writes the stall journal.
    pub(crate) fn open(state_dir: &Path, unwritten: UnwrittenStalls, metrics: Metrics) -> io::Result<Self> {
        let (files, shared) = (StallFiles::new(state_dir), unwritten.clone());
        let mut is_recovered = false;
        let writer = WriterThread::spawn("stalls", move || {
            let recovered = if is_recovered { Ok(()) } else { shared.recover(&files) };
            is_recovered = recovered.is_ok();
            // Until the last agent's checkpoint has been read, it is not written over.
            let written =
                shared.write_closed(&files).and_then(|open| recovered.and_then(|()| files.write_checkpoint(&open)));
            shared.lock().failure = written.err().map(|error| error.to_string().into());
        })?;
        Ok(Self { unwritten, metrics, writer })
    }

    /// Adds a judgement's stalls to the journal, and wakes its writer if a record has closed.
    pub(crate) fn record(&self, status: &Status) {
        let mut pending = self.unwritten.lock();
        let closed = pending.log.advance(status);
        if closed.is_empty() {
            return;
        }
        let (clock, room) = (clock::reading(), BACKLOG.saturating_sub(pending.closed.len()));
        (room..closed.len()).for_each(|_| self.metrics.count_journal_failure());
        pending.closed.extend(closed.into_iter().take(room).map(|record| record.dated(&clock)));
        self.writer.wake();
    }

    /// The stall journal's health: down if the last write failed or has hung.
    pub(crate) fn state(&self) -> SourceState {
        self.writer
            .hung()
            .unwrap_or_else(|| self.unwritten.lock().failure.clone().map_or(SourceState::Up, SourceState::Down))
    }

    /// Writes the open stall records and stops the writer. Blocks, for a few seconds at most.
    pub(crate) fn close(self) {
        self.record(&Status::default());
        self.writer.finish();
        let left = self.unwritten.lock().closed.len();
        if left > 0 {
            tracing::warn!("the disk did not take the last {left} records of stalls");
        }
    }
}
