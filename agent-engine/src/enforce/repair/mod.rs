//! `repair`: writes the allocator's own value to a container's cpuset when the allocator will not, or not soon enough.

pub(super) mod cross_check;

use std::collections::BTreeMap;

use self::cross_check::CrossCheck;
use super::contest::{Contest, ROUNDS};
use super::due::{due_cpuset, is_pod_cgroup};
use super::pause::{need, need_known_allocators};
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

/// The pods are needed for their opt-outs.
const NEEDED: [Source; 3] = [Source::Cgroups, Source::Topology, Source::Pods];
/// For the whole node. One eviction writes to every shared container.
const NODE_ALLOWANCE: TokenBucket = TokenBucket::new(500, Duration::from_millis(50));
/// The least time before the same value is written to a container again.
const SPACING: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Repair {
    settings: Settings,
    own_pid: Pid,
    states: BTreeMap<ContainerId, RepairState>,
    /// The shared pools of the last settle window, each with when it was last current. The current one is last.
    pools: Vec<(CpuSet, Timestamp)>,
    allowance: TokenBucket,
    notices: Vec<Notice>,
    wants_pod_resources: bool,
}

#[derive(Debug, Default)]
struct RepairState {
    effective: CpuSet,
    due: CpuSet,
    /// When either of those last changed.
    since: Timestamp,
    configured: CpuSet,
    /// Someone has changed its cpuset since it was first seen.
    rewritten: bool,
    /// What CRI-O added to its promise.
    shared_cpus: CpuSet,
    /// Its cpuset changed to one that was not recently the shared pool.
    left_pool: bool,
    give_back: Option<PendingGiveBack>,
    /// The last value written.
    written: CpuSet,
    /// When it was written, if it has been due ever since. To write it again is then to fight someone.
    written_at: Option<Timestamp>,
    /// A dry run has logged of the present difference.
    dry_run_logged: bool,
    failures: Backoff,
    contest: Contest,
}

/// An eviction that kubelet knows nothing of. Kubelet sends a set only when it differs from the last that it sent, so
/// if the pool returns to `kubelets`, nobody else will give the CPUs back.
#[derive(Debug)]
struct PendingGiveBack {
    kubelets: CpuSet,
}

/// What is the same for every container in one decision.
struct RepairContext<'a> {
    view: &'a NodeView,
    status: &'a Status,
    assignments: &'a Assignments,
    /// `None` where the promises are other allocators'.
    cross_check: Option<CrossCheck<'a>>,
    /// The promised CPUs of the pods that allow repair.
    defended: CpuSet,
    online: CpuSet,
    pool_is_steady: bool,
    settle: Duration,
    now: Timestamp,
}

impl Repair {
    pub fn new(settings: Settings, own_pid: Pid) -> Self {
        Self {
            settings,
            own_pid,
            states: BTreeMap::default(),
            pools: Vec::default(),
            allowance: NODE_ALLOWANCE,
            notices: Vec::default(),
            wants_pod_resources: false,
        }
    }

    pub fn notices(&self) -> &[Notice] {
        &self.notices
    }

    /// Whether a write waits only for a newer answer from the pod-resources API.
    pub fn wants_pod_resources(&self) -> bool {
        self.wants_pod_resources
    }

    /// Takes in a view. Call it for every view, since each has its own writes.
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

