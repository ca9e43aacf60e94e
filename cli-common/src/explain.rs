//! The flags that both programs' `explain` have.

use agent_text::Detail;
use anyhow::Result;

use crate::moment::{Asked, ZoneFlag};
use crate::output::Output;

#[derive(clap::Args)]
pub struct ExplainFlags {
    /// From when to look: a span such as 90m, a time, or a Grafana link
    #[arg(long, env = "PINWARDEN_SINCE", value_name = "WHEN", default_value = "24h")]
    since: String,
    /// Until when to look [default: now]
    #[arg(long, value_name = "WHEN")]
    until: Option<String>,
    /// Look at the minute before and after this time instead, such as 02:14:07 or '02:14 CET'
    #[arg(long, value_name = "WHEN", conflicts_with = "until")]
    at: Option<String>,
    #[command(flatten)]
    pub zone: ZoneFlag,
    /// Show all that is known, and not only one screen
    #[arg(long, short)]
    verbose: bool,
    #[command(flatten)]
    pub output: Output,
}

impl ExplainFlags {
    /// The period or the moment that the flags ask about.
    pub fn asked(&self) -> Result<Asked> {
        Asked::read(&self.since, self.until.as_deref(), self.at.as_deref(), &self.zone.time_zone)
    }

    /// How much `explain` is to print.
    pub fn detail(&self) -> Detail {
        if self.verbose { Detail::Verbose } else { Detail::OneScreen }
    }
}
