//! `explain` and `stalls`: one query about each pod, to the agent on its node.

use std::process::ExitCode;

use agent_engine::text::escape_json;
use agent_text::Detail;
use anyhow::{Result, ensure};
use cli_common::explain::ExplainFlags;
use cli_common::moment::{Asked, ZoneFlag};
use cli_common::output::{self, Format, Output};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::replies::{self, Reply, time_parameters};
use crate::agent::{Agent, Failure, ONLY_METRICS, TextAndResult, route};
use crate::cluster::{Cluster, node_of};
use crate::pods::PodChoice;
use crate::round::ask_each;

#[derive(clap::Args)]
struct About {
    #[command(flatten)]
    pods: PodChoice,
    /// The node to ask, for a pod that is gone
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
}

#[derive(clap::Args)]
pub(crate) struct Explain {
    #[command(flatten)]
    about: About,
    #[command(flatten)]
    flags: ExplainFlags,
}

#[derive(clap::Args)]
pub(crate) struct Stalls {
    #[command(flatten)]
    about: About,
    /// From when to look: a span such as 90m, a time such as 02:10, or a Grafana link
    #[arg(long, value_name = "WHEN", default_value = "1h")]
    since: String,
    /// Until when to look [default: now]
    #[arg(long, value_name = "WHEN")]
    until: Option<String>,
    #[command(flatten)]
    zone: ZoneFlag,
    /// How to print the result; trace is a file for Perfetto
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: StallFormat,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum StallFormat {
    Text,
    Json,
    Trace,
}

struct Target {
    namespace: String,
    pod: String,
    node: String,
}

impl Target {
    /// The URL path of the query `name` about this pod, with the parameters in `times`.
    fn route(&self, name: &str, times: &[(&str, Option<String>)]) -> String {
        let pod = [("namespace", Some(&*self.namespace)), ("pod", Some(&self.pod))];
        route(name, &times.iter().map(|(name, value)| (*name, value.as_deref())).chain(pod).collect::<Vec<_>>())
    }
}

impl About {
    /// Finds the chosen pods, and calls `ask` for each with the agent on its node.
    async fn ask(
        &self,
        cluster: &Cluster,
        ask: impl AsyncFn(&Agent, &Target) -> Result<TextAndResult, Failure>,
    ) -> Result<Vec<Reply>> {
        let mut targets = Vec::new();
        if let Some(node) = self.node.clone() {
            let (namespace, pod) = self.pods.as_written(cluster)?;
            targets.push(Target { namespace, pod, node });
        } else {
            for pod in self.pods.find(cluster).await? {
                let node =
                    if self.pods.is_plural() { node_of(&pod).unwrap_or("(none yet)".into()) } else { node_of(&pod)? };
                targets.push(Target { namespace: pod.namespace().unwrap_or_default(), pod: pod.name_any(), node });
            }
        }
        let answers =
            ask_each(cluster, &targets, |target| target.node.clone(), async |agent, target| ask(agent, target).await)
                .await?;
        let reply =
            |(Target { namespace, pod, node }, answer)| Reply { node, pod: Some(format!("{namespace}/{pod}")), answer };
        Ok(targets.into_iter().zip(answers).map(reply).collect())
    }
}

impl Explain {
    /// Prints each pod's explanation, or its status from the metrics if its agent has no query port.
    pub(crate) async fn run(self, cluster: &Cluster) -> Result<ExitCode> {
        let asked = self.flags.asked()?;
        let mut times = time_parameters(asked, &self.flags.zone);
        times.push(("verbose", Some((self.flags.detail() == Detail::Verbose).to_string())));
        // The fallback to metrics can describe only the present.
        let is_of_now = matches!(asked, Asked::Period { until: None, .. });
        let ask = async |agent: &Agent, target: &Target| {
            if agent.takes_queries() || !is_of_now {
                return agent.ask(&target.route("explain", &times), None).await;
            }
            let mut status = agent.status(&target.node).await?;
            let is_target = |subject: &agent_engine::status::Subject| {
                (subject.namespace.raw(), subject.pod.raw()) == (&target.namespace, &target.pod)
            };
            status.containers.retain(|one| is_target(&one.subject));
            status.findings.retain(|one| is_target(&one.subject));
            if status.containers.is_empty() {
                return Err(Failure::Unknown(format!("{ONLY_METRICS}, which have no promise of this pod")));
            }
            Ok(TextAndResult {
                text: format!("{}\n\nThis is not all: {ONLY_METRICS}.", agent_text::status_text(&status)),
                result: json!(status),
            })
        };
        replies::show(&self.about.ask(cluster, ask).await?, self.about.pods.is_plural(), self.flags.output)
    }
}

impl Stalls {
    /// Prints each pod's stalls, or one pod's Perfetto trace.
    pub(crate) async fn run(self, cluster: &Cluster) -> Result<ExitCode> {
        let asked = Asked::read(&self.since, self.until.as_deref(), None, &self.zone.time_zone)?;
        let (times, is_trace) = (time_parameters(asked, &self.zone), self.output == StallFormat::Trace);
        ensure!(!is_trace || !self.about.pods.is_plural(), "a trace is of one pod; name it");
        let ask = async |agent: &Agent, target: &Target| {
            if !is_trace {
                return agent.ask(&target.route("stall-report", &times), None).await;
            }
            Ok(TextAndResult {
                text: String::new(),
                result: agent.ask::<Value>(&target.route("stall-trace", &times), None).await?,
            })
        };
        let all = self.about.ask(cluster, ask).await?;
        if let ([Reply { answer: Ok(trace), .. }], true) = (&all[..], is_trace) {
            output::print(&(escape_json(trace.result.to_string()) + "\n"))?;
            return Ok(ExitCode::SUCCESS);
        }
        let format = if self.output == StallFormat::Text { Format::Text } else { Format::Json };
        replies::show(&all, self.about.pods.is_plural(), Output { format })
    }
}
