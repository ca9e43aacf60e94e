//! `explain`: asks the agent and the journal about one pod.

use std::process::ExitCode;

use crate::answers::AgentState;
use crate::answers::pod::{self, PodArgument, parse_pod};
use crate::config::StateDir;
use cli_common::moment::{self, Moment, parse_moment};
use cli_common::output::Output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The pod. Its namespace can be left out if no other has that name
    #[arg(value_name = "NS/POD", value_parser = parse_pod)]
    pod: PodArgument,
    /// From when to look: a span such as 90m, or a time
    #[arg(long, env = "PINWARDEN_SINCE", value_name = "WHEN", default_value = "24h", value_parser = parse_moment)]
    since: Moment,
    /// Until when to look [default: now]
    #[arg(long, value_name = "WHEN", value_parser = parse_moment)]
    until: Option<Moment>,
    /// Look at the minute before and after this time instead, such as 02:14:07; in UTC unless it has an offset
    #[arg(long, value_name = "WHEN", value_parser = parse_moment, conflicts_with = "until")]
    at: Option<Moment>,
    #[command(flatten)]
    state_dir: StateDir,
    #[command(flatten)]
    output: Output,
}

impl Args {
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let (dir, when) = (&self.state_dir.path, |present| moment::when_at(self.at, self.since, self.until, present));
        self.output.show(
            &pod::explain(dir, AgentState::query(dir), self.pod.find(dir)?, when)?,
            agent_text::explanation_text,
        )?;
        Ok(ExitCode::SUCCESS)
    }
}
