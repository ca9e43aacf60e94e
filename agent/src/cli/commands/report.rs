//! `report`: the journal, summed over a period.

use std::process::ExitCode;

use cli_common::moment::{Moment, parse_moment};

use crate::answers::report::{self, NodeReport};
use crate::config::StateDir;
use crate::server::client;
use cli_common::output::Output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// From when to look: a span such as 90m or 7d, or a time; in UTC unless it has an offset
    #[arg(long, env = "PINWARDEN_SINCE", value_name = "WHEN", default_value = "24h", value_parser = parse_moment)]
    since: Moment,
    /// Until when to look [default: now]
    #[arg(long, value_name = "WHEN", value_parser = parse_moment)]
    until: Option<Moment>,
    #[command(flatten)]
    state_dir: StateDir,
    #[command(flatten)]
    output: Output,
}

impl Args {
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        // If the agent does not answer, its unflushed stall records count as unwatched time.
        let unwritten = client::unwritten_stalls(&self.state_dir.path).unwrap_or_default();
        self.output
            .show(&NodeReport::read(&self.state_dir.path, unwritten, self.since, self.until)?, report::as_text)?;
        Ok(ExitCode::SUCCESS)
    }
}
