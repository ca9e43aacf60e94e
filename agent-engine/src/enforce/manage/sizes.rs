//! Compares the CPU counts that a pod has with those kubelet granted, and builds the pods to give the allocator.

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

/// A pending resize: the pod with its current CPU counts, and with the granted ones.
pub(super) struct Resize {
    pub from: Pod,
    pub to: Pod,
    /// The affected containers, each with the CPU request granted to it or to its pod.
    pub granted: BTreeMap<ContainerKey, Quantity>,
}

impl Sizes<'_> {
    /// The CPU request that kubelet granted the container, once the pod's spec or status confirms it.
    ///
    /// Kubelet's state file can be ahead of the API, and so of a resize gate set before the resize. The status alone
    /// can be several resizes old.
    pub(super) fn granted(&self, pod: &Pod, key: &ContainerKey) -> Option<Quantity> {
        let asked = pod.container(&key.container).and_then(|(_, spec)| spec.resources.requests.cpu());
        let reported = pod.report(&key.container).and_then(|report| report.allocated_resources.cpu());
        self.view.granted(key).filter(|&granted| [asked, reported].contains(&Some(granted)))
    }

    /// The pod-level CPU request that kubelet granted, once the spec or status confirms it.
    ///
    /// If the status has no such field, kubelet's state file alone decides.
    fn granted_to_pod(&self, uid: &PodUid, pod: &Pod) -> Option<Quantity> {
        let reported = pod.status.allocated_resources.cpu();
        let recorded = self.view.allocated.get(uid).and_then(|pod| pod.budget.as_ref()?.requests.cpu());
        recorded
            .or(reported)
            .filter(|&granted| reported.is_none() || [pod_request(pod), reported].contains(&Some(granted)))
    }

    /// The CPU request that the container's stored placement satisfies. `None` unless it is exclusive or fractional.
    fn placed_request(&self, pod: &Pod, key: &ContainerKey) -> Option<Quantity> {
        if self.store.fractional.contains(key) {
            // All fractional requests are placed alike, so any fraction will do.
            let granted = self.granted(pod, key).filter(|cpus| cpus.whole().is_none());
            return Some(granted.unwrap_or(Quantity::from_milli(1)));
        }
        self.store.exclusive.get(key).map(|reservation| Quantity::from_whole(reservation.cpus.len()))
    }

    /// Whether the spec requests other CPU counts than the pod has, whether or not kubelet granted them.
    pub(super) fn differs_from_spec(&self, uid: &PodUid, pod: &Pod) -> bool {
        self.spec_is(uid, pod, Quantity::ne)
    }

    /// Whether the spec requests more CPUs than the pod has.
    pub(super) fn asks_for_more(&self, uid: &PodUid, pod: &Pod) -> bool {
        self.spec_is(uid, pod, Quantity::gt)
    }

    /// Whether `relation(requested, assigned)` holds for the CPU count of any of the pod's exclusive containers, or of
    /// its pod set. The request is the one in the pod's spec.
    fn spec_is(&self, uid: &PodUid, pod: &Pod, relation: fn(&Quantity, &Quantity) -> bool) -> bool {
        let holds =
            |asked: Option<Quantity>, held| asked.is_some_and(|asked| relation(&asked, &Quantity::from_whole(held)));
        let holding = self.store.holding(uid);
        let asked = |name| pod.container(name).and_then(|(_, spec)| spec.resources.requests.cpu());
        holding.containers.iter().any(|(name, grant)| holds(asked(name), grant.cpus.len()))
            || holding.pod_set.as_ref().is_some_and(|set| holds(pod_request(pod), set.cpus.len()))
    }

    /// The pod's pending resize, if kubelet granted other CPU counts than the store has.
    pub(super) fn resize_of(&self, uid: &PodUid, pod: &Pod) -> Option<Resize> {
        let keys = || pod.containers().map(|(_, spec)| key(uid, &spec.name));
        let changed = |key: ContainerKey| {
            let granted = self.granted(pod, &key)?;
            (self.placed_request(pod, &key)? != granted).then_some((key, granted))
        };
        let mut granted: BTreeMap<_, _> = keys().filter_map(changed).collect();
        let set = self.store.pod_sets.get(uid).map(|pod| Quantity::from_whole(pod.set.cpus.len()));
        let new_set = set.map(|set| self.granted_to_pod(uid, pod).unwrap_or(set));
        if granted.is_empty() && new_set == set {
            return None;
        }
        let from = with_requests(uid, pod, set, |key| self.placed_request(pod, key));
        let to =
            with_requests(uid, pod, new_set, |key| granted.get(key).copied().or_else(|| self.placed_request(pod, key)));
        if let Some(cpus) = new_set.filter(|_| new_set != set) {
            granted.extend(keys().filter(|key| self.store.cpus_of(key).is_some()).map(|key| (key, cpus)));
        }
        Some(Resize { from, to, granted })
    }

    /// The pod to pass to the allocator in order to admit the containers in `wanting`.
    pub(super) fn pod_to_admit(
        &self,
        uid: &PodUid,
        pod: &Pod,
        wanting: &BTreeMap<ContainerKey, Quantity>,
        has_set: bool,
    ) -> Pod {
        let set = self.granted_to_pod(uid, pod).or_else(|| pod_request(pod)).filter(|_| has_set);
        let exclusive = |key: &ContainerKey| wanting.get(key).copied().filter(|&cpus| cpus > Quantity::ZERO);
        if has_set && set.is_none() { pod.clone() } else { with_requests(uid, pod, set, exclusive) }
    }
}

/// The pod-level CPU request.
fn pod_request(pod: &Pod) -> Option<Quantity> {
    pod.spec.resources.as_ref()?.requests.cpu()
}

/// A copy of the pod with the CPU requests from `size`. Other containers are dropped, unless there is a pod `set`.
fn with_requests(
    uid: &PodUid,
    pod: &Pod,
    set: Option<Quantity>,
    size: impl Fn(&ContainerKey) -> Option<Quantity>,
) -> Pod {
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

/// The key of a pod's container.
pub(super) fn key(pod: &PodUid, container: &ContainerName) -> ContainerKey {
    ContainerKey { pod: pod.clone(), container: container.clone() }
}
