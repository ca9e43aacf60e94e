//! `repair`: writes the allocator's own value to a container's cpuset when the allocator will not, or not soon enough.

pub(super) mod cross_check;

use std::collections::BTreeMap;

use self::cross_check::CrossCheck;
use super::contest::{Contest, ROUNDS};
use super::due::{desired_cpuset, is_pod_cgroup};
use super::pause::{require_known_allocators, require_up};
use super::{Order, OrderOutcome, Pause};
use crate::cgroup_path::container_root;
use crate::cpuset::CpuSet;
use crate::ids::{ContainerId, ContainerKey, Pid};
use crate::journal::Purpose;
use crate::judge::{Exemptions, Settings};
use crate::kubelet::config::CpuPolicy;
use crate::model::{Assignments, FindingKind, Source, Subject};
use crate::pod::{ContainerRole, Pod};
use crate::rate_limit::{Backoff, TokenBucket};
use crate::runtimes::shared_cpus;
use crate::status::Status;
use crate::time::{Duration, Timestamp, after, between};
use crate::view::{Container, CpusetWrite, Lifecycle, NodeView, Notice};

/// The sources that `repair` always needs. `Pods` supplies the opt-out annotations.
const REQUIRED_SOURCES: [Source; 3] = [Source::Cgroups, Source::Topology, Source::Pods];
/// The node-wide limit on writes. The burst is large because one eviction writes to every shared container.
const NODE_RATE_LIMIT: TokenBucket = TokenBucket::new(500, Duration::from_millis(50));
/// The least time before the same value is written to a container again.
const MIN_REWRITE_INTERVAL: Duration = Duration::from_secs(1);

/// The state machine of `repair` mode.
#[derive(Debug)]
pub struct Repair {
    settings: Settings,
    own_pid: Pid,
    states: BTreeMap<ContainerId, RepairState>,
    /// The shared pools of the last settle window, each with when it was last current. The current one is last.
    pools: Vec<(CpuSet, Timestamp)>,
    rate_limit: TokenBucket,
    notices: Vec<Notice>,
    wants_pod_resources: bool,
}

/// What `repair` tracks for one container.
#[derive(Debug, Default)]
struct RepairState {
    effective: CpuSet,
    desired: CpuSet,
    /// When `effective` or `desired` last changed, or `repair` last wrote the cpuset.
    since: Timestamp,
    configured: CpuSet,
    /// Someone has changed the container's cpuset since it was first seen.
    rewritten: bool,
    /// The shared CPUs that CRI-O added to the container's promise.
    shared_cpus: CpuSet,
    /// The container's cpuset last changed to a value that was not a recent shared pool.
    left_pool: bool,
    give_back: Option<PendingGiveBack>,
    /// The last value written.
    written: CpuSet,
    /// When `written` was written, if it has been the desired cpuset ever since. A rewrite then undoes another writer.
    written_at: Option<Timestamp>,
    /// A dry run has already logged the current difference.
    dry_run_logged: bool,
    failures: Backoff,
    contest: Contest,
}

/// An eviction that kubelet does not know of. Kubelet sends a cpuset only when it differs from the last one it sent, so
/// if the pool returns to `kubelet_cpuset`, only `repair` will give the CPUs back.
#[derive(Debug)]
struct PendingGiveBack {
    kubelet_cpuset: CpuSet,
}

/// The inputs that all containers share in one call of [`Repair::decide`].
struct RepairContext<'a> {
    view: &'a NodeView,
    status: &'a Status,
    assignments: &'a Assignments,
    /// `None` if an allocator other than kubelet made the promises.
    cross_check: Option<CrossCheck<'a>>,
    /// The promised CPUs of the pods that allow repair.
    defended: CpuSet,
    online: CpuSet,
    /// The shared pool has not changed within the settle window.
    pool_is_steady: bool,
    settle: Duration,
    now: Timestamp,
}