        for (id, container, subject) in running(view) {
            let state = self.states.entry(id.clone()).or_insert_with(|| RepairState::first_sight(container, now));
            state.shared_cpus = shared_cpus(view, container, &state.shared_cpus);
            let due = &*due_cpuset(view, assignments, &subject.key(), container, &state.shared_cpus) & &online;
            state.note_rewrite(container, &online);
            // systemd writes what repair has logged it, a moment later.
            let is_own = |write: &CpusetWrite| {
                write.writer.pid == self.own_pid
                    || (write.writer.pid == Pid(1) && write.applied.as_ref() == Some(&(&state.written & &online)))
            };
            if let Some(write) =
                view.activity.writes.iter().rev().find(|write| write.cgroup == container.cgroup && !is_own(write))
            {
                state.contest.rival = Some(write.writer.clone());
                state.contest.stirred(now);
                state.give_back = None;
            }
            if state.effective != container.effective {
                state.left_pool = !self.pools.iter().any(|(pool, _)| *pool == container.effective);
                state.contest.stirred(now);
            }
            if state.due != due {
                (state.written_at, state.failures) = (None, Backoff::default());
            }
            if (&state.effective, &state.due) != (&container.effective, &due) {
                (state.effective, state.due, state.since, state.dry_run_logged) =
                    (container.effective.clone(), due, now, false);
            }
            state.contest.expire(state.effective == state.due, now);
        }
        self.notices = self.contests(view, assignments);
    }

    /// The cpusets to write now. Their outcomes must go to [`Self::done`] before the next call.
    pub fn decide(&mut self, view: &NodeView, status: &Status, now: Timestamp) -> Result<Vec<Order>, Pause> {
        self.wants_pod_resources = false;
        let (assignments, cross_check) = trusted_record(view)?;
        let exemptions = &self.settings.exemptions;
        let defended = assignments.iter().filter(|(key, _)| consenting(view, key, exemptions).is_some());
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
        for (id, container, subject) in running(view) {
            let key = subject.key();
            let Some(state) = self.states.get_mut(id).filter(|state| state.effective != state.due) else { continue };
            let cpus = due_cpuset(view, assignments, &key, container, &state.shared_cpus).into_owned();
            let pod = consenting(view, &key, exemptions).filter(|_| state.needs_writing(container, &cpus, &context));
            let Some(purpose) = pod.and_then(|pod| context.purpose(state, container, subject, pod)) else {
                continue;
            };
            if let Some(cross_check) = &context.cross_check
                && !context.is_confirmed(cross_check, state, subject, purpose)
            {
                // If a newer answer has not helped within a moment, the regular ones will have to do.
                self.wants_pod_resources |= cross_check.asked < after(state.since, SPACING);
                continue;
            }
            if state.may_write(purpose, now) && self.allowance.take(now) {
                let (subject, cgroup, was) = (subject.clone(), container.cgroup.clone(), container.effective.clone());
                orders.push(Order { container: id.clone(), subject, cgroup, purpose, was, cpus });
            }
        }
        // Containers leave CPUs before others enter them.
        orders.sort_by_key(|order| !order.cpus.is_subset(&order.was));
        self.notices = self.contests(view, assignments);
        Ok(orders)
    }

    pub fn done(&mut self, order: &Order, outcome: &OrderOutcome, now: Timestamp) {
        let Some(state) = self.states.get_mut(&order.container) else { return };
        match outcome {
            OrderOutcome::Written | OrderOutcome::Unsaved(_) => {
                if order.purpose == Purpose::Mend || state.written_at.is_some() {
                    state.contest.repaired(now);
                }
                if order.purpose == Purpose::Evict {
                    state.give_back.get_or_insert_with(|| PendingGiveBack { kubelets: order.was.clone() });
                }
                // The other writer may be back before the next view, which must then count as a new difference.
                (state.written, state.since) = (order.cpus.clone(), now);
                state.written_at = state.due.is_subset(&order.cpus).then_some(now);
            }
            OrderOutcome::DryRun => state.dry_run_logged = true,
            OrderOutcome::Unneeded | OrderOutcome::Failed(_) | OrderOutcome::Blocked => state.failures.attempt(now),
        }
    }

    /// One notice for each promise that a contested cpuset affects.
    fn contests(&self, view: &NodeView, assignments: &Assignments) -> Vec<Notice> {
        let mut notices = Vec::new();
        for (id, _, subject) in running(view) {
            let Some(state) = self.states.get(id).filter(|state| state.contest.is_conceded()) else { continue };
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
                cpus: &state.effective ^ &state.due,
                message: message.as_str().into(),
                cause: state.contest.rival.clone(),
                stage: None,
            }));
        }
        notices
    }
}

impl RepairState {
    fn first_sight(container: &Container, now: Timestamp) -> Self {
        let (effective, configured) = (container.effective.clone(), container.configured.clone());
        Self { effective, configured, since: now, ..Self::default() }
    }

    /// A CPU that comes or goes changes the effective set too, and is nobody's write.
    fn note_rewrite(&mut self, container: &Container, online: &CpuSet) {
        let is_overridden =
            || !container.configured.is_empty() && container.effective != &container.configured & online;
        if self.configured != container.configured || (self.effective != container.effective && is_overridden()) {
            self.rewritten = true;
            self.configured.clone_from(&container.configured);
        }
    }

    /// Where `cpuset.cpus` is right already, the fault is in a cgroup above. That is repair's to write only if it is the
    /// container's own scope.
    fn needs_writing(&self, container: &Container, due: &CpuSet, context: &RepairContext) -> bool {
        let is_subgroup = || container_root(&container.cgroup).is_some_and(|root| root != container.cgroup);
        let write_would_help = due.intersects(&context.online) && (container.configured != *due || is_subgroup());
        let is_backing_off = self.dry_run_logged || !self.failures.is_over(context.now);
        !is_pod_cgroup(container) && write_would_help && !is_backing_off
    }

