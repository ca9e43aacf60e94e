//! The node's record of promises and incidents.
//!
//! The state task only queues records. A dedicated thread writes them, so a slow or full disk blocks nothing else.

mod files;
mod loss_note;
pub(crate) mod stalls;
mod writer;

use std::collections::VecDeque;
use std::path::Path;

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use agent_engine::journal::{History, Memory, Record, Recorder, Write};
use agent_engine::status::{Change, Status};
use agent_engine::time::{Duration, Timestamp, between};
use agent_engine::view::SourceState;

use self::files::{FILES, Files};
use self::loss_note::{Loss, LossNote, RUN_DIR};
pub use self::stalls::UnwrittenStalls;
use self::writer::WriterThread;
use crate::clock;
use crate::metrics::Metrics;
use cli_common::input::InputError;

/// How many records are queued while the disk cannot be written; beyond that the oldest are dropped.
const BACKLOG: usize = 2048;
const PULSE: Duration = Duration::from_millis(900);

/// How often a file that could not be read is tried again.
const RECHECK: Duration = Duration::from_secs(30);

/// Reads the journal in `state_dir`, even while an agent writes it. Times are corrected to the current wall clock.
pub fn read(state_dir: &Path) -> Result<History, InputError> {
    let (history, errors) = Files::new(state_dir).read();
    errors.into_iter().next().map_or_else(|| complete(history, state_dir), Err)
}

/// Corrects the history's times to the current wall clock, and adds the count of lost records that an agent left in
/// `/run` and the journal does not have yet.
fn complete(mut history: History, state_dir: &Path) -> Result<History, InputError> {
    history.follow(&clock::reading());
    if let Some(loss) = LossNote::of(Path::new(RUN_DIR), state_dir).read()? {
        history.add_loss(loss.at, loss.records);
    }
    Ok(history)
}

/// Reads the journal as [`read`] does, but leaves out older files that end before `since`.
pub(crate) fn read_since(state_dir: &Path, since: Timestamp) -> Result<History, InputError> {
    // Only the newest records say how the clock of the older ones was stepped since.
    for count in [1, FILES / 2] {
        let (history, errors) = Files::new(state_dir).read_newest(count);
        let history = complete(history, state_dir)?;
        if errors.is_empty() && history.reaches_back_to(since) {
            return Ok(history);
        }
    }
    read(state_dir)
}

pub struct Journal {
    shared: Arc<Backlog>,
    writer: WriterThread,
    pulsed: Timestamp,
    loss_note: LossNote,
}

/// The state shared with the writer thread. Never locked across I/O.
struct Backlog(Mutex<WriterState>);

struct WriterState {
    recorder: Recorder,
    /// Records are queued already serialized, since each line carries the clock as it was when the record was made.
    queue: VecDeque<String>,
    /// Records dropped since the last append. After a drop, the open spans and incidents must be written again.
    lost: usize,
    /// The part of `lost` that an earlier agent left in the loss note, which stays until the journal has the count.
    inherited: Option<Loss>,
    /// How the last write went.
    state: SourceState,
    /// A file that cannot be read, and when that was last tried.
    unread: Option<(InputError, Instant)>,
    metrics: Metrics,
}

impl Backlog {
    /// Locks the queue of records that await the writer thread.
    fn lock(&self) -> MutexGuard<'_, WriterState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl WriterState {
    fn new(recorder: Recorder, metrics: Metrics) -> Self {
        Self {
            recorder,
            queue: VecDeque::new(),
            lost: 0,
            inherited: None,
            state: SourceState::Up,
            unread: None,
            metrics,
        }
    }

    /// Queues records for the journal's writer thread.
    fn enqueue(&mut self, records: impl IntoIterator<Item = Record>) {
        let lines: Vec<_> = records.into_iter().map(|record| self.recorder.line(&record)).collect();
        self.enqueue_lines(lines);
    }

    /// Queues `lines`, dropping and counting the oldest beyond `BACKLOG`.
    fn enqueue_lines(&mut self, lines: impl IntoIterator<Item = String>) {
        self.queue.extend(lines);
        let excess = self.queue.len().saturating_sub(BACKLOG);
        self.lost += excess;
        self.queue.drain(..excess).for_each(|_| self.metrics.count_journal_failure());
    }

    /// Lines that repeat everything still open, for a new file or after dropped records.
    fn open_records(&self) -> Vec<String> {
        self.recorder.open_records().iter().map(|record| self.recorder.line(record)).collect()
    }

    /// The journal's health: down if the last write failed or a file cannot be read.
    fn state(&self) -> SourceState {
        match (&self.state, &self.unread) {
            (SourceState::Up, Some((error, _))) => {
                SourceState::Down(format!("{error}; its records are left out until it is mended or deleted").into())
            }
            (state, _) => state.clone(),
        }
    }
}

impl Journal {
    /// Loads earlier runs' records and starts the writer. Fails only if the thread cannot be spawned; file errors show
    /// in [`Self::state`].
    pub(crate) fn open(state_dir: &Path, metrics: Metrics) -> io::Result<(Self, Memory)> {
        Self::open_with(state_dir, LossNote::of(Path::new(RUN_DIR), state_dir), metrics)
    }