impl Repair {
    /// Starts `repair`. `own_pid` tells its own writes from others'.
    pub fn new(settings: Settings, own_pid: Pid) -> Self {
        Self {
            settings,
            own_pid,
            states: BTreeMap::default(),
            pools: Vec::default(),
            rate_limit: NODE_RATE_LIMIT,
            notices: Vec::default(),
            wants_pod_resources: false,
        }
    }

    /// The findings that `repair` itself reports, which are about contested cpusets.
    pub fn notices(&self) -> &[Notice] {
        &self.notices
    }

    /// Whether a write waits only for a newer answer from the pod-resources API.
    pub fn wants_pod_resources(&self) -> bool {
        self.wants_pod_resources
    }

    /// Updates the per-container state. Call it for every view, since each view lists only the writes since the last.
    pub fn observe(&mut self, view: &NodeView, now: Timestamp) {
        self.states.retain(|id, _| view.containers.contains_key(id));
        let Some(assignments) = &view.assignments else { return };
        let (settle, online) = (self.settings.settle_window(view), view.topology.online());
        let pool = &assignments.shared & &online;
        if let Some((_, seen)) = self.pools.last_mut() {
            *seen = now;
        }
        self.pools.retain(|(earlier, seen)| *earlier != pool && between(*seen, now) < settle);
        self.pools.push((pool, now));

        for (id, container, subject) in running_containers(view) {
            let state = self.states.entry(id.clone()).or_insert_with(|| RepairState::new(container, now));
            state.shared_cpus = shared_cpus(view, container, &state.shared_cpus);
            let desired = &*desired_cpuset(view, assignments, &subject.key(), container, &state.shared_cpus) & &online;
            state.note_rewrite(container, &online);
            // systemd repeats repair's write a moment later, which is not another writer.
            let is_own = |write: &CpusetWrite| {
                write.writer.pid == self.own_pid
                    || (write.writer.pid == Pid(1) && write.applied.as_ref() == Some(&(&state.written & &online)))
            };
            if let Some(write) =
                view.activity.writes.iter().rev().find(|write| write.cgroup == container.cgroup && !is_own(write))
            {
                state.contest.rival = Some(write.writer.clone());
                state.contest.record_other_write(now);
                state.give_back = None;
            }
            if state.effective != container.effective {
                state.left_pool = !self.pools.iter().any(|(pool, _)| *pool == container.effective);
                state.contest.record_other_write(now);
            }
            if state.desired != desired {
                (state.written_at, state.failures) = (None, Backoff::default());
            }
            if (&state.effective, &state.desired) != (&container.effective, &desired) {
                (state.effective, state.desired, state.since, state.dry_run_logged) =
                    (container.effective.clone(), desired, now, false);
            }
            state.contest.expire(state.effective == state.desired, now);
        }
        self.notices = self.contest_notices(view, assignments);
    }

