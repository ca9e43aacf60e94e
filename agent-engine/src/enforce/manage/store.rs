//! What `manage` has assigned, and the file that keeps it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::earmarks::Earmark;
use crate::alloc::{Grant, Holding};
use crate::cpuset::CpuSet;
use crate::ids::{CgroupPath, ContainerId, ContainerKey, ContainerName, PodUid};
use crate::model::{Assignment, Assignments};
use crate::sealed::{self, SealError};
use crate::text::Text;
use crate::time::Timestamp;
use crate::topology::NumaId;
use crate::view::MemoryAmount;

const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Store {
    pub(in crate::enforce) shared: CpuSet,
    pub(in crate::enforce) exclusive: BTreeMap<ContainerKey, Reservation>,
    /// Containers of Guaranteed pods that started with a fractional request, which no resize makes exclusive.
    pub(in crate::enforce) fractional: BTreeSet<ContainerKey>,
    /// The pods that are exempt or that the runtime pins. This and `previous` are kept for `release`.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(in crate::enforce) left_alone: BTreeSet<PodUid>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::enforce) previous: Option<Cpusets>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) pod_sets: BTreeMap<PodUid, PodSet>,
    /// Pods with pod-level resources that were on the shared pool before `manage` placed such pods, and stay there.
    /// `None` in a store from that time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) older_pods: Option<BTreeSet<PodUid>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) shrinks: BTreeMap<PodUid, AnnouncedShrink>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) memory: BTreeMap<ContainerKey, MemoryBinding>,
    /// The cpuset of each `QoS` slice that `manage` sets.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) slices: BTreeMap<CgroupPath, CpuSet>,
    /// CPUs of the shared pool that are not promised, because someone else pinned a container to them.
    #[serde(default, skip_serializing_if = "CpuSet::is_empty")]
    pub(super) withheld: CpuSet,
    /// For a pod that was exempted while on the shared pool: that pool, which is no pin.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) former_pools: BTreeMap<PodUid, CpuSet>,
    /// The owners that started before they had their CPUs.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) started_unplaced: BTreeSet<ContainerId>,
    /// For a pod that waits to grow: the CPUs that evicted pods yield to it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) earmarks: BTreeMap<PodUid, Earmark>,
}

/// CPUs assigned to a whole pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PodSet {
    pub set: Reservation,
    /// The cpuset of each container that has no exclusive CPUs.
    pub pooled: BTreeMap<ContainerName, CpuSet>,
}

/// A shrink that the workload has been told of, and that takes effect at `at`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct AnnouncedShrink {
    pub at: Timestamp,
    /// The CPUs that each shrinking container will be left with.
    pub cpus: BTreeMap<ContainerName, CpuSet>,
}

/// The NUMA nodes that a container's memory is confined to, and how much of it they were found to have room for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryBinding {
    pub nodes: BTreeSet<NumaId>,
    pub amount: MemoryAmount,
}

impl From<&Reservation> for Grant {
    fn from(reservation: &Reservation) -> Self {
        Self { cpus: reservation.cpus.clone(), baseline: reservation.baseline.clone() }
    }
}

impl From<Grant> for Reservation {
    fn from(Grant { cpus, baseline }: Grant) -> Self {
        Self { cpus, baseline }
    }
}

/// The cpusets before the store's last change, which containers still have if `manage` stopped midway.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::enforce) struct Cpusets {
    shared: CpuSet,
    exclusive: BTreeMap<ContainerKey, CpuSet>,
}

impl Cpusets {
    /// Whether `cpus` is the shared pool or the cpuset of one of the pod's containers.
    fn gives(&self, pod: &PodUid, cpus: &CpuSet) -> bool {
        self.shared == *cpus || self.exclusive.iter().any(|(key, own)| key.pod == *pod && own == cpus)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::enforce) struct Reservation {
    pub cpus: CpuSet,
    pub baseline: CpuSet,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error("version {0} is from a newer pinwarden; run that one, or run its `pinwarden release`")]
    Newer(u32),
    #[error("{0}")]
    Damaged(Text),
}

