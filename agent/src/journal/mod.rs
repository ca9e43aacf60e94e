//! The node's record of promises and incidents.
//!
//! The state task only queues records. A thread of the journal's own writes them, so a slow or full disk holds up
//! nothing else.

mod files;

use std::collections::VecDeque;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, thread};

use agent_engine::ledger::{History, Ledger, Memory, Record, Write};
use agent_engine::status::{Change, Status};
use agent_engine::time::{Duration, Timestamp, between};
use agent_engine::view::SourceState;

use self::files::Files;
use crate::input::InputError;
use crate::metrics::Metrics;

/// Records kept in memory while the disk takes none; then the oldest go.
const BACKLOG: usize = 2048;
const PULSE: Duration = Duration::from_millis(900);
/// How long shutdown waits for a disk that hangs.
const FLUSH_LIMIT: Duration = Duration::from_secs(3);

/// Reads the journal in `state_dir`, whether or not an agent is writing it.
pub fn read(state_dir: &Path) -> Result<History, InputError> {
    let (history, errors) = Files::new(state_dir).read();
    errors.into_iter().next().map_or(Ok(history), Err)
}

pub struct Journal {
    shared: Arc<Shared>,
    wake: SyncSender<()>,
    /// Disconnects when the writer has finished.
    finished: Receiver<()>,
    pulsed: Timestamp,
}

/// Never locked across I/O.
struct Shared(Mutex<Books>);

struct Books {
    ledger: Ledger,
    queue: VecDeque<Record>,
    /// Records were dropped, so what is open must be written again.
    overflowed: bool,
    state: SourceState,
    metrics: Metrics,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Books> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Books {
    fn new(ledger: Ledger, metrics: Metrics) -> Self {
        Self { ledger, queue: VecDeque::new(), overflowed: false, state: SourceState::Up, metrics }
    }

    fn enqueue(&mut self, records: impl IntoIterator<Item = Record>) {
        self.queue.extend(records);
        let excess = self.queue.len().saturating_sub(BACKLOG);
        self.overflowed |= excess > 0;
        self.queue.drain(..excess).for_each(|_| self.metrics.count_journal_failure());
    }
}

impl Journal {
    /// Reads what earlier runs left, and starts the writer. Trouble with the files shows in [`Self::state`]; this
    /// fails only if no thread can be made.
    pub fn open(state_dir: &Path, metrics: Metrics) -> io::Result<(Self, Memory)> {
        let files = Files::new(state_dir);
        let (history, errors) = files.read();
        for error in errors.iter().filter(|error| !error.is_gone()) {
            tracing::warn!("part of the journal is left out: {error}");
        }
        let ledger = Ledger::resume(&history);
        let books = Books::new(ledger, metrics);
        let shared = Arc::new(Shared(Mutex::new(books)));
        let (wake, woken) = mpsc::sync_channel(1);
        let (running, finished) = mpsc::channel();
        let for_writer = Arc::clone(&shared);
        thread::Builder::new().name("journal".into()).spawn(move || {
            for () in woken {
                write_out(&files, &for_writer);
            }
            drop(running);
        })?;
        Ok((Self { shared, wake, finished, pulsed: Timestamp::default() }, history.memory()))
    }

    pub fn record(&mut self, status: &Status, changes: &[Change]) {
        let mut books = self.shared.lock();
        let records = books.ledger.advance(status, changes);
        if !records.is_empty() || between(self.pulsed, status.at) >= PULSE {
            self.pulsed = status.at;
            books.enqueue(records);
            self.wake();
        }
    }

    pub fn record_write(&self, write: &Write) {
        self.shared.lock().enqueue([Record::Write(write.clone())]);
        self.wake();
    }

    /// For `Source::Journal`.
    pub fn state(&self) -> SourceState {
        self.shared.lock().state.clone()
    }

    /// Writes what is left. Blocks, for a few seconds at most.
    pub fn close(self) {
        let alive = self.shared.lock().ledger.alive();
        self.shared.lock().enqueue(alive);
        self.wake();
        drop(self.wake);
        if self.finished.recv_timeout(FLUSH_LIMIT) == Err(mpsc::RecvTimeoutError::Timeout) {
            tracing::warn!("the disk did not take the journal's last records in time");
        }
    }

    fn wake(&self) {
        // A full channel means that the writer will look anyway.
        let _ = self.wake.try_send(());
    }
}

fn write_out(files: &Files, shared: &Shared) {
    let (records, alive) = {
        let mut books = shared.lock();
        let mut records = Vec::from(std::mem::take(&mut books.queue));
        if std::mem::take(&mut books.overflowed) {
            records.extend(books.ledger.restate());
        }
        (records, books.ledger.alive())
    };
    let mut result = Ok(());
    if !records.is_empty() || files.is_missing() {
        result = files.append(&records, || shared.lock().ledger.restate());
    }
    if result.is_err() {
        let mut books = shared.lock();
        let later = std::mem::take(&mut books.queue);
        books.enqueue(records.into_iter().chain(later));
    }
    let state = match result.and_then(|()| alive.map_or(Ok(()), |alive| files.beat(&alive))) {
        Ok(()) => SourceState::Up,
        Err(error) => SourceState::Down(format!("{error}; the journal resumes when it can be written again").into()),
    };
    shared.lock().state = state;
}

#[cfg(test)]
mod tests {
    use agent_engine::status::{Incident, IncidentId};

    use super::*;

    fn opened() -> (Incident, Status) {
        let at = Timestamp::now();
        (Incident { id: IncidentId(7), opened: at, closed: None, findings: vec![] }, Status { at, ..Status::default() })
    }

    #[test]
    fn an_open_incident_is_handed_to_the_next_run() {
        let dir = tempfile::tempdir().unwrap();
        let (incident, status) = opened();
        let (mut journal, memory) = Journal::open(&dir.path().join("new"), Metrics::default()).unwrap();
        assert_eq!(memory, Memory::default());
        journal.record(&status, &[Change::IncidentOpened(incident.clone())]);
        journal.close();
        assert_eq!(Journal::open(&dir.path().join("new"), Metrics::default()).unwrap().1.open_incidents, [incident]);
    }

    #[test]
    fn a_journal_that_cannot_be_written_says_so_and_catches_up() {
        let dir = tempfile::tempdir().unwrap();
        let (files, path) = (Files::new(dir.path()), dir.path().join("journal.jsonl"));
        std::os::unix::fs::symlink("/dev/full", &path).unwrap();
        let (incident, _) = opened();
        let queue = [Record::Incident(incident.clone())].into();
        let shared = Shared(Mutex::new(Books { queue, ..Books::new(Ledger::default(), Metrics::default()) }));

        write_out(&files, &shared);
        assert!(
            matches!(&shared.lock().state, SourceState::Down(why) if why.raw().contains("journal.jsonl: No space"))
        );

        std::fs::remove_file(&path).unwrap();
        write_out(&files, &shared);
        assert_eq!(shared.lock().state, SourceState::Up);
        assert_eq!(read(dir.path()).unwrap().memory().open_incidents, [incident]);
    }

    #[test]
    fn a_directory_with_no_journal_is_named() {
        let dir = tempfile::tempdir().unwrap();
        assert_eq!(read(dir.path()).unwrap_err().path, dir.path().join("journal.jsonl"));
    }
}
