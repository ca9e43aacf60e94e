//! The pod annotations in which `manage` publishes its assignments, and from which it rebuilds a lost store.

use std::collections::BTreeMap;

use super::store::{Reservation, Store};
use crate::alloc::eligibility::{placement, pod_set_size};
use crate::cpuset::CpuSet;
use crate::ids::{ContainerKey, ContainerName, PodUid};
use crate::kubelet::config::KubeletConfig;
use crate::pod::{BASELINE_ANNOTATION, CPUS_ANNOTATION, Pod, SIZES_ANNOTATION};
use crate::view::{Container, Lifecycle, NodeView};

/// The values of a pod's annotations. `None` means absent, or to be removed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Annotations {
    pub cpus: Option<String>,
    pub baseline: Option<String>,
    /// For the admission policy: `NAME=MINIMUM/STEP` for each exclusive container, joined by commas.
    pub sizes: Option<String>,
}

impl Annotations {
    /// The values that the pod's `pinwarden.io` annotations of its CPUs have now.
    pub fn of(pod: &Pod) -> Self {
        let value = |name| pod.annotation(name).map(|value| value.raw().to_owned());
        Self { cpus: value(CPUS_ANNOTATION), baseline: value(BASELINE_ANNOTATION), sizes: value(SIZES_ANNOTATION) }
    }
}

/// The pods whose annotations differ from the store, each with the desired values.
pub(super) fn outdated(store: &Store, view: &NodeView) -> BTreeMap<PodUid, Annotations> {
    let takes_whole_cores = view.kubelet.as_ref().is_some_and(KubeletConfig::assigns_whole_cores);
    let step = if takes_whole_cores { view.topology.threads_per_core() } else { 1 };
    let desired = |uid, pod: &Pod| {
        let holding = store.holding(uid);
        let json = |lists: BTreeMap<_, _>| serde_json::to_string(&lists).ok().filter(|_| !lists.is_empty());
        let baselines = holding.containers.iter().map(|(name, grant)| (name, &grant.baseline));
        let sizes = holding.containers.iter().map(|(name, grant)| {
            let minimum = pod.min_cpus().ok().flatten().unwrap_or(grant.baseline.len());
            format!("{}={}/{step}", name.raw(), minimum.min(grant.cpus.len()).next_multiple_of(step))
        });
        Annotations {
            cpus: json(holding.entries().collect()),
            baseline: json(baselines.collect()),
            sizes: Some(sizes.collect::<Vec<_>>().join(",")).filter(|sizes| !sizes.is_empty()),
        }
    };
    let differing = |(uid, pod): (_, &std::sync::Arc<Pod>)| {
        Some(desired(uid, pod))
            .filter(|desired| *desired != Annotations::of(pod))
            .map(|desired| (PodUid::clone(uid), desired))
    };
    view.pods.iter().filter_map(differing).collect()
}

/// The reservations claimed in pod annotations that match the node's state, for rebuilding a lost store.
///
/// Anyone who can edit a pod can write an annotation, so a claim counts only if it matches the container's cgroup and
/// granted size, and overlaps no other claim.
pub(super) fn verified_reservations(
    view: &NodeView,
    config: &KubeletConfig,
    free: &CpuSet,
) -> BTreeMap<ContainerKey, Reservation> {
    let claim = |container: &Container| {
        let key = container.key().filter(|_| container.lifecycle != Lifecycle::Exited)?;
        // The annotations do not record pod sets, so a pod with a pod set is placed from scratch.
        let pod = view.pods.get(&key.pod).filter(|pod| pod_set_size(pod, config).is_none())?;
        let cpus = annotated_cpus(pod, CPUS_ANNOTATION, &key.container)?;
        let size = placement(pod, &key.container, view.granted(&key), config).count();
        let baseline =
            annotated_cpus(pod, BASELINE_ANNOTATION, &key.container).filter(|baseline| baseline.is_subset(&cpus));
        let reservation = Reservation { baseline: baseline.unwrap_or_else(|| cpus.clone()), cpus };
        (reservation.cpus == container.configured && reservation.cpus.len() == size && reservation.cpus.is_subset(free))
            .then_some((key, reservation))
    };
    let claims: BTreeMap<_, _> = view.containers.values().filter_map(|container| claim(container)).collect();
    let is_alone = |key: &ContainerKey, reservation: &Reservation| {
        claims.iter().all(|(other, theirs)| other == key || !theirs.cpus.intersects(&reservation.cpus))
    };
    let mut verified = claims.clone();
    verified.retain(|key, reservation| is_alone(key, reservation));
    verified
}

/// The container's CPUs in the given JSON annotation. `None` if they are missing, malformed or empty.
fn annotated_cpus(pod: &Pod, annotation: &str, container: &ContainerName) -> Option<CpuSet> {
    let mut lists: BTreeMap<ContainerName, CpuSet> = serde_json::from_str(pod.annotation(annotation)?.raw()).ok()?;
    lists.remove(container).filter(|cpus| !cpus.is_empty())
}
