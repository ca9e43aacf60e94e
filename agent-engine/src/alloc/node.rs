//! A node's pods and their CPUs, through admissions, resizes and removals.

use std::collections::BTreeMap;

use super::allocator::{Allocator, Draft, Holding};
use super::eligibility::{Resource, qos_class};
use super::outcome::Outcome;
use super::policy::ConfigError;
use super::refusal::{Caveats, Reason, Refusal};
use super::request::{self, Load};
use super::tenants::{Pending, PodState, Rank, Tenants};
use crate::cpuset::{Cpu, CpuSet};
use crate::ids::{ContainerName, PodUid};
use crate::kubelet::config::{KubeletConfig, MemoryPolicy};
use crate::pod::{Pod, QosClass, ResourceList};
use crate::quantity::Quantity;
use crate::text::Text;
use crate::topology::Topology;
use crate::view::{DeviceNodes, Quietness};

/// The result of an admission or a resize.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Decision {
    pub outcome: Outcome,
    /// `None` exactly when the outcome is `Applied`.
    pub refusal: Option<Refusal>,
    /// Why kubelet might decide otherwise; empty for an exact prediction.
    pub caveats: Caveats,
    /// The containers that an applied resize restarts.
    pub restarts: Vec<ContainerName>,
}

impl Decision {
    /// The decision that refuses an admission or a resize.
    pub(crate) fn refused(outcome: Outcome, refusal: Refusal) -> Self {
        Self { outcome, refusal: Some(refusal), ..Self::default() }
    }
}

/// A call that makes no sense for the node's state.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NodeError {
    #[error("pod {0} is not on the node")]
    UnknownPod(PodUid),
    #[error("pod {0} is on the node already")]
    DuplicatePod(PodUid),
    #[error("CPUs {0} are not in the topology")]
    OutsideTopology(CpuSet),
    #[error("CPUs {0} are assigned to pod {1} already")]
    Overlap(CpuSet, PodUid),
}

/// A model of one node's CPU assignments, which admits, resizes and removes pods.
#[derive(Clone, Debug)]
pub struct Node {
    pub(super) allocator: Allocator,
    pub(super) shared: CpuSet,
    pub(crate) tenants: Tenants,
    pub(super) allocatable: ResourceList,
    pub(super) load: Load,
    waits: u64,
}

impl Node {
    /// An empty node. It assigns CPUs only if `config` names the static policy, by the rules of its version.
    pub fn new(topology: &Topology, config: &KubeletConfig) -> Result<Self, ConfigError> {
        let allocator = Allocator::new(topology, config)?;
        let (shared, allocatable) = (allocator.whole_pool(), ResourceList::default());
        Ok(Self { allocator, shared, tenants: Tenants::default(), allocatable, load: Load::default(), waits: 0 })
    }

    /// Turns on request accounting for the CPU and memory listed.
    pub(crate) fn set_allocatable(&mut self, allocatable: ResourceList) {
        self.allocatable = allocatable;
    }

    /// Breaks ties toward quiet CPUs from now on. The results are then no longer kubelet's.
    pub(crate) fn prefer_quiet(&mut self, quietness: &BTreeMap<Cpu, Quietness>) {
        self.allocator.chooser.prefer_quiet(quietness);
    }

    /// Aligns the following requests, which must be for `pod`, with the NUMA nodes of its devices.
    pub(crate) fn follow_devices(&mut self, pod: &PodUid, devices: &DeviceNodes) {
        let own = devices.iter().filter(|(key, _)| key.pod == *pod);
        self.allocator.devices =
            own.map(|(key, nodes)| (key.container.clone(), nodes.iter().copied().collect())).collect();
    }

    /// The shared pool.
    pub fn shared(&self) -> &CpuSet {
        &self.shared
    }

    /// The node's online CPUs.
    pub(crate) fn online(&self) -> &CpuSet {
        &self.allocator.chooser.machine.online
    }

    /// The CPUs that kubelet reserves, and never assigns.
    pub fn reserved(&self) -> &CpuSet {
        &self.allocator.reserved
    }

    /// The CPUs assigned to a pod; `None` if it is not on the node.
    pub fn holding(&self, pod: &PodUid) -> Option<&Holding> {
        self.tenants.get(pod).map(|tenant| &tenant.holding)
    }

    /// Every pod on the node, with its assigned CPUs.
    pub fn holdings(&self) -> impl Iterator<Item = (&PodUid, &Holding)> {
        self.tenants.iter().map(|(uid, tenant)| (uid, &tenant.holding))
    }

