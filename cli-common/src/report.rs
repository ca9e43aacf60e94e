//! The flags and the formats that both programs' `report` have.

use agent_engine::labels::LabelSelector;
use agent_text::report::Fleet;
use anyhow::Result;
use serde_json::Value;

use crate::moment::{Asked, ZoneFlag};
use crate::output::{Format, Output, print};

#[derive(clap::Args)]
pub struct ReportFlags {
    /// From when to look: a span such as 90m or 7d, a time, or a Grafana link
    #[arg(long, env = "PINWARDEN_SINCE", value_name = "WHEN", default_value = "24h")]
    since: String,
    /// Until when to look [default: now]
    #[arg(long, value_name = "WHEN")]
    until: Option<String>,
    #[command(flatten)]
    pub zone: ZoneFlag,
    /// Only the pods with these labels. No other pod, and no process of one, is then named
    #[arg(long, value_name = "SELECTOR")]
    pub pod_selector: Option<LabelSelector>,
    /// How to print the result; html is one file that needs no network
    #[arg(long, short, value_name = "FORMAT", env = "PINWARDEN_OUTPUT", default_value = "text")]
    output: ReportFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ReportFormat {
    Text,
    Json,
    Html,
    Csv,
}

impl ReportFlags {
    /// The period that the flags ask about.
    pub fn asked(&self) -> Result<Asked> {
        Asked::read(&self.since, self.until.as_deref(), None, &self.zone.time_zone)
    }

    /// Prints the report. `json` gives the object to which the summary is added.
    pub fn show(&self, fleet: &Fleet, json: impl FnOnce() -> Result<Value>) -> Result<()> {
        let text = match self.output {
            ReportFormat::Text => fleet.text() + "\n",
            ReportFormat::Html => fleet.html()? + "\n",
            ReportFormat::Csv => fleet.csv()?,
            ReportFormat::Json => {
                let mut json = json()?;
                json["summary"] = serde_json::to_value(&fleet.summary)?;
                return Output { format: Format::Json }.show(&json, |_| String::new());
            }
        };
        Ok(print(&text)?)
    }
}