    /// The cpusets to write now. Their outcomes must go to [`Self::done`] before the next call.
    pub fn decide(&mut self, view: &NodeView, status: &Status, now: Timestamp) -> Result<Vec<Order>, Pause> {
        self.wants_pod_resources = false;
        let (assignments, cross_check) = trusted_assignments(view)?;
        let exemptions = &self.settings.exemptions;
        let defended = assignments.iter().filter(|(key, _)| repairable_pod(view, key, exemptions).is_some());
        let context = RepairContext {
            view,
            status,
            assignments,
            cross_check,
            defended: defended.map(|(_, entry)| &entry.cpus).collect(),
            online: view.topology.online(),
            pool_is_steady: self.pools.len() == 1,
            settle: self.settings.settle_window(view),
            now,
        };
        let mut orders = Vec::new();
        for (id, container, subject) in running_containers(view) {
            let key = subject.key();
            let Some(state) = self.states.get_mut(id).filter(|state| state.effective != state.desired) else {
                continue;
            };
            let cpus = desired_cpuset(view, assignments, &key, container, &state.shared_cpus).into_owned();
            let pod =
                repairable_pod(view, &key, exemptions).filter(|_| state.needs_writing(container, &cpus, &context));
            let Some(purpose) = pod.and_then(|pod| context.purpose(state, container, subject, pod)) else {
                continue;
            };
            if let Some(cross_check) = &context.cross_check
                && !context.is_confirmed(cross_check, state, subject, purpose)
            {
                // Request extra pod-resources queries only briefly; after that, rely on the periodic ones.
                self.wants_pod_resources |= cross_check.asked < after(state.since, MIN_REWRITE_INTERVAL);
                continue;
            }
            if state.may_write(purpose, now) && self.rate_limit.take(now) {
                let (subject, cgroup, was) = (subject.clone(), container.cgroup.clone(), container.effective.clone());
                orders.push(Order { container: id.clone(), subject, cgroup, purpose, was, cpus });
            }
        }
        // Containers leave CPUs before others enter them.
        orders.sort_by_key(|order| !order.cpus.is_subset(&order.was));
        self.notices = self.contest_notices(view, assignments);
        Ok(orders)
    }

    /// Records whether a cpuset write succeeded.
    pub fn done(&mut self, order: &Order, outcome: &OrderOutcome, now: Timestamp) {
        let Some(state) = self.states.get_mut(&order.container) else { return };
        match outcome {
            OrderOutcome::Written | OrderOutcome::Unsaved(_) => {
                if order.purpose == Purpose::Mend || state.written_at.is_some() {
                    state.contest.record_repair(now);
                }
                if order.purpose == Purpose::Evict {
                    state.give_back.get_or_insert_with(|| PendingGiveBack { kubelet_cpuset: order.was.clone() });
                }
                // The other writer may be back before the next view, which must then count as a new difference.
                (state.written, state.since) = (order.cpus.clone(), now);
                state.written_at = state.desired.is_subset(&order.cpus).then_some(now);
            }
            OrderOutcome::DryRun => state.dry_run_logged = true,
            OrderOutcome::Unneeded | OrderOutcome::Failed(_) | OrderOutcome::Blocked => state.failures.attempt(now),
        }
    }

    /// One `repair_contested` notice for each promise that a contested cpuset affects.
    fn contest_notices(&self, view: &NodeView, assignments: &Assignments) -> Vec<Notice> {
        let mut notices = Vec::new();
        for (id, _, subject) in running_containers(view) {
            let Some(state) = self.states.get(id).filter(|state| state.contest.has_given_up()) else { continue };
            let covered = assignments.iter().filter(|(_, entry)| entry.cpus.intersects(&state.effective));
            let mut affected: Vec<_> = covered.map(|(key, _)| key).collect();
            if affected.is_empty() || assignments.get(&subject.key()).is_some() {
                affected = vec![subject.key()];
            }
            let rival = state.contest.rival.as_ref().map_or("another writer".to_owned(), ToString::to_string);
            let message = format!("repair has stopped: {rival} undid the cpuset of {subject} {ROUNDS} times");
            notices.extend(affected.into_iter().map(|key| Notice {
                kind: FindingKind::RepairContested,
                container: Some(key),
                cpus: &state.effective ^ &state.desired,
                message: message.as_str().into(),
                cause: state.contest.rival.clone(),
                stage: None,
            }));
        }
        notices
    }
}

impl RepairState {
    /// Starts tracking a container's cpuset for repair.
    fn new(container: &Container, now: Timestamp) -> Self {
        let (effective, configured) = (container.effective.clone(), container.configured.clone());
        Self { effective, configured, since: now, ..Self::default() }
    }