    /// Adds a pod with CPUs that are already assigned. `allocated` has the requests for which they were assigned.
    pub(crate) fn restore(&mut self, uid: &PodUid, allocated: Pod, holding: Holding) -> Result<(), NodeError> {
        self.check_absent(uid)?;
        let cpus = holding.cpus();
        let outside = &cpus - &self.allocator.chooser.machine.online;
        if !outside.is_empty() {
            return Err(NodeError::OutsideTopology(outside));
        }
        if !cpus.is_subset(&self.shared)
            && let Some((other, theirs)) = self.holdings().find(|(_, theirs)| theirs.cpus().intersects(&cpus))
        {
            return Err(NodeError::Overlap(&theirs.cpus() & &cpus, other.clone()));
        }
        self.insert(uid, allocated, holding);
        Ok(())
    }

    /// Admits a pod as kubelet would. A rejected pod is not on the node afterwards.
    pub fn admit(&mut self, uid: &PodUid, pod: Pod) -> Result<Decision, NodeError> {
        self.check_absent(uid)?;
        let room = || Load::of(&pod).check_room(Load::default(), self.load, &self.allocatable);
        if let Err(refusal) = request::check_spec(&pod).and_then(|()| room()) {
            return Ok(Decision::refused(Outcome::Rejected, refusal));
        }
        let mut draft = Draft::new(&self.allocator, self.shared.clone());
        let admitted = draft.admit(&pod);
        let caveats = &draft.caveats | &self.allocator.hint_provider_caveats(&pod);
        Ok(match admitted {
            Ok(holding) => {
                self.insert(uid, pod, holding);
                Decision { caveats, ..Decision::default() }
            }
            Err(refusal) => Decision { caveats, ..Decision::refused(Outcome::Rejected, refusal) },
        })
    }

    /// Resizes a pod to the resources in `desired`, atomically. Replaces any pending resize, unless the API server
    /// would have refused the request.
    pub fn resize(&mut self, uid: &PodUid, desired: Pod) -> Result<Decision, NodeError> {
        let tenant = self.tenant(uid)?;
        if let Err(refusal) = request::check_change(&tenant.allocated, &desired) {
            return Ok(Decision::refused(Outcome::Infeasible, refusal));
        }
        self.attempt(uid, desired)
    }

    /// Frees a pod's CPUs. False if it was not on the node.
    pub fn remove(&mut self, uid: &PodUid) -> bool {
        let Some(tenant) = self.tenants.remove(uid) else { return false };
        self.shared |= &(&tenant.holding.cpus() & &self.allocator.whole_pool());
        self.load = self.load.minus(tenant.load);
        true
    }

    /// Replaces a pod's resize gates, which initially come from its annotation.
    pub(crate) fn set_gates(&mut self, uid: &PodUid, gates: impl IntoIterator<Item = Text>) -> Result<(), NodeError> {
        self.update(uid, |tenant| tenant.gates = gates.into_iter().collect())
    }

    /// Retries deferred and newly ungated resizes in kubelet's order, until nothing changes. Returns the resizes whose
    /// outcome changed.
    pub(crate) fn retry(&mut self) -> Vec<(PodUid, Decision)> {
        let (mut changed, limits) = (Vec::new(), Load::limits(&self.allocatable));
        loop {
            let (already, mut last) = (changed.len(), None);
            while let Some((turn, uid)) = self.tenants.next_to_retry(last, self.load, limits) {
                last = Some(turn);
                changed.extend(self.retry_one(&uid).map(|decision| (uid, decision)));
            }
            if changed.len() == already {
                return changed;
            }
        }
    }

    /// Retries one pod's pending resize, if it has one.
    fn retry_one(&mut self, uid: &PodUid) -> Option<Decision> {
        let desired = self.tenants.get(uid)?.pending.as_ref()?.desired.clone();
        self.attempt(uid, desired).ok()
    }

