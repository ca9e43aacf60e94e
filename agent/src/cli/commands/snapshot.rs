//! `snapshot`: saves the view and the judge.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use agent_engine::text::escape_json;
use anyhow::Context;

use super::check::Watch;
use crate::cli::output::{self, Output};
use crate::config::StateDir;
use crate::server::client::{self, Problem};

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
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let snapshot = match client::snapshot_json(&self.state_dir.path) {
            Err(error) if matches!(error.problem, Problem::NoAgent) => {
                serde_json::to_value(self.watch.run()?.0.snapshot())?
            }
            answer => answer?,
        };
        let json = escape_json(serde_json::to_string_pretty(&snapshot)?) + "\n";
        match self.file.as_deref().filter(|&path| path != Path::new("-")) {
            Some(path) => save(path, &json).with_context(|| path.display().to_string())?,
            None => output::print(&json)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Readable by its owner only, since it names processes.
fn save(path: &Path, json: &str) -> std::io::Result<()> {
    std::fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?.write_all(json.as_bytes())
}
