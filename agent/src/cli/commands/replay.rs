//! `replay`: judges a saved view.

use std::path::PathBuf;
use std::process::ExitCode;

use agent_engine::judge::Snapshot;

use super::check::conclude;
use crate::cli::output::Output;
use crate::input::{self, InputError, SizeLimit};

const SNAPSHOT_LIMIT: SizeLimit = SizeLimit::mib(256);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A file that `snapshot` saved, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    output: Output,
}

impl Args {
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let json = input::read_argument(&self.file, SNAPSHOT_LIMIT)?;
        let snapshot = Snapshot::parse(&json).map_err(|error| InputError::invalid(&self.file, error))?;
        conclude(&snapshot.replay(), self.output)
    }
}
