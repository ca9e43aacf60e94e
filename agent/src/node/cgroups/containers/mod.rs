//! Tracks each container's cgroup, cpuset and lifecycle. Only containers marked stale ("touched") are reread.

mod sandboxes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use agent_engine::cgroup_path::{CgroupKind, parent, runtime_subgroup};
use agent_engine::cpuset::CpuSet;
use agent_engine::ids::{CgroupId, CgroupPath, ContainerId, PodUid};
use agent_engine::status::Subject;
use agent_engine::text::Text;
use agent_engine::time::{Duration, Timestamp, after};
use agent_engine::view::{Assignments, ChildCgroup, Container, Identity, Lifecycle, sync_map};

pub(crate) use self::sandboxes::SandboxSearch;
use super::index::CgroupIndex;
use crate::node::periodic::Periodic;

use crate::probes::OwnedCpus;
use crate::sources::cgroups::Cgroupfs;
use cli_common::input::InputError;

/// How long an exited container is kept, so that its last CPU time can still be attributed.
const EXITED_KEPT: Duration = Duration::from_secs(10);
/// A workload can make any number of child cgroups; the view lists the first few.
const CHILDREN_LISTED: usize = 64;

/// A container, with the state needed to track it.
pub(crate) struct Tracked {
    /// The container's top cgroup. The view names the cgroup that has its cpuset, which can be a child.
    pub cgroup: CgroupId,
    pub root: CgroupPath,
    /// The cgroups below `root` at the last read. Creating or removing one triggers a read.
    pub below: Vec<CgroupId>,
    pub container: Arc<Container>,
    /// When the workload's first exec was seen.
    executed: Option<Timestamp>,
    exited: Option<Timestamp>,
    /// Whether it had tasks when it was last read.
    has_tasks: bool,
    /// It had no task by the end of the settle window, as with the cgroups that gVisor makes only for show.
    stayed_empty: bool,
    /// For a sandbox: where its pod's containers have been seen to run.
    workload: Workload,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Workload {
    #[default]
    Unseen,
    /// Kubelet reports the containers as running, but since this time none has had a task in its own cgroup.
    MissingSince(Timestamp),
    InOwnCgroups,
}

#[derive(Default)]
pub(crate) struct Containers {
    all: BTreeMap<ContainerId, Tracked>,
    stale: BTreeSet<ContainerId>,
    /// The last container that the rolling scan reached.
    cursor: ContainerId,
    /// Selects which owners `suspects` returned last.
    round: usize,
    has_newcomers: bool,
    sandbox_search: Periodic,
}

/// What decides when a container has started.
#[derive(Clone, Copy)]
pub(crate) enum StartsWith<'a> {
    Exec,
    /// In `manage`, the container must also have the cpuset that these assignments give it.
    Placement(Option<&'a Assignments>),
}

impl Containers {
    /// The tracked container with this ID.
    pub(crate) fn get(&self, id: &ContainerId) -> Option<&Tracked> {
        self.all.get(id)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&ContainerId, &Tracked)> {
        self.all.iter()
    }

    /// Changes the tracked container with this ID, if there is one.
    pub(crate) fn update(&mut self, id: &ContainerId, change: impl FnOnce(&mut Container)) {
        if let Some(tracked) = self.all.get_mut(id) {
            change(Arc::make_mut(&mut tracked.container));
        }
    }

    /// Handles a new cgroup, tracking it if it is a container's root. `created` is `None` if it predates the agent.
    pub(crate) fn add(&mut self, cgroup: CgroupId, path: &CgroupPath, kind: &CgroupKind, created: Option<Timestamp>) {
        let CgroupKind::Container { pod, id, root } = kind else { return };
        if root == path {
            let lifecycle = if created.is_some() { Lifecycle::Starting } else { Lifecycle::Running };
            let container =
                Container { pod: pod.clone(), cgroup: path.clone(), lifecycle, created, ..Container::default() };
            let (root, container) = (path.clone(), Arc::new(container));
            self.all.insert(
                id.clone(),
                Tracked {
                    cgroup,
                    root,
                    below: Vec::default(),
                    container,
                    executed: None,
                    exited: None,
                    has_tasks: Default::default(),
                    stayed_empty: Default::default(),
                    workload: Workload::default(),
                },
            );
            self.has_newcomers = true;
        }
        self.touch(id);
    }

