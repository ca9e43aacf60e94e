//! `snapshot`: saves the node view and the judge's state, for `replay`.

use std::path::PathBuf;
use std::process::ExitCode;

use agent_engine::text::escape_json;

use super::check::Watch;
use crate::config::StateDir;
use crate::server::client::{self, ClientProblem};
use cli_common::output::{self, Output};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to save it [default: standard output]
    file: Option<PathBuf>,
    #[command(flatten)]
    state_dir: StateDir,
    /// A snapshot is JSON in either format.
    #[command(flatten)]
    output: Output,
    #[command(flatten, next_help_heading = "With no agent running, the node is watched as by `check`")]
    watch: Watch,
}

impl Args {
    /// Runs `pinwarden snapshot`.
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let snapshot = match client::snapshot_json(&self.state_dir.path) {
            Err(error) if matches!(error.problem, ClientProblem::NoAgent) => {
                serde_json::to_value(self.watch.run()?.0.snapshot())?
            }
            answer => answer?,
        };
        let json = escape_json(serde_json::to_string_pretty(&snapshot)?) + "\n";
        output::save(self.file.as_deref(), &json)?;
        Ok(ExitCode::SUCCESS)
    }
}
