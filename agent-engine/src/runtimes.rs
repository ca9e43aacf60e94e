//! Cpusets that a container runtime makes differ from kubelet's on purpose: OpenShift's workload partitioning, CRI-O's
//! shared CPUs, and sandboxes that hold their pod's workload.
//!
//! A pod's author sets its annotations, so nothing here ever allows a CPU that is promised to another pod.

use crate::cpuset::CpuSet;
use crate::ids::PodUid;
use crate::ids::{ContainerKey, ContainerName};
use crate::model::{Assignments, Subject};
use crate::pod::Pod;
use crate::view::{Container, Lifecycle, NodeView};

/// Whether kubelet leaves the pod's cpusets to the runtime. On a partitioned node this is assumed of an unknown pod,
/// since the control plane's static pods run before the API server does.
pub(crate) fn is_pinned_by_runtime(view: &NodeView, pod: Option<&Pod>) -> bool {
    // Without kubelet's configuration, CPUs that are left out of its checkpoint are the only sign.
    let leaves_cpus_out = |all: &Assignments| !view.topology.online().is_subset(&(&all.shared | &all.assigned()));
    pod.is_none_or(Pod::has_workload_target)
        && (view.kubelet.as_ref()).map_or_else(
            || view.assignments.as_ref().is_some_and(leaves_cpus_out),
            |config| config.workload_partitioning,
        )
}

/// The shared CPUs that CRI-O added to an owner, given those that were `known` before.
///
/// Only CRI-O's configuration lists them. They are fixed when the container is created, so the first extra CPUs seen
/// are taken to be the shared ones, and any gained later are a drift.
pub(crate) fn shared_cpus(view: &NodeView, container: &Container, known: &CpuSet) -> CpuSet {
    match &view.assignments {
        Some(assignments) if container.lifecycle == Lifecycle::Running || !known.is_empty() => {
            shared_cpus_beside(view, assignments, container, known)
        }
        _ => known.clone(),
    }
}

/// Why `manage` cannot resize the pod, if the runtime set up its CPUs at the start and would not do so again.
pub(crate) fn why_cpus_are_fixed(view: &NodeView, uid: &PodUid) -> Option<String> {
    let tuning = view.pods.get(uid).and_then(|pod| pod.crio_tuning());
    let mut alive = view.containers.values().filter(|one| one.pod == *uid && one.lifecycle != Lifecycle::Exited);
    let why = alive.find_map(|container| match tuning.filter(|_| crate::cgroup_path::is_crios(&container.cgroup)) {
        Some(annotation) => Some(format!("CRI-O tuned its CPUs for {annotation}")),
        None if container.has_crio_child() => Some("CRI-O added its shared CPUs for cpu-shared.crio.io".into()),
        None if container.has_partition => Some("its CPUs are a cpuset partition".into()),
        None => None,
    })?;
    Some(format!("{why}, which only a new pod can change (runtime_tuning)"))
}

/// The shared CPUs that CRI-O added to a container, as [`shared_cpus`] finds them, even if it is still starting.
pub(crate) fn shared_cpus_beside(
    view: &NodeView,
    assignments: &Assignments,
    container: &Container,
    known: &CpuSet,
) -> CpuSet {
    // A neighbour on the shared pool needs no lookup.
    if known.is_empty() && container.configured == assignments.shared {
        return CpuSet::new();
    }
    let entry = |subject: &Subject| assignments.containers.get(&container.pod)?.get_key_value(&subject.container);
    let Some((name, entry)) = container.subject().and_then(entry) else {
        return CpuSet::new();
    };
    let has_child = container.has_crio_child();
    let has_asked = view.pods.get(&container.pod).map(|pod| pod.asks_for_shared_cpus(name));
    if !has_asked.unwrap_or(has_child || !known.is_empty()) {
        return CpuSet::new();
    }
    let is_unpinned = !has_child && assignments.shared.is_subset(&container.configured);
    if known.is_empty() && container.configured.intersects(&entry.cpus) && !is_unpinned {
        &container.configured - &assignments.assigned()
    } else {
        known.clone()
    }
}

/// The CPUs that a container may have beyond its desired cpuset: CRI-O's `shared` ones, those of the other containers
/// in its sandbox, or the shared pool if its allocator allows that.
pub(crate) fn extra_cpus(assignments: &Assignments, container: &Container, shared: &CpuSet) -> CpuSet {
    extra_cpus_of(assignments, container, shared, |_| true)
}

/// The CPUs beyond a container's desired cpuset that [`extra_cpus`] allows, counting only the sandbox's containers for
/// which `counts` is true.
pub(crate) fn extra_cpus_of(
    assignments: &Assignments,
    container: &Container,
    shared: &CpuSet,
    counts: impl Fn(&ContainerName) -> bool,
) -> CpuSet {
    if !assignments.terms.is_empty() && container.key().is_some_and(|key| assignments.shares_pool(&key)) {
        return assignments.shared.clone();
    }
    if shared.is_empty() && !container.stands_for_several() {
        return CpuSet::new();
    }
    let due =
        |name: &ContainerName| assignments.due(&ContainerKey { pod: container.pod.clone(), container: name.clone() });
    let siblings: CpuSet = container.stands_for.iter().filter(|name| counts(name)).map(due).collect();
    let extra = &siblings | &(shared - &assignments.assigned());
    container.subject().map_or_else(CpuSet::new, |own| &extra - due(&own.container))
}
