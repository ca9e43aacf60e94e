//! `report`: one report for the fleet, from each node's.

use std::process::ExitCode;

use agent_engine::report::{NodeReport, Scope};
use agent_engine::text::Text;
use agent_text::report::Fleet;
use anyhow::{Result, bail};
use cli_common::exit::UNDECIDED;
use cli_common::report::ReportFlags;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::of_nodes::names;
use super::replies::time_parameters;
use crate::agent::{Agent, Failure, route};
use crate::cluster::{Cluster, NodeChoice};
use crate::round::ask_each;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    flags: ReportFlags,
    #[command(flatten)]
    nodes: NodeChoice,
}

/// Kept as it came, so that the JSON output has the keys of a newer agent too.
#[derive(Deserialize)]
struct Response {
    result: Box<RawValue>,
}

impl Args {
    /// Prints one report for the chosen nodes, merged from each agent's. Exits 3 if a node gave none, except that a
    /// rejection by the agent of `--node` is an error.
    pub(crate) async fn run(self, cluster: &Cluster) -> Result<ExitCode> {
        let scope = Scope {
            namespace: cluster.flags.only_namespace().map(Into::into),
            selector: self.flags.pod_selector.clone(),
        };
        let mut parameters = time_parameters(self.flags.asked()?, &self.flags.zone);
        parameters.push(("namespace", cluster.flags.only_namespace().map(String::from)));
        parameters.push(("selector", scope.selector.as_ref().map(ToString::to_string)));
        let route =
            route("report", &parameters.iter().map(|(name, value)| (*name, value.as_deref())).collect::<Vec<_>>());
        let ask = async |agent: &Agent, node: &String| {
            let Response { result } = agent.ask(&route, None).await?;
            let report: NodeReport = serde_json::from_str(result.get())
                .map_err(|error| Failure::Unknown(format!("its agent's report cannot be read: {error}")))?;
            if !scope.is_everything() && report.scope.is_none() {
                return Err(Failure::Unknown(
                    "its agent is too old to leave out other tenants' names; upgrade it".into(),
                ));
            }
            Ok((NodeReport { node: Some(node.as_str().into()), ..report }, result))
        };
        let (names, is_one) = (names(cluster, &self.nodes).await?, self.nodes.node.is_some());
        let (mut reports, mut silent, mut items) = (Vec::new(), Vec::new(), Vec::new());
        for (node, answer) in names.iter().zip(ask_each(cluster, &names, String::clone, ask).await?) {
            match answer {
                Ok((report, raw)) => {
                    reports.push(report);
                    items.push((node, Ok(raw)));
                }
                Err(refusal @ Failure::Refused(_)) if is_one => bail!("{node}: {}", refusal.reason().raw()),
                Err(failure) => {
                    silent.push((node.as_str().into(), failure.reason()));
                    items.push((node, Err(failure.reason())));
                }
            }
        }
        self.flags.show(&Fleet::new(&reports, &silent, &self.flags.zone.time_zone), || as_json(items, is_one))?;
        Ok(if silent.is_empty() { ExitCode::SUCCESS } else { UNDECIDED.into() })
    }
}

/// The named node's own JSON or else, as for the other commands, a list of items.
fn as_json(answers: Vec<(&String, Result<Box<RawValue>, Text>)>, is_one: bool) -> Result<Value> {
    let mut items = Vec::new();
    for (node, answer) in answers {
        let mut item = json!({"node": node, "pod": null});
        match answer {
            Ok(raw) if is_one => item = serde_json::from_str(raw.get())?,
            Ok(raw) => item["result"] = serde_json::from_str(raw.get())?,
            Err(why) => item["unknown"] = json!(why),
        }
        items.push(item);
    }
    Ok(if is_one { items.swap_remove(0) } else { Value::from_iter([("items", items)]) })
}
