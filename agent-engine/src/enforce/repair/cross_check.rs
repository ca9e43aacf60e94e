//! Checks kubelet's checkpoint against its in-memory state, as the pod-resources API reports it.
//!
//! A failed checkpoint write leaves a valid but stale file, and repairing from it would undo kubelet's own work.

use std::collections::{BTreeMap, BTreeSet};

use crate::cpuset::CpuSet;
use crate::ids::{ContainerKey, ContainerName, Namespace, PodName};
use crate::model::{Assignments, Subject};
use crate::time::Timestamp;
use crate::view::{NodeView, PodResourcesAnswer};

pub(super) struct CrossCheck<'a> {
    assignments: &'a Assignments,
    /// The CPUs that the pod-resources API lists, by name because that API has no pod UIDs.
    listed: BTreeMap<(&'a Namespace, &'a PodName), BTreeMap<&'a ContainerName, &'a CpuSet>>,
    /// When the pod-resources API was queried.
    pub asked: Timestamp,
    /// The CPUs that kubelet itself says are promised.
    pub confirmed: CpuSet,
    /// CPUs that the checkpoint assigns to pods that kubelet does not list, and may have taken back.
    pub doubtful: CpuSet,
}

impl<'a> CrossCheck<'a> {
    /// Compares kubelet's checkpoint with its pod-resources API. `None` if the API lists a promise that the checkpoint
    /// lacks.
    pub(super) fn new(
        view: &NodeView,
        assignments: &'a Assignments,
        pod_resources: &'a PodResourcesAnswer,
    ) -> Option<Self> {
        let mut listed = BTreeMap::<_, BTreeMap<_, _>>::new();
        let entries: BTreeSet<_> =
            assignments.containers.values().flatten().map(|(name, entry)| (&entry.cpus, name)).collect();
        for (subject, cpus) in &pod_resources.containers {
            if !cpus.is_empty() && !entries.contains(&(cpus, &subject.container)) {
                return None;
            }
            listed.entry((&subject.namespace, &subject.pod)).or_default().insert(&subject.container, cpus);
        }
        let confirmed: CpuSet = pod_resources.containers.iter().map(|(_, cpus)| cpus).collect();
        let mut doubtful = &assignments.assigned() - &confirmed;
        // The API never lists init containers or pod sets, so their CPUs count as confirmed if the pod is listed.
        for (uid, entries) in &assignments.containers {
            let metadata = view.pods.get(uid).map(|pod| &pod.metadata);
            let Some(names) = metadata.and_then(|pod| listed.get(&(&pod.namespace, &pod.name))) else { continue };
            let unlisted = entries.iter().filter(|(name, _)| !names.contains_key(name)).map(|(_, entry)| &entry.cpus);
            doubtful -= &unlisted.chain(assignments.pod_sets.get(uid)).collect();
        }
        Some(Self { assignments, listed, asked: pod_resources.asked, confirmed, doubtful })
    }

    /// Whether the pod-resources API lists the container's pod and agrees with the checkpoint on the container's CPUs.
    pub(super) fn confirms(&self, subject: &Subject, key: &ContainerKey) -> bool {
        let Some(pod) = self.listed.get(&(&subject.namespace, &subject.pod)) else { return false };
        match (pod.get(&subject.container), self.assignments.get(key)) {
            (None, _) => true,
            (Some(cpus), None) => cpus.is_empty(),
            // Newer kubelets list no CPUs for a container in its pod's pool.
            (Some(&cpus), Some(entry)) => {
                *cpus == entry.cpus || (cpus.is_empty() && self.assignments.pod_sets.contains_key(&key.pod))
            }
        }
    }
}
