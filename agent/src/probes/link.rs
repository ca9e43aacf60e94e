//! A probe's attachment to its hook, which is made and closed in the [`background`].

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use crate::background;

pub(super) const STILL_ATTACHING: &str = "attaching has not returned yet, and can wait for a real-time task to yield";

/// How much longer attaches are waited for. Only waiting spends it, since the verifier can take longer on a starved node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct AttachBudget(pub Duration);

/// Detaches the probe when dropped.
pub(super) struct Link(Arc<OnceLock<io::Result<OwnedFd>>>);

impl Link {
    /// Starts to attach `program` by `attach`, and waits for that while `budget` lasts.
    pub(super) fn open(
        program: BorrowedFd,
        attach: impl FnOnce(OwnedFd) -> io::Result<OwnedFd> + Send + 'static,
        budget: &mut AttachBudget,
    ) -> Self {
        let (program, outcome, (running, finished)) =
            (program.try_clone_to_owned(), Arc::new(OnceLock::new()), mpsc::channel::<()>());
        let shared = Arc::clone(&outcome);
        background::run(move || {
            shared.get_or_init(|| program.and_then(attach));
            drop(running);
        });
        let started = Instant::now();
        // After a timeout there is no outcome yet.
        let _ = finished.recv_timeout(budget.0);
        budget.0 = budget.0.saturating_sub(started.elapsed());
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
        let mut budget = AttachBudget(Duration::from_millis(10));
        let link = Link::open(writer.as_fd(), move |program| Ok((hang.recv(), program).1), &mut budget);
        assert!(link.outcome().is_none());
        assert_eq!(budget, AttachBudget::default());
        drop((link, writer, release));
        assert_eq!(reader.read(&mut [0]).unwrap(), 0);
    }

    #[test]
    fn the_time_that_a_program_takes_to_load_spends_no_budget() {
        let (whole, loading) = (Duration::from_mins(1), Duration::from_millis(50));
        let (mut budget, (_reader, writer)) = (AttachBudget(whole), io::pipe().unwrap());
        std::thread::sleep(loading);
        let loaded = Instant::now();
        let link = Link::open(writer.as_fd(), Ok, &mut budget);
        assert!(link.outcome().is_some_and(Result::is_ok));
        assert!(budget.0 + loaded.elapsed() >= whole, "{budget:?}");
    }
}
