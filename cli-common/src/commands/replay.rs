//! `replay`: judges a saved view.

use std::path::PathBuf;
use std::process::ExitCode;

use agent_engine::judge::Snapshot;
use agent_engine::status::Status;

use crate::exit;
use crate::input::{self, InputError, SizeLimit};
use crate::output::Output;

const SNAPSHOT_LIMIT: SizeLimit = SizeLimit::mib(256);

#[derive(clap::Args)]
pub struct Args {
    /// A file that `snapshot` saved, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    output: Output,
}

impl Args {
    /// Judges the snapshot and prints its status.
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let json = input::read_argument(&self.file, SNAPSHOT_LIMIT)?;
        let snapshot = Snapshot::parse(&json).map_err(|error| {
            InputError::invalid(
                input::argument_name(&self.file),
                format_args!("{error}; `pinwarden snapshot` makes one"),
            )
        })?;
        conclude(&snapshot.replay(), self.output)
    }
}

/// Prints `status`, and returns the exit status that `check` gives for it.
pub fn conclude(status: &Status, output: Output) -> anyhow::Result<ExitCode> {
    output.show(status, agent_text::status_text)?;
    Ok(exit::code_for(status).into())
}