    /// Opens the journal as [`Self::open`] does, with a given file for the count of lost records.
    fn open_with(state_dir: &Path, loss_note: LossNote, metrics: Metrics) -> io::Result<(Self, Memory)> {
        let files = Files::new(state_dir);
        let (mut history, mut errors) = files.read();
        errors.retain(|error| !error.is_gone());
        for error in &errors {
            tracing::warn!("part of the journal is left out: {error}");
        }
        if let Some(step) = history.follow(&clock::reading()) {
            tracing::warn!("since the last run, the clock was {step}");
            clock::remember(step, history.last_record().unwrap_or(step.at));
        }
        let unread = errors.pop().map(|error| (error, Instant::now()));
        let noted =
            loss_note.read().inspect_err(|error| tracing::warn!("a count of lost records is left out: {error}"));
        let inherited = noted.ok().flatten();
        let lost = inherited.as_ref().map_or(0, |loss| loss.records);
        let pending = WriterState { lost, inherited, unread, ..WriterState::new(Recorder::resume(&history), metrics) };
        let shared = Arc::new(Backlog(Mutex::new(pending)));
        let (for_writer, note) = (Arc::clone(&shared), loss_note.clone());
        let writer = WriterThread::spawn("journal", move || write_out(&files, &for_writer, &note))?;
        Ok((Self { shared, writer, pulsed: Timestamp::default(), loss_note }, history.memory()))
    }

    /// Queues the records of one judgement, and wakes the writer if there are any or a heartbeat is due.
    pub(crate) fn record(&mut self, status: &Status, changes: &[Change]) {
        self.follow_clock();
        let mut pending = self.shared.lock();
        let records = pending.recorder.advance(status, changes);
        if !records.is_empty() || between(self.pulsed, status.at) >= PULSE {
            self.pulsed = status.at;
            pending.enqueue(records);
            self.writer.wake();
        }
    }

    /// Queues the record of one of the agent's cpuset writes.
    pub(crate) fn record_write(&self, write: &Write) {
        self.follow_clock();
        let mut pending = self.shared.lock();
        let record = pending.recorder.write(write);
        pending.enqueue([record]);
        self.writer.wake();
    }

    /// Gives the recorder the current clock reading, and logs any step.
    fn follow_clock(&self) {
        let step = self.shared.lock().recorder.set_clock(&clock::reading());
        if let Some(step) = step {
            tracing::warn!("the clock was {step}");
        }
    }

    /// The health of `Source::Journal`.
    pub(crate) fn state(&self) -> SourceState {
        self.writer.hung().unwrap_or_else(|| self.shared.lock().state())
    }

    /// Flushes the queue and stops the writer. Blocks for a few seconds at most.
    pub(crate) fn close(self) {
        let alive = self.shared.lock().recorder.alive();
        self.shared.lock().enqueue(alive);
        let is_finished = self.writer.finish();
        let pending = self.shared.lock();
        // The batch that a hung disk has not taken has at least the last heartbeat.
        let unwritten = pending.queue.len() + pending.lost + usize::from(!is_finished);
        if unwritten > 0 {
            let why = if let SourceState::Down(why) = &pending.state {
                why.raw()
            } else {
                "the disk did not take them in time"
            };
            tracing::warn!("the journal's last {unwritten} records are lost: {why}");
            if let Err(error) = self.loss_note.write(unwritten) {
                tracing::warn!("`report` will not count them: {RUN_DIR}: {error}");
            }
        }
    }
}

/// Appends the queued records to the journal and updates the heartbeat file. If the append fails, the records are
/// queued again.
fn write_out(files: &Files, shared: &Backlog, loss_note: &LossNote) {
    let (mut lines, queued, lost, alive, recheck) = {
        let mut pending = shared.lock();
        let mut lines = Vec::from(std::mem::take(&mut pending.queue));
        let queued = lines.len();
        // Only a heartbeat can carry the count, and there is none before the first judgement.
        let count = pending.recorder.alive_after_losing(pending.lost).filter(|_| pending.lost > 0);
        let lost = if count.is_some() { pending.lost } else { 0 };
        if let Some(count) = count {
            lines.extend(pending.open_records());
            lines.push(pending.recorder.line(&count));
        }
        let alive = pending.recorder.alive().map(|alive| pending.recorder.line(&alive));
        (lines, queued, lost, alive, pending.unread.as_ref().is_some_and(|(_, at)| at.elapsed() >= RECHECK))
    };
    let mut appended = Ok(());
    if !lines.is_empty() || files.is_missing() {
        appended = files.append(&lines, || shared.lock().open_records());
    }
    if appended.is_ok() {
        shared.lock().lost -= lost;
        let counted = shared.lock().inherited.take_if(|_| lost > 0);
        if let Some(Err(error)) = counted.map(|loss| loss_note.remove(&loss)) {
            tracing::warn!("`report` will count some lost records again: {error}");
        }
    } else {
        let mut pending = shared.lock();
        lines.truncate(queued);
        let later = std::mem::take(&mut pending.queue);
        pending.enqueue_lines(lines.into_iter().chain(later));
    }
    let state = match appended.and_then(|()| alive.map_or(Ok(()), |alive| files.write_pulse(&alive))) {
        Ok(()) => SourceState::Up,
        Err(error) => SourceState::Down(format!("{error}; the journal resumes when it can be written again").into()),
    };
    let unread = recheck.then(|| files.unreadable());
    let mut pending = shared.lock();
    pending.state = state;
    if let Some(unread) = unread {
        pending.unread = unread.map(|error| (error, Instant::now()));
    }
}

