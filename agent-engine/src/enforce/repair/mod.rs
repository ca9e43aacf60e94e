//! `repair`: writes kubelet's own value to a container's cpuset when kubelet will not, or not soon enough.

pub(super) mod contest;
pub(super) mod cross_check;

use std::collections::BTreeMap;

use self::contest::{Contest, ROUNDS};
use self::cross_check::Testimony;
use super::due::{due_cpuset, is_pod_cgroup};
use super::pause::need;
use super::rate_limit::{Allowance, Backoff};
use super::{Order, Outcome, Pause};
use crate::cgroup_path::container_root;
use crate::cpuset::CpuSet;
use crate::ids::{ContainerId, ContainerKey, Pid};
use crate::journal::Purpose;
use crate::judge::{Exemptions, Settings};
use crate::kubelet::config::CpuPolicy;
use crate::model::{Assignments, FindingKind, Source, Subject};
use crate::pod::{ContainerRole, Pod, REPAIR_ANNOTATION};
use crate::runtimes::shared_cpus;
use crate::status::Status;
use crate::time::{Duration, Timestamp, after, between};
use crate::view::{Container, Lifecycle, NodeView, Notice};

/// The pods are needed for their opt-outs.
const NEEDED: [Source; 5] = [Source::Checkpoint, Source::Cgroups, Source::Topology, Source::Pods, Source::PodResources];
/// For the whole node. One eviction writes to every shared container.
const NODE_ALLOWANCE: Allowance = Allowance::new(500, Duration::from_millis(50));
/// The least time before the same value is written to a container again.
const SPACING: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Repair {
    settings: Settings,
    own_pid: Pid,
    tracks: BTreeMap<ContainerId, Track>,
    /// The shared pools of the last settle window, each with when it was last current. The current one is last.
    pools: Vec<(CpuSet, Timestamp)>,
    allowance: Allowance,
    notices: Vec<Notice>,
    wants_witness: bool,
}

#[derive(Debug, Default)]
struct Track {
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
    strayed: bool,
    loan: Option<Loan>,
    /// The last value written.
    written: CpuSet,
    /// When it was written, if it has been due ever since. To write it again is then to fight someone.
    asserted: Option<Timestamp>,
    /// A dry run has told of the present difference.
    told: bool,
    failures: Backoff,
    contest: Contest,
}

/// An eviction that kubelet knows nothing of. Kubelet sends a set only when it differs from the last that it sent, so
/// if the pool returns to `kubelets`, nobody else will give the CPUs back.
#[derive(Debug)]
struct Loan {
    kubelets: CpuSet,
}

/// What is the same for every container in one decision.
struct Scene<'a> {
    view: &'a NodeView,
    status: &'a Status,
    assignments: &'a Assignments,
    testimony: Testimony<'a>,
    /// The promised CPUs of the pods that allow repair.
    defended: CpuSet,
    online: CpuSet,
    pool_is_steady: bool,
    settle: Duration,
    now: Timestamp,
}

impl Repair {
    pub fn new(settings: Settings, own_pid: Pid) -> Self {
        let (tracks, pools, notices) = Default::default();
        Self { settings, own_pid, tracks, pools, allowance: NODE_ALLOWANCE, notices, wants_witness: false }
    }

    pub fn notices(&self) -> &[Notice] {
        &self.notices
    }

    /// Whether a write waits only for a newer answer from the pod-resources API.
    pub fn wants_witness(&self) -> bool {
        self.wants_witness
    }

    /// Takes in a view. Call it for every view, since each has its own writes.
    pub fn observe(&mut self, view: &NodeView, now: Timestamp) {
        self.tracks.retain(|id, _| view.containers.contains_key(id));
        let Some(assignments) = &view.assignments else { return };
        let (settle, online) = (self.settings.settle_window(view), view.topology.online());
        let pool = &assignments.shared & &online;
        if let Some((_, seen)) = self.pools.last_mut() {
            *seen = now;
        }
        self.pools.retain(|(earlier, seen)| *earlier != pool && between(*seen, now) < settle);
        self.pools.push((pool, now));

        for (id, container, subject) in running(view) {
            let track = self.tracks.entry(id.clone()).or_insert_with(|| Track::first_sight(container, now));
            track.shared_cpus = shared_cpus(view, container, &track.shared_cpus);
            let due = &*due_cpuset(view, assignments, (&subject.key(), container), &track.shared_cpus) & &online;
            track.note_rewrite(container, &online);
            let writes = view.activity.writes.iter();
            if let Some(write) = writes.rev().find(|w| w.cgroup == container.cgroup && w.writer.pid != self.own_pid) {
                track.contest.rival = Some(write.writer.clone());
                track.contest.stirred(now);
                track.loan = None;
            }
            if track.effective != container.effective {
                track.strayed = !self.pools.iter().any(|(pool, _)| *pool == container.effective);
                track.contest.stirred(now);
            }
            if track.due != due {
                (track.asserted, track.failures) = (None, Backoff::default());
            }
            if (&track.effective, &track.due) != (&container.effective, &due) {
                (track.effective, track.due, track.since, track.told) = (container.effective.clone(), due, now, false);
            }
            track.contest.expire(track.effective == track.due, now);
        }
        self.notices = self.contests(view, assignments);
    }

