//! `resize`: plans, asks for confirmation, and then patches and follows one pod after another.

mod eviction;
mod follower;
mod size;
mod template;

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use agent_engine::alloc::plan::Target;
use agent_engine::cpuset::CpuSet;
use agent_engine::quantity::Quantity;
use agent_engine::status;
use agent_engine::time::format_duration;
use anyhow::{Context, Result, anyhow, ensure};
use cli_common::exit::{UNDECIDED, VIOLATED};
use cli_common::moment::parse_span;
use cli_common::output::{Format, print};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use self::eviction::Victims;
use self::follower::{Follower, Goal};
use self::size::Size;
use self::template::Template;
use super::plan::Plan;
use super::replies::{self, safe};
use crate::cluster::{Cluster, node_of};
use crate::pods::full_name;

const POLL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(crate) struct Resize {
    #[command(flatten)]
    plan: Plan,
    /// If a growth lacks room, evict the pods of lower priority that are in its way
    #[arg(long)]
    evict: bool,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// How long to follow each pod
    #[arg(long, value_name = "SPAN", default_value = "2m", value_parser = parse_span)]
    timeout: Duration,
}

/// What became of one pod, or of the whole command.
#[derive(Clone, Serialize)]
struct Outcome {
    plan: Value,
    resize: Option<status::Resize>,
    message: String,
    #[serde(skip)]
    code: u8,
}

/// One pod, and what its plan calls for.
struct Replica<'a> {
    pod: &'a Pod,
    plan: Value,
    size: Size,
    victims: Victims,
}

impl Resize {
    /// Runs `kubectl pinwarden resize`.
    pub(crate) async fn run(self, cluster: &Cluster) -> Result<ExitCode> {
        let (choice, workload) = (&self.plan.pods, self.plan.pods.workload());
        let mut pods = if workload.is_some() {
            choice.find_running(cluster).await?
        } else {
            vec![choice.find_one(cluster).await?]
        };
        ensure!(pods.iter().all(|pod| pod.namespace() == pods[0].namespace()), "several namespaces have it; give -n");
        // As a rolling update goes: from the highest ordinal down.
        pods.sort_by_key(|pod| std::cmp::Reverse((pod.name_any().len(), pod.name_any())));
        let (planned, mut replicas) = (self.plan.ask(cluster, &pods).await?, Vec::new());
        for (pod, reply) in pods.iter().zip(&planned) {
            let Ok(answer) = &reply.answer else { return replies::show(&planned, pods.len() > 1, self.plan.output) };
            self.say(&format!("{}\n", answer.text.trim_end()))?;
            replicas.push(Replica::new(pod, answer.result.clone(), &self.plan)?);
        }
        // Shrinks go first. A growth on the same node may need their CPUs, which its plan cannot know.
        replicas.sort_by_key(|replica| !replica.shrinks());
        let mut freed_on = Vec::new();
        for replica in &mut replicas {
            let node = node_of(replica.pod)?;
            if replica.plan["this_node"]["outcome"] == "deferred" && freed_on.contains(&node) {
                continue;
            }
            if let Some(why) = self.obstacle(cluster, replica).await? {
                return self.end(replica.outcome(VIOLATED, format!("Nothing was changed: {why}")), &[]);
            }
            freed_on.extend(replica.shrinks().then_some(node));
        }
        let first = &replicas[0];
        let template = match workload {
            Some(("StatefulSet", name)) => Some(Template::check(cluster, name, &pods, &first.size).await?),
            Some((kind, _)) => {
                self.say(&format!(
                    "A {kind}'s template cannot follow without restarting its pods, so it stays as it is. \
                     A pod that is recreated has the template's size."
                ))?;
                None
            }
            None => None,
        };
        let template = template.filter(|template| !template.has(&first.size));
        if template.is_none() && replicas.iter().all(Replica::is_done) {
            return self.end(first.outcome(0, "Nothing was changed: it asks for that already.".into()), &[]);
        }
        if !self.yes && !confirmed()? {
            return self.end(first.outcome(VIOLATED, "Nothing was changed.".into()), &[]);
        }
        let goal = if template.is_some() || pods.len() > 1 { Goal::CpusAssigned } else { Goal::ThreadsMoved };
        Box::pin(self.resize_all(cluster, &replicas, template, goal)).await
    }

