//! Commands that watch the node or judge a saved view of it.

mod check;
mod run;
mod snapshot;

use std::process::ExitCode;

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
