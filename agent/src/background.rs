//! The thread for calls that can wait on a promised CPU: attaching or detaching a probe, and closing inotify.
//!
//! Each waits for an SRCU grace period, whose work item can be queued behind a real-time poller that never yields.

use std::sync::{LazyLock, mpsc};
use std::thread;

type Job = Box<dyn FnOnce() + Send>;

/// One thread, so that a probe is detached before it is attached again.
static QUEUE: LazyLock<mpsc::Sender<Job>> = LazyLock::new(|| {
    let (queue, jobs) = mpsc::channel::<Job>();
    if let Err(error) = thread::Builder::new().name("attach".into()).spawn(move || jobs.iter().for_each(|job| job())) {
        tracing::warn!("probes are attached on the state thread, for lack of another: {error}");
    }
    queue
});

/// Queues `job` for the background thread, since it can block for as long as a promised CPU is busy.
pub(crate) fn run(job: impl FnOnce() + Send + 'static) {
    if let Err(mpsc::SendError(job)) = QUEUE.send(Box::new(job)) {
        job();
    }
}

/// Drops `value` on the background thread, since closing it can block.
pub(crate) fn close(value: impl Send + 'static) {
    run(move || drop(value));
}