    /// Sets `rewritten` if someone changed the cpuset. A change that CPU hotplug caused does not count.
    fn note_rewrite(&mut self, container: &Container, online: &CpuSet) {
        let is_overridden =
            || !container.configured.is_empty() && container.effective != &container.configured & online;
        if self.configured != container.configured || (self.effective != container.effective && is_overridden()) {
            self.rewritten = true;
            self.configured.clone_from(&container.configured);
        }
    }

    /// Whether a write could fix the container's cpuset, and no back-off is running.
    ///
    /// If `cpuset.cpus` is already right, the fault is in an ancestor cgroup, which `repair` writes only if it is the
    /// container's own scope.
    /// False for a pod-level cgroup, and once a dry run has logged the write.
    fn needs_writing(&self, container: &Container, desired: &CpuSet, context: &RepairContext) -> bool {
        let is_subgroup = || container_root(&container.cgroup).is_some_and(|root| root != container.cgroup);
        let write_would_help =
            desired.intersects(&context.online) && (container.configured != *desired || is_subgroup());
        let is_backing_off = self.dry_run_logged || !self.failures.is_over(context.now);
        !is_pod_cgroup(container) && write_would_help && !is_backing_off
    }

    /// Whether the minimum interval between writes, and the contest with any other writer, allow a write now.
    fn may_write(&mut self, purpose: Purpose, now: Timestamp) -> bool {
        let was_just_written = self.written_at.is_some_and(|at| between(at, now) < MIN_REWRITE_INTERVAL);
        let undoes_another_writer = purpose == Purpose::Mend || self.written_at.is_some();
        if was_just_written {
            false
        } else if undoes_another_writer {
            self.contest.allows_another(now)
        } else {
            !self.contest.has_given_up()
        }
    }
}

impl RepairContext<'_> {
    /// Why a cpuset that differs from the desired one should be written. `None` leaves it to the allocator.
    fn purpose(&self, state: &RepairState, container: &Container, subject: &Subject, pod: &Pod) -> Option<Purpose> {
        if self.assignments.get(&subject.key()).is_some() {
            let mut findings = self.status.findings.iter();
            let drifted = findings.any(|found| found.kind == FindingKind::CpusetDrift && found.subject == *subject);
            let is_complete = self.assignments.terms.get(&subject.key()).is_none_or(|terms| terms.is_complete);
            return (drifted && is_complete).then_some(Purpose::Mend);
        }
        let surplus = &state.effective - &state.desired;
        // Other allocators move neighbours themselves, and their pools are not on record, so nothing is given back.
        if self.assignments.pool_is_loose {
            let (mut findings, taken) = (self.status.findings.iter(), &surplus & &self.defended);
            let overlaps = findings.any(|found| found.kind == FindingKind::Overlap && found.cpus.intersects(&taken));
            return overlaps.then_some(Purpose::Mend);
        }
        let is_on_defended_cpus = surplus.intersects(&self.defended);
        if is_on_defended_cpus {
            return Some(if state.left_pool { Purpose::Mend } else { Purpose::Evict });
        }
        let is_on_undefended_promise = surplus.intersects(&self.assignments.assigned());
        if pod.is_ending() || is_on_undefended_promise {
            return None;
        }
        // Kubelet never updates an ephemeral container or a sandbox, so one that lags behind the pool has not drifted.
        let kubelet_never_updates = matches!(pod.container(&subject.container), Some((ContainerRole::Ephemeral, _)))
            || !container.stands_for.is_empty();
        let was_evicted_by_repair = (&state.written & &self.online) == state.effective;
        let kubelet_sees_no_change = state
            .give_back
            .as_ref()
            .is_some_and(|give_back| (&give_back.kubelet_cpuset & &self.online) == state.desired);
        let is_overdue = between(state.since, self.now) >= self.settle;
        if was_evicted_by_repair && (kubelet_sees_no_change || kubelet_never_updates || is_overdue) {
            return Some(Purpose::GiveBack);
        }
        // A cpuset that harms no promise and has never changed was pinned on purpose.
        if !state.rewritten {
            return None;
        }
        // While the pool changes, an odd cpuset may be an update of kubelet's that is still on its way.
        let has_drifted = state.left_pool && (self.pool_is_steady || is_overdue);
        let kubelet_missed_update = is_overdue && !kubelet_never_updates;
        (has_drifted || kubelet_missed_update).then_some(Purpose::Mend)
    }

    /// Whether kubelet's pod-resources API confirms the checkpoint recently enough to justify this write.
    ///
    /// A response from before the difference arose counts only if it confirms the promise being cleared. The API is
    /// queried after each checkpoint change, so an eviction needs no second query.
    fn is_confirmed(&self, cross_check: &CrossCheck, state: &RepairState, subject: &Subject, purpose: Purpose) -> bool {
        let key = subject.key();
        let surplus = &state.effective - &state.desired;
        let is_fresh = cross_check.asked >= state.since;
        let is_confirmed_eviction = purpose == Purpose::Evict && surplus.is_subset(&cross_check.confirmed);
        let is_owner = self.assignments.get(&key).is_some();
        // Kubelet stops listing a pod that is ending, while its containers can still be on promised CPUs.
        let is_leaving = !is_owner && self.view.pods.get(&key.pod).is_some_and(|pod| pod.is_ending());
        let kubelet_agrees = is_leaving || cross_check.confirms(subject, &key);
        let clears_doubtful_cpus = !is_owner && surplus.intersects(&cross_check.doubtful);
        (is_fresh || is_confirmed_eviction) && kubelet_agrees && !clears_doubtful_cpus
    }
}

