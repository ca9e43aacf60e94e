//! `doctor` and `snapshot`: one query to each node.

use std::path::PathBuf;
use std::process::ExitCode;

use agent_engine::text::escape_json;
use anyhow::{Result, ensure};
use cli_common::exit::{UNDECIDED, VIOLATED};
use cli_common::output::{self, Output};
use kube::ResourceExt;
use serde_json::Value;

use super::replies::{self, Reply, safe};
use crate::agent::{Agent, route};
use crate::cluster::{Cluster, NodeChoice};
use crate::round::ask_each;

#[derive(clap::Args)]
pub(crate) struct Doctor {
    #[command(flatten)]
    nodes: NodeChoice,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub(crate) struct Snapshot {
    /// Where to save it [default: standard output]
    file: Option<PathBuf>,
    #[command(flatten)]
    nodes: NodeChoice,
    /// A snapshot is JSON in either format.
    #[command(flatten)]
    output: Output,
}

/// The names of the chosen nodes.
pub(super) async fn names(cluster: &Cluster, nodes: &NodeChoice) -> Result<Vec<String>> {
    Ok(cluster.nodes(nodes).await?.iter().map(ResourceExt::name_any).collect())
}

/// Sends the same query to the agent of each chosen node.
async fn ask_all(cluster: &Cluster, nodes: &NodeChoice, route: &str) -> Result<Vec<Reply>> {
    let names = names(cluster, nodes).await?;
    let answers =
        ask_each(cluster, &names, String::clone, async |agent: &Agent, _| agent.ask(route, None).await).await?;
    Ok(names.into_iter().zip(answers).map(|(node, answer)| Reply { node, pod: None, answer }).collect())
}

impl Doctor {
    /// Prints the diagnosis of each chosen node. Exits 1 if any has failed.
    pub(crate) async fn run(self, cluster: &Cluster) -> Result<ExitCode> {
        let all = ask_all(cluster, &self.nodes, &route("doctor", &[])).await?;
        let code = replies::show(&all, self.nodes.node.is_none(), self.output)?;
        let has_failed = all.iter().flat_map(|reply| &reply.answer).any(|answer| answer.result["result"] == "failed");
        Ok(if has_failed { VIOLATED.into() } else { code })
    }
}

impl Snapshot {
    /// Saves the snapshot of the one chosen node.
    pub(crate) async fn run(self, cluster: &Cluster) -> Result<ExitCode> {
        let names = names(cluster, &self.nodes).await?;
        ensure!(names.len() == 1, "a snapshot is of one node, and there are {}; choose one with --node", names.len());
        let ask = async |agent: &Agent, _: &String| agent.ask::<Value>(&route("snapshot", &[]), None).await;
        match ask_each(cluster, &names, String::clone, ask).await?.remove(0) {
            Ok(snapshot) => {
                output::save(self.file.as_deref(), &(escape_json(serde_json::to_string_pretty(&snapshot)?) + "\n"))?;
            }
            Err(failure) => {
                eprintln!("{}", safe(&format!("{} is unknown: {}", names[0], failure.reason())));
                return Ok(UNDECIDED.into());
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