    fn may_write(&mut self, purpose: Purpose, now: Timestamp) -> bool {
        let was_just_written = self.written_at.is_some_and(|at| between(at, now) < SPACING);
        let undoes_another_writer = purpose == Purpose::Mend || self.written_at.is_some();
        if was_just_written {
            false
        } else if undoes_another_writer {
            self.contest.allows_another(now)
        } else {
            !self.contest.is_conceded()
        }
    }
}

impl RepairContext<'_> {
    /// Why the container's cpuset, which is not its due, should be written; `None` leaves it to kubelet.
    fn purpose(&self, state: &RepairState, container: &Container, subject: &Subject, pod: &Pod) -> Option<Purpose> {
        if self.assignments.get(&subject.key()).is_some() {
            let mut findings = self.status.findings.iter();
            let drifted = findings.any(|found| found.kind == FindingKind::CpusetDrift && found.subject == *subject);
            let is_complete = self.assignments.terms.get(&subject.key()).is_none_or(|terms| terms.is_complete);
            return (drifted && is_complete).then_some(Purpose::Mend);
        }
        let surplus = &state.effective - &state.due;
        // Other allocators move neighbours themselves, and their pools are not on record, so nothing is given back.
        if self.assignments.pool_is_loose {
            let (mut findings, taken) = (self.status.findings.iter(), &surplus & &self.defended);
            let overlaps = findings.any(|found| found.kind == FindingKind::Overlap && found.cpus.intersects(&taken));
            return overlaps.then_some(Purpose::Mend);
        }
        if surplus.intersects(&self.defended) {
            return Some(if state.left_pool { Purpose::Mend } else { Purpose::Evict });
        }
        if pod.is_ending() || surplus.intersects(&self.assignments.assigned()) {
            return None;
        }
        // Kubelet never updates an ephemeral container or a sandbox, so one that lags behind the pool has not drifted.
        let kubelet_never_updates = matches!(pod.container(&subject.container), Some((ContainerRole::Ephemeral, _)))
            || !container.stands_for.is_empty();
        let was_evicted_by_repair = (&state.written & &self.online) == state.effective;
        let kubelet_sees_no_change =
            state.give_back.as_ref().is_some_and(|give_back| (&give_back.kubelets & &self.online) == state.due);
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

    /// An answer from before the difference arose will do only if it confirms the very promise to be cleared. That is
    /// the answer which follows a change of the checkpoint, so an eviction needs no second question.
    fn is_confirmed(&self, cross_check: &CrossCheck, state: &RepairState, subject: &Subject, purpose: Purpose) -> bool {
        let key = subject.key();
        let surplus = &state.effective - &state.due;
        let is_recent = cross_check.asked >= state.since
            || (purpose == Purpose::Evict && surplus.is_subset(&cross_check.confirmed));
        let is_owner = self.assignments.get(&key).is_some();
        // Kubelet stops listing a pod that is ending, while its containers can still be on promised CPUs.
        let is_leaving = !is_owner && self.view.pods.get(&key.pod).is_some_and(|pod| pod.is_ending());
        is_recent
            && (is_leaving || cross_check.confirms(subject, &key))
            && (is_owner || !surplus.intersects(&cross_check.doubtful))
    }
}

/// The assignments if they can be written by, with kubelet's confirmation if they are kubelet's.
fn trusted_record(view: &NodeView) -> Result<(&Assignments, Option<CrossCheck<'_>>), Pause> {
    need_known_allocators(view)?;
    if view.other_authorities.is_empty() {
        if view.policy != Some(CpuPolicy::Static) {
            return Err(Pause::Policy(CpuPolicy::Static));
        }
        need(view, &[Source::Checkpoint])?;
        need(view, &NEEDED)?;
        need(view, &[Source::PodResources])?;
        let assignments = view.assignments.as_ref().ok_or(Pause::Source(Source::Checkpoint))?;
        let pod_resources = view.pod_resources.as_ref().ok_or(Pause::Source(Source::PodResources))?;
        return Ok((assignments, Some(CrossCheck::new(view, assignments, pod_resources).ok_or(Pause::Disputed)?)));
    }
    need(view, &NEEDED)?;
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

fn running(view: &NodeView) -> impl Iterator<Item = (&ContainerId, &Container, &Subject)> {
    let running = view.containers.iter().filter(|(_, container)| container.lifecycle == Lifecycle::Running);
    running.filter_map(|(id, container)| Some((id, container.as_ref(), container.subject()?)))
}

/// The container's pod, if it is known and is neither exempt nor opted out.
fn consenting<'a>(view: &'a NodeView, key: &ContainerKey, exemptions: &Exemptions) -> Option<&'a Pod> {
    let pod = view.pods.get(&key.pod)?;
    (!pod.refuses_repair() && !super::due::is_exempt(pod, exemptions)).then_some(pod)
}