    /// The cpusets to write now. Their outcomes must go to [`Self::done`] before the next call.
    pub fn decide(&mut self, view: &NodeView, status: &Status, now: Timestamp) -> Result<Vec<Order>, Pause> {
        self.wants_witness = false;
        if view.policy != Some(CpuPolicy::Static) {
            return Err(Pause::Policy(CpuPolicy::Static));
        }
        need(view, &NEEDED)?;
        let assignments = view.assignments.as_ref().ok_or(Pause::Source(Source::Checkpoint))?;
        let witness = view.witness.as_ref().ok_or(Pause::Source(Source::PodResources))?;
        let exemptions = &self.settings.exemptions;
        let defended = assignments.iter().filter(|(key, _)| consenting(view, key, exemptions).is_some());
        let scene = Scene {
            view,
            status,
            assignments,
            testimony: Testimony::hear(view, assignments, witness).ok_or(Pause::Disputed)?,
            defended: defended.map(|(_, entry)| &entry.cpus).collect(),
            online: view.topology.online(),
            pool_is_steady: self.pools.len() == 1,
            settle: self.settings.settle_window(view),
            now,
        };
        let mut orders = Vec::new();
        for (id, container, subject) in running(view) {
            let key = subject.key();
            let Some(track) = self.tracks.get_mut(id).filter(|track| track.effective != track.due) else { continue };
            let cpus = due_cpuset(view, assignments, (&key, container), &track.shared_cpus).into_owned();
            let pod = consenting(view, &key, exemptions).filter(|_| track.needs_writing(container, &cpus, &scene));
            let Some(purpose) = pod.and_then(|pod| scene.purpose(track, container, subject, pod)) else {
                continue;
            };
            if !scene.is_witnessed(track, subject, purpose) {
                // If a newer answer has not helped within a moment, the regular ones will have to do.
                self.wants_witness |= scene.testimony.asked < after(track.since, SPACING);
                continue;
            }
            if track.may_write(purpose, now) && self.allowance.take(now) {
                let (subject, cgroup, was) = (subject.clone(), container.cgroup.clone(), container.effective.clone());
                orders.push(Order { container: id.clone(), subject, cgroup, purpose, was, cpus });
            }
        }
        // Containers leave CPUs before others enter them.
        orders.sort_by_key(|order| !order.cpus.is_subset(&order.was));
        self.notices = self.contests(view, assignments);
        Ok(orders)
    }

    pub fn done(&mut self, order: &Order, outcome: &Outcome, now: Timestamp) {
        let Some(track) = self.tracks.get_mut(&order.container) else { return };
        match outcome {
            Outcome::Written | Outcome::Unsaved(_) => {
                if order.purpose == Purpose::Mend || track.asserted.is_some() {
                    track.contest.repaired(now);
                }
                if order.purpose == Purpose::Evict {
                    track.loan.get_or_insert_with(|| Loan { kubelets: order.was.clone() });
                }
                // The other writer may be back before the next view, which must then count as a new difference.
                (track.written, track.since) = (order.cpus.clone(), now);
                track.asserted = track.due.is_subset(&order.cpus).then_some(now);
            }
            Outcome::DryRun => track.told = true,
            Outcome::Unneeded | Outcome::Failed(_) | Outcome::Blocked => track.failures.attempt(now),
        }
    }

    /// One notice for each promise that a contested cpuset affects.
    fn contests(&self, view: &NodeView, assignments: &Assignments) -> Vec<Notice> {
        let mut notices = Vec::new();
        for (id, _, subject) in running(view) {
            let Some(track) = self.tracks.get(id).filter(|track| track.contest.is_conceded()) else { continue };
            let covered = assignments.iter().filter(|(_, entry)| entry.cpus.intersects(&track.effective));
            let mut affected: Vec<_> = covered.map(|(key, _)| key).collect();
            if affected.is_empty() || assignments.get(&subject.key()).is_some() {
                affected = vec![subject.key()];
            }
            let rival = track.contest.rival.as_ref().map_or("another writer".to_owned(), ToString::to_string);
            let message = format!("repair has stopped: {rival} undid the cpuset of {subject} {ROUNDS} times");
            notices.extend(affected.into_iter().map(|key| Notice {
                kind: FindingKind::RepairContested,
                container: Some(key),
                cpus: &track.effective ^ &track.due,
                message: message.as_str().into(),
                cause: track.contest.rival.clone(),
                stage: None,
            }));
        }
        notices
    }
}

