//! What `manage` has assigned, and the file that keeps it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::cpuset::CpuSet;
use crate::ids::{ContainerKey, ContainerName, PodUid};
use crate::journal::{SealError, sealed};
use crate::model::{Assignment, Assignments};
use crate::text::Text;
use crate::time::Timestamp;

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
}

/// What containers had before the last change, and still have if `manage` was stopped in the middle of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::enforce) struct Cpusets {
    shared: CpuSet,
    exclusive: BTreeMap<ContainerKey, CpuSet>,
}

impl Cpusets {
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
    pub fn encode(&self) -> String {
        sealed::seal(VERSION, self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, StoreError> {
        let store: Self = sealed::unseal(VERSION, bytes).map_err(|error| match error {
            SealError::Newer(version) => StoreError::Newer(version),
            _ => StoreError::Damaged(error.to_string().into()),
        })?;
        store.fault().map_or(Ok(store), |fault| Err(StoreError::Damaged(fault.into())))
    }

    /// Whether a container of this pod that has the cpuset `cpus` has it from `manage`.
    pub fn gave(&self, pod: &PodUid, cpus: &CpuSet) -> bool {
        self.manages(pod) && self.previous.iter().chain([&self.cpusets()]).any(|cpusets| cpusets.gives(pod, cpus))
    }

    /// Whether `manage` sets the pod's cpusets.
    pub fn manages(&self, pod: &PodUid) -> bool {
        !self.left_alone.contains(pod)
    }

    pub(in crate::enforce) fn replacing(self, old: &Self) -> Self {
        let before = Some(old.cpusets()).filter(|before| *before != self.cpusets());
        Self { previous: before.or(self.previous), ..self }
    }

    fn cpusets(&self) -> Cpusets {
        let exclusive =
            self.exclusive.iter().map(|(key, reservation)| (key.clone(), reservation.cpus.clone())).collect();
        Cpusets { shared: self.shared.clone(), exclusive }
    }

    /// The first rule that it breaks. Within a pod, an init container's CPUs are reused by those that follow it.
    pub(in crate::enforce) fn fault(&self) -> Option<String> {
        let mut taken = self.shared.clone();
        for (pod, reservations) in self.by_pod() {
            if reservations.values().any(|reservation| {
                reservation.baseline.is_empty() || !reservation.baseline.is_subset(&reservation.cpus)
            }) {
                return Some(format!("a baseline in pod {pod} is empty or outside its CPUs"));
            }
            let cpus: CpuSet = reservations.values().map(|reservation| &reservation.cpus).collect();
            if cpus.intersects(&taken) {
                return Some(format!("CPUs {} are assigned twice", &cpus & &taken));
            }
            taken |= &cpus;
        }
        self.shared.is_empty().then(|| "the shared pool is empty".to_owned())
    }

    pub(in crate::enforce) fn by_pod(&self) -> BTreeMap<&PodUid, BTreeMap<&ContainerName, &Reservation>> {
        let mut pods = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (key, reservation) in &self.exclusive {
            pods.entry(&key.pod).or_default().insert(&key.container, reservation);
        }
        pods
    }

    pub(in crate::enforce) fn assigned(&self) -> CpuSet {
        self.exclusive.values().map(|reservation| &reservation.cpus).collect()
    }

    pub(in crate::enforce) fn assignments(&self, modified: Timestamp) -> Assignments {
        let mut assignments = Assignments { shared: self.shared.clone(), modified, ..Assignments::default() };
        for (key, Reservation { cpus, baseline }) in self.exclusive.clone() {
            let entry = Assignment { cpus, baseline: Some(baseline) };
            assignments.containers.entry(key.pod).or_default().insert(key.container, entry);
        }
        assignments
    }
}