    /// Resizes each replica that needs it, up to the first failure, and then the template.
    async fn resize_all(
        &self,
        cluster: &Cluster,
        replicas: &[Replica<'_>],
        template: Option<Template<'_>>,
        goal: Goal,
    ) -> Result<ExitCode> {
        let mut outcomes = Vec::new();
        for replica in replicas.iter().filter(|replica| !replica.is_done()) {
            let outcome = self.resize_one(cluster, replica, goal).await?;
            if goal == Goal::ThreadsMoved {
                return self.end(outcome, &[]);
            }
            self.say(&format!("{}: {}", full_name(replica.pod), outcome.message))?;
            outcomes.push(outcome.clone());
            if outcome.code != 0 {
                let message = format!("Stopped at {}. Run this again to go on.", full_name(replica.pod));
                return self.end(Outcome { message, ..outcome }, &outcomes);
            }
        }
        let first = &replicas[0];
        let mut message = format!("Done: all {} replicas have {} CPUs", replicas.len(), first.size.cpus);
        if let Some(template) = template {
            let unfinished = "the replicas are resized, and the template has yet to follow; run this again";
            template.follow(&first.size, self.timeout).await.context(unfinished)?;
            message.push_str(", and so has the template");
        }
        let last = outcomes.last().cloned().unwrap_or_else(|| first.outcome(0, String::new()));
        self.end(Outcome { message: message + ".", ..last }, &outcomes)
    }

    /// Why the pod would not get its CPUs, if so. With `--evict`, finds and shows its victims.
    async fn obstacle(&self, cluster: &Cluster, replica: &mut Replica<'_>) -> Result<Option<String>> {
        let Replica { pod, plan, size, victims } = replica;
        let in_the_way: Vec<String> = serde_json::from_value(plan["would_fit_without"].clone()).unwrap_or_default();
        let moves_cpus = plan["this_node"]["decided_by"] == "pinwarden" || plan["this_node"]["outcome"] == "deferred";
        if !in_the_way.is_empty() && moves_cpus && plan["mode"] == "manage" {
            if !self.evict {
                return Ok(Some(format!("the node has no room. --evict would evict {}.", in_the_way.join(", "))));
            }
            *victims = Victims::find(cluster, pod, &in_the_way).await?;
            victims.describe().map_or(Ok(()), |line| self.say(&line))?;
            return Ok(victims.refusal(cluster, pod).await?.map(|why| format!("{why}.")));
        }
        let promised = size.container.as_ref().map_or(&plan["pod_set"], |name| &plan["this_node"]["cpus"][name]);
        let promised: CpuSet = serde_json::from_value(promised.clone()).unwrap_or_default();
        let has_other_size = !promised.is_empty() && Quantity::from_whole(promised.len()) != size.cpus;
        Ok(if plan["this_node"]["outcome"] != "applied" || has_other_size {
            Some("on this node the container would not get those CPUs.".into())
        } else if promised.is_empty() {
            Some("the container has no exclusive CPUs to follow. Use `kubectl patch --subresource resize`.".into())
        } else {
            None
        })
    }

    /// Patches the pod, evicts its victims, and polls the agent until the resize ends or times out.
    async fn resize_one(&self, cluster: &Cluster, replica: &Replica<'_>, goal: Goal) -> Result<Outcome> {
        let Replica { pod, plan, size, victims } = replica;
        let node = &node_of(pod)?;
        let agent = cluster.agents().await?.remove(node).context("the node's agent has gone")?;
        let status = async || {
            let answer = timeout(cluster.flags.request_timeout, agent.status(node))
                .await
                .map_err(|_| anyhow!("its agent does not answer"))?;
            answer.map_err(|failure| anyhow!("{}", failure.reason().raw()))
        };
        let (container, since) = (plan["container"].as_str().unwrap_or_default(), status().await?.at);
        let mut follower =
            Follower { pod, container, cpus: size.cpus, goal, since, resize: None, waiting: String::new() };
        let change = pod.spec.as_ref().and_then(|spec| size.patch(spec)).context("the pod lacks that container")?;
        // The UID guards against a recreated pod.
        let (pods, patch) = (cluster.pods_beside(pod), json!({"metadata": {"uid": pod.uid()}, "spec": change}));
        cluster
            .call(
                "resize the pod",
                pods.patch_resize(&pod.name_any(), &PatchParams::default(), &Patch::Strategic(patch)),
            )
            .await?;
        // After the patch, so that the scheduler sends no other pod to the room that this makes.
        if let Some(why) = victims.evict(cluster, pod).await? {
            return Ok(replica.outcome(VIOLATED, format!("The resize stands, deferred: {why}.")));
        }
        let deadline = Instant::now() + self.timeout;
        while Instant::now() < deadline {
            sleep(POLL).await;
            match status().await {
                Ok(status) => {
                    if let Some((code, message)) = follower.follow(&status, |line| self.say(line))? {
                        return Ok(Outcome { resize: follower.resize, ..replica.outcome(code, message) });
                    }
                }
                Err(error) => follower.waiting = format!("{node} is unknown: {error}"),
            }
        }
        let (waited, why) = (format_duration(self.timeout), follower.waiting);
        let message =
            format!("After {waited}: {why}. The resize stands; `kubectl pinwarden explain` follows it further.");
        Ok(Outcome { resize: follower.resize, ..replica.outcome(UNDECIDED, message) })
    }

    /// Prints how the command ended. `replicas` are those of a workload that it tried to resize.
    fn end(&self, outcome: Outcome, replicas: &[Outcome]) -> Result<ExitCode> {
        let mut result = json!(outcome);
        if self.plan.pods.workload().is_some() {
            result["replicas"] = json!(replicas);
        }
        let Outcome { message, code, .. } = outcome;
        self.plan.output.show(&result, |_| safe(&message))?;
        Ok(code.into())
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

impl<'a> Replica<'a> {
    /// Pairs a pod with the agent's plan for its resize, and works out its new size.
    fn new(pod: &'a Pod, plan: Value, asked: &Plan) -> Result<Self> {
        let container = plan["container"].as_str().context("the plan names no container")?;
        let container = matches!(asked.size.target(), Target::Container(_)).then(|| container.into());
        Ok(Self { pod, plan, size: Size { container, cpus: asked.size.cpus() }, victims: Victims::default() })
    }

    /// Whether the pod already asks for the new size, and no resize to it is still waiting.
    fn is_done(&self) -> bool {
        self.pod.spec.as_ref().is_some_and(|spec| self.size.is_in(spec)) && self.plan["changes_cpus"] != true
    }

    /// Whether the pod, or its container, now has more CPUs than it is to have.
    fn shrinks(&self) -> bool {
        self.size.is_below_grant_of(self.pod)
    }

    /// The result of this pod's resize, with its exit status and message.
    fn outcome(&self, code: u8, message: String) -> Outcome {
        Outcome { plan: self.plan.clone(), resize: None, message, code }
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
