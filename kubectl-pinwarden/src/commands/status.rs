//! `status`: a line for each node, and for each promise that is not held.

use std::process::ExitCode;

use agent_engine::status::{ContainerStatus, FindingKind, Severity, Status, Verdict};
use agent_engine::text::Text;
use agent_text::{cpus, status_text, table};
use anyhow::Result;
use cli_common::exit::{self, UNDECIDED, VIOLATED};
use cli_common::output::Output;
use kube::ResourceExt;
use serde::Serialize;

use crate::agent::ONLY_METRICS;
use crate::cluster::{Cluster, NodeChoice};
use crate::round::ask_each;

const COUNTED: [Verdict; 4] = [Verdict::Held, Verdict::Settling, Verdict::Broken, Verdict::Unknown];

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    nodes: NodeChoice,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Nodes {
    nodes: Vec<NodeStatus>,
}

#[derive(Serialize)]
struct NodeStatus {
    node: Text,
    /// The worst verdict on the node; `None` if it has no promises.
    verdict: Option<Verdict>,
    /// Why the node is unknown, or why its status is incomplete.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "note")]
    remark: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Status>,
    /// Whether the status was pieced together from metrics.
    #[serde(skip)]
    is_from_metrics: bool,
}

impl Args {
    /// Prints the status of each chosen node, and returns the worst exit status.
    pub(crate) async fn run(self, cluster: &Cluster) -> Result<ExitCode> {
        let names: Vec<String> = cluster.nodes(&self.nodes).await?.iter().map(ResourceExt::name_any).collect();
        let ask =
            async |agent: &crate::agent::Agent, node: &String| Ok((agent.status(node).await?, agent.takes_queries()));
        let answers = ask_each(cluster, &names, String::clone, ask).await?;
        let node = |(name, answer): (String, Result<(Status, bool), crate::agent::Failure>)| match answer {
            Ok((status, is_complete)) => {
                NodeStatus::new(name.into(), status, is_complete, cluster.flags.only_namespace())
            }
            Err(failure) => NodeStatus {
                node: name.into(),
                verdict: Some(Verdict::Unknown),
                remark: Some(failure.reason()),
                status: None,
                is_from_metrics: false,
            },
        };
        let all = Nodes { nodes: names.into_iter().zip(answers).map(node).collect() };
        match &all.nodes[..] {
            [NodeStatus { status: Some(status), is_from_metrics, .. }] if self.nodes.node.is_some() => {
                let remark = is_from_metrics.then(|| format!("\n\nThis is not all: {ONLY_METRICS}."));
                self.output.show(status, |status| status_text(status) + &remark.unwrap_or_default())?;
            }
            _ => self.output.show(&all, as_text)?,
        }
        let codes: Vec<u8> =
            all.nodes.iter().map(|node| node.status.as_ref().map_or(UNDECIDED, exit::code_for)).collect();
        Ok([VIOLATED, UNDECIDED].into_iter().find(|code| codes.contains(code)).unwrap_or(0).into())
    }
}

impl NodeStatus {
    /// Narrows `status` to `namespace`, if one is given, and derives the node's verdict.
    fn new(node: Text, mut status: Status, is_complete: bool, namespace: Option<&str>) -> Self {
        if let Some(namespace) = namespace {
            status.containers.retain(|one| one.subject.namespace.raw() == namespace);
            status.findings.retain(|one| one.subject.is_node() || one.subject.namespace.raw() == namespace);
        }

        let verdict = match exit::code_for(&status) {
            VIOLATED => Some(Verdict::Broken),
            _ if !status.blind.is_empty() => Some(Verdict::Unknown),
            _ => Verdict::worst(status.containers.iter().map(|one| one.verdict)),
        };
        let remark = status.blind.first().cloned().or((!is_complete).then(|| ONLY_METRICS.into()));
        Self { node, verdict, remark, status: Some(status), is_from_metrics: !is_complete }
    }
}

/// Formats a table of the nodes, and a table of the promises that are not held.
fn as_text(Nodes { nodes }: &Nodes) -> String {
    let node_row = |NodeStatus { node, verdict, remark, status, .. }: &NodeStatus| {
        let count = |verdict| {
            status.as_ref().map_or("-".into(), |status| {
                status.containers.iter().filter(|one| one.verdict == verdict).count().to_string()
            })
        };
        let [held, settling, broken, unknown] = COUNTED.map(count);
        let (verdict, mode) = (
            verdict.map_or("no promise".into(), |verdict| verdict.to_string()),
            status.as_ref().map_or("-".into(), |status| status.mode.to_string()),
        );
        [
            node.to_string(),
            verdict,
            mode,
            held,
            settling,
            broken,
            unknown,
            remark.as_ref().map(Text::to_string).unwrap_or_default(),
        ]
    };
    let header = ["NODE", "VERDICT", "MODE", "HELD", "SETTLING", "BROKEN", "UNKNOWN", "NOTE"].map(String::from);
    let mut lines = table([header].into_iter().chain(nodes.iter().map(node_row)));

    let mut rows = Vec::new();
    for (node, status) in nodes.iter().filter_map(|one| Some((&one.node, one.status.as_ref()?))) {
        let not_held = status.containers.iter().filter(|one| one.verdict != Verdict::Held);
        rows.extend(not_held.map(|one| {
            [
                node.to_string(),
                one.subject.to_string(),
                one.verdict.to_string(),
                cpus(&one.promise),
                cpus(&one.effective),
                why(status, one),
            ]
        }));
        let held_back = status.findings.iter().filter(|one| one.kind == FindingKind::NoRoom);
        rows.extend(held_back.map(|one| {
            [
                node.to_string(),
                one.subject.to_string(),
                one.kind.to_string(),
                "-".into(),
                "-".into(),
                one.message.to_string(),
            ]
        }));
    }
    if !rows.is_empty() {
        let header = ["NODE", "CONTAINER", "VERDICT", "PROMISE", "EFFECTIVE", "WHY"].map(String::from);
        lines.push(String::new());
        lines.extend(table([header].into_iter().chain(rows)));
        lines.push("\nFor a pod's story: kubectl pinwarden explain NAMESPACE/POD".into());
    }
    lines.join("\n")
}

/// The `WHY` column: the kinds of the container's violations, and the reason for its verdict.
fn why(status: &Status, container: &ContainerStatus) -> String {
    let violations =
        status.findings.iter().filter(|one| one.severity == Severity::Violation && one.subject == container.subject);
    let mut kinds: Vec<_> = violations.map(|finding| finding.kind.to_string()).collect();
    kinds.dedup();
    kinds.into_iter().chain(container.reason.iter().map(Text::to_string)).collect::<Vec<_>>().join(", ")
}
