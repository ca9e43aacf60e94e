//! Commands that watch the node or judge a saved view of it.

mod check;
mod run;
mod snapshot;

use std::io;
use std::process::ExitCode;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run the agent
    Run(Box<run::Args>),
    /// Watch this node once, with nothing installed, and print the status
    ///
    /// Exits 1 for any violation, else 3 if anything is unknown or still settling, else 0.
    Check(Box<check::Args>),
    /// Save the node view, with no secrets or environment values from pods
    Snapshot(Box<snapshot::Save>),
    /// Judge a saved node view; needs no privileges, and exits as `check` does
    Replay(snapshot::Replay),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Run(args) => args.run(),
            Self::Check(args) => args.run(),
            Self::Snapshot(args) => args.run(),
            Self::Replay(args) => args.run(),
        }
    }
}

/// Runs `work` on one thread, with logs on standard error.
fn block_on<T>(level: LevelFilter, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    // Libraries log each failed request; the agent says once that a source is down.
    let targets = Targets::new().with_target("pinwarden", level).with_target("agent_ebpf", level);
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(targets).try_init()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A name look-up that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}
