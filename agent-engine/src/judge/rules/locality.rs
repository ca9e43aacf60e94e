//! What slows an owner on CPUs that are wholly its own: `remote_memory`, `remote_device` and `busy_sibling`.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::cpuset::CpuSet;
use crate::judge::context::{Owner, RuleContext};
use crate::judge::evidence::{Evidence, RuleOutput, named};
use crate::model::FindingKind::{BusySibling, RemoteDevice, RemoteMemory};
use crate::model::Source;
use crate::time::Duration;
use crate::topology::{CoreId, NumaId};

/// The least remote memory to report, since the runtime leaves a few pages wherever it started the container.
const MIN_REMOTE_MIB: u64 = 4;
/// Remote memory must also be at least the container's resident memory divided by this.
const REMOTE_DIVISOR: u64 = 10;
/// An SMT sibling is busy when its busy time exceeds its total time divided by this.
const BUSY_DIVISOR: u32 = 4;
/// Longer than one sample of the load, so that a burst is not enough.
const SIBLING_MIN_DURATION: Duration = Duration::from_secs(4);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(in crate::judge) struct Locality {
    /// The CPUs that were busy in the last load sample. Only some views carry a sample.
    busy: CpuSet,
}

impl Locality {
    /// Checks each judged owner for remote memory, remote devices and busy SMT siblings.
    pub(crate) fn check(&mut self, context: &RuleContext, output: &mut RuleOutput) {
        let (view, load) = (context.view, &context.view.activity.load);
        if !load.is_empty() || !view.is_up(Source::CpuTimes) {
            let busy = load.iter().filter(|(_, time)| time.busy > time.busy.saturating_add(time.idle) / BUSY_DIVISOR);
            self.busy = busy.map(|(&cpu, _)| cpu).collect();
        }
        let mut busy_by_core = BTreeMap::<CoreId, CpuSet>::new();
        for place in self.busy.iter().filter_map(|cpu| view.topology.place(cpu)) {
            busy_by_core.entry(place.core).or_default().insert(place.cpu);
        }
        for owner in context.judged().filter(|owner| !owner.promise.is_empty()) {
            let places = || owner.promise.iter().filter_map(|cpu| view.topology.place(cpu));
            let nodes = places().map(|place| place.numa).collect();
            output.evidence.extend(remote_memory(owner, &nodes));
            output.evidence.extend(remote_device(context, owner, &nodes));
            let on_its_cores: CpuSet = places().filter_map(|place| busy_by_core.get(&place.core)).collect();
            output.evidence.extend(busy_sibling(context, owner, &(&on_its_cores - owner.promise)));
        }
    }
}

/// Reports `remote_memory` if the owner's memory is, or must be, outside `nodes`, the NUMA nodes of its CPUs.
fn remote_memory(owner: &Owner, nodes: &BTreeSet<NumaId>) -> Option<Evidence> {
    // If the CPUs' NUMA nodes have no memory, all memory is remote and nothing can be done.
    let memory = owner.container.memory.as_ref().filter(|memory| !memory.available.is_disjoint(nodes))?;
    let remote = || memory.resident.iter().filter(|&(node, &mib)| !nodes.contains(node) && mib > 0);
    let far = remote().map(|(_, &mib)| mib).fold(0, u64::saturating_add);
    let total = memory.resident.values().copied().fold(0, u64::saturating_add);
    let message = if far >= MIN_REMOTE_MIB.max(total / REMOTE_DIVISOR) {
        format!("{far} MiB of its {total} MiB are on {}", named_nodes(remote().map(|(node, _)| node)))
    } else if memory.allowed.is_disjoint(nodes) {
        format!("its cpuset.mems allows only {}", named_nodes(&memory.allowed))
    } else {
        return None;
    };
    let message = format!("{message}, and its CPUs are on {}", named_nodes(nodes));
    Some(Evidence::new(RemoteMemory, &owner.subject, owner.promise.clone(), message))
}

/// Reports `remote_device` if the owner has a device outside `nodes`, the NUMA nodes of its CPUs.
fn remote_device(context: &RuleContext, owner: &Owner, nodes: &BTreeSet<NumaId>) -> Option<Evidence> {
    let devices = context.view.devices.get(&owner.key).filter(|devices| !devices.is_subset(nodes))?;
    let (theirs, ours) = (named_nodes(devices.difference(nodes)), named_nodes(nodes));
    let message = format!("it has a device on {theirs}, and its CPUs are on {ours}");
    Some(Evidence::new(RemoteDevice, &owner.subject, owner.promise.clone(), message))
}

/// Reports `busy_sibling` for the busy SMT `siblings` that are not promised to the owner's own pod.
fn busy_sibling(context: &RuleContext, owner: &Owner, siblings: &CpuSet) -> Option<Evidence> {
    let is_anothers = |&cpu: &_| !context.owners_of(cpu).any(|other| other.key.pod == owner.key.pod);
    let siblings: CpuSet = siblings.iter().filter(is_anothers).collect();
    let whose = match context.owners_of(siblings.first()?).next() {
        Some(other) => other.subject.to_string(),
        None => "the host or shared pods".to_owned(),
    };
    let message = format!("it shares a core with {}, kept busy by {whose}", named(&siblings));
    Some(Evidence::new(BusySibling, &owner.subject, siblings, message).after(SIBLING_MIN_DURATION))
}

/// Formats nodes for a message: `NUMA node 0` or `NUMA nodes 0,1`.
fn named_nodes<'a>(nodes: impl IntoIterator<Item = &'a NumaId>) -> String {
    let numbers: Vec<String> = nodes.into_iter().map(|node| node.0.to_string()).collect();
    format!("NUMA node{} {}", if numbers.len() == 1 { "" } else { "s" }, numbers.join(","))
}
