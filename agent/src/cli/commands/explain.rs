//! `explain`: asks the agent and the journal about one pod.

use std::process::ExitCode;

use crate::answers::AgentState;
use crate::answers::pod::{self, PodArgument, parse_pod};
use crate::config::StateDir;
use cli_common::explain::ExplainFlags;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The pod. Its namespace can be left out if no other has that name
    #[arg(value_name = "NS/POD", value_parser = parse_pod)]
    pod: PodArgument,
    #[command(flatten)]
    flags: ExplainFlags,
    #[command(flatten)]
    state_dir: StateDir,
}

impl Args {
    /// Runs `pinwarden explain`.
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let (dir, flags, asked) = (&self.state_dir.path, &self.flags, self.flags.asked()?);
        let explanation =
            pod::explain(dir, AgentState::query(dir), self.pod.find(dir)?, |present| asked.when(present))?;
        flags
            .output
            .show(&explanation, |story| agent_text::explanation_text(story, flags.detail(), &flags.zone.time_zone))?;
        Ok(ExitCode::SUCCESS)
    }
}