    /// Marks the container stale, so that the next `read` rereads it.
    pub(crate) fn touch(&mut self, id: &ContainerId) {
        if !self.stale.contains(id) {
            self.stale.insert(id.clone());
        }
    }

    /// Marks every container stale, so that the next `read` rereads them all.
    pub(crate) fn touch_all(&mut self) {
        self.stale.extend(self.all.keys().cloned());
    }

    /// The containers to check now: neighbours on a promised CPU, owners whose cpuset is not their promise, and a
    /// rotating share of the other owners, so that each owner is returned at least once in `rounds` calls.
    pub(crate) fn suspects(
        &mut self,
        owners: &BTreeMap<ContainerId, OwnedCpus>,
        rounds: usize,
    ) -> BTreeSet<ContainerId> {
        self.round = (self.round + 1) % rounds;
        let promised: CpuSet = owners.values().map(|owner| &owner.cpus).collect();
        let mut owners = owners.iter().enumerate().peekable();
        let mut suspects = BTreeSet::new();
        for (id, Tracked { container, .. }) in &self.all {
            while owners.next_if(|(_, (gone, _))| *gone < id).is_some() {}
            let is_suspect = match owners.next_if(|(_, (owner, _))| *owner == id) {
                Some((place, (_, owner))) => place % rounds == self.round || owner.cpus != container.effective,
                None => {
                    container.subject().is_some()
                        && container.lifecycle == Lifecycle::Running
                        && container.effective.intersects(&promised)
                }
            };
            suspects.extend(is_suspect.then(|| id.clone()));
        }
        suspects
    }

    /// Marks the container stale unless it was running and readable, and still has tasks and the same CPUs. On cgroup
    /// v2 it reads only two files, however many child cgroups there are.
    pub(crate) fn touch_if_changed(&mut self, id: &ContainerId, cgroupfs: &Cgroupfs) {
        let Some(Tracked { container, root, .. }) = self.all.get(id) else { return };
        let has_same_cpus = cgroupfs.effective(&container.cgroup).is_ok_and(|cpus| cpus == container.effective);
        let is_sound = container.unreadable.is_none() && container.lifecycle == Lifecycle::Running;
        if !(is_sound && has_same_cpus && cgroupfs.populated(root).is_ok_and(|populated| populated)) {
            self.touch(id);
        }
    }

    /// The rolling scan's next batch, which covers every container once in `rounds` calls.
    /// Sandboxes are skipped, since their cpusets are not judged.
    pub(crate) fn next_scan_batch(&mut self, rounds: usize) -> Vec<ContainerId> {
        let after_cursor = self.all.range(self.cursor.clone()..).filter(|(id, _)| **id != self.cursor);
        let next: Vec<_> = after_cursor.chain(&self.all).take(self.all.len().div_ceil(rounds)).collect();
        self.cursor = next.last().map(|&(id, _)| id.clone()).unwrap_or_default();
        let judged = next.into_iter().filter(|(_, tracked)| tracked.container.identity != Identity::Sandbox);
        judged.map(|(id, _)| id.clone()).collect()
    }

    /// Whether a container has appeared since the last call.
    pub(crate) fn take_newcomers(&mut self) -> bool {
        std::mem::take(&mut self.has_newcomers)
    }

    /// Updates the view's containers, and returns the IDs that were added, removed or changed.
    pub(crate) fn copy_to(&self, shown: &mut BTreeMap<ContainerId, Arc<Container>>) -> Vec<ContainerId> {
        sync_map(shown, self.all.iter().map(|(id, tracked)| (id, &tracked.container)))
    }

    /// Records the container's first exec, and marks its pod's containers stale.
    pub(crate) fn executed(&mut self, id: &ContainerId, at: Timestamp) {
        if let Some(tracked) = self.all.get_mut(id) {
            tracked.executed.get_or_insert(at);
            // The pod's previous container, such as an init container, has just exited.
            let pod = tracked.container.pod.clone();
            self.stale
                .extend(self.all.iter().filter(|(_, other)| other.container.pod == pod).map(|(id, _)| id.clone()));
        }
    }

