//! The node view: everything that the agent knows about its node, as one plain value.

mod activity;
mod container;
mod numa;
mod sample;
mod sync_map;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::activity::{
    Activity, CpuLoad, CpusetWrite, Interrupts, Join, Migrations, Occupant, Run, UnlistedThrottling,
};
pub use self::container::{ChildCgroup, Container, Identity, Lifecycle, Quota, Threads};
pub use self::numa::{MemoryAmount, MemoryPlace};
pub use self::sample::{MaskSetter, OwnerSample, StarvedWork, ThreadSample};
pub use self::sync_map::sync_map;
use crate::cpuset::{Cpu, CpuSet};
use crate::ids::{CgroupPath, ContainerId, ContainerKey, NodeName, Pid, PodUid};
use crate::kubelet::config::{CpuPolicy, KubeletConfig};
pub use crate::kubelet::devices::DeviceNodes;
pub use crate::model::{AllocatedPod, Assignment, Assignments, Mode, Source, SourceState};
use crate::model::{Authority, FindingKind, Subject, sources};
use crate::pod::Pod;
use crate::quantity::Quantity;
use crate::text::Text;
use crate::time::Timestamp;
use crate::topology::{NumaId, Topology};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeView {
    pub node: NodeName,
    pub mode: Mode,
    pub topology: Topology,
    /// CPUs that the scheduler does not balance (`isolcpus`).
    pub isolated: CpuSet,
    pub kubelet: Option<KubeletConfig>,
    /// The policy named in kubelet's checkpoint.
    pub policy: Option<CpuPolicy>,
    /// Kubelet's checkpoint or, in `manage`, pinwarden's store, with other allocators' promises. `None` while any of
    /// them cannot be trusted.
    pub assignments: Option<Assignments>,
    /// Why kubelet would refuse its checkpoint file as it is written, such as a wrong checksum.
    pub checkpoint_fault: Option<Text>,
    /// What kubelet holds in memory, by which a stale checkpoint is noticed.
    #[serde(rename = "witness")]
    pub pod_resources: Option<PodResourcesAnswer>,
    /// The node's pods, by kubelet's UID. Kept, though stale, while the API server is unreachable.
    pub pods: BTreeMap<PodUid, Arc<Pod>>,
    /// Pods about which something cannot be read, with what and why. Their promises can be broken, and are never held.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub unverifiable: BTreeMap<PodUid, Text>,
    /// A pod's cgroup in a layout that is not known, whose tasks would pass for the host's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unknown_pod_cgroup: Option<CgroupPath>,
    /// What kubelet admitted, from `allocated_pods_state`. It can list pods that are gone.
    pub allocated: Arc<BTreeMap<PodUid, AllocatedPod>>,
    /// Every container cgroup, sandboxes included, and for a short while those that have exited.
    pub containers: BTreeMap<ContainerId, Arc<Container>>,
    /// `cpuset.cpus` of each `QoS` slice. Read only by `manage`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub qos_slices: BTreeMap<CgroupPath, CpuSet>,
    /// A source that is left out does not apply to this run.
    #[serde(deserialize_with = "sources")]
    pub sources: BTreeMap<Source, SourceState>,
    /// What happened since the previous view.
    pub activity: Activity,
    /// Recent noise and interrupts on every CPU, for predictions.
    pub quietness: BTreeMap<Cpu, Quietness>,
    /// What `repair` and `manage` have to report.
    pub notices: Vec<Notice>,
    /// Whether `manage` breaks ties toward quiet CPUs.
    pub prefers_quiet: bool,
    /// The agent's own process, if it writes cpusets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enforcer: Option<Pid>,
    /// The NUMA nodes of containers' devices. Read on a machine with several, and by `manage` under a topology policy.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub devices: DeviceNodes,
    /// What each node could still give, with the caches that it could drop. Read only by `manage`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub free_memory: BTreeMap<NumaId, MemoryAmount>,
    /// Why interrupts are not timed for the pods that ask.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tracing_refused: Option<Text>,
    /// How the writers of cgroups are named, and what that way misses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub write_method: Option<Text>,
    /// Whether a `stalls --trace` request is pending, so that a refusal applies to it too.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_trace_request: bool,
    /// The allocators on the node besides kubelet and `manage`, of those whose promises can be verified.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub other_authorities: BTreeSet<Authority>,
    /// The other allocators whose records may lag behind the node, so that no write is based on them.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub lagging_authorities: BTreeSet<Authority>,
}

/// What kubelet holds in memory, by the pod-resources API. Its subjects have no UID.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodResourcesAnswer {
    /// When the query was sent, so the answer is at least this new.
    pub asked: Timestamp,
    /// Each listed container, with no CPUs if it is on the shared pool.
    pub containers: Vec<(Subject, CpuSet)>,
    /// Online CPUs less the reserved ones.
    pub allocatable: CpuSet,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Quietness {
    /// The share of the time, 0 to 1, that went to interrupts and to tasks that do not own the CPU.
    pub noise: f64,
    pub interrupts_per_second: f64,
}

/// An advisory from enforcement, active for as long as the view holds it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    pub kind: FindingKind,
    /// `None` for the node.
    pub container: Option<ContainerKey>,
    pub cpus: CpuSet,
    pub message: Text,
    pub cause: Option<crate::model::Cause>,
    /// For `resize_refused`: gated, deferred or infeasible.
    #[serde(default)]
    pub stage: Option<crate::model::ResizeStage>,
}

impl Notice {
    /// A notice about the whole node, and no CPU in particular.
    pub fn of_node(kind: FindingKind, message: Text) -> Self {
        Self { kind, container: None, cpus: CpuSet::new(), message, cause: None, stage: None }
    }
}

impl NodeView {
    /// Whether `source` could be read.
    pub fn is_up(&self, source: Source) -> bool {
        self.sources.get(&source) == Some(&SourceState::Up)
    }

    /// Whether anything but kubelet and `manage` assigns CPUs here, or may.
    pub fn has_other_allocator(&self) -> bool {
        !self.other_authorities.is_empty()
            || matches!(self.sources.get(&Source::Allocators), Some(SourceState::Down(_)))
    }

    /// The CPU request that kubelet granted, from its own file or else from the pod's status.
    pub(crate) fn granted(&self, key: &ContainerKey) -> Option<Quantity> {
        let from_file = || self.allocated.get(&key.pod)?.containers.get(&key.container)?.requests.cpu();
        let from_api = || self.pods.get(&key.pod)?.report(&key.container)?.allocated_resources.cpu();
        from_file().or_else(|| from_api().filter(|_| self.is_up(Source::Pods)))
    }

    /// Whether a growth from `held` CPUs to `granted` is one that kubelet will apply through NRI, and that the pod's
    /// status does not show yet. Until then a later resize can withdraw it, and leave the pod charged its old size.
    pub(crate) fn is_growth_unapplied(&self, key: &ContainerKey, held: usize, granted: Quantity) -> bool {
        /// The status has the request by way of `cpu.shares`, which kubelet caps at this many CPUs.
        const LARGEST_REPORTED: usize = 256;
        let Some(pod) = self.pods.get(&key.pod).filter(|_| self.is_up(Source::Nri)) else { return false };
        let applied = pod.report(&key.container).and_then(|report| report.resources.as_ref()?.requests.cpu());
        granted > Quantity::from_whole(held) && applied < Some(granted.min(Quantity::from_whole(LARGEST_REPORTED)))
    }
}