    /// Applies a validated resize, or records it as pending: gated, deferred or infeasible.
    fn attempt(&mut self, uid: &PodUid, desired: Pod) -> Result<Decision, NodeError> {
        let tenant = self.tenant(uid)?;
        let allocated = &tenant.allocated;
        let mut draft = Draft::new(&self.allocator, self.shared.clone());
        let result = if !Resource::BOTH.into_iter().any(|resource| request::changes(allocated, &desired, resource)) {
            Ok(tenant.holding.clone())
        } else if tenant.gates.is_empty() {
            self.fit(tenant, &desired, &mut draft, self.load)
        } else {
            let gates: Vec<String> = tenant.gates.iter().map(Text::to_string).collect();
            Err(Refusal::new(Reason::ResizeGates, format!("the resize waits for its gates: {}", gates.join(", "))))
        };
        let (shared, caveats) = (draft.shared, &draft.caveats | &self.allocator.hint_provider_caveats(&desired));
        let (restarts, load, waits) = (request::restarts(allocated, &desired), Load::of(&desired), self.waits);
        match result {
            Ok(holding) => {
                let released = self.update(uid, |tenant| {
                    (tenant.allocated.spec, tenant.holding, tenant.pending) = (desired.spec, holding, None);
                    std::mem::replace(&mut tenant.load, load)
                })?;
                (self.shared, self.load) = (shared, self.load.minus(released).plus(load));
                Ok(Decision { caveats, restarts, ..Decision::default() })
            }
            Err(refusal) => {
                let outcome = match refusal.reason {
                    Reason::ResizeGates => Outcome::Gated,
                    Reason::NodeFull => Outcome::Deferred,
                    _ => Outcome::Infeasible,
                };
                self.update(uid, |tenant| {
                    let earlier = tenant.pending.take().filter(|pending| pending.outcome == outcome);
                    let since = earlier.map_or(waits, |pending| pending.since);
                    tenant.pending = Some(Pending { desired, load, outcome, since });
                })?;
                self.waits += 1;
                let caveats = if refusal.reason == Reason::TopologyAffinity { caveats } else { Caveats::new() };
                Ok(Decision { caveats, ..Decision::refused(outcome, refusal) })
            }
        }
    }

    /// The pod's CPUs after a trial resize on `draft`. `load` is the total of all requests on the node.
    pub(super) fn fit(
        &self,
        tenant: &PodState,
        desired: &Pod,
        draft: &mut Draft<'_>,
        load: Load,
    ) -> Result<Holding, Refusal> {
        Load::of(desired).check_room(tenant.load, load.minus(tenant.load), &self.allocatable)?;
        if self.allocator.config.memory_policy == MemoryPolicy::Static
            && qos_class(desired) == QosClass::Guaranteed
            && request::changes(&tenant.allocated, desired, Resource::Memory)
        {
            let message = "a Guaranteed pod's memory cannot be resized under the static memory manager";
            return Err(Refusal::new(Reason::StaticMemoryManager, message));
        }
        draft.resize(&tenant.allocated, desired, &tenant.holding)
    }

    /// Adds a pod without checks, and takes its CPUs out of the shared pool.
    fn insert(&mut self, uid: &PodUid, allocated: Pod, holding: Holding) {
        let (load, gates) = (Load::of(&allocated), allocated.resize_gates().collect());
        self.shared -= &holding.cpus();
        self.load = self.load.plus(load);
        self.tenants.insert(uid, PodState { allocated, load, holding, gates, pending: None });
    }

    /// Fails if a pod with this UID is already on the node.
    fn check_absent(&self, uid: &PodUid) -> Result<(), NodeError> {
        if self.tenants.contains_key(uid) { Err(NodeError::DuplicatePod(uid.clone())) } else { Ok(()) }
    }

    /// The state of a pod on the node.
    pub(crate) fn tenant(&self, uid: &PodUid) -> Result<&PodState, NodeError> {
        self.tenants.get(uid).ok_or_else(|| NodeError::UnknownPod(uid.clone()))
    }

    /// Applies `change` to a pod's state, and reindexes the pod.
    pub(crate) fn update<T>(&mut self, uid: &PodUid, change: impl FnOnce(&mut PodState) -> T) -> Result<T, NodeError> {
        self.tenants.update(uid, change).ok_or_else(|| NodeError::UnknownPod(uid.clone()))
    }
}

/// A sort key for kubelet's order of pending resizes: those that raise no request, then by priority, then Guaranteed
/// pods. Kubelet breaks ties by waiting time.
pub(crate) fn resize_order(allocated: &Pod, desired: &Pod) -> impl Ord + use<> {
    Rank::of(allocated, Load::of(allocated), Load::of(desired))
}

/// A copy of the pod with one container's CPU request set to `cpus`. An equal or exceeded limit follows the request.
pub(crate) fn with_cpus(pod: &Pod, container: &ContainerName, cpus: Quantity) -> Option<Pod> {
    let mut pod = pod.clone();
    Resource::Cpu.set(request::resources_mut(&mut pod, container)?, cpus);
    Some(pod)
}

/// The pod with its pod-level CPU request set to `cpus`. An equal or exceeded limit follows the request.
pub(crate) fn with_pod_cpus(mut pod: Pod, cpus: Quantity) -> Pod {
    Resource::Cpu.set(pod.spec.resources.get_or_insert_default(), cpus);
    pod
}
