//! Which cpusets differ from the store, and the order in which to write them.

use std::collections::{BTreeMap, BTreeSet};

use super::placements::SliceState;
use super::store::Store;
use crate::cgroup_path::{self, QosSlice};
use crate::cpuset::CpuSet;
use crate::enforce::due::{desired_cpuset, is_completed_init, is_exempt, is_pod_cgroup, subject_of};
use crate::enforce::{Order, OrderOutcome};
use crate::ids::{CgroupPath, ContainerId, ContainerName};
use crate::journal::{Purpose, UNNAMED};
use crate::judge::Exemptions;
use crate::model::{Assignments, Subject};
use crate::pod::Pod;
use crate::rate_limit::Backoff;
use crate::runtimes::{is_pinned_by_runtime, shared_cpus_beside};
use crate::time::Timestamp;
use crate::view::{Container, Identity, Lifecycle, NodeView};

/// The node as it is, and the assignments that it should have.
pub(super) struct Desired<'a> {
    pub view: &'a NodeView,
    pub store: &'a Store,
    pub assignments: &'a Assignments,
    pub exemptions: &'a Exemptions,
}

/// The public fields are as of the last call of [`Self::orders`].
#[derive(Debug, Default)]
pub(super) struct CpusetWrites {
    containers: BTreeMap<ContainerId, WriteProgress>,
    slice_writes: BTreeMap<CgroupPath, WriteProgress>,
    /// The containers that have their desired cpuset.
    pub in_place: BTreeSet<ContainerId>,
    pub slices: BTreeMap<QosSlice, SliceState>,
    /// Promised CPUs that a neighbour has yet to leave.
    pub crowded: CpuSet,
}

#[derive(Debug, Default)]
struct WriteProgress {
    /// The value last ordered.
    ordered: CpuSet,
    /// The value that this run of the agent last set in both the cgroup and systemd.
    confirmed: CpuSet,
    /// The last order was a dry run, so the cgroup does not have `confirmed`.
    was_dry_run: bool,
    /// Delays retries of the same value, after a failed write or against another writer.
    retry_backoff: Backoff,
    /// The CPUs that CRI-O added to the container's promise.
    crio_shared: CpuSet,
}

/// The order of writes, in which containers leave CPUs before others enter them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum WritePhase {
    OwnerLosesCpus,
    SharedContainer,
    /// After its containers, which need cpusets of their own before it widens for an exempt pod.
    Slice,
    OwnerOnlyGains,
}

impl WriteProgress {
    /// Whether this run of the agent set `cpus`, and `configured` shows that nobody has changed them since.
    fn has_set(&self, cpus: &CpuSet, configured: &CpuSet) -> bool {
        self.confirmed == *cpus && (self.was_dry_run || configured == cpus)
    }

    /// Makes `cpus` the cgroup's target cpuset. Returns the CPUs that the cgroup may have until it is written.
    fn aim_at(&mut self, cpus: &CpuSet, effective: &CpuSet, online: &CpuSet) -> CpuSet {
        if self.ordered != *cpus {
            (self.ordered, self.retry_backoff) = (cpus.clone(), Backoff::default());
        }
        // The view may not show the last write yet.
        if self.was_dry_run { self.confirmed.clone() } else { effective | &(&self.confirmed & online) }
    }
}

impl CpusetWrites {
    /// The writes that would make each cpuset match the store, sorted by [`WritePhase`]. Each counts as an attempt, and
    /// none is returned while all are backing off. Also updates `in_place`, `slices` and `crowded`.
    pub(super) fn orders(&mut self, desired: &Desired, now: Timestamp) -> Vec<Order> {
        self.containers.retain(|id, _| desired.view.containers.contains_key(id));
        (self.in_place, self.slices, self.crowded) = Default::default();
        let (online, promised) = (desired.view.topology.online(), desired.assignments.assigned());
        let mut orders = self.slice_orders(desired, &online);
        for (id, container) in &desired.view.containers {
            orders.extend(self.container_order(desired, id, container, &online));
        }
        for (phase, order) in &orders {
            if matches!(phase, WritePhase::SharedContainer | WritePhase::Slice)
                && order.subject.container.raw() != UNNAMED
            {
                self.crowded |= &(&(&order.was - &order.cpus) & &promised);
            }
        }
        // Retry all orders together: a container in the way must be seen to fail before another takes its CPUs.
        if !orders.iter().any(|(_, order)| self.progress(order).is_some_and(|one| one.retry_backoff.is_over(now))) {
            return Vec::new();
        }
        orders.sort_by_key(|&(phase, _)| phase);
        for (_, order) in &orders {
            self.progress(order).into_iter().for_each(|progress| progress.retry_backoff.attempt(now));
        }
        orders.into_iter().map(|(_, order)| order).collect()
    }

    /// When the back-off ends of each container that lacks its cpuset, and of each slice.
    pub(super) fn retry_times(&self) -> impl Iterator<Item = Timestamp> {
        let pending = self.containers.iter().filter(|(id, _)| !self.in_place.contains(*id)).map(|(_, one)| one);
        pending.chain(self.slice_writes.values()).map(|progress| progress.retry_backoff.until())
    }

    /// Records whether a cpuset write succeeded.
    pub(super) fn done(&mut self, order: &Order, outcome: &OrderOutcome) {
        let Some(progress) = self.progress(order) else { return };
        if matches!(outcome, OrderOutcome::Written | OrderOutcome::Unneeded | OrderOutcome::DryRun) {
            (progress.confirmed, progress.was_dry_run) = (order.cpus.clone(), *outcome == OrderOutcome::DryRun);
        }
    }

