//! Starts the simulated kubelet: the CPUs that it sees, what it reserves, and the checks by which it would refuse.

use std::collections::BTreeSet;

use super::forms::{FETCH, Hotplug};
use super::input::ScenarioError;
use super::lscpu::Guess;
use super::setup::{Basis, Setup};
use crate::alloc::Node;
use crate::kubelet::config::{CpuPolicy, KubeletConfig};
use crate::kubelet::refusal;
use crate::pod::ResourceList;
use crate::quantity::Quantity;
use crate::topology::Topology;

const REFUSES: &str = "kubelet would not start";

pub(super) struct Started {
    pub node: Node,
    pub topology: Topology,
    /// The allocatable CPU that a real node's settings imply, if the scenario gives none.
    pub implied: Option<ResourceList>,
    /// Why no prediction on this node is exact.
    pub doubts: Vec<String>,
}

/// Simulates kubelet's start: gives its topology and configuration, or why it would refuse to start.
pub(super) fn start(setup: &Setup, machine: &Topology) -> Result<Started, ScenarioError> {
    let (topology, mut config) = (online(machine, &setup.kubelet.hotplug), setup.config.clone());
    let mut doubts = setup.kubelet.doubts.clone();
    let pins = config.cpu_policy == CpuPolicy::Static;
    if let Some(installer) =
        setup.kubelet.reserving.filter(|_| setup.basis == Basis::Files && config.reserved_cpus.is_empty())
    {
        let [least, most] = installer.reservation(topology.cpus.len()).map(|own| config.reserved_amount + own);
        config.reserved_amount = least;
        doubts.extend((pins && least.rounded_up() != most.rounded_up()).then(|| {
            format!("{installer} reserves {} to {} CPUs here, by its version", least.rounded_up(), most.rounded_up())
        }));
    }
    // OpenShift's workload partitioning shows only in the checkpoint.
    config.workload_partitioning |= setup.kubelet.is_openshift
        && !config.reserved_cpus.is_empty()
        && setup
            .checkpoint
            .as_ref()
            .is_some_and(|(_, all)| !all.shared.is_empty() && !all.shared.intersects(&config.reserved_cpus));
    let mut node = Node::new(&topology, &config).map_err(|error| ScenarioError::at("kubelet", error))?;
    node.set_allocatable(setup.allocatable.clone());
    if let Some((policy, assignments)) = &setup.checkpoint {
        let config = KubeletConfig { reserved_cpus: node.reserved().clone(), ..config.clone() };
        let known = (setup.basis != Basis::Nothing).then_some(&config);
        if let Some(reason) = refusal(assignments, *policy, known, &topology.online()) {
            return Err(ScenarioError::at("checkpoint", format_args!("{REFUSES} with it: {reason}")));
        }
    }
    if setup.basis == Basis::Files {
        check_settings(setup, &config).map_err(|why| {
            ScenarioError::at("kubelet", format_args!("{REFUSES}: {why}; if a file is missing, {FETCH}"))
        })?;
    }
    let uses_caches = config.cpu_policy_options.is_on("prefer-align-cpus-by-uncorecache");
    let guesses = setup.guesses.iter().filter(|&&guess| pins && (guess != Guess::Caches || uses_caches));
    doubts.extend(guesses.map(Guess::to_string));
    doubts.extend((pins && setup.basis == Basis::Nothing).then(|| "no file gives kubelet's settings".into()));
    let cpu = Quantity::from_whole(topology.cpus.len()).saturating_sub(config.reserved_quantity());
    let implied = (setup.basis == Basis::Files && setup.allocatable.0.is_empty())
        .then(|| ResourceList([("cpu".into(), cpu)].into()));
    Ok(Started { node, topology, implied, doubts })
}

/// Runs kubelet's start-up checks of its settings, which a scenario in `simulate`'s own format is spared.
fn check_settings(setup: &Setup, config: &KubeletConfig) -> Result<(), &'static str> {
    let is_set = |field: &str| {
        setup.kubelet.fields.get(field).and_then(|value| value.as_str()).is_some_and(|value| !value.is_empty())
    };
    if config.cpu_policy == CpuPolicy::Static && config.reserved_quantity().milli() == 0 {
        Err("policy static needs reserved CPUs, and no file reserves any")
    } else if config.cpu_policy == CpuPolicy::None && !config.cpu_policy_options.0.is_empty() {
        Err("cpuManagerPolicyOptions need cpuManagerPolicy static")
    } else if !config.reserved_cpus.is_empty() && (is_set("kubeReservedCgroup") || is_set("systemReservedCgroup")) {
        Err("reservedSystemCPUs cannot be used with kubeReservedCgroup or systemReservedCgroup")
    } else {
        Ok(())
    }
}

/// The machine without the CPUs that its configuration takes offline. With SMT off, each core keeps its first thread.
fn online(machine: &Topology, Hotplug { offline, is_smt_off }: &Hotplug) -> Topology {
    let (mut topology, mut cores) = (machine.clone(), BTreeSet::new());
    topology.cpus.retain(|place| (cores.insert(place.core) || !is_smt_off) && !offline.contains(place.cpu));
    topology
}
