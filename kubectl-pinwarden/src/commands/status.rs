//! `status`: what needs a person, and with `--verbose` a line for each node.

use std::process::ExitCode;

use agent_engine::stalls::Stall;
use agent_engine::status::{ContainerStatus, FindingKind, Severity, Status, Verdict};
use agent_engine::text::Text;
use agent_engine::time::{Duration, between, format_duration};
use agent_text::{brief_stall, cpus, status_text, table};
use anyhow::Result;
use cli_common::exit::{self, UNDECIDED, VIOLATED};
use cli_common::output::Output;
use kube::ResourceExt;
use serde::Serialize;

use crate::agent::ONLY_METRICS;
use crate::cluster::{Cluster, NodeChoice};
use crate::round::ask_each;

const ROWS_SHOWN: usize = 10;
const RECENT: Duration = Duration::from_hours(1);
const COUNTED: [Verdict; 4] = [Verdict::Held, Verdict::Settling, Verdict::Broken, Verdict::Unknown];

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    nodes: NodeChoice,
    /// List every node too, and cut no list short
    #[arg(long, short)]
    verbose: bool,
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
            _ => self.output.show(&all, |all| as_text(&all.nodes, self.verbose))?,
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

/// The text that the plugin's `status` prints: each list that is not empty, the most urgent first, and then the counts.
/// `is_verbose` cuts no list short, and adds a table of the nodes.
fn as_text(nodes: &[NodeStatus], is_verbose: bool) -> String {
    let statuses = || nodes.iter().filter_map(|one| Some((&one.node, one.status.as_ref()?)));
    let containers =
        || statuses().flat_map(|(node, status)| status.containers.iter().map(move |one| (node, status, one)));
    let promises = |verdicts: &[Verdict]| -> Vec<_> {
        let row = |(node, status, one): (&Text, _, &ContainerStatus)| {
            let detail = format!(
                "{}: {}; promise {}, effective {}",
                one.verdict,
                why(status, one),
                cpus(&one.promise),
                cpus(&one.effective)
            );
            [node.to_string(), one.subject.to_string(), detail]
        };
        containers()
            .filter(|(_, status, one)| {
                verdicts.contains(&one.verdict) && (one.verdict == Verdict::Broken || status.blind.is_empty())
            })
            .map(row)
            .collect()
    };
    let findings = statuses().flat_map(|(node, status)| status.findings.iter().map(move |finding| (node, finding)));
    let held_back = findings.filter(|(_, finding)| finding.kind == FindingKind::NoRoom);
    let held_back = held_back
        .map(|(node, one)| [node.to_string(), one.subject.to_string(), format!("{}: {}", one.kind, one.message)]);
    let mut stalls: Vec<_> =
        containers().filter_map(|(node, status, one)| Some((node, status, one, recent_stall(status, one)?))).collect();
    stalls.sort_by_key(|(.., stall)| std::cmp::Reverse(stall.length));
    let stalls = stalls.into_iter().map(|(node, status, one, stall)| {
        [
            node.to_string(),
            one.subject.to_string(),
            format!("{}, {} ago", brief_stall(stall), format_duration(between(stall.at, status.at))),
        ]
    });
    let remarks = |is_blind: bool| -> Vec<_> {
        let chosen =
            nodes.iter().filter(|one| one.status.as_ref().is_none_or(|status| !status.blind.is_empty()) == is_blind);
        chosen.filter_map(|one| Some([one.node.to_string(), one.remark.as_ref()?.to_string(), String::new()])).collect()
    };
    let lists = [
        ("Broken promises", promises(&[Verdict::Broken])),
        ("Pods that cannot start", held_back.collect()),
        ("Stalled in the last hour, with the latest stall", stalls.collect()),
        ("Blind nodes", remarks(true)),
        ("Promises that cannot be verified now", promises(&[Verdict::Unknown, Verdict::Settling])),
        ("Nodes that answer only in part", remarks(false)),
    ];
    let mut lines = Vec::new();
    for (title, rows) in lists.into_iter().filter(|(_, rows)| !rows.is_empty()) {
        let (count, shown) = (rows.len(), if is_verbose { usize::MAX } else { ROWS_SHOWN });
        lines.push(format!("{title}: {count}"));
        lines.extend(table(rows.into_iter().take(shown)).iter().map(|row| format!("  {row}")));
        lines.extend((count > shown).then(|| format!("  and {} more, with --verbose", count - shown)));
        lines.push(String::new());
    }
    let closing = if lines.is_empty() {
        "Nothing needs a person."
    } else {
        "For the cause and the next step: kubectl pinwarden explain NAMESPACE/POD"
    };
    let counts =
        Verdict::WORST_FIRST.map(|verdict| (containers().filter(|(.., one)| one.verdict == verdict).count(), verdict));
    let counts: Vec<_> =
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, verdict)| format!("{count} {verdict}")).collect();
    let counts = if counts.is_empty() { "none".into() } else { counts.join(", ") };
    lines.extend([format!("Nodes: {}. Promises: {counts}.", nodes.len()), closing.into()]);
    if is_verbose {
        lines.push(String::new());
        lines.extend(node_table(nodes));
    }
    lines.join("\n")
}

/// The container's ongoing or latest stall, if that was in the last hour.
fn recent_stall<'a>(status: &Status, container: &'a ContainerStatus) -> Option<&'a Stall> {
    let stalls = container.stalls.as_ref()?;
    // An older agent gives only the worst.
    let latest = stalls.ongoing.as_ref().or(stalls.last.as_ref()).or(stalls.worst.as_ref());
    latest.filter(|stall| between(stall.end(), status.at) <= RECENT)
}

/// Formats a table with a row for each node.
fn node_table(nodes: &[NodeStatus]) -> Vec<String> {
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
    table([header].into_iter().chain(nodes.iter().map(node_row)))
}

/// Says why a container's promise is not `held`: the kinds of its violations, and the reason for its verdict.
fn why(status: &Status, container: &ContainerStatus) -> String {
    let violations =
        status.findings.iter().filter(|one| one.severity == Severity::Violation && one.subject == container.subject);
    let mut kinds: Vec<_> = violations.map(|finding| finding.kind.to_string()).collect();
    kinds.dedup();
    kinds.into_iter().chain(container.reason.iter().map(Text::to_string)).collect::<Vec<_>>().join(", ")
}
