//! Process setup for commands that watch the node: a Tokio runtime, non-blocking logging, and exit on panic.

use std::io::{self, Write};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;
use std::{panic, process, thread};

use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{ErrorCounter, NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// How many lines are buffered while stderr is blocked; further lines are dropped.
const LOG_BACKLOG: usize = 2048;
/// How long the exit waits for a blocked stderr.
const LOG_TIMEOUT_SECONDS: u32 = 2;
const PANICKED: i32 = 101;

/// Sets up the process and runs `work` to completion, logging to stderr.
pub(super) fn block_on<T>(level: LevelFilter, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    exit_on_panic();
    use_one_malloc_arena();
    let (log, flush) = non_blocking_writer(io::stderr());
    // Libraries log each failed request; the agent says once that a source is down.
    let targets = Targets::new().with_target("pinwarden", level).with_target("agent_ebpf", level);
    let lines = tracing_subscriber::fmt::layer().with_writer(log).with_target(false).log_internal_errors(false);
    // Another crate of the workspace can turn the feature for colours on.
    let lines = lines.with_ansi(false);
    tracing_subscriber::registry().with(lines).with(targets).try_init()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A name look-up that hangs must not hold up the exit.
    runtime.shutdown_background();
    finish(flush);
    result
}

/// Makes any panic exit the process. Otherwise only one thread or task dies, and health checks stay green.
fn exit_on_panic() {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        // SAFETY: it only sets a timer, whose signal ends the process if printing blocks.
        unsafe { libc::alarm(LOG_TIMEOUT_SECONDS) };
        print(panic);
        process::exit(PANICKED);
    }));
}

/// Limits glibc to one malloc arena. It cannot trim a per-thread arena, where parsing kernel BTF leaves megabytes.
fn use_one_malloc_arena() {
    #[cfg(target_env = "gnu")]
    // SAFETY: no other thread has started yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Wraps `out` in a writer that drops lines instead of blocking. The guard flushes when dropped.
fn non_blocking_writer(out: impl Write + Send + 'static) -> (NonBlocking, WorkerGuard) {
    let dropped = Arc::new(OnceLock::new());
    let out = DropReportingWriter { out, dropped: Arc::clone(&dropped), reported: 0 };
    let (log, flush) = NonBlockingBuilder::default().buffered_lines_limit(LOG_BACKLOG).thread_name("log").finish(out);
    dropped.get_or_init(|| log.error_counter());
    (log, flush)
}

/// Flushes the log with a timeout. Uses another thread, because the guard prints when it gives up, which can block too.
fn finish(flush: WorkerGuard) {
    let (running, finished) = mpsc::channel::<()>();
    thread::spawn(move || drop((flush, running)));
    let _ = finished.recv_timeout(Duration::from_secs(LOG_TIMEOUT_SECONDS.into()));
}

/// A log writer that reports how many lines were dropped, once the output accepts lines again.
struct DropReportingWriter<W> {
    out: W,
    dropped: Arc<OnceLock<ErrorCounter>>,
    reported: usize,
}

impl<W: Write> Write for DropReportingWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.out.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        let dropped = self.dropped.get().map_or(0, ErrorCounter::dropped_lines);
        let new = dropped - std::mem::replace(&mut self.reported, dropped);
        if new > 0 {
            writeln!(self.out, "{new} lines were dropped while the log was not being read")?;
        }
        self.out.flush()
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufRead;

    use super::*;

    #[test]
    fn a_full_pipe_holds_up_no_logger_and_the_loss_is_told() {
        let (reader, writer) = io::pipe().unwrap();
        let (mut log, _flush) = non_blocking_writer(writer);
        for _ in 0..LOG_BACKLOG * 2 {
            log.write_all(format!("{:1000}\n", "line").as_bytes()).unwrap();
        }
        assert!(io::BufReader::new(reader).lines().any(|line| line.unwrap().contains("lines were dropped")));
    }

    /// The test re-executes its own binary to get a process that can exit.
    #[test]
    fn a_panic_in_a_task_or_a_thread_ends_the_process() {
        const WHERE: &str = "PINWARDEN_TEST_PANIC_IN";
        if let Ok(place) = std::env::var(WHERE) {
            let work = async {
                match place.as_str() {
                    "task" => drop(tokio::spawn(async { panic!("on purpose") }).await),
                    "thread" => drop(thread::spawn(|| panic!("on purpose")).join()),
                    _ => {}
                }
                Ok(())
            };
            return block_on(LevelFilter::OFF, work).unwrap();
        }
        for (place, code) in [("task", PANICKED), ("thread", PANICKED), ("nowhere", 0)] {
            let mut again = process::Command::new(std::env::current_exe().unwrap());
            again.args(["--exact", thread::current().name().unwrap()]).env(WHERE, place);
            assert_eq!(again.output().unwrap().status.code(), Some(code), "{place}");
        }
    }
}
