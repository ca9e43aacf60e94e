//! Formats the allocation engine's plans and steps as text.

use std::collections::BTreeMap;
use std::fmt::Display;

use agent_engine::alloc::plan::{Decider, Forecast, Plan, name_of};
use agent_engine::alloc::{Node, Outcome, Reason, Step};
use agent_engine::cpuset::{Cpu, CpuSet};
use agent_engine::ids::PodUid;
use agent_engine::quantity::Quantity;
use agent_engine::text::Text;
use agent_engine::topology::Topology;
use agent_engine::view::{NodeView, Quietness};

use crate::cpu_map::CpuMap;

const WIDTH: usize = 100;
/// With more CPUs than this, only the noisiest are listed.
const NOISY_CPUS: usize = 8;

/// The text that `plan` prints: this node's forecast for a resize to `cpus`, the engine's result as a what-if unless
/// pinwarden decides and agrees with it, and the CPU map.
pub fn plan(plan: &Plan, cpus: Quantity, view: &NodeView) -> String {
    let Forecast { outcome, cpus: promises, message, decided_by } = &plan.this_node;
    let matches_engine = *outcome == plan.step.outcome && *promises == plan.step.cpus;
    let answer =
        if *outcome == Outcome::Applied && !matches_engine { "only claimed".into() } else { outcome.to_string() };
    let container = if plan.pod_level { String::new() } else { format!("/{}", plan.container) };
    let mut text = format!("Resize {}{container} to {cpus} CPUs\n\nOn this node: ", plan.step.pod);
    if matches_engine && *decided_by == Decider::Pinwarden {
        text.extend([step(&plan.step), wrapped(message)]);
    } else {
        text.extend([format!(
            "{answer}\n{}\nWhat-if, under KEP-5554 or `manage`: {}",
            wrapped(message),
            step(&plan.step)
        )]);
    }
    let nodes = plan.step.cpus.get(&plan.container).map(|cpus| view.topology.nodes_of(cpus)).unwrap_or_default();
    if nodes.len() > 1 {
        let nodes = comma_separated(nodes.iter().map(|node| node.0));
        text.push_str(&wrapped(&format!(
            "warning: these CPUs span NUMA nodes {nodes}, so some of its memory accesses are remote"
        )));
    }
    let [before, after] = [&plan.before, &plan.after].map(|node| map(node, |uid| name_of(view, uid)));
    format!("{text}\n{}", change(&before, &after, &view.topology).unwrap_or_else(|| before.draw(&view.topology)))
}

/// Formats one allocation step: its outcome, then the details on indented lines.
pub fn step(step: &Step) -> String {
    let mut lines: Vec<String> = step.message.iter().cloned().collect();
    for (name, requests) in &step.requests {
        let place = match (step.cpus.get(name), step.baselines.get(name), &step.pod_shared) {
            (Some(cpus), Some(baseline), _) if cpus != baseline => format!("CPUs {cpus}, baseline {baseline}"),
            (Some(cpus), ..) => format!("CPUs {cpus}"),
            (None, _, Some(pool)) => format!("the pod's shared pool, {pool}"),
            (None, _, None) => "the shared pool".to_owned(),
        };
        let waiting = (requests.desired != requests.allocated)
            .then(|| format!("; desired {}, allocated {}", requests.desired, requests.allocated));
        let restarts = if step.restarts.contains(name) { "; it restarts" } else { "" };
        lines.push(format!("{name}: {place}{}{restarts}", waiting.unwrap_or_default()));
    }
    lines.extend(step.pod_set.iter().map(|set| format!("pod set: {set}")));
    for retry in step.retried.iter().chain(&step.refused) {
        let promises = || comma_separated(retry.cpus.iter().map(|(name, cpus)| format!("{name} has CPUs {cpus}")));
        let detail = retry.message.clone().unwrap_or_else(promises);
        let line =
            format!("the waiting resize of {} is now {}: {detail}", retry.pod, outcome(retry.outcome, retry.reason));
        lines.push(line.trim_end_matches([':', ' ']).to_owned());
    }
    if let Some(fewest) = step.fewest {
        let doubt = if fewest { "" } else { " (fewer might do)" };
        lines.push(format!(
            "it would fit without these pods of lower priority{doubt}: {}",
            comma_separated(&step.would_fit_without)
        ));
    }
    lines.extend(step.inexact_reason.iter().map(|reason| format!("not exact: {reason}")));
    lines.extend(noise(&step.quietness));
    format!("{}\n{}", outcome(step.outcome, step.reason), lines.iter().map(|line| wrapped(line)).collect::<String>())
}

/// Formats an outcome, with its reason in parentheses.
fn outcome(outcome: Outcome, reason: Option<Reason>) -> String {
    reason.map_or_else(|| outcome.to_string(), |reason| format!("{outcome} ({reason})"))
}

fn comma_separated(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// Formats the noise by CPU: one line for each of the noisiest, and one that lists the others.
fn noise(quietness: &BTreeMap<Cpu, Quietness>) -> Vec<String> {
    let mut noisiest: Vec<_> = quietness.iter().collect();
    noisiest.sort_by(|(_, a), (_, b)| {
        b.noise.total_cmp(&a.noise).then(b.interrupts_per_second.total_cmp(&a.interrupts_per_second))
    });
    let quieter: CpuSet = noisiest.iter().skip(NOISY_CPUS).map(|(cpu, _)| **cpu).collect();
    let line = |(cpu, seen): (&Cpu, &Quietness)| {
        format!("seen on CPU {cpu}: {:.2}% noise, {:.0} interrupts/s", seen.noise * 100.0, seen.interrupts_per_second)
    };
    let rest = (!quieter.is_empty()).then(|| format!("no noisier: CPUs {quieter}"));
    noisiest.into_iter().take(NOISY_CPUS).map(line).chain(rest).collect()
}

/// Indents `text` and word-wraps it to `WIDTH` columns.
pub(crate) fn wrapped(text: &str) -> String {
    let mut lines = vec![String::from(" ")];
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() < 4 || line.chars().count() + word.chars().count() < WIDTH => {
                line.extend([" ", word]);
            }
            _ => lines.push(format!("    {word}")),
        }
    }
    lines.join("\n") + "\n"
}

/// Builds the CPU map of `node`, labelling each pod with `name_of`.
pub fn map(node: &Node, name_of: impl Fn(&PodUid) -> Text) -> CpuMap {
    let mut map = CpuMap::new(node.shared(), node.reserved());
    for (uid, _) in node.holdings() {
        for (container, cpus) in node.owners(uid) {
            match container {
                Some(container) => map.own(format_args!("{}/{container}", name_of(uid)), &cpus),
                None => map.own(format_args!("{} (the pod's shared pool)", name_of(uid)), &cpus),
            }
        }
    }
    map
}

/// Draws the before and after maps, or returns `None` if they are equal.
pub fn change(before: &CpuMap, after: &CpuMap, topology: &Topology) -> Option<String> {
    (before != after).then(|| before.draw_change(after, topology))
}
