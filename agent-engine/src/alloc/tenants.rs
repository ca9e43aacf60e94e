//! The pods on a node, indexed so that a request looks only at those that it concerns.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Deref};

use super::allocator::Holding;
use super::eligibility::{Resource, qos_class};
use super::outcome::Outcome;
use super::request::{Limits, Load};
use crate::ids::PodUid;
use crate::pod::{Pod, QosClass};
use crate::quantity::Quantity;
use crate::text::Text;

/// A pod on the node, with its requests, its CPUs and any pending resize.
#[derive(Clone, Debug)]
pub(crate) struct PodState {
    /// The pod with the resources that it was granted.
    pub allocated: Pod,
    pub load: Load,
    pub holding: Holding,
    pub gates: BTreeSet<Text>,
    pub pending: Option<Pending>,
}

/// A resize that was asked for and not granted.
#[derive(Clone, Debug)]
pub(crate) struct Pending {
    pub desired: Pod,
    pub load: Load,
    pub outcome: Outcome,
    /// A sequence number that orders pending resizes by when they began to wait.
    pub since: u64,
}

/// A pending resize's rank in kubelet's retry order. The lowest is retried first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    raises: bool,
    priority: Reverse<i32>,
    is_not_guaranteed: bool,
}

impl Rank {
    /// A resize's place in kubelet's order of retries, given the pod's requests before and after it.
    pub(super) fn of(pod: &Pod, from: Load, to: Load) -> Self {
        Self {
            raises: Resource::BOTH.into_iter().any(|resource| to.get(resource) > from.get(resource)),
            priority: Reverse(pod.spec.priority.unwrap_or(0)),
            is_not_guaranteed: qos_class(pod) != QosClass::Guaranteed,
        }
    }
}

/// A unique position in the retry queue.
type QueuePosition = (Rank, u64);

impl PodState {
    /// Whether the pod's resize is deferred and still does not fit. `all` is the total of the node's requests.
    fn still_lacks_room(&self, all: Load, limits: Limits) -> bool {
        let deferred = self.pending.as_ref().filter(|pending| pending.outcome == Outcome::Deferred);
        deferred.is_some_and(|pending| !pending.load.has_room(self.load, all.minus(self.load), limits))
    }

    /// The pod's scheduling priority.
    pub(super) fn priority(&self) -> i32 {
        self.allocated.spec.priority.unwrap_or(0)
    }

    /// The pod's position in the retry queue; `None` if it has no pending resize, or an infeasible or gated one.
    fn queue_position(&self) -> Option<QueuePosition> {
        let pending = self.pending.as_ref().filter(|pending| pending.outcome != Outcome::Infeasible)?;
        self.gates.is_empty().then(|| (Rank::of(&self.allocated, self.load, pending.load), pending.since))
    }

    /// How much CPU must be unrequested on the node before a retry can succeed; `None` if the pod is not queued.
    fn awaited_cpus(&self) -> Option<Quantity> {
        let pending = self.queue_position().and(self.pending.as_ref())?;
        let rise = pending.load.minus(self.load).get(Resource::Cpu);
        Some(if pending.outcome == Outcome::Deferred { rise } else { Quantity::ZERO })
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Tenants {
    all: BTreeMap<PodUid, PodState>,
    by_priority: BTreeSet<(i32, PodUid)>,
    retry_queue: BTreeMap<QueuePosition, PodUid>,
    by_awaited_cpus: BTreeSet<(Quantity, PodUid)>,
}

impl Deref for Tenants {
    type Target = BTreeMap<PodUid, PodState>;

    fn deref(&self) -> &Self::Target {
        &self.all
    }
}

impl Tenants {
    /// Adds a pod and indexes it. The UID must be new.
    pub(super) fn insert(&mut self, uid: &PodUid, tenant: PodState) {
        self.by_priority.insert((tenant.priority(), uid.clone()));
        self.retry_queue.extend(tenant.queue_position().map(|position| (position, uid.clone())));
        self.by_awaited_cpus.extend(tenant.awaited_cpus().map(|cpus| (cpus, uid.clone())));
        self.all.insert(uid.clone(), tenant);
    }

    /// Removes a pod and its index entries.
    pub(super) fn remove(&mut self, uid: &PodUid) -> Option<PodState> {
        let tenant = self.all.remove(uid)?;
        self.by_priority.remove(&(tenant.priority(), uid.clone()));
        if let Some((position, cpus)) = tenant.queue_position().zip(tenant.awaited_cpus()) {
            self.retry_queue.remove(&position);
            self.by_awaited_cpus.remove(&(cpus, uid.clone()));
        }
        Some(tenant)
    }

    /// Applies `change` to a pod, and reindexes it.
    pub(super) fn update<T>(&mut self, uid: &PodUid, change: impl FnOnce(&mut PodState) -> T) -> Option<T> {
        let mut tenant = self.remove(uid)?;
        let result = change(&mut tenant);
        self.insert(uid, tenant);
        Some(result)
    }

    /// The pods whose priority is lower than `priority`.
    pub(super) fn below(&self, priority: i32) -> impl Iterator<Item = (&PodUid, &PodState)> {
        self.by_priority.iter().take_while(move |(own, _)| *own < priority).map(|(_, uid)| (uid, &self.all[uid]))
    }

    /// The next queued resize after `last` that may fit. `all` is the total of the node's requests.
    pub(super) fn next_to_retry(
        &self,
        last: Option<QueuePosition>,
        all: Load,
        limits: Limits,
    ) -> Option<(QueuePosition, PodUid)> {
        let unrequested = limits[Resource::Cpu as usize].map(|total| total.saturating_sub(all.get(Resource::Cpu)));
        self.by_awaited_cpus.first().filter(|(least, _)| unrequested.is_none_or(|left| *least <= left))?;
        let mut later = self.retry_queue.range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        later
            .find(|(_, uid)| !self.all[*uid].still_lacks_room(all, limits))
            .map(|(position, uid)| (*position, uid.clone()))
    }
}