impl Track {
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
    fn needs_writing(&self, container: &Container, due: &CpuSet, scene: &Scene) -> bool {
        let is_subgroup = || container_root(&container.cgroup).is_some_and(|root| root != container.cgroup);
        !is_pod_cgroup(container)
            && due.intersects(&scene.online)
            && (container.configured != *due || is_subgroup())
            && !self.told
            && self.failures.is_over(scene.now)
    }

    fn may_write(&mut self, purpose: Purpose, now: Timestamp) -> bool {
        if self.asserted.is_some_and(|at| between(at, now) < SPACING) {
            return false;
        }
        if purpose == Purpose::Mend || self.asserted.is_some() {
            self.contest.allows_another(now)
        } else {
            !self.contest.is_conceded()
        }
    }
}

impl Scene<'_> {
    /// Why the container's cpuset, which is not its due, should be written; `None` leaves it to kubelet.
    fn purpose(&self, track: &Track, container: &Container, subject: &Subject, pod: &Pod) -> Option<Purpose> {
        if self.assignments.get(&subject.key()).is_some() {
            let mut findings = self.status.findings.iter();
            let drifted = findings.any(|found| found.kind == FindingKind::CpusetDrift && found.subject == *subject);
            return drifted.then_some(Purpose::Mend);
        }
        let surplus = &track.effective - &track.due;
        if surplus.intersects(&self.defended) {
            return Some(if track.strayed { Purpose::Mend } else { Purpose::Evict });
        }
        if pod.is_ending() || surplus.intersects(&self.assignments.assigned()) {
            return None;
        }
        // Kubelet never updates an ephemeral container or a sandbox, so one that lags behind the pool has not drifted.
        let is_passed_over = matches!(pod.container(&subject.container), Some((ContainerRole::Ephemeral, _)))
            || !container.stands_for.is_empty();
        let evicted = (&track.written & &self.online) == track.effective;
        let stranded = track.loan.as_ref().is_some_and(|loan| (&loan.kubelets & &self.online) == track.due);
        let overdue = between(track.since, self.now) >= self.settle;
        if evicted && (stranded || is_passed_over || overdue) {
            Some(Purpose::GiveBack)
        } else if !track.rewritten {
            // It harms no promise and has always been so: whoever pinned it there meant to.
            None
        } else {
            ((track.strayed && self.pool_is_steady) || (overdue && (track.strayed || !is_passed_over)))
                .then_some(Purpose::Mend)
        }
    }

    /// An answer from before the difference arose will do only if it confirms the very promise to be cleared. That is
    /// the answer which follows a change of the checkpoint, so an eviction needs no second question.
    fn is_witnessed(&self, track: &Track, subject: &Subject, purpose: Purpose) -> bool {
        let (testimony, key) = (&self.testimony, subject.key());
        let surplus = &track.effective - &track.due;
        let is_recent =
            testimony.asked >= track.since || (purpose == Purpose::Evict && surplus.is_subset(&testimony.confirmed));
        let is_owner = self.assignments.get(&key).is_some();
        // Kubelet stops listing a pod that is ending, while its containers can still be on promised CPUs.
        let is_leaving = !is_owner && self.view.pods.get(&key.pod).is_some_and(|pod| pod.is_ending());
        is_recent
            && (is_leaving || testimony.bears_out(subject, &key))
            && (is_owner || !surplus.intersects(&testimony.doubtful))
    }
}

fn running(view: &NodeView) -> impl Iterator<Item = (&ContainerId, &Container, &Subject)> {
    let running = view.containers.iter().filter(|(_, container)| container.lifecycle == Lifecycle::Running);
    running.filter_map(|(id, container)| Some((id, container.as_ref(), container.subject()?)))
}

/// The container's pod, if it is known and is neither exempt nor opted out.
fn consenting<'a>(view: &'a NodeView, key: &ContainerKey, exemptions: &Exemptions) -> Option<&'a Pod> {
    let pod = view.pods.get(&key.pod)?;
    let opted_out = pod.annotation(REPAIR_ANNOTATION).is_some_and(|value| value.raw().trim() == "off");
    (!opted_out && !super::due::is_exempt(pod, exemptions)).then_some(pod)
}
