//! A node's fixed allocation settings (`Allocator`), and a tentative decision made with them (`Draft`).

use std::collections::BTreeMap;

use super::choose::chooser::Chooser;
use super::eligibility::{PodRule, qos_class};
use super::machine::Machine;
use super::numa::hints::{Demand, align};
use super::numa_mask::{NumaMask, is_strict};
use super::policy::{ConfigError, Rules, check_topology_manager, checked_options};
use super::refusal::{Caveat, Caveats, Reason, Refusal, cpus_phrase};
use crate::cpuset::CpuSet;
use crate::ids::ContainerName;
use crate::kubelet::config::{CpuPolicy, KubeletConfig, MemoryPolicy, TopologyPolicy, TopologyScope};
use crate::pod::{Pod, QosClass};
use crate::topology::Topology;

/// A set of assigned CPUs, and its baseline: the subset that every resize must keep.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    pub cpus: CpuSet,
    pub baseline: CpuSet,
}

impl Grant {
    /// A container's exclusive CPUs at admission, when all of them are its baseline.
    pub(crate) fn new(cpus: CpuSet) -> Self {
        Self { baseline: cpus.clone(), cpus }
    }

    /// The CPUs that a resize to `count` must keep: all on growth, and the baseline on a shrink.
    pub fn kept_for(&self, count: usize) -> Result<&CpuSet, Refusal> {
        let Self { cpus, baseline } = self;
        if baseline.is_empty() || !baseline.is_subset(cpus) {
            let message = format!("has CPUs {cpus}, which do not hold its recorded baseline \"{baseline}\"");
            return Err(Refusal::new(Reason::BaselineNotSubset, message));
        }
        if count < baseline.len() {
            let message =
                format!("cannot shrink below the {} that it started with ({baseline})", cpus_phrase(baseline.len()));
            return Err(Refusal::new(Reason::BelowBaseline, message));
        }
        Ok(if count < cpus.len() { baseline } else { cpus })
    }
}

/// All the CPUs assigned to one pod.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holding {
    /// The containers with exclusive CPUs. A finished init container keeps its own, which later ones may share.
    pub containers: BTreeMap<ContainerName, Grant>,
    pub pod_set: Option<Grant>,
    /// The part of the pod set that each non-exclusive container runs on.
    pub pooled: BTreeMap<ContainerName, CpuSet>,
}

impl Holding {
    /// Every CPU that the pod keeps out of the shared pool.
    pub fn cpus(&self) -> CpuSet {
        self.containers.values().chain(&self.pod_set).map(|grant| &grant.cpus).collect()
    }

    /// Each container that has a checkpoint entry, with its CPUs.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (&ContainerName, &CpuSet)> {
        self.containers.iter().map(|(name, grant)| (name, &grant.cpus)).chain(&self.pooled)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Allocator {
    pub chooser: Chooser,
    pub config: KubeletConfig,
    pub reserved: CpuSet,
    /// For the pod being decided: the NUMA nodes of each container's devices.
    pub devices: BTreeMap<ContainerName, NumaMask>,
}

impl Allocator {
    /// Validates `config` against the topology as kubelet does, and picks the reserved CPUs.
    pub(super) fn new(topology: &Topology, config: &KubeletConfig) -> Result<Self, ConfigError> {
        let machine = Machine::new(topology);
        if machine.online.is_empty() {
            return Err(ConfigError::NoCpus);
        }
        let options = checked_options(config, &machine)?;
        check_topology_manager(config, &machine)?;
        let outside = &config.reserved_cpus - &machine.online;
        if !outside.is_empty() {
            return Err(ConfigError::ReservedOutside(outside));
        }
        let chooser = Chooser::on(machine, Rules::of(config.version), options);
        let reserved = if config.reserved_cpus.is_empty() {
            let count = config.reserved_amount.rounded_up();
            let chosen = chooser.take(&chooser.machine.online, None, count, 0, &mut Caveats::new());
            chosen.map_err(|_| ConfigError::ReservedTooMany(count))?
        } else {
            config.reserved_cpus.clone()
        };
        Ok(Self { chooser, config: config.clone(), reserved, devices: BTreeMap::new() })
    }

    /// The shared pool when nothing is assigned.
    pub(super) fn whole_pool(&self) -> CpuSet {
        let online = &self.chooser.machine.online;
        if self.config.keeps_reserved_cpus_apart() { online - &self.reserved } else { online.clone() }
    }

