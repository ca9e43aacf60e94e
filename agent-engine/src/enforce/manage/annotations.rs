//! The pod annotations in which `manage` publishes its assignments, and from which it rebuilds a lost store.

use std::collections::BTreeMap;

use super::store::{Reservation, Store};
use crate::alloc::eligibility::{placement, pod_set_size};
use crate::cpuset::CpuSet;
use crate::ids::{ContainerKey, ContainerName, PodUid};
use crate::kubelet::config::KubeletConfig;
use crate::pod::{BASELINE_ANNOTATION, CPUS_ANNOTATION, Pod};
use crate::view::{Container, Lifecycle, NodeView};

/// The values that a pod should have. `None` removes one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Annotations {
    pub cpus: Option<String>,
    pub baseline: Option<String>,
}

impl Annotations {
    pub fn of(pod: &Pod) -> Self {
        let value = |name| pod.annotation(name).map(|value| value.raw().to_owned());
        Self { cpus: value(CPUS_ANNOTATION), baseline: value(BASELINE_ANNOTATION) }
    }
}

/// The pods whose annotations do not say what the store does.
pub(super) fn outdated(store: &Store, view: &NodeView) -> BTreeMap<PodUid, Annotations> {
    let due = |uid| {
        let holding = store.holding(uid);
        let json = |lists: BTreeMap<_, _>| serde_json::to_string(&lists).ok().filter(|_| !lists.is_empty());
        let baselines = holding.containers.iter().map(|(name, grant)| (name, &grant.baseline));
        Annotations { cpus: json(holding.entries().collect()), baseline: json(baselines.collect()) }
    };
    let differing = |(uid, pod): (_, &std::sync::Arc<Pod>)| {
        Some(due(uid)).filter(|due| *due != Annotations::of(pod)).map(|due| (PodUid::clone(uid), due))
    };
    view.pods.iter().filter_map(differing).collect()
}

/// The reservations that the annotations claim and the node bears out. Anyone who can edit a pod can write an annotation, so
/// it counts only if it matches the container's cgroup and its granted size, and overlaps nothing.
pub(super) fn believed(view: &NodeView, config: &KubeletConfig, free: &CpuSet) -> BTreeMap<ContainerKey, Reservation> {
    let claim = |container: &Container| {
        let key = container.key().filter(|_| container.lifecycle != Lifecycle::Exited)?;
        // The annotations do not hold a pod's set, so such a pod is placed afresh.
        let pod = view.pods.get(&key.pod).filter(|pod| pod_set_size(pod, config).is_none())?;
        let cpus = listed(pod, CPUS_ANNOTATION, &key.container)?;
        let size = placement(pod, &key.container, view.granted(&key), config).count();
        let baseline = listed(pod, BASELINE_ANNOTATION, &key.container).filter(|baseline| baseline.is_subset(&cpus));
        let reservation = Reservation { baseline: baseline.unwrap_or_else(|| cpus.clone()), cpus };
        (reservation.cpus == container.configured && reservation.cpus.len() == size && reservation.cpus.is_subset(free))
            .then_some((key, reservation))
    };
    let claims: BTreeMap<_, _> = view.containers.values().filter_map(|container| claim(container)).collect();
    let is_alone = |key: &ContainerKey, reservation: &Reservation| {
        claims.iter().all(|(other, theirs)| other == key || !theirs.cpus.intersects(&reservation.cpus))
    };
    let mut believed = claims.clone();
    believed.retain(|key, reservation| is_alone(key, reservation));
    believed
}

/// Never empty.
fn listed(pod: &Pod, annotation: &str, container: &ContainerName) -> Option<CpuSet> {
    let mut lists: BTreeMap<ContainerName, CpuSet> = serde_json::from_str(pod.annotation(annotation)?.raw()).ok()?;
    lists.remove(container).filter(|cpus| !cpus.is_empty())
}
