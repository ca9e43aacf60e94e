//! A probe's attachment to its hook, which is made and closed in the [`background`].

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Instant;

use crate::background;

pub(super) const STILL_ATTACHING: &str = "attaching has not returned yet, and can wait for a real-time task to yield";

/// Detaches the probe when dropped.
pub(super) struct Link(Arc<OnceLock<io::Result<OwnedFd>>>);

impl Link {
    /// Starts to attach `program` by `attach`, and waits for that until `deadline` at most.
    pub(super) fn open(
        program: BorrowedFd,
        attach: impl FnOnce(OwnedFd) -> io::Result<OwnedFd> + Send + 'static,
        deadline: Instant,
    ) -> Self {
        let (program, outcome, (running, finished)) =
            (program.try_clone_to_owned(), Arc::new(OnceLock::new()), mpsc::channel::<()>());
        let shared = Arc::clone(&outcome);
        background::run(move || {
            shared.get_or_init(|| program.and_then(attach));
            drop(running);
        });
        // After a timeout there is no outcome yet.
        let _ = finished.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        Self(outcome)
    }

    /// The result of attaching the program; `None` while the kernel has not returned.
    pub(super) fn outcome(&self) -> Option<&io::Result<OwnedFd>> {
        self.0.get()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        background::close(std::mem::take(&mut self.0));
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn an_attach_that_hangs_holds_up_no_caller_and_is_undone_when_it_returns() {
        let ((mut reader, writer), (release, hang)) = (io::pipe().unwrap(), mpsc::channel::<()>());
        let link = Link::open(writer.as_fd(), move |program| Ok((hang.recv(), program).1), Instant::now());
        assert!(link.outcome().is_none());
        drop((link, writer, release));
        assert_eq!(reader.read(&mut [0]).unwrap(), 0);
    }
}
