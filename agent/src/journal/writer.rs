//! The thread that writes one journal, so that a slow or full disk holds up nothing else.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use agent_engine::view::SourceState;

/// How long shutdown waits for a disk that hangs.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);
/// A write that takes longer than this has hung.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// How often the writer runs when nothing wakes it, to retry what the disk refused and to save what is open.
const RETRY_PERIOD: Duration = Duration::from_secs(5);

pub(super) struct WriterThread {
    wake: SyncSender<()>,
    /// Disconnects when the thread has ended.
    finished: Receiver<()>,
    /// When the write in progress began.
    writing_since: Arc<Mutex<Option<Instant>>>,
}

impl WriterThread {
    /// Starts a thread that calls `write` each time that it is woken, and otherwise every `RETRY_PERIOD`.
    pub(super) fn spawn(name: &str, mut write: impl FnMut() + Send + 'static) -> io::Result<Self> {
        let (wake, woken) = mpsc::sync_channel(1);
        let (running, finished) = mpsc::channel();
        let writing_since = Arc::new(Mutex::new(None));
        let shared = Arc::clone(&writing_since);
        thread::Builder::new().name(name.into()).spawn(move || {
            let mark = |since| *shared.lock().unwrap_or_else(PoisonError::into_inner) = since;
            while woken.recv_timeout(RETRY_PERIOD) != Err(RecvTimeoutError::Disconnected) {
                mark(Some(Instant::now()));
                write();
                mark(None);
            }
            drop(running);
        })?;
        Ok(Self { wake, finished, writing_since })
    }

    /// Wakes the writer thread.
    pub(super) fn wake(&self) {
        // A full channel means that the thread will run anyway.
        let _ = self.wake.try_send(());
    }

    /// The journal's state as a source, if the write in progress has hung.
    pub(super) fn hung(&self) -> Option<SourceState> {
        let since = (*self.writing_since.lock().unwrap_or_else(PoisonError::into_inner))?;
        let reason = || format!("the disk has not taken a write for over {} s", WRITE_TIMEOUT.as_secs());
        (since.elapsed() > WRITE_TIMEOUT).then(|| SourceState::Down(reason().into()))
    }

    /// Runs the writer once more and ends the thread. Returns false if that timed out.
    pub(super) fn finish(self) -> bool {
        self.wake();
        drop(self.wake);
        self.finished.recv_timeout(FLUSH_TIMEOUT) != Err(RecvTimeoutError::Timeout)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_does_not_return_is_a_source_that_is_down() {
        let writer = WriterThread::spawn("test", || {}).unwrap();
        assert_eq!(writer.hung(), None);
        *writer.writing_since.lock().unwrap() = Instant::now().checked_sub(2 * WRITE_TIMEOUT);
        assert!(matches!(writer.hung(), Some(SourceState::Down(_))));
        assert!(writer.finish());
    }
}
