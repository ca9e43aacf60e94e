//! Says how far the running jobs have got. It prints whole lines, which read the same on a terminal and in a log.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::Result;

/// The delay before the first line: short, but long enough that work already done prints nothing.
const FIRST_LINE_AFTER: Duration = Duration::from_secs(2);
const LINE_PERIOD: Duration = Duration::from_secs(10);

/// What each running job is doing, by its name.
#[derive(Default)]
pub struct Progress(Mutex<BTreeMap<&'static str, String>>);

/// A running job, which is listed in the progress line until it is dropped.
pub struct Job<'a> {
    progress: &'a Progress,
    name: &'static str,
}

impl Progress {
    /// Adds a job to the progress line.
    pub fn start(&self, name: &'static str, state: &str) -> Job<'_> {
        let job = Job { progress: self, name };
        job.set(state);
        job
    }

    /// Locks the states of the running jobs.
    fn jobs(&self) -> MutexGuard<'_, BTreeMap<&'static str, String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The progress line, or `None` if no job is running.
    fn line(&self, elapsed: Duration) -> Option<String> {
        let jobs: Vec<_> = self.jobs().iter().map(|(name, state)| format!("{name}: {state}")).collect();
        let seconds = elapsed.as_secs();
        (!jobs.is_empty()).then(|| format!("  {}:{:02}  {}", seconds / 60, seconds % 60, jobs.join("; ")))
    }
}

impl Job<'_> {
    /// Sets the state shown for this job.
    pub fn set(&self, state: &str) {
        self.progress.jobs().insert(self.name, state.to_owned());
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        self.progress.jobs().remove(self.name);
    }
}

/// Runs `work` and prints its progress. `work` stays on this thread: the lab's servers die with their parent thread.
pub fn show<T>(work: impl FnOnce(&Progress) -> T) -> T {
    let (progress, start) = (&Progress::default(), Instant::now());
    thread::scope(|scope| {
        let (_working, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            let mut wait = FIRST_LINE_AFTER;
            while ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
                if let Some(line) = progress.line(start.elapsed()) {
                    eprintln!("{line}");
                }
                wait = LINE_PERIOD;
            }
        });
        work(progress)
    })
}

/// Runs two tasks in parallel. Both finish even if one fails: an interrupted installation is worse than a wait.
pub fn side_by_side(here: impl FnOnce() -> Result<()>, beside: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let one_has_ended = AtomicBool::new(false);
    let end = |result: Result<()>| {
        // The other task may take minutes more, so print a failure at once.
        if let (false, Err(error)) = (one_has_ended.swap(true, Ordering::Relaxed), &result) {
            eprintln!("Stopping once the other work has ended, because of this: {error:#}");
        }
        result
    };
    thread::scope(|scope| {
        let beside = scope.spawn(|| end(beside()));
        let here = end(here());
        match (here, beside.join().unwrap_or_else(|payload| panic::resume_unwind(payload))) {
            (Err(first), Err(second)) => Err(anyhow::anyhow!("{first:#}\nand: {second:#}")),
            (here, beside) => here.and(beside),
        }
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use anyhow::bail;

    use super::*;

    #[test]
    fn a_line_has_the_jobs_that_still_run() {
        let (progress, elapsed) = (Progress::default(), Duration::from_secs(65));
        let (agent, disk) = (progress.start("agent", "starting"), progress.start("disk", "unpacking"));
        agent.set("3 of 9 built");
        assert_eq!(progress.line(elapsed).unwrap(), "  1:05  agent: 3 of 9 built; disk: unpacking");
        drop(agent);
        assert_eq!(progress.line(elapsed).unwrap(), "  1:05  disk: unpacking");
        drop(disk);
        assert_eq!(progress.line(elapsed), None);
    }

    #[test]
    fn both_sides_run_at_once() {
        let barrier = Barrier::new(2);
        let meet = || {
            barrier.wait();
            Ok(())
        };
        assert!(show(|_| side_by_side(meet, meet)).is_ok());
    }

    #[test]
    fn no_failure_is_lost() {
        let message = |result: Result<()>| result.unwrap_err().to_string();
        assert_eq!(message(side_by_side(|| bail!("build"), || Ok(()))), "build");
        assert_eq!(message(side_by_side(|| Ok(()), || bail!("download"))), "download");
        assert_eq!(message(side_by_side(|| bail!("build"), || bail!("download"))), "build\nand: download");
    }
}
