//! Binds a container's memory to the NUMA nodes of its CPUs, if those nodes are sure to have room.
//!
//! Each node's free memory must cover the full limit of every container bound to it, as if none had used any yet. That
//! counts some memory twice, which at worst skips a binding; overcommitting would cause an OOM kill.

use std::collections::BTreeSet;

use super::store::{MemoryBinding, Store};
use crate::ids::ContainerKey;
use crate::kubelet::config::{KubeletConfig, MemoryPolicy};
use crate::pod::ResourceList;
use crate::quantity::Quantity;
use crate::topology::NumaId;
use crate::view::{MemoryAmount, NodeView};

/// Free memory divided by this is the headroom that each NUMA node keeps for the kernel and unbound pods.
const HEADROOM_DIVISOR: u64 = 10;

/// Binds the container's memory to the NUMA nodes of its CPUs, unless kubelet does that or its limit would not fit.
pub(super) fn bind(store: &mut Store, view: &NodeView, config: &KubeletConfig, key: ContainerKey) {
    if config.memory_policy != MemoryPolicy::None {
        return;
    }
    let set = store.pod_sets.get(&key.pod).map(|pod| &pod.set.cpus);
    let Some(nodes) = set.or(store.cpus_of(&key)).map(|cpus| view.topology.nodes_of(cpus)) else { return };
    let is_confining = view.free_memory.keys().any(|node| !nodes.contains(node));
    if let Some(amount) = limit(view, &key).filter(|amount| is_confining && fits(store, view, &key, &nodes, amount)) {
        store.memory.insert(key, MemoryBinding { nodes, amount });
    }
}

/// Updates the bindings after memory resizes. A binding keeps its old amount while there is no room for more.
pub(super) fn follow_limits(store: &mut Store, view: &NodeView) {
    for (key, MemoryBinding { nodes, amount: old }) in store.memory.clone() {
        let Some(amount) = limit(view, &key).filter(|amount| *amount != old) else { continue };
        if amount.ordinary < old.ordinary || fits(store, view, &key, &nodes, &amount) {
            store.memory.insert(key, MemoryBinding { nodes, amount });
        }
    }
}

/// Whether each of `nodes` has room for `amount` on top of the other containers bound to it.
fn fits(store: &Store, view: &NodeView, key: &ContainerKey, nodes: &BTreeSet<NumaId>, amount: &MemoryAmount) -> bool {
    nodes.iter().all(|node| {
        let Some(free) = view.free_memory.get(node) else { return false };
        let others = store.memory.iter().filter(|(other, binding)| *other != key && binding.nodes.contains(node));
        let bound: Vec<_> = others.map(|(_, binding)| &binding.amount).chain([amount]).collect();
        let sum =
            |part: &dyn Fn(&MemoryAmount) -> u64| bound.iter().fold(0_u64, |sum, one| sum.saturating_add(part(one)));
        let pages = |one: &MemoryAmount, size| one.huge.get(size).copied().unwrap_or(0);
        sum(&|one| one.ordinary) <= free.ordinary - free.ordinary / HEADROOM_DIVISOR
            && amount.huge.keys().all(|size| sum(&|one| pages(one, size)) <= pages(free, size))
    })
}

/// The container's memory and huge page limits: its own as kubelet granted them, or else its pod's.
fn limit(view: &NodeView, key: &ContainerKey) -> Option<MemoryAmount> {
    let (pod, granted) = (view.pods.get(&key.pod)?, view.allocated.get(&key.pod));
    let asked = &pod.container(&key.container)?.1.resources;
    let own = granted.and_then(|pod| pod.containers.get(&key.container)).filter(|own| own.limits.memory().is_some());
    let lists: Vec<&ResourceList> =
        pod.spec.resources.iter().chain([asked]).chain(own).map(|one| &one.limits).collect();
    let bytes = |amount: Quantity| amount.rounded_up() as u64;
    let huge = lists.iter().flat_map(|list| &list.0).filter_map(|(name, &amount)| {
        Some((bytes(name.raw().strip_prefix("hugepages-")?.parse().ok()?), bytes(amount)))
    });
    Some(MemoryAmount { huge: huge.collect(), ordinary: bytes(lists.iter().rev().find_map(|list| list.memory())?) })
}