impl Store {
    /// Encodes the store as the checksummed content of its file.
    pub fn encode(&self) -> String {
        sealed::seal(VERSION, self)
    }

    /// Parses and validates the store file.
    pub fn decode(bytes: &[u8]) -> Result<Self, StoreError> {
        let store: Self = sealed::unseal(VERSION, bytes).map_err(|error| match error {
            SealError::Newer(version) => StoreError::Newer(version),
            _ => StoreError::Damaged(error.to_string().into()),
        })?;
        store.fault().map_or(Ok(store), |fault| Err(StoreError::Damaged(fault.into())))
    }

    /// Whether `cpus` is a cpuset that `manage` gives a container of this pod, now or before the last change.
    pub fn gave(&self, pod: &PodUid, cpus: &CpuSet) -> bool {
        self.manages(pod) && self.previous.iter().chain([&self.cpusets()]).any(|cpusets| cpusets.gives(pod, cpus))
    }

    /// Whether `manage` gave these CPUs to one container of the pod alone, and so lifted its quota.
    pub fn gave_exclusively(&self, pod: &PodUid, cpus: &CpuSet) -> bool {
        self.of_pod(pod).any(|(_, reservation)| reservation.cpus == *cpus)
    }

    /// Whether `cpus` is the shared pool, now or before the last change.
    pub(super) fn is_pool(&self, cpus: &CpuSet) -> bool {
        self.shared == *cpus || self.previous.as_ref().is_some_and(|previous| previous.shared == *cpus)
    }

    /// The `QoS` slices whose cpusets `manage` sets.
    pub fn slices(&self) -> impl Iterator<Item = &CgroupPath> {
        self.slices.keys()
    }

    /// Whether `manage` sets the pod's cpusets.
    pub fn manages(&self, pod: &PodUid) -> bool {
        !self.left_alone.contains(pod)
    }

    /// Prepares this store to replace `old`: if the cpusets differ, records the old ones as `previous`.
    pub(in crate::enforce) fn replacing(self, old: &Self) -> Self {
        let before = Some(old.cpusets()).filter(|before| *before != self.cpusets());
        Self { previous: before.or(self.previous), ..self }
    }

    /// The shared pool and each container's cpuset, as the store has them now.
    fn cpusets(&self) -> Cpusets {
        let exclusive = self.exclusive.iter().map(|(key, reservation)| (key.clone(), reservation.cpus.clone()));
        let pooled = self.pooled().map(|(key, cpus)| (key, cpus.clone()));
        Cpusets { shared: self.shared.clone(), exclusive: exclusive.chain(pooled).collect() }
    }

    /// The first invariant that the store violates, if any. Containers of one pod may overlap, to reuse init CPUs.
    pub(in crate::enforce) fn fault(&self) -> Option<String> {
        let mut taken = self.shared.clone();
        for pod in self.pods() {
            let holding = self.holding(pod);
            let mut grants = holding.containers.values().chain(&holding.pod_set);
            if grants.any(|grant| grant.baseline.is_empty() || !grant.baseline.is_subset(&grant.cpus)) {
                return Some(format!("a baseline in pod {pod} is empty or outside its CPUs"));
            }
            let cpus = holding.cpus();
            if holding.pooled.values().any(|pool| pool.is_empty() || !pool.is_subset(&cpus)) {
                return Some(format!("the pool of pod {pod} is empty or outside its CPUs"));
            }
            if cpus.intersects(&taken) {
                return Some(format!("CPUs {} are assigned twice", &cpus & &taken));
            }
            taken |= &cpus;
        }
        self.shared.is_empty().then(|| "the shared pool is empty".to_owned())
    }

    /// The pods that have exclusive CPUs or a pod set.
    pub(super) fn pods(&self) -> BTreeSet<&PodUid> {
        self.exclusive.keys().map(|key| &key.pod).chain(self.pod_sets.keys()).collect()
    }

