//! `report`: the journal, summed over a period.

use std::process::ExitCode;

use agent_engine::labels::LabelSelector;
use agent_engine::report::Scope;
use agent_text::report::Fleet;
use cli_common::report::ReportFlags;

use crate::answers::report;
use crate::config::StateDir;
use crate::server::client;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    flags: ReportFlags,
    /// Only the pods of this namespace. No other pod, and no process of one, is then named
    #[arg(long, short, value_name = "NAME")]
    namespace: Option<String>,
    /// The same as --pod-selector
    #[arg(long, short = 'l', value_name = "SELECTOR", conflicts_with = "pod_selector")]
    selector: Option<LabelSelector>,
    #[command(flatten)]
    state_dir: StateDir,
}

impl Args {
    /// Runs `pinwarden report`.
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let (dir, flags) = (&self.state_dir.path, &self.flags);
        // If the agent does not answer, there is no map, and its unflushed stall records count as unwatched time.
        let (status, unwritten) = (client::status(dir).ok(), client::unwritten_stalls(dir).unwrap_or_default());
        let scope =
            Scope { namespace: self.namespace.map(Into::into), selector: self.selector.or(flags.pod_selector.clone()) };
        let nodes = [report::read(dir, status.as_ref(), unwritten, flags.asked()?, scope)?];
        flags.show(&Fleet::new(&nodes, &[], &flags.zone.time_zone), || Ok(serde_json::to_value(&nodes[0])?))?;
        Ok(ExitCode::SUCCESS)
    }
}