    /// Names the unnamed containers that `lookup` knows. `seen_late` becomes the start time of those that are older
    /// than the agent: it is the current time, or `None` on the first scan.
    pub(crate) fn name(
        &mut self,
        mut lookup: impl FnMut(&ContainerId, &PodUid) -> Option<Subject>,
        seen_late: Option<Timestamp>,
    ) {
        for (id, tracked) in self.all.iter_mut().filter(|(_, tracked)| !tracked.has_own_name()) {
            let Some(subject) = lookup(id, &tracked.container.pod) else { continue };
            let container = Arc::make_mut(&mut tracked.container);
            // The cgroup has kubelet's UID for certain, and a static pod has another in the API.
            container.identity = Identity::Named(Subject { pod_uid: container.pod.clone(), ..subject });
            container.stands_for.clear();
            if container.created.is_none() {
                // The container may still have been starting when the agent started.
                container.started = seen_late;
            }
            self.stale.insert(id.clone());
        }
    }

    /// Rereads the stale containers and returns their IDs. `has_strays` says if one has live tasks in other cgroups.
    pub(crate) fn read(
        &mut self,
        cgroupfs: &Cgroupfs,
        tree: &CgroupIndex,
        has_strays: impl Fn(&ContainerId) -> bool,
        now: Timestamp,
    ) -> Result<BTreeSet<ContainerId>, InputError> {
        let stale = std::mem::take(&mut self.stale);
        let mut failure = None;
        for id in &stale {
            let Some(tracked) = self.all.get_mut(id) else { continue };
            let alive = match tracked.read(cgroupfs, tree) {
                // A new cgroup is empty until the runtime joins it.
                Ok(populated) => {
                    tracked.has_tasks = populated;
                    populated || (tracked.awaits_first_task() && !tracked.stayed_empty)
                }
                Err(error) if error.is_gone() => {
                    tracked.has_tasks = false;
                    false
                }
                Err(error) => {
                    self.stale.insert(id.clone());
                    failure = Some(error);
                    continue;
                }
            };
            tracked.set_alive(alive || has_strays(id), now);
        }
        failure.map_or(Ok(stale), Err)
    }

    /// Advances lifecycles: ends `Starting` on a start or after `settle`, and forgets containers that exited long ago.
    pub(crate) fn advance(&mut self, tree: &CgroupIndex, starts_with: StartsWith, settle: Duration, now: Timestamp) {
        self.all.retain(|_, tracked| {
            tracked.exited.is_none_or(|at| after(at, EXITED_KEPT) > now) || tree.is_live(tracked.cgroup)
        });
        for (id, tracked) in &mut self.all {
            let container = &tracked.container;
            let overdue = container.created.is_none_or(|created| after(created, settle) <= now);
            if overdue && tracked.awaits_first_task() && !tracked.has_tasks {
                // The next read shows whether the container started unnoticed or never will.
                tracked.stayed_empty = true;
                self.stale.insert(id.clone());
            } else if container.lifecycle == Lifecycle::Starting {
                let started = match starts_with {
                    StartsWith::Exec => tracked.executed,
                    StartsWith::Placement(assignments) => {
                        let due = container.key().zip(assignments).map(|(key, assignments)| assignments.due(&key));
                        tracked.executed.filter(|_| due.is_some_and(|cpus| container.is_on(cpus))).map(|_| now)
                    }
                };
                if let Some(started) = started.or(overdue.then_some(now)) {
                    let container = Arc::make_mut(&mut tracked.container);
                    (container.lifecycle, container.started) = (Lifecycle::Running, Some(started));
                    self.stale.insert(id.clone());
                }
            } else if overdue && container.identity == Identity::Unnamed {
                Arc::make_mut(&mut tracked.container).identity = Identity::Sandbox;
            }
        }
    }
}

impl Tracked {
    /// Whether the container is named, and is not a sandbox that borrows the name of a container in its pod.
    fn has_own_name(&self) -> bool {
        self.container.subject().is_some() && self.container.stands_for.is_empty()
    }

    /// Whether the container is starting, and its workload has not been exec'd yet.
    fn awaits_first_task(&self) -> bool {
        self.container.lifecycle == Lifecycle::Starting && self.executed.is_none()
    }

