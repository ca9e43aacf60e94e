//! The desired cpuset of a container under `repair` and `manage`, and pod predicates that both modes use.

use std::borrow::Cow;

use crate::cpuset::CpuSet;
use crate::ids::{ContainerKey, ContainerName};
use crate::judge::Exemptions;
use crate::model::{Assignments, Subject};
use crate::pod::{ContainerRole, Pod};
use crate::runtimes::{extra_cpus_of, is_pinned_by_runtime};
use crate::view::{Container, NodeView};

/// A container's desired cpuset: its promise or the shared pool, plus the CPUs that its runtime adds.
///
/// `shared_cpus` are CRI-O's shared CPUs. A container that the runtime pins, or that is on another allocator's pool,
/// keeps its current cpuset minus the CPUs promised to others.
pub(super) fn desired_cpuset<'a>(
    view: &NodeView,
    assignments: &'a Assignments,
    key: &ContainerKey,
    container: &Container,
    shared_cpus: &CpuSet,
) -> Cow<'a, CpuSet> {
    let (desired, pod) = (assignments.due(key), view.pods.get(&key.pod).map(AsRef::as_ref));
    if is_pinned_by_runtime(view, pod) || (assignments.pool_is_loose && assignments.get(key).is_none()) {
        let kept = &container.effective - &(&assignments.assigned() - desired);
        return if kept.is_empty() { Cow::Borrowed(desired) } else { Cow::Owned(kept) };
    }
    let may_run = |name: &ContainerName| pod.is_none_or(|pod| !is_completed_init(pod, name));
    let extra = extra_cpus_of(assignments, container, shared_cpus, may_run);
    if extra.is_empty() { Cow::Borrowed(desired) } else { Cow::Owned(desired | &extra) }
}

/// Whether the container is a gVisor or Kata sandbox that runs in the pod's own cgroup, which belongs to kubelet and is
/// never written.
pub(super) fn is_pod_cgroup(container: &Container) -> bool {
    !container.stands_for.is_empty() && crate::cgroup_path::container_root(&container.cgroup).is_none()
}

/// Whether `name` is an init container that exited successfully.
pub(super) fn is_completed_init(pod: &Pod, name: &ContainerName) -> bool {
    let ended = pod.report(name).and_then(|report| report.state.terminated.as_ref());
    matches!(pod.container(name), Some((ContainerRole::Init, _))) && ended.is_some_and(|end| end.exit_code == 0)
}

/// The pod as a [`Subject`], with an empty container name.
pub(super) fn subject_of(pod: &Pod) -> Subject {
    let (namespace, name) = (pod.metadata.namespace.clone(), pod.metadata.name.clone());
    Subject { namespace, pod: name, pod_uid: pod.kubelet_uid(), ..Subject::default() }
}

/// Whether an `--exempt` selector covers the pod.
pub(super) fn is_exempt(pod: &Pod, exemptions: &Exemptions) -> bool {
    exemptions.covers(&subject_of(pod), Some(pod))
}
