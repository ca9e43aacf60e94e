//! The record of stalls and resizes. It has its own files and its own thread, so that it costs the incidents nothing.

mod files;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use std::{io, thread};

use agent_engine::ids::{Namespace, PodName};
use agent_engine::stalls::{Period, PodHash, WatchLog, WatchRecord, WatchRecords};
use agent_engine::status::Status;
use agent_engine::text::Text;
use agent_engine::time::Duration;
use agent_engine::view::SourceState;

use self::files::StallFiles;
use super::{FLUSH_LIMIT, WRITE_LIMIT, hung_disk};
use crate::clock;
use crate::input::InputError;
use crate::metrics::Metrics;

/// Records kept in memory while the disk takes none; then later ones are dropped, and their time is not watched.
const BACKLOG: usize = 1024;
const RETRY: Duration = Duration::from_secs(10);

/// The records of one pod or of all, on the clock as it is now. Ask the agent for `unwritten` first, so that none
/// falls between the two.
pub(crate) fn read(
    state_dir: &Path,
    pod: Option<&(Namespace, PodName)>,
    period: Period,
    unwritten: Vec<WatchRecord>,
) -> Result<WatchRecords, InputError> {
    let (pod, clock) = (pod.map(|(namespace, pod)| PodHash::of(namespace, pod)), clock::reading());
    let mut records = StallFiles::new(state_dir).read(pod, period, &clock)?;
    records.extend(unwritten);
    records.settle(&clock);
    Ok(records)
}

/// The records that are not on the disk yet. Clones share them, and they are never locked across I/O.
#[derive(Clone, Default)]
pub(crate) struct UnwrittenStalls(Arc<Mutex<Pending>>);

#[derive(Default)]
struct Pending {
    log: WatchLog,
    closed: Vec<WatchRecord>,
    failure: Option<Text>,
    writing_since: Option<Instant>,
}

impl UnwrittenStalls {
    fn lock(&self) -> MutexGuard<'_, Pending> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn records(&self) -> Vec<WatchRecord> {
        let (clock, pending) = (clock::reading(), self.lock());
        pending.closed.iter().cloned().chain(pending.log.open().map(|open| open.clone().dated(&clock))).collect()
    }

    fn write_out(&self, files: &StallFiles) {
        let mut by_pod = BTreeMap::<PodHash, Vec<String>>::new();
        let closed = {
            let mut pending = self.lock();
            pending.writing_since = Some(Instant::now());
            pending.closed.clone()
        };
        for record in &closed {
            by_pod.entry(PodHash::of(&record.subject.namespace, &record.subject.pod)).or_default().push(record.line());
        }
        // A record that is written twice is read once.
        let written = by_pod.iter().try_for_each(|(&pod, lines)| files.append(pod, lines));
        if written.is_ok() {
            self.lock().closed.drain(..closed.len());
        }
        let failure = written.and(files.prune()).err().map(|error| error.to_string().into());
        let mut pending = self.lock();
        (pending.failure, pending.writing_since) = (failure, None);
    }
}

pub(crate) struct StallJournal {
    unwritten: UnwrittenStalls,
    metrics: Metrics,
    wake: SyncSender<()>,
    /// Disconnects when the writer has finished.
    finished: Receiver<()>,
}

impl StallJournal {
    pub(crate) fn open(state_dir: &Path, unwritten: UnwrittenStalls, metrics: Metrics) -> io::Result<Self> {
        let ((wake, woken), (running, finished)) = (mpsc::sync_channel(1), mpsc::channel());
        let (files, shared) = (StallFiles::new(state_dir), unwritten.clone());
        thread::Builder::new().name("stalls".into()).spawn(move || {
            while woken.recv_timeout(RETRY) != Err(RecvTimeoutError::Disconnected) {
                if !shared.lock().closed.is_empty() {
                    shared.write_out(&files);
                }
            }
            drop(running);
        })?;
        Ok(Self { unwritten, metrics, wake, finished })
    }

    pub(crate) fn record(&self, status: &Status) {
        let mut pending = self.unwritten.lock();
        let closed = pending.log.advance(status);
        if closed.is_empty() {
            return;
        }
        let (clock, room) = (clock::reading(), BACKLOG.saturating_sub(pending.closed.len()));
        (room..closed.len()).for_each(|_| self.metrics.count_journal_failure());
        pending.closed.extend(closed.into_iter().take(room).map(|record| record.dated(&clock)));
        // A full channel means that the writer will look anyway.
        let _ = self.wake.try_send(());
    }

    pub(crate) fn state(&self) -> SourceState {
        let pending = self.unwritten.lock();
        let has_hung = pending.writing_since.is_some_and(|since| since.elapsed() > WRITE_LIMIT);
        if has_hung { hung_disk() } else { pending.failure.clone().map_or(SourceState::Up, SourceState::Down) }
    }

    /// Writes what is open. Blocks, for a few seconds at most.
    pub(crate) fn close(self) {
        self.record(&Status::default());
        drop(self.wake);
        let _ = self.finished.recv_timeout(FLUSH_LIMIT);
        let left = self.unwritten.lock().closed.len();
        if left > 0 {
            tracing::warn!("the disk did not take the last {left} records of stalls");
        }
    }
}