    /// The retry state of the cgroup that `order` writes.
    fn progress(&mut self, order: &Order) -> Option<&mut WriteProgress> {
        self.slice_writes.get_mut(&order.cgroup).or_else(|| self.containers.get_mut(&order.container))
    }

    /// The writes to the `QoS` slices. Also notes each slice's state.
    fn slice_orders(&mut self, Desired { view, store, .. }: &Desired, online: &CpuSet) -> Vec<(WritePhase, Order)> {
        let mut orders = Vec::new();
        for (cgroup, cpus) in &store.slices {
            let Some((slice, configured)) = cgroup_path::qos_slice(cgroup).zip(view.qos_slices.get(cgroup)) else {
                continue;
            };
            let progress = self.slice_writes.entry(cgroup.clone()).or_default();
            let is_untouched = configured.is_empty() && progress.confirmed.is_empty() && online.is_subset(cpus);
            if is_untouched || progress.has_set(cpus, configured) {
                self.slices.extend((*cpus == store.shared).then_some((slice, SliceState::Confined)));
                continue;
            }
            self.slices.insert(slice, SliceState::Changing);
            let was = progress.aim_at(cpus, if configured.is_empty() { online } else { configured }, online);
            let (container, subject) = Default::default();
            let (cgroup, cpus) = (cgroup.clone(), cpus.clone());
            orders.push((WritePhase::Slice, Order { container, subject, cgroup, purpose: Purpose::Place, was, cpus }));
        }
        orders
    }

    /// The write that the container needs, if any. Also notes whether it is in place.
    fn container_order(
        &mut self,
        desired: &Desired,
        id: &ContainerId,
        container: &Container,
        online: &CpuSet,
    ) -> Option<(WritePhase, Order)> {
        let Desired { view, store, assignments, exemptions } = *desired;
        let inherits = container.configured.is_empty() || online.is_subset(&container.configured);
        let is_inside = |slice| cgroup_path::is_within(&container.cgroup, slice);
        if inherits && store.slices.iter().any(|(slice, cpus)| *cpus == store.shared && is_inside(slice)) {
            let state = cgroup_path::qos_slice(&container.cgroup).and_then(|slice| self.slices.get(&slice));
            self.in_place.extend((state == Some(&SliceState::Confined)).then(|| id.clone()));
            return None;
        }
        let subject = managed_subject(view, container, assignments, exemptions)?;
        let progress = self.containers.entry(id.clone()).or_default();
        // The runtime may pin pause containers, as with CRI-O's `infra_ctr_cpuset`.
        let is_ours = [&progress.ordered, &progress.confirmed].contains(&&container.configured);
        if container.subject().is_none() && !(inherits || is_ours || store.gave(&container.pod, &container.configured))
        {
            return None;
        }
        progress.crio_shared = shared_cpus_beside(view, assignments, container, &progress.crio_shared);
        let cpus = &*desired_cpuset(view, assignments, &subject.key(), container, &progress.crio_shared);
        let is_correctly_pinned_by_runtime = *cpus == container.effective
            && is_pinned_by_runtime(view, view.pods.get(&container.pod).map(AsRef::as_ref));
        if is_correctly_pinned_by_runtime || !cpus.intersects(online) {
            return None;
        }
        if progress.has_set(cpus, &container.configured) {
            self.in_place.insert(id.clone());
            return None;
        }
        let was = progress.aim_at(cpus, &container.effective, online);
        let phase = match (assignments.get(&subject.key()).is_some(), was.is_subset(cpus)) {
            (true, false) => WritePhase::OwnerLosesCpus,
            (false, _) => WritePhase::SharedContainer,
            (true, true) => WritePhase::OwnerOnlyGains,
        };
        let (cgroup, cpus) = (container.cgroup.clone(), cpus.clone());
        Some((phase, Order { container: id.clone(), subject, cgroup, purpose: Purpose::Place, was, cpus }))
    }
}

/// The container's subject, if `manage` sets its cpuset.
fn managed_subject(
    view: &NodeView,
    container: &Container,
    assignments: &Assignments,
    exemptions: &Exemptions,
) -> Option<Subject> {
    let pod = view.pods.get(&container.pod).map(AsRef::as_ref);
    let has_owners = assignments.containers.contains_key(&container.pod);
    match &container.identity {
        _ if container.lifecycle == Lifecycle::Exited || is_pod_cgroup(container) => None,
        Identity::Named(subject) => (!exemptions.covers(subject, pod)).then(|| subject.clone()),
        Identity::Unnamed | Identity::Sandbox if container.is_empty => None,
        // An unnamed container from before the agent started may be an owner that is on its CPUs already.
        Identity::Unnamed if has_owners && container.created.is_none() => None,
        Identity::Unnamed | Identity::Sandbox => {
            let pod = pod.filter(|pod| !is_exempt(pod, exemptions))?;
            Some(Subject {
                container: likely_name(view, container, pod).unwrap_or_else(|| UNNAMED.into()),
                ..subject_of(pod)
            })
        }
    }
}

/// Infers the name of a new container, which is reported only after it starts, so it can be placed without waiting.
///
/// A container created after a sibling is not the sandbox. If the pod lacks exactly one container, it is that one.
fn likely_name(view: &NodeView, container: &Container, pod: &Pod) -> Option<ContainerName> {
    let siblings =
        || view.containers.values().filter(|other| other.pod == container.pod && other.lifecycle != Lifecycle::Exited);
    siblings().find(|other| other.created < container.created)?;
    let is_running =
        |name: &ContainerName| siblings().any(|other| other.subject().is_some_and(|named| named.container == *name));
    let mut lacking =
        pod.containers().map(|(_, spec)| &spec.name).filter(|name| !is_running(name) && !is_completed_init(pod, name));
    lacking.next().filter(|_| lacking.next().is_none()).cloned()
}
