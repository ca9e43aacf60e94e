//! `explain`: asks the agent and the journal about one pod.

use std::process::ExitCode;

use agent_engine::explain::When;
use agent_engine::time::Timestamp;

use crate::cli::moment::{self, Moment, parse_moment};
use crate::cli::output::Output;
use crate::cli::records::{self, Pod, parse_pod};
use crate::config::StateDir;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The pod
    #[arg(value_name = "NS/POD", value_parser = parse_pod)]
    pod: Pod,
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
        let when = |present| match self.at.map(|at| at.time(present)) {
            Some(at) if at > Timestamp::now() => {
                anyhow::bail!("--at, {at:.0}, is yet to come; a time with no offset is in UTC")
            }
            Some(at) => Ok(When::Around(at)),
            None => moment::when(self.since, self.until, present),
        };
        self.output.show(&records::explain(&self.state_dir.path, self.pod, when)?, agent_text::explanation_text)?;
        Ok(ExitCode::SUCCESS)
    }
}
