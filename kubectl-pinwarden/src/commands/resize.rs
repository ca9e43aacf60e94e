//! `plan`, and `resize`, which plans, asks for confirmation, patches the pod and follows the resize.

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use agent_engine::cpuset::CpuSet;
use agent_engine::quantity::Quantity;
use agent_engine::status::{self, FindingKind, ResizeStage, ResizeState, Status};
use agent_engine::time::{Timestamp, between, format_duration};
use anyhow::{Context, Result, anyhow, ensure};
use cli_common::exit::{UNDECIDED, VIOLATED};
use cli_common::moment::parse_span;
use cli_common::output::{Format, Output, print};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{Api, Patch, PatchParams};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::replies::{self, Reply, safe};
use crate::agent::{Agent, route};
use crate::cluster::{Cluster, NodeChoice, kubelet_version, node_of};
use crate::pods::PodChoice;
use crate::round::ask_each;

const POLL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(crate) struct Plan {
    #[command(flatten)]
    pods: PodChoice,
    /// The container to resize [default: the pod's only one]
    #[arg(long, short, value_name = "NAME")]
    container: Option<String>,
    /// Its new CPU request, such as 4
    #[arg(long, value_name = "N")]
    cpus: Quantity,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub(crate) struct Resize {
    #[command(flatten)]
    plan: Plan,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// How long to follow it
    #[arg(long, value_name = "SPAN", default_value = "2m", value_parser = parse_span)]
    timeout: Duration,
}

impl Plan {
    /// Prints the resize plan of each chosen pod that is running.
    pub(crate) async fn run(self, cluster: &Cluster) -> Result<ExitCode> {
        replies::show(
            &self.ask(cluster, &self.pods.find_running(cluster).await?).await?,
            self.pods.is_plural(),
            self.output,
        )
    }

    /// Queries the agent on each pod's node for the plan of the resize.
    async fn ask(&self, cluster: &Cluster, pods: &[Pod]) -> Result<Vec<Reply>> {
        let names = pods.iter().map(node_of).collect::<Result<Vec<_>>>()?;
        let only = (names.len() == 1).then(|| names[0].clone());
        let (nodes, cpus) = (cluster.nodes(&NodeChoice { node: only, selector: None }).await?, self.cpus.to_string());
        let questions: Vec<_> = pods.iter().zip(names).collect();
        let ask = async |agent: &Agent, (pod, node): &(&Pod, String)| {
            let kubelet = nodes.iter().find(|known| known.name_any() == *node).and_then(kubelet_version);
            let (namespace, name) = (pod.metadata.namespace.as_deref(), pod.metadata.name.as_deref());
            let parameters = [
                ("namespace", namespace),
                ("pod", name),
                ("container", self.container.as_deref()),
                ("cpus", Some(&cpus)),
                ("kubelet", kubelet),
            ];
            agent.ask(&route("plan", &parameters), None).await
        };
        let answers = ask_each(cluster, &questions, |(_, node)| node.clone(), ask).await?;
        Ok(questions
            .into_iter()
            .zip(answers)
            .map(|((pod, node), answer)| Reply { node, pod: Some(pod.name_any()), answer })
            .collect())
    }
}

impl Resize {
    /// Plans the resize, confirms it, patches the pod, and polls the agent until the resize ends or times out.
    pub(crate) async fn run(self, cluster: &Cluster) -> Result<ExitCode> {
        let pod = self.plan.pods.find_one(cluster).await?;
        let planned = self.plan.ask(cluster, std::slice::from_ref(&pod)).await?;
        let Ok(reply) = &planned[0].answer else { return replies::show(&planned, false, self.plan.output) };
        let (plan, cpus) = (&reply.result, self.plan.cpus);
        self.say(&format!("{}\n", reply.text.trim_end()))?;
        let container = plan["container"].as_str().context("the plan names no container")?;
        let promised: CpuSet = serde_json::from_value(plan["this_node"]["cpus"][container].clone()).unwrap_or_default();
        let end = |code: u8, message: &str, resize: Option<status::Resize>| {
            self.plan.output.show(&json!({"plan": plan, "resize": resize, "message": message}), |_| safe(message))?;
            Ok(code.into())
        };
        if plan["this_node"]["outcome"] != "applied"
            || (!promised.is_empty() && Quantity::from_whole(promised.len()) != cpus)
        {
            return end(VIOLATED, "Nothing was changed: on this node the container would not get those CPUs.", None);
        }
        if promised.is_empty() {
            return end(
                VIOLATED,
                "Nothing was changed: the container has no exclusive CPUs to follow. Use `kubectl patch --subresource resize`.",
                None,
            );
        }
        let Some(patch) = patch(&pod, container, cpus) else {
            return end(0, "Nothing was changed: it asks for that already.", None);
        };
        if !self.yes && !confirmed()? {
            return end(VIOLATED, "Nothing was changed.", None);
        }

        let node = &planned[0].node;
        let agent = cluster.agents().await?.remove(node).context("the node's agent has gone")?;
        let status = async || {
            let answer = timeout(cluster.flags.request_timeout, agent.status(node))
                .await
                .map_err(|_| anyhow!("its agent does not answer"))?;
            answer.map_err(|failure| anyhow!("{}", failure.reason().raw()))
        };
        let mut follower =
            Follower { pod: &pod, container, cpus, since: status().await?.at, resize: None, waiting: String::new() };
        let api = Api::<Pod>::namespaced(cluster.client.clone(), &pod.namespace().unwrap_or_default());
        cluster
            .call(
                "resize the pod",
                api.patch_resize(&pod.name_any(), &PatchParams::default(), &Patch::Strategic(patch)),
            )
            .await?;
        let deadline = Instant::now() + self.timeout;
        while Instant::now() < deadline {
            sleep(POLL).await;
            let ending = match status().await {
                Ok(status) => follower.follow(&status, |line| self.say(line))?,
                Err(error) => {
                    follower.waiting = format!("{node} is unknown: {error}");
                    None
                }
            };
            if let Some((code, message)) = ending {
                return end(code, &message, follower.resize);
            }
        }
        end(
            UNDECIDED,
            &format!(
                "After {}: {}. The resize stands; `kubectl pinwarden explain` follows it further.",
                format_duration(self.timeout),
                follower.waiting
            ),
            follower.resize,
        )
    }

    /// Prints progress to standard output or, with JSON output, to standard error.
    fn say(&self, text: &str) -> io::Result<()> {
        let text = safe(text) + if text.ends_with('\n') { "\n\n" } else { "\n" };
        match self.plan.output.format {
            Format::Text => print(&text),
            Format::Json => io::Write::write_all(&mut io::stderr(), text.as_bytes()),
        }
    }
}

/// Prompts the user to confirm the resize. Fails if there is no terminal and no input.
fn confirmed() -> Result<bool> {
    eprint!("Resize it? [y/N] ");
    let mut answer = String::new();
    let was_answered = io::stdin().read_line(&mut answer)? > 0;
    ensure!(was_answered || io::stdin().is_terminal(), "nobody is there to answer; give --yes");
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

/// The patch that resizes `container`, or `None` if it changes nothing. The UID guards against a recreated pod.
fn patch(pod: &Pod, container: &str, cpus: Quantity) -> Option<Value> {
    let spec = pod.spec.as_ref()?;
    let lists =
        [("containers", &spec.containers[..]), ("initContainers", spec.init_containers.as_deref().unwrap_or_default())];
    let (list, found) =
        lists.into_iter().find_map(|(list, all)| Some((list, all.iter().find(|one| one.name == container)?)))?;
    let requested =
        found.resources.as_ref().and_then(|resources| resources.requests.as_ref()?.get("cpu")?.0.parse().ok());
    let amount = json!({"cpu": cpus.to_string()});
    let change = json!({list: [{"name": container, "resources": {"requests": amount, "limits": amount}}]});
    (requested != Some(cpus)).then(|| json!({"metadata": {"uid": pod.uid()}, "spec": change}))
}

/// Tracks one resize through the agent's statuses.
struct Follower<'a> {
    pod: &'a Pod,
    container: &'a str,
    cpus: Quantity,
    /// The time of the agent's last judgement before the patch.
    since: Timestamp,
    resize: Option<status::Resize>,
    /// What the resize is waiting for, to print on a timeout.
    waiting: String,
}

impl Follower<'_> {
    /// Prints each new stage with `say`. Once the resize has ended, returns the exit status and the final message.
    fn follow(&mut self, status: &Status, say: impl Fn(&str) -> io::Result<()>) -> Result<Option<(u8, String)>> {
        let is_target = |subject: &status::Subject| {
            Some(subject.pod_uid.raw()) == self.pod.metadata.uid.as_deref() && subject.container.raw() == self.container
        };
        let Some(container) = status.containers.iter().find(|one| is_target(&one.subject)) else {
            self.waiting = "the container is not running".into();
            return Ok(None);
        };
        let is_ours = |resize: &&status::Resize| {
            resize.to == self.cpus && resize.stages.first().is_some_and(|first| first.at >= self.since)
        };
        let Some(resize) = container.resizes.iter().rfind(is_ours) else {
            self.waiting = "the agent has not seen the request".into();
            return Ok(None);
        };
        let stages_printed = self.resize.replace(resize.clone()).map_or(0, |earlier| earlier.stages.len());
        for reached in resize.stages.iter().skip(stages_printed) {
            say(&format!(
                "  {:>9}  {}",
                format!("+{}", format_duration(between(resize.stages[0].at, reached.at))),
                reached.stage
            ))?;
        }
        let finding = |kind| status.findings.iter().find(|one| one.kind == kind && is_target(&one.subject));
        let has_moved =
            resize.to < resize.from || resize.stages.iter().any(|reached| reached.stage == ResizeStage::ThreadsMoved);
        let reason = resize.reason.as_ref().map(|reason| format!(": {}", reason.raw())).unwrap_or_default();
        let cpus = &container.promise;
        self.waiting = match resize.state {
            ResizeState::Done => format!(
                "it has CPUs {cpus}, and no thread has used the new ones; it is idle, or its threads have masks of their own"
            ),
            state => format!("it is {state}{reason}"),
        };
        Ok(match (resize.state, finding(FindingKind::SizeMismatch).or(finding(FindingKind::IdleCpus))) {
            (ResizeState::Done, _) if has_moved => Some((0, format!("Done: its threads use CPUs {cpus}."))),
            (ResizeState::Infeasible | ResizeState::Replaced, _) => {
                Some((VIOLATED, format!("The resize is {}{reason}. It has CPUs {cpus}.", resize.state)))
            }
            (_, Some(one)) if one.since >= self.since => Some((
                VIOLATED,
                format!("Its threads will not use the new CPUs: {}. {}", one.message.raw(), one.next_step.raw()),
            )),
            _ => None,
        })
    }
}
