//! A pod as it is placed and as kubelet granted it, in the form that the allocator takes.

use std::collections::BTreeMap;

use super::store::Store;
use crate::alloc::{with_cpus, with_pod_cpus};
use crate::ids::{ContainerKey, ContainerName, PodUid};
use crate::pod::Pod;
use crate::quantity::Quantity;
use crate::view::NodeView;

pub(super) struct Sizes<'a> {
    pub view: &'a NodeView,
    pub store: &'a Store,
}

pub(super) struct Resize {
    pub from: Pod,
    pub to: Pod,
    /// The containers that it is about, with what they or their pod were granted.
    pub granted: BTreeMap<ContainerKey, Quantity>,
}

impl Sizes<'_> {
    /// Kubelet's file can be ahead of the API, and then of a gate that was set before the resize, so the file counts
    /// only once the pod's spec or status agrees. The status alone can be several resizes old.
    pub(super) fn granted(&self, pod: &Pod, key: &ContainerKey) -> Option<Quantity> {
        let asked = pod.container(&key.container).and_then(|(_, spec)| spec.resources.requests.cpu());
        let reported = pod.report(&key.container).and_then(|report| report.allocated_resources.cpu());
        self.view.granted(key).filter(|&granted| [asked, reported].contains(&Some(granted)))
    }

    /// The same for the pod-level request. Where the status has no such field, the file is all there is.
    fn granted_to_pod(&self, uid: &PodUid, pod: &Pod) -> Option<Quantity> {
        let reported = pod.status.allocated_resources.cpu();
        let recorded = self.view.allocated.get(uid).and_then(|pod| pod.budget.as_ref()?.requests.cpu());
        recorded
            .or(reported)
            .filter(|&granted| reported.is_none() || [pod_request(pod), reported].contains(&Some(granted)))
    }

    /// The request that the container's place answers, if it has a place of its own.
    fn placed(&self, pod: &Pod, key: &ContainerKey) -> Option<Quantity> {
        if self.store.fractional.contains(key) {
            // Any fraction stands for another.
            let granted = self.granted(pod, key).filter(|cpus| cpus.whole().is_none());
            return Some(granted.unwrap_or(Quantity::from_milli(1)));
        }
        self.store.exclusive.get(key).map(|reservation| Quantity::from_whole(reservation.cpus.len()))
    }

    /// Whether the spec asks for other sizes than the pod has, granted or not.
    pub(super) fn differs_from_spec(&self, uid: &PodUid, pod: &Pod) -> bool {
        let differs = |asked: Option<Quantity>, held: usize| asked.is_some_and(|asked| asked.whole() != Some(held));
        let holding = self.store.holding(uid);
        let asked = |name| pod.container(name).and_then(|(_, spec)| spec.resources.requests.cpu());
        holding.containers.iter().any(|(name, grant)| differs(asked(name), grant.cpus.len()))
            || holding.pod_set.as_ref().is_some_and(|set| differs(pod_request(pod), set.cpus.len()))
    }

    pub(super) fn resize_of(&self, uid: &PodUid, pod: &Pod) -> Option<Resize> {
        let keys = || pod.containers().map(|(_, spec)| key(uid, &spec.name));
        let changed = |key: ContainerKey| {
            let granted = self.granted(pod, &key)?;
            (self.placed(pod, &key)? != granted).then_some((key, granted))
        };
        let mut granted: BTreeMap<_, _> = keys().filter_map(changed).collect();
        let set = self.store.pod_sets.get(uid).map(|pod| Quantity::from_whole(pod.set.cpus.len()));
        let new_set = set.map(|set| self.granted_to_pod(uid, pod).unwrap_or(set));
        if granted.is_empty() && new_set == set {
            return None;
        }
        let from = sized(uid, pod, set, |key| self.placed(pod, key));
        let to = sized(uid, pod, new_set, |key| granted.get(key).copied().or_else(|| self.placed(pod, key)));
        if let Some(cpus) = new_set.filter(|_| new_set != set) {
            granted.extend(keys().filter(|key| self.store.cpus_of(key).is_some()).map(|key| (key, cpus)));
        }
        Some(Resize { from, to, granted })
    }

    /// The pod to admit for the containers that are `wanting`.
    pub(super) fn newcomers(
        &self,
        uid: &PodUid,
        pod: &Pod,
        wanting: &BTreeMap<ContainerKey, Quantity>,
        has_set: bool,
    ) -> Pod {
        let set = self.granted_to_pod(uid, pod).or_else(|| pod_request(pod)).filter(|_| has_set);
        let exclusive = |key: &ContainerKey| wanting.get(key).copied().filter(|&cpus| cpus > Quantity::ZERO);
        if has_set && set.is_none() { pod.clone() } else { sized(uid, pod, set, exclusive) }
    }
}

fn pod_request(pod: &Pod) -> Option<Quantity> {
    pod.spec.resources.as_ref()?.requests.cpu()
}

/// The pod with the CPU requests that `size` gives. The other containers are left out, unless they share its `set`.
fn sized(uid: &PodUid, pod: &Pod, set: Option<Quantity>, size: impl Fn(&ContainerKey) -> Option<Quantity>) -> Pod {
    let size = |name: &ContainerName| size(&key(uid, name));
    let mut sized = pod.clone();
    if let Some(cpus) = set {
        sized = with_pod_cpus(sized, cpus);
    } else {
        sized.spec.init_containers.retain(|spec| size(&spec.name).is_some());
        sized.spec.containers.retain(|spec| size(&spec.name).is_some());
        if sized.spec.containers.is_empty() {
            sized.spec.containers = std::mem::take(&mut sized.spec.init_containers);
        }
    }
    pod.containers().fold(sized, |sized, (_, spec)| {
        size(&spec.name).and_then(|cpus| with_cpus(&sized, &spec.name, cpus)).unwrap_or(sized)
    })
}

pub(super) fn key(pod: &PodUid, container: &ContainerName) -> ContainerKey {
    ContainerKey { pod: pod.clone(), container: container.clone() }
}
