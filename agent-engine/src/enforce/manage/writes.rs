//! Which cpusets differ from the store, and the order in which to write them.

use std::collections::{BTreeMap, BTreeSet};

use crate::cpuset::CpuSet;
use crate::enforce::due::{desired_cpuset, is_completed_init, is_exempt, is_pod_cgroup, subject_of};
use crate::enforce::{Order, OrderOutcome};
use crate::ids::{ContainerId, ContainerName};
use crate::journal::{Purpose, UNNAMED};
use crate::judge::Exemptions;
use crate::model::{Assignments, Subject};
use crate::pod::Pod;
use crate::rate_limit::Backoff;
use crate::runtimes::is_pinned_by_runtime;
use crate::time::Timestamp;
use crate::view::{Container, Identity, Lifecycle, NodeView};

#[derive(Debug, Default)]
pub(super) struct CpusetWrites {
    progress: BTreeMap<ContainerId, WriteProgress>,
    /// The containers that already had their desired cpuset at the last call of [`Self::orders`].
    pub in_place: BTreeSet<ContainerId>,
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
}

/// The order of writes, in which containers leave CPUs before others enter them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum WritePhase {
    OwnerLosesCpus,
    SharedContainer,
    OwnerOnlyGains,
}

impl CpusetWrites {
    /// The writes that would make each cpuset match the store, sorted by [`WritePhase`].
    pub(super) fn orders(
        &mut self,
        view: &NodeView,
        assignments: Option<&Assignments>,
        exemptions: &Exemptions,
        now: Timestamp,
    ) -> Vec<Order> {
        self.progress.retain(|id, _| view.containers.contains_key(id));
        self.in_place.clear();
        let Some(assignments) = assignments else { return Vec::new() };
        let online = view.topology.online();
        let (mut orders, mut any_backoff_is_over) = (Vec::new(), false);
        for (id, container) in &view.containers {
            let Some(subject) = managed_subject(view, container, assignments, exemptions) else { continue };
            let cpus = &*desired_cpuset(view, assignments, &subject.key(), container, &CpuSet::new());
            let is_correctly_pinned_by_runtime = *cpus == container.effective
                && is_pinned_by_runtime(view, view.pods.get(&container.pod).map(AsRef::as_ref));
            if is_correctly_pinned_by_runtime {
                continue;
            }
            let progress = self.progress.entry(id.clone()).or_default();
            let was_written = progress.confirmed == *cpus;
            let is_still_set = progress.was_dry_run || container.configured == *cpus;
            let is_placed = was_written && is_still_set;
            self.in_place.extend(is_placed.then(|| id.clone()));
            let has_online_cpu = cpus.intersects(&online);
            if is_placed || !has_online_cpu {
                continue;
            }
            if progress.ordered != *cpus {
                (progress.ordered, progress.retry_backoff) = (cpus.clone(), Backoff::default());
            }
            any_backoff_is_over |= progress.retry_backoff.is_over(now);
            // The view may not show the last write yet.
            let was = if progress.was_dry_run {
                progress.confirmed.clone()
            } else {
                &container.effective | &(&progress.confirmed & &online)
            };
            let is_owner = assignments.get(&subject.key()).is_some();
            let phase = match (is_owner, was.is_subset(cpus)) {
                (true, false) => WritePhase::OwnerLosesCpus,
                (false, _) => WritePhase::SharedContainer,
                (true, true) => WritePhase::OwnerOnlyGains,
            };
            let (cgroup, cpus) = (container.cgroup.clone(), cpus.clone());
            orders.push((phase, Order { container: id.clone(), subject, cgroup, purpose: Purpose::Place, was, cpus }));
        }
        // Retry all orders together: a container in the way must be seen to fail before another takes its CPUs.
        if !any_backoff_is_over {
            return Vec::new();
        }
        orders.sort_by_key(|&(phase, _)| phase);
        for (_, order) in &orders {
            self.progress.entry(order.container.clone()).or_default().retry_backoff.attempt(now);
        }
        orders.into_iter().map(|(_, order)| order).collect()
    }

    /// Records the outcome of an order.
    pub(super) fn done(&mut self, order: &Order, outcome: &OrderOutcome) {
        let Some(progress) = self.progress.get_mut(&order.container) else { return };
        if matches!(outcome, OrderOutcome::Written | OrderOutcome::Unneeded | OrderOutcome::DryRun) {
            (progress.confirmed, progress.was_dry_run) = (order.cpus.clone(), *outcome == OrderOutcome::DryRun);
        }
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