    /// Reads the cpusets of the container and its child cgroups. Returns whether the container has tasks.
    fn read(&mut self, cgroupfs: &Cgroupfs, tree: &CgroupIndex) -> Result<bool, InputError> {
        self.below = tree.below(&self.root).map(|(id, _)| id).collect();
        // A workload can lock its own child cgroups, which must not blind the agent to the other containers.
        let mut failure = self.find_subgroup(cgroupfs, tree).err().filter(|error| !error.is_gone());
        let path = &self.container.cgroup;
        let (configured, effective) = (cgroupfs.configured(path)?, cgroupfs.effective(path)?);
        let mut children = Vec::new();
        for (_, below) in tree.below(path).take(CHILDREN_LISTED) {
            match cgroupfs.effective(&below.path) {
                Ok(effective) => children.push(ChildCgroup { effective, cgroup: below.path.clone() }),
                // A deeper descendant's path can be too long to open, and no runtime makes a partition there.
                Err(error) if error.is_gone() || parent(&below.path).as_ref() != Some(path) => {}
                Err(error) => failure = Some(error),
            }
        }
        let unreadable = failure.map(|error| Text::from(error.to_string()));
        let has_child_partition = children.iter().any(|child| !child.effective.intersects(&effective));
        let has_own_tasks = has_child_partition && !cgroupfs.own_threads(path)?.is_empty();
        let effective = with_partitions(&configured, effective, &children, has_own_tasks);
        let has_partition = has_child_partition || (!configured.is_empty() && cgroupfs.is_partition(path)?);
        // Read last, so that a cpuset read after the container has gone is never judged.
        let populated = cgroupfs.populated(&self.root)?;
        let known = &self.container;
        if (&configured, &effective, &children, &unreadable)
            != (&known.configured, &known.effective, &known.children, &known.unreadable)
        {
            let container = Arc::make_mut(&mut self.container);
            (container.configured, container.effective, container.children) = (configured, effective, children);
            container.unreadable = unreadable;
        }
        if (self.container.is_empty, self.container.has_partition) != (!populated, has_partition) {
            let container = Arc::make_mut(&mut self.container);
            (container.is_empty, container.has_partition) = (!populated, has_partition);
        }
        Ok(populated)
    }

    /// Switches to the child cgroup that crun makes, where it sets the cpuset (and not always on the scope).
    /// A child that the workload makes later is an ordinary child, whatever its name.
    fn find_subgroup(&mut self, cgroupfs: &Cgroupfs, tree: &CgroupIndex) -> Result<(), InputError> {
        let Container { lifecycle, effective, unreadable, .. } = &*self.container;
        let is_settled = *lifecycle == Lifecycle::Running && !effective.is_empty() && unreadable.is_none();
        if is_settled || self.container.cgroup != self.root {
            return Ok(());
        }
        let subgroup = runtime_subgroup(&self.root);
        if tree.below(&self.root).any(|(_, below)| below.path == subgroup)
            && !cgroupfs.configured(&subgroup)?.is_empty()
            && cgroupfs.own_threads(&self.root)?.is_empty()
        {
            Arc::make_mut(&mut self.container).cgroup = subgroup;
        }
        Ok(())
    }

    /// Moves the lifecycle to `Exited`, or back from it if the container has tasks again.
    fn set_alive(&mut self, alive: bool, now: Timestamp) {
        if alive == self.exited.is_none() {
            return;
        }
        let container = Arc::make_mut(&mut self.container);
        if alive {
            self.exited = None;
            container.lifecycle = if container.created.is_some() && container.started.is_none() {
                Lifecycle::Starting
            } else {
                Lifecycle::Running
            };
        } else {
            self.exited = Some(now);
            container.lifecycle = Lifecycle::Exited;
        }
    }
}

/// The container's effective CPUs, including those of child cpuset partitions.
///
/// A partition, which CRI-O makes to turn load balancing off, takes its CPUs out of the container's own effective set.
/// If that leaves none, the kernel gives it its parent's CPUs, which count if it has tasks of its own.
fn with_partitions(configured: &CpuSet, effective: CpuSet, children: &[ChildCgroup], has_own_tasks: bool) -> CpuSet {
    let taken: CpuSet =
        children.iter().map(|child| &child.effective).filter(|cpus| !cpus.intersects(&effective)).collect();
    if taken.is_empty() {
        effective
    } else if configured.is_subset(&taken) && !configured.is_empty() && !has_own_tasks {
        taken
    } else {
        &effective | &taken
    }
}

#[cfg(test)]
mod tests;
