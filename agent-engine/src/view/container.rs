//! One run of a container, as its cgroup shows it.

use serde::{Deserialize, Serialize};

use super::numa::MemoryPlace;
use crate::cpuset::CpuSet;
use crate::ids::{CgroupPath, ContainerKey, ContainerName, PodUid};
use crate::model::Subject;
use crate::text::Text;
use crate::time::{Duration, Timestamp, seconds};

/// The child that CRI-O makes on cgroup v2 for the exclusive part of a container with shared CPUs.
const CRIO_EXCLUSIVE_CHILD: &str = "/cgroup-child";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Container {
    pub pod: PodUid,
    pub identity: Identity,
    /// The cgroup that the runtime gave its cpuset.
    pub cgroup: CgroupPath,
    pub lifecycle: Lifecycle,
    /// When its cgroup appeared; `None` if that was before the agent started.
    pub created: Option<Timestamp>,
    /// When it stopped starting; `None` if it has not yet, or did before the agent started.
    pub started: Option<Timestamp>,
    /// What `cpuset.cpus` says. Empty means the parent's CPUs.
    pub configured: CpuSet,
    /// What the kernel applies.
    pub effective: CpuSet,
    pub children: Vec<ChildCgroup>,
    /// The tighter of its own CFS quota and its pod's. Read for owners only.
    pub quota: Option<Quota>,
    /// What its threads did lately. Only for an owner that leaves a promised CPU idle while another is busy.
    pub threads: Option<Threads>,
    /// The NUMA placement of its memory. Read for owners only, on a machine with several NUMA nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<MemoryPlace>,
    /// For a sandbox that holds its pod's workload, as gVisor's and Kata's do: the pod's containers. It goes by the name
    /// of one of them, which has a promise if any has.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stands_for: Vec<ContainerName>,
    /// Why a child cgroup could not be read. That may be the one with its CPUs, so `effective` is in doubt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unreadable: Option<Text>,
    /// No task has joined it yet. CRI-O's cgroup for a dropped infra container stays so.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_empty: bool,
    /// It, or a child, is a cpuset partition.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_partition: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Identity {
    /// No source has named it yet. A new container looks like a sandbox until one does.
    #[default]
    Unnamed,
    /// A pause container.
    Sandbox,
    Named(Subject),
}

/// A promise with no cgroup yet is *admitted*, the stage before these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lifecycle {
    /// The runtime is still setting it up.
    Starting,
    #[default]
    Running,
    Exited,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChildCgroup {
    pub cgroup: CgroupPath,
    pub effective: CpuSet,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quota {
    /// The cgroup that has the quota.
    pub cgroup: CgroupPath,
    pub cpus: crate::quantity::Quantity,
    /// Time throttled in that cgroup's life.
    #[serde(with = "seconds")]
    pub throttled: Duration,
}

/// What a container's threads did over one sampling interval.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Threads {
    pub sampled: Timestamp,
    #[serde(with = "seconds")]
    pub interval: Duration,
    pub count: usize,
    /// Time spent waiting for a CPU, summed over the threads.
    #[serde(with = "seconds")]
    pub queued: Duration,
    /// The union of the masks of the threads that waited.
    pub queued_masks: CpuSet,
    /// The CPUs that its threads last ran on.
    pub used: CpuSet,
    /// Its promised CPUs that were nearly idle.
    pub idle: CpuSet,
}

impl Container {
    /// The container's namespace, pod and name, once a source has named it.
    pub fn subject(&self) -> Option<&Subject> {
        match &self.identity {
            Identity::Named(subject) => Some(subject),
            Identity::Unnamed | Identity::Sandbox => None,
        }
    }

    /// Whether this is a gVisor or Kata sandbox of several containers, whose tasks the host cannot tell apart.
    pub(crate) fn stands_for_several(&self) -> bool {
        self.stands_for.len() > 1
    }

    /// Whether CRI-O added its shared CPUs to this container's.
    pub(crate) fn has_crio_child(&self) -> bool {
        self.children.iter().any(|child| child.cgroup.raw().ends_with(CRIO_EXCLUSIVE_CHILD))
    }

    /// Whether the container's effective cpuset is `cpus`. If CRI-O added its shared CPUs, any cpuset that includes
    /// `cpus` passes.
    pub fn is_on(&self, cpus: &CpuSet) -> bool {
        self.effective == *cpus || (self.has_crio_child() && cpus.is_subset(&self.effective))
    }

    /// The container's key, once a source has named it.
    pub fn key(&self) -> Option<ContainerKey> {
        self.subject().map(|subject| ContainerKey { pod: self.pod.clone(), container: subject.container.clone() })
    }
}
