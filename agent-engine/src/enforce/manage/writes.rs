//! Which cpusets differ from the store, and the order in which to write them.

use std::collections::{BTreeMap, BTreeSet};

use crate::cpuset::CpuSet;
use crate::enforce::due::{due_cpuset, has_run_once, is_exempt, is_pod_cgroup, subject_of};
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
    /// The containers that needed no order when orders were last given.
    pub in_place: BTreeSet<ContainerId>,
}

#[derive(Debug, Default)]
struct WriteProgress {
    /// The value last ordered.
    ordered: CpuSet,
    /// The value that the cgroup and systemd were both last given in this run.
    confirmed: CpuSet,
    /// The order changed nothing, as in a dry run.
    was_dry_run: bool,
    /// Spaces out orders for the same value, against a failing write or a second writer.
    repeats: Backoff,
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
        let (mut orders, mut any_is_due) = (Vec::new(), false);
        for (id, container) in &view.containers {
            let Some(subject) = managed(view, container, assignments, exemptions) else { continue };
            let cpus = &*due_cpuset(view, assignments, &subject.key(), container, &CpuSet::new());
            if *cpus == container.effective
                && is_pinned_by_runtime(view, view.pods.get(&container.pod).map(AsRef::as_ref))
            {
                continue;
            }
            let progress = self.progress.entry(id.clone()).or_default();
            let is_placed = progress.confirmed == *cpus && (progress.was_dry_run || container.configured == *cpus);
            self.in_place.extend(is_placed.then(|| id.clone()));
            if is_placed || !cpus.intersects(&online) {
                continue;
            }
            if progress.ordered != *cpus {
                (progress.ordered, progress.repeats) = (cpus.clone(), Backoff::default());
            }
            any_is_due |= progress.repeats.is_over(now);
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
        // All go together, since a container that is still in the way must be seen to fail before another moves in.
        if !any_is_due {
            return Vec::new();
        }
        orders.sort_by_key(|&(phase, _)| phase);
        for (_, order) in &orders {
            self.progress.entry(order.container.clone()).or_default().repeats.attempt(now);
        }
        orders.into_iter().map(|(_, order)| order).collect()
    }

    pub(super) fn done(&mut self, order: &Order, outcome: &OrderOutcome) {
        let Some(progress) = self.progress.get_mut(&order.container) else { return };
        if matches!(outcome, OrderOutcome::Written | OrderOutcome::Unneeded | OrderOutcome::DryRun) {
            (progress.confirmed, progress.was_dry_run) = (order.cpus.clone(), *outcome == OrderOutcome::DryRun);
        }
    }
}

/// The container's name, if `manage` sets its cpuset.
fn managed(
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
        // It may be an owner that is on its CPUs already.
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

/// A container's name arrives only after it has started. But one that appears beside an older one is no sandbox, so if
/// its pod lacks exactly one container, it can be placed as that one without waiting.
fn likely_name(view: &NodeView, container: &Container, pod: &Pod) -> Option<ContainerName> {
    let siblings =
        || view.containers.values().filter(|other| other.pod == container.pod && other.lifecycle != Lifecycle::Exited);
    siblings().find(|other| other.created < container.created)?;
    let is_running =
        |name: &ContainerName| siblings().any(|other| other.subject().is_some_and(|named| named.container == *name));
    let mut lacking =
        pod.containers().map(|(_, spec)| &spec.name).filter(|name| !is_running(name) && !has_run_once(pod, name));
    lacking.next().filter(|_| lacking.next().is_none()).cloned()
}