#[cfg(test)]
mod tests {
    use agent_engine::status::{Incident, IncidentId};

    use super::*;

    /// An incident that has just opened, and a status of the same time.
    fn opened() -> (Incident, Status) {
        let at = Timestamp::now();
        (Incident { id: IncidentId(7), opened: at, closed: None, findings: vec![] }, Status { at, ..Status::default() })
    }

    fn note_in(dir: &tempfile::TempDir) -> LossNote {
        LossNote::of(dir.path(), dir.path())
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
        let queue = [Record::Incident(incident.clone()).line()].into();
        let shared =
            Backlog(Mutex::new(WriterState { queue, ..WriterState::new(Recorder::default(), Metrics::default()) }));

        write_out(&files, &shared, &note_in(&dir));
        assert!(
            matches!(&shared.lock().state, SourceState::Down(why) if why.raw().contains("journal.jsonl: No space"))
        );

        std::fs::remove_file(&path).unwrap();
        write_out(&files, &shared, &note_in(&dir));
        assert_eq!(shared.lock().state, SourceState::Up);
        assert_eq!(read(dir.path()).unwrap().memory().open_incidents, [incident]);
    }

    #[test]
    fn records_that_were_dropped_are_counted_in_the_journal() {
        for dropped in [3, 0] {
            let dir = tempfile::tempdir().unwrap();
            let (incident, status) = opened();
            let mut pending = WriterState::new(Recorder::default(), Metrics::default());
            pending.recorder.advance(&status, &[]);
            pending.enqueue(vec![Record::Incident(incident); BACKLOG + dropped]);
            let shared = Backlog(Mutex::new(pending));
            (0..2).for_each(|_| write_out(&Files::new(dir.path()), &shared, &note_in(&dir)));
            assert_eq!(read(dir.path()).unwrap().lost_records(Timestamp::MIN), dropped);
        }
    }

    #[test]
    fn records_that_are_lost_at_a_stop_are_counted_by_the_next_agent() {
        let (dir, run) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (path, (incident, status)) = (dir.path().join("journal.jsonl"), opened());
        let run_once = |changes: &[Change]| {
            let note = LossNote::of(run.path(), dir.path());
            let mut journal = Journal::open_with(dir.path(), note, Metrics::default()).unwrap().0;
            journal.record(&status, changes);
            journal.close();
        };
        std::fs::create_dir(&path).unwrap();
        run_once(&[Change::IncidentOpened(incident)]);
        std::fs::remove_dir(&path).unwrap();
        run_once(&[]);
        assert!(read(dir.path()).unwrap().lost_records(Timestamp::MIN) >= 2);
        assert_eq!(LossNote::of(run.path(), dir.path()).read().unwrap(), None);
    }

    #[test]
    fn a_count_of_lost_records_is_kept_until_the_first_judgement_lets_it_be_written() {
        let dir = tempfile::tempdir().unwrap();
        let (files, note) = (Files::new(dir.path()), note_in(&dir));
        note.write(3).unwrap();
        let shared = Backlog(Mutex::new(WriterState {
            lost: 3,
            inherited: note.read().unwrap(),
            ..WriterState::new(Recorder::default(), Metrics::default())
        }));
        write_out(&files, &shared, &note);
        assert!(note.read().unwrap().is_some());

        shared.lock().recorder.advance(&opened().1, &[]);
        write_out(&files, &shared, &note);
        assert_eq!((read(dir.path()).unwrap().lost_records(Timestamp::MIN), note.read().unwrap()), (3, None));
    }

    #[test]
    fn a_file_that_cannot_be_read_takes_the_source_down_until_it_goes() {
        let dir = tempfile::tempdir().unwrap();
        let old = dir.path().join("journal.1.jsonl");
        std::fs::create_dir(&old).unwrap();
        let (journal, _) = Journal::open(dir.path(), Metrics::default()).unwrap();
        write_out(&Files::new(dir.path()), &journal.shared, &note_in(&dir));
        assert!(matches!(journal.state(), SourceState::Down(why) if why.raw().contains("journal.1.jsonl")));

        std::fs::remove_dir(&old).unwrap();
        journal.shared.lock().unread.as_mut().unwrap().1 -= RECHECK;
        write_out(&Files::new(dir.path()), &journal.shared, &note_in(&dir));
        assert_eq!(journal.state(), SourceState::Up);
    }

    #[test]
    fn a_directory_with_no_journal_is_named() {
        let dir = tempfile::tempdir().unwrap();
        assert_eq!(read(dir.path()).unwrap_err().path, dir.path().join("journal.jsonl"));
    }
}
