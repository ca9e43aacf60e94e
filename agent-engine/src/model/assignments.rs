//! Who is promised which CPUs.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::authority::Terms;
use crate::cpuset::CpuSet;
use crate::ids::{ContainerKey, ContainerName, PodUid};
use crate::pod::Resources;
use crate::time::Timestamp;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Assignments {
    pub shared: CpuSet,
    pub containers: BTreeMap<PodUid, BTreeMap<ContainerName, Assignment>>,
    /// Pod-level sets. In such a pod every container has an assignment, also those that share what is left over.
    pub pod_sets: BTreeMap<PodUid, CpuSet>,
    /// The pods whose shrink `manage` has announced and not yet carried out.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub shrinking: BTreeSet<PodUid>,
    /// CPUs of the shared pool that `manage` does not promise, because someone else pinned a container to them.
    #[serde(skip_serializing_if = "CpuSet::is_empty")]
    pub withheld: CpuSet,
    /// Only `manage` records these.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub pod_set_baselines: BTreeMap<PodUid, CpuSet>,
    /// The terms of each promise that neither kubelet nor `manage` made.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub terms: BTreeMap<ContainerKey, Terms>,
    /// Only other allocators deal out the shared pool, and a container may rightly have any part of it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub pool_is_loose: bool,
    /// When the file was last written.
    pub modified: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub cpus: CpuSet,
    /// `None` where the format does not store it.
    pub baseline: Option<CpuSet>,
}

impl Assignments {
    /// The container's assignment, if it has one: its exclusive CPUs, or its pod's shared pool if it has none in a pod
    /// set.
    pub fn get(&self, key: &ContainerKey) -> Option<&Assignment> {
        self.containers.get(&key.pod)?.get(&key.container)
    }

    /// Each container that has an assignment, with it. That includes containers on their pod's shared pool.
    pub fn iter(&self) -> impl Iterator<Item = (ContainerKey, &Assignment)> {
        self.containers.iter().flat_map(|(pod, containers)| {
            containers.iter().map(|(name, entry)| (ContainerKey { pod: pod.clone(), container: name.clone() }, entry))
        })
    }

    /// The cpuset that the container should have: its own CPUs, or else the shared pool.
    pub fn due(&self, key: &ContainerKey) -> &CpuSet {
        self.get(key).map_or(&self.shared, |entry| &entry.cpus)
    }

    /// Whether the container's allocator lets it use the shared pool beside its exclusive CPUs.
    pub(crate) fn shares_pool(&self, key: &ContainerKey) -> bool {
        self.terms.get(key).is_some_and(|terms| terms.shares_pool)
    }

    /// Every CPU assigned to a container or a pod.
    pub fn assigned(&self) -> CpuSet {
        let entries = self.containers.values().flat_map(BTreeMap::values).map(|entry| &entry.cpus);
        entries.chain(self.pod_sets.values()).collect()
    }
}

/// What kubelet granted one pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AllocatedPod {
    pub containers: BTreeMap<ContainerName, Resources>,
    pub budget: Option<Resources>,
}
