//! `fit`: where a pod would be admitted, on which CPUs, and why not elsewhere.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use agent_engine::cpuset::CpuSet;
use agent_engine::text::Text;
use agent_text::table;
use anyhow::{Context, Result, ensure};
use cli_common::exit::{UNDECIDED, VIOLATED};
use cli_common::output::Output;
use cli_common::scenario_files;
use k8s_openapi::api::core::v1::{Node, PodSpec};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::scheduling::{allocatable, inexact_reason, obstacle};
use crate::agent::{Agent, route};
use crate::cluster::{Cluster, ClusterFlags, NodeChoice, kubelet_version};
use crate::round::ask_each;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The manifest of one pod or workload, or a directory with it; - reads standard input
    #[arg(long = "filename", short, value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    nodes: NodeChoice,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Fits {
    pod: Text,
    nodes: Vec<Fit>,
    left_out: Vec<Text>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum FitOutcome {
    Applied,
    Rejected,
    #[default]
    #[serde(other)]
    Unknown,
}

/// One node's answer: the fields of the allocator's step that `fit` shows.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Fit {
    node: Text,
    outcome: FitOutcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Text>,
    cpus: BTreeMap<Text, CpuSet>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pod_set: Option<CpuSet>,
    exact: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    inexact_reason: Option<Text>,
}

#[derive(Deserialize)]
struct Answer {
    mode: String,
    result: Fit,
}

impl Args {
    /// Filters the nodes as the scheduler would, queries the agents of the rest, and prints each node's answer.
    pub(crate) async fn run(self, flags: &ClusterFlags) -> Result<ExitCode> {
        let (scenario, left_out) = scenario_files::read(&self.files)?;
        let count = scenario.templates().len();
        ensure!(
            count == 1,
            "fit takes one pod or workload, and these files have {count}; for several in turn, `simulate` them after a node's snapshot"
        );
        let template = &scenario.templates()[0];
        let pod = Text::from(template["metadata"]["name"].as_str().unwrap_or("the pod"));
        let spec = scheduling_spec(&template["spec"]).with_context(|| format!("{pod}: spec"))?;
        // Send only the fields that the allocator reads: a pod's environment can hold secrets.
        let sent: agent_engine::pod::Pod =
            serde_json::from_value(json!({"metadata": {"name": pod}, "spec": template["spec"]}))?;
        let body = serde_json::to_string(&sent)?;

        let doubt = inexact_reason(&spec).or(scenario.caveats(template).first().map(ToString::to_string));

        let cluster = Cluster::connect(flags).await?;
        let (mut nodes, mut candidates) = (Vec::new(), Vec::new());
        for node in cluster.nodes(&self.nodes).await? {
            match obstacle(&spec, &node) {
                Some((reason, message)) => {
                    let (reason, message) = (Some(reason.into()), Some(message.into()));
                    nodes.push(Fit {
                        node: node.name_any().into(),
                        outcome: FitOutcome::Rejected,
                        reason,
                        message,
                        exact: true,
                        ..Fit::default()
                    });
                }
                None => candidates.push(node),
            }
        }
        let ask = async |agent: &Agent, node: &Node| {
            agent
                .ask::<Answer>(
                    &route("fit", &[("kubelet", kubelet_version(node)), ("memory", allocatable(node, "memory"))]),
                    Some(&body),
                )
                .await
        };
        let answers = ask_each(&cluster, &candidates, ResourceExt::name_any, ask).await?;
        for (node, answer) in candidates.iter().zip(answers) {
            let mut fit =
                answer.map_or_else(|failure| Fit { message: Some(failure.reason()), ..Fit::default() }, Fit::from);
            if let Some(doubt) = doubt.clone().filter(|_| fit.outcome == FitOutcome::Applied && fit.exact) {
                (fit.exact, fit.inexact_reason) = (false, Some(doubt.into()));
            }
            nodes.push(Fit { node: node.name_any().into(), ..fit });
        }
        nodes.sort_by_key(|fit| (fit.outcome, fit.node.clone()));
        let has = |outcome| nodes.iter().any(|fit| fit.outcome == outcome);
        let code = if has(FitOutcome::Unknown) {
            UNDECIDED
        } else if has(FitOutcome::Applied) {
            0
        } else {
            VIOLATED
        };
        self.output.show(&Fits { pod, nodes, left_out }, as_text)?;
        Ok(code.into())
    }
}

impl From<Answer> for Fit {
    fn from(Answer { mode, mut result }: Answer) -> Self {
        let is_kubelets = matches!(
            result.reason.as_ref().map(Text::raw),
            None | Some("node_full" | "exceeds_allocatable" | "invalid")
        );
        if let Some(message) = result.message.as_mut().filter(|_| mode == "manage" && !is_kubelets) {
            *message =
                format!("{}; in manage, --on-no-room says whether it then starts unpinned", message.raw()).into();
        }
        result
    }
}

/// Parses the scheduling fields of a pod spec. Quantities are quoted first, since YAML reads `cpu: 2` as a number.
fn scheduling_spec(spec: &Value) -> serde_json::Result<PodSpec> {
    let container = |one: &Value| {
        let as_text = |amounts: &Value| -> Value {
            amounts
                .as_object()
                .into_iter()
                .flatten()
                .map(|(name, amount)| (name, amount.as_str().map_or_else(|| amount.to_string(), String::from)))
                .collect()
        };
        json!({"name": "", "resources": {"requests": as_text(&one["resources"]["requests"]), "limits": as_text(&one["resources"]["limits"])}})
    };
    let containers = ["containers", "initContainers"].into_iter().filter_map(|list| spec[list].as_array()).flatten();
    let mut kept = json!({"containers": containers.map(container).collect::<Value>()});
    for field in ["nodeName", "nodeSelector", "affinity", "tolerations", "runtimeClassName"] {
        kept[field] = spec[field].clone();
    }
    serde_json::from_value(kept)
}

/// Formats the number of nodes that would admit the pod, and a table of each node's answer.
fn as_text(Fits { pod, nodes, left_out }: &Fits) -> String {
    let row = |fit: &Fit| {
        let placed = fit
            .cpus
            .iter()
            .map(|(container, cpus)| format!("{container}: {cpus}"))
            .chain(fit.pod_set.iter().map(|set| format!("the pod: {set}")));
        let placed = placed.collect::<Vec<_>>().join("; ");
        let (answer, cpus) = match fit.outcome {
            FitOutcome::Applied => {
                ("admitted".into(), if placed.is_empty() { "the shared pool".into() } else { placed })
            }
            FitOutcome::Rejected => (format!("rejected ({})", fit.reason.clone().unwrap_or_default()), "-".into()),
            FitOutcome::Unknown => ("unknown".into(), "-".into()),
        };
        let why = fit
            .message
            .iter()
            .map(Text::to_string)
            .chain(fit.inexact_reason.iter().map(|reason| format!("not exact: {reason}")));
        [fit.node.to_string(), answer, cpus, why.collect::<Vec<_>>().join("; ")]
    };
    let admitted = nodes.iter().filter(|fit| fit.outcome == FitOutcome::Applied).count();
    let mut lines: Vec<_> = left_out.iter().map(|what| format!("Left out: {what}")).collect();
    lines.push(format!("{pod} would be admitted on {admitted} of {} nodes, as they are now.\n", nodes.len()));
    lines.extend(table([["NODE", "ANSWER", "CPUS", "WHY"].map(String::from)].into_iter().chain(nodes.iter().map(row))));
    lines.join("\n")
}
