//! The CPUs of containers whose cpusets `manage` does not choose: exempt pods, and those that the runtime pins.

use std::collections::BTreeMap;

use super::store::Store;
use crate::alloc::eligibility::qos_class;
use crate::cgroup_path::{self, QosSlice};
use crate::cpuset::CpuSet;
use crate::enforce::due::is_exempt;
use crate::ids::{CgroupPath, PodUid};
use crate::judge::Exemptions;
use crate::pod::{Pod, QosClass};
use crate::runtimes::is_pinned_by_runtime;
use crate::view::{Container, Lifecycle, NodeView};

pub(super) struct LeftAlone<'a> {
    pub view: &'a NodeView,
    pub exemptions: &'a Exemptions,
}

impl LeftAlone<'_> {
    /// The exempt pods that still have a shared pool which `manage` gave them, each with that pool.
    pub(super) fn former_pools(&self, store: &Store) -> BTreeMap<PodUid, CpuSet> {
        let has_pool = |container: &&Container| {
            store.is_pool(&container.configured)
                || store.former_pools.get(&container.pod) == Some(&container.configured)
        };
        self.exempt().filter(has_pool).map(|container| (container.pod.clone(), container.configured.clone())).collect()
    }

    /// The CPUs that must not be promised: exempt pods' pins, and the shared CPUs that CRI-O added to an owner.
    pub(super) fn withheld(&self, store: &Store) -> CpuSet {
        let is_pinned = |container: &&Container| {
            !store.shared.is_subset(&container.configured)
                && store.former_pools.get(&container.pod) != Some(&container.configured)
        };
        let with_shared_cpus = self.alive().filter(|container| container.has_crio_child());
        let pinned: CpuSet =
            self.exempt().chain(with_shared_cpus).filter(is_pinned).map(|one| &one.configured).collect();
        &pinned - &store.assigned()
    }

    /// The cpuset of each `QoS` slice: the shared pool, and the CPUs that its exempt and runtime-pinned pods use.
    ///
    /// A slice that the operator has given a cpuset is left out.
    pub(super) fn slices(&self, store: &Store, reserved: &CpuSet) -> BTreeMap<CgroupPath, CpuSet> {
        let online = self.view.topology.online();
        let is_ours = |(path, cpus): &(&CgroupPath, &CpuSet)| {
            store.slices.contains_key(*path) || cpus.is_empty() || online.is_subset(cpus) || store.is_pool(cpus)
        };
        let cpus_of = |path: &CgroupPath| {
            let slice = cgroup_path::qos_slice(path);
            let is_inside = |container: &&Container| cgroup_path::qos_slice(&container.cgroup) == slice;
            let exempt: Vec<_> = self.exempt().filter(is_inside).map(|container| &container.configured).collect();
            if exempt.iter().any(|cpus| cpus.is_empty()) || self.awaits_exempt_container(slice) {
                return online.clone();
            }
            let by_runtime =
                self.alive().filter(is_inside).filter(|one| is_pinned_by_runtime(self.view, self.pod(one)));
            let mut by_runtime: CpuSet = by_runtime.map(|container| &container.configured).collect();
            // The runtime pins the pods that have yet to start to the reserved CPUs.
            if is_pinned_by_runtime(self.view, None) {
                by_runtime |= reserved;
            }
            exempt.into_iter().chain([&store.shared, &(&by_runtime - &store.assigned())]).collect()
        };
        self.view.qos_slices.iter().filter(is_ours).map(|(path, _)| (path.clone(), cpus_of(path))).collect()
    }

    /// Whether an exempt pod in `slice` has a container still to start, whose CPUs are not known.
    fn awaits_exempt_container(&self, slice: Option<QosSlice>) -> bool {
        let slice_of = |pod: &Pod| match qos_class(pod) {
            QosClass::Guaranteed => None,
            QosClass::Burstable => Some(QosSlice::Burstable),
            QosClass::BestEffort => Some(QosSlice::BestEffort),
        };
        let running = |uid: &PodUid| self.exempt().filter(|container| container.pod == *uid).count();
        self.view.pods.iter().any(|(uid, pod)| {
            is_exempt(pod, self.exemptions)
                && !pod.is_ending()
                && slice_of(pod) == slice
                && running(uid) < pod.spec.containers.len()
        })
    }

    /// The running containers that an `--exempt` selector covers.
    fn exempt(&self) -> impl Iterator<Item = &Container> {
        self.alive().filter(|one| one.subject().is_some_and(|subject| self.exemptions.covers(subject, self.pod(one))))
    }

    /// The named containers that have not exited.
    fn alive(&self) -> impl Iterator<Item = &Container> {
        let containers = self.view.containers.values().map(AsRef::as_ref);
        containers.filter(|container| container.lifecycle != Lifecycle::Exited && container.subject().is_some())
    }

    /// The container's pod, if the API server has reported it.
    fn pod(&self, container: &Container) -> Option<&Pod> {
        self.view.pods.get(&container.pod).map(AsRef::as_ref)
    }
}