    /// The exclusive reservations of the pod's containers.
    fn of_pod(&self, pod: &PodUid) -> impl Iterator<Item = (&ContainerKey, &Reservation)> {
        let first = ContainerKey { pod: pod.clone(), container: ContainerName::default() };
        self.exclusive.range(first..).take_while(move |(key, _)| key.pod == *pod)
    }

    /// Every container that runs on its pod's shared pool, with that pool.
    pub(super) fn pooled(&self) -> impl Iterator<Item = (ContainerKey, &CpuSet)> {
        self.pod_sets.iter().flat_map(|(pod, set)| {
            set.pooled.iter().map(|(name, cpus)| (ContainerKey { pod: pod.clone(), container: name.clone() }, cpus))
        })
    }

    /// The container's exclusive CPUs, or its pod's shared pool.
    pub(super) fn cpus_of(&self, key: &ContainerKey) -> Option<&CpuSet> {
        let own = self.exclusive.get(key).map(|reservation| &reservation.cpus);
        own.or_else(|| self.pod_sets.get(&key.pod)?.pooled.get(&key.container))
    }

    /// The CPUs assigned to the container before the store's last change.
    pub(super) fn previous_cpus(&self, key: &ContainerKey) -> CpuSet {
        self.previous.as_ref().and_then(|previous| previous.exclusive.get(key)).cloned().unwrap_or_default()
    }

    /// The pod's CPUs, in the form that the allocation engine uses.
    pub(super) fn holding(&self, pod: &PodUid) -> Holding {
        let set = self.pod_sets.get(pod);
        Holding {
            containers: self
                .of_pod(pod)
                .map(|(key, reservation)| (key.container.clone(), reservation.into()))
                .collect(),
            pod_set: set.map(|set| (&set.set).into()),
            pooled: set.map(|set| set.pooled.clone()).unwrap_or_default(),
        }
    }

    /// Stores the CPUs that the allocator gave a pod. Containers missing from the `Holding` keep their current CPUs.
    pub(super) fn set_holding(&mut self, pod: &PodUid, Holding { containers, pod_set, pooled }: Holding) {
        let entry = |(container, grant): (_, Grant)| (ContainerKey { pod: pod.clone(), container }, grant.into());
        self.exclusive.extend(containers.into_iter().map(entry));
        self.pod_sets.extend(pod_set.map(|set| (pod.clone(), PodSet { set: set.into(), pooled })));
    }

    /// All CPUs that are assigned to a container or a pod set.
    pub(in crate::enforce) fn assigned(&self) -> CpuSet {
        let sets = self.pod_sets.values().map(|pod| &pod.set);
        self.exclusive.values().chain(sets).map(|reservation| &reservation.cpus).collect()
    }

    /// The store in the form that the judge reads.
    pub(in crate::enforce) fn assignments(&self, modified: Timestamp) -> Assignments {
        let mut assignments = Assignments {
            shared: self.shared.clone(),
            pod_sets: self.pod_sets.iter().map(|(uid, pod)| (uid.clone(), pod.set.cpus.clone())).collect(),
            pod_set_baselines: self.pod_sets.iter().map(|(uid, pod)| (uid.clone(), pod.set.baseline.clone())).collect(),
            shrinking: self.shrinks.keys().cloned().collect(),
            withheld: self.withheld.clone(),
            modified,
            ..Assignments::default()
        };
        let exclusive = self.exclusive.iter().map(|(key, own)| (key.clone(), &own.cpus, Some(own.baseline.clone())));
        for (key, cpus, baseline) in exclusive.chain(self.pooled().map(|(key, cpus)| (key, cpus, None))) {
            let entry = Assignment { cpus: cpus.clone(), baseline };
            assignments.containers.entry(key.pod).or_default().insert(key.container, entry);
        }
        assignments
    }
}
