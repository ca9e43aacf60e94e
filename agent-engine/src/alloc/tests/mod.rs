//! The engine's behaviour as a whole, mostly told as scenarios.

mod admission;

mod lifecycle;
mod plan;
mod properties;
mod resize;

use super::Step;
use super::testing::machine;
use crate::scenario::{Scenario, ScenarioError, Simulation};
use crate::topology::Topology;

/// Twelve CPUs: siblings 0-1, 2-3 and so on, in NUMA nodes 0-5 and 6-11.
pub(crate) fn two_nodes() -> Topology {
    machine(1, 2, 3, 2)
}

/// Parses and runs a scenario, on `topology` unless it has its own.
pub(crate) fn try_run(topology: &Topology, text: &str) -> Result<Vec<Step>, ScenarioError> {
    let scenario = Scenario::parse(text)?;
    let topology = scenario.topology().unwrap_or(topology).clone();
    let mut simulation = Simulation::new(scenario, &topology, [].into())?;
    simulation.prefer_quiet();
    simulation.collect()
}

/// Runs steps written as `admit a init:setup=4 app=2 priority=5`, or as YAML if they start with a brace.
fn run(topology: &Topology, settings: &str, steps: &[&str]) -> Vec<Step> {
    let steps: Vec<String> = steps.iter().map(|step| expand(step)).collect();
    try_run(topology, &format!("{settings}\nsteps: [{}]", steps.join(", "))).unwrap()
}

/// Expands a step's shorthand into YAML.
fn expand(step: &str) -> String {
    if step.starts_with('{') {
        return step.to_owned();
    }
    let mut words = step.split(' ');
    let (action, mut fields) = (words.next().unwrap(), vec![format!("pod: {}", words.next().unwrap())]);
    let (mut init, mut apps) = (Vec::new(), Vec::new());
    for (key, value) in words.map(|word| word.split_once('=').unwrap()) {
        let container = |name, more| format!("{{name: {name}, cpu: {}{more}}}", value.replace('-', "null"));
        match key.split_once(':') {
            Some(("init", name)) => init.push(container(name, "")),
            Some((_, name)) => init.push(container(name, ", restartPolicy: Always")),
            None if ["priority", "gates", "gate", "cpu", "memory"].contains(&key) => {
                fields.push(format!("{key}: {value}"));
            }
            None => apps.push(container(key, "")),
        }
    }
    if matches!(action, "admit" | "resize") {
        fields.push(format!("initContainers: [{}], containers: [{}]", init.join(", "), apps.join(", ")));
    }
    format!("{{{action}: {{{}}}}}", fields.join(", "))
}

/// Formats a step as `applied app=2-3 +other`, where `+` marks a pending resize that it let through.
pub(crate) fn brief(step: &Step) -> String {
    let words = std::iter::once(step.outcome.to_string())
        .chain(step.reason.map(|reason| reason.to_string()))
        .chain(step.cpus.iter().map(|(name, cpus)| format!("{name}={cpus}")))
        .chain(step.pod_shared.iter().map(|pool| format!("pool={pool}")))
        .chain(step.retried.iter().map(|retry| format!("+{}", retry.pod)));
    words.collect::<Vec<_>>().join(" ")
}

/// Runs the steps on the two-node machine, and compares each with its expected brief.
#[track_caller]
fn check(settings: &str, steps: &[(&str, &str)]) -> Vec<Step> {
    let (requests, expected): (Vec<&str>, Vec<&str>) = steps.iter().copied().unzip();
    let results = run(&two_nodes(), settings, &requests);
    assert_eq!(results.iter().map(brief).collect::<Vec<_>>(), expected, "{settings}");
    results
}

/// Kubelet's settings with CPU 0 reserved.
fn kubelet(more: &str) -> String {
    format!("kubelet: {{reservedSystemCPUs: 0, {more}}}")
}

const SINGLE_NODE: &str = "topologyManagerPolicy: single-numa-node";
const WHOLE_CORES: &str = "cpuManagerPolicyOptions: {full-pcpus-only: true}";
const POD_SETS: &str =
    "topologyManagerPolicy: best-effort, topologyManagerScope: pod, featureGates: {PodLevelResourceManagers: true}";