/// The assignments if they are safe to repair from, with the pod-resources cross-check if kubelet made them.
fn trusted_assignments(view: &NodeView) -> Result<(&Assignments, Option<CrossCheck<'_>>), Pause> {
    require_known_allocators(view)?;
    if view.other_authorities.is_empty() {
        if view.policy != Some(CpuPolicy::Static) {
            return Err(Pause::Policy(CpuPolicy::Static));
        }
        require_up(view, &[Source::Checkpoint])?;
        require_up(view, &REQUIRED_SOURCES)?;
        require_up(view, &[Source::PodResources])?;
        let assignments = view.assignments.as_ref().ok_or(Pause::Source(Source::Checkpoint))?;
        let pod_resources = view.pod_resources.as_ref().ok_or(Pause::Source(Source::PodResources))?;
        return Ok((assignments, Some(CrossCheck::new(view, assignments, pod_resources).ok_or(Pause::Disputed)?)));
    }
    require_up(view, &REQUIRED_SOURCES)?;
    for (authority, source) in view.other_authorities.iter().filter_map(|one| Some((one, one.source()?))) {
        if !view.is_up(source) || view.lagging_authorities.contains(authority) {
            return Err(Pause::Source(source));
        }
    }
    // Between two allocators there is no right value.
    let assignments =
        view.assignments.as_ref().filter(|all| all.pool_is_loose).ok_or(Pause::Policy(CpuPolicy::None))?;
    if view.other_authorities.len() > 1 { Err(Pause::Source(Source::Allocators)) } else { Ok((assignments, None)) }
}

/// The running containers that have a name.
fn running_containers(view: &NodeView) -> impl Iterator<Item = (&ContainerId, &Container, &Subject)> {
    let running = view.containers.iter().filter(|(_, container)| container.lifecycle == Lifecycle::Running);
    running.filter_map(|(id, container)| Some((id, container.as_ref(), container.subject()?)))
}

/// The container's pod, if it is known, is not exempt and has not opted out of repair.
fn repairable_pod<'a>(view: &'a NodeView, key: &ContainerKey, exemptions: &Exemptions) -> Option<&'a Pod> {
    let pod = view.pods.get(&key.pod)?;
    (!pod.refuses_repair() && !super::due::is_exempt(pod, exemptions)).then_some(pod)
}