    /// How the pod's containers qualify for exclusive CPUs under this node's CPU manager policy.
    pub(super) fn rule(&self, pod: &Pod) -> PodRule {
        if self.config.cpu_policy == CpuPolicy::Static {
            PodRule::of(pod, &self.config)
        } else {
            PodRule::NothingPinned
        }
    }

    /// Whether the topology manager is active with scope `pod`.
    pub(super) fn aligns_whole_pods(&self) -> bool {
        self.config.topology_scope == TopologyScope::Pod && self.config.topology_policy != TopologyPolicy::None
    }

    /// A caveat for each hint provider (devices, memory) that kubelet would also consult for this pod, and for its claims.
    pub(super) fn hint_provider_caveats(&self, pod: &Pod) -> Caveats {
        let (policy, rule) = (self.config.topology_policy, self.rule(pod));
        let pinned = matches!(rule, PodRule::PodSet(_))
            || pod.containers().any(|container| rule.placement(Some(container), None).count() > 0);
        let claims = (!pod.spec.resource_claims.is_empty()).then_some(Caveat::Claims).into_iter();
        if policy == TopologyPolicy::None || !(pinned || is_strict(policy)) {
            return claims.collect();
        }
        let devices = pod.asks_for_devices() && self.devices.is_empty();
        let memory = self.config.memory_policy == MemoryPolicy::Static && qos_class(pod) == QosClass::Guaranteed;
        claims.chain(devices.then_some(Caveat::Devices)).chain(memory.then_some(Caveat::MemoryManager)).collect()
    }
}

/// The CPUs that kubelet reserves: those listed, or else the ones that it picks for the reserved amount.
pub fn reserved_cpus(topology: &Topology, config: &KubeletConfig) -> CpuSet {
    if !config.reserved_cpus.is_empty() {
        return config.reserved_cpus.clone();
    }
    Allocator::new(topology, config).map(|allocator| allocator.reserved).unwrap_or_default()
}

/// A decision for one pod, made on a copy of the shared pool so that a refusal changes nothing.
pub(super) struct Draft<'a> {
    pub allocator: &'a Allocator,
    pub shared: CpuSet,
    pub caveats: Caveats,
}

impl<'a> Draft<'a> {
    /// Starts a trial allocation on a copy of the shared pool.
    pub(super) fn new(allocator: &'a Allocator, shared: CpuSet) -> Self {
        Self { allocator, shared, caveats: Caveats::new() }
    }

    /// The CPUs that can be assigned: the shared pool minus the reserved CPUs.
    pub(super) fn free(&self) -> CpuSet {
        &self.shared - &self.allocator.reserved
    }

    /// Picks the NUMA nodes for a container's demand, or for the whole pod's if `container` is `None`.
    /// New CPUs come from the devices' nodes, unless the policy is `best-effort` and those have too few.
    pub(super) fn align(
        &mut self,
        demand: &Demand,
        container: Option<&ContainerName>,
    ) -> Result<Option<NumaMask>, Refusal> {
        let Allocator { chooser, config, devices, .. } = self.allocator;
        let own = devices.iter().filter(|(name, _)| container.is_none_or(|container| container == *name));
        let nodes: NumaMask = own.flat_map(|(_, mask)| mask.nodes()).collect();
        let zone = chooser.zone(nodes);
        let near = Demand {
            available: &demand.available - &(&self.free() - &zone),
            required: demand.required.clone(),
            ..*demand
        };
        let fits = near.available.len() + near.required.len() >= near.count;
        if zone.is_empty() || !(fits || is_strict(config.topology_policy)) {
            return align(chooser, config, demand, &mut self.caveats);
        }
        align(chooser, config, &near, &mut self.caveats).map_err(|refusal| Refusal {
            message: format!("{}, counting only CPUs beside its devices ({zone})", refusal.message),
            ..refusal
        })
    }

    /// Runs the `full-pcpus-only` check on this draft's pool. `held` counts a resized container's current CPUs.
    pub(super) fn check_whole_cores(&self, count: usize, held: usize) -> Result<(), Refusal> {
        self.allocator.chooser.check_whole_cores(count, held, &self.shared, &self.allocator.reserved)
    }
}
