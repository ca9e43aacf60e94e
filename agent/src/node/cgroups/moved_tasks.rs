//! Tracks tasks that were moved out of their container's cgroup. Their mount namespace shows which container they
//! belong to: their "home".

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use agent_engine::ids::{CgroupId, CgroupPath, ContainerId, Pid};
use agent_engine::status::Cause;
use agent_engine::text::Text;
use agent_engine::view::{Container, Lifecycle};
use rustix::thread::{CapabilitySet, capabilities};

use super::containers::Containers;
use crate::probes::Moved;
use crate::sources::cgroups::Cgroupfs;
use crate::sources::optional;
use crate::sources::procfs::{self, MountNamespace};
use cli_common::input::InputError;

pub(crate) struct MovedTasks {
    proc_root: PathBuf,
    /// The namespaces of the host's own processes.
    hosts: Vec<MountNamespace>,
    /// Each container's anchor: one of its tasks, with the mount namespace that identifies the container.
    anchors: BTreeMap<ContainerId, (Pid, MountNamespace)>,
    tasks: BTreeMap<Pid, Stray>,
    /// Containers that have no anchor because of an error.
    unreadable: BTreeMap<ContainerId, Text>,
    /// Whether a container's tasks were found to be invisible in the agent's PID namespace.
    has_hidden_tasks: bool,
}

/// A task outside its home container's cgroup.
struct Stray {
    home: ContainerId,
    namespace: MountNamespace,
    moved: Moved,
    mover: Option<Cause>,
}

impl MovedTasks {
    pub(crate) fn new(proc_root: PathBuf) -> Self {
        // Some hosts hide PID 1's namespace even from root. `kthreadd` shares it, and the agent itself may.
        let known = [Pid(1), Pid(2), Pid(std::process::id())];
        let hosts = known.into_iter().filter_map(|pid| procfs::mount_namespace(&proc_root, pid).ok()).collect();
        Self {
            proc_root,
            hosts,
            anchors: BTreeMap::default(),
            tasks: BTreeMap::default(),
            unreadable: BTreeMap::default(),
            has_hidden_tasks: Default::default(),
        }
    }

    /// Whether tasks' namespaces can be read at all.
    pub(crate) fn can_see(&self) -> bool {
        let may_trace = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_PTRACE));
        may_trace && !self.hosts.is_empty() && !self.has_hidden_tasks
    }

    /// The containers whose moved tasks cannot be detected, and why.
    pub(crate) fn unreadable(&self) -> impl Iterator<Item = (&ContainerId, &Text)> {
        self.unreadable.iter()
    }

    /// Whether no task is known to have been moved out of its container.
    pub(crate) fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Whether any task was moved out of the container `home`.
    pub(crate) fn has(&self, home: &ContainerId) -> bool {
        self.tasks.values().any(|stray| stray.home == *home)
    }

    /// Who moved a task out of the container `home`, if known.
    pub(crate) fn mover(&self, home: &ContainerId) -> Option<Cause> {
        self.tasks.values().filter(|stray| stray.home == *home).find_map(|stray| stray.mover.clone())
    }

    /// The task's mount namespace, unless it is unreadable or the host's.
    fn namespace(&self, pid: Pid) -> Option<MountNamespace> {
        // A privileged container can enter the host's namespace, which must not make every daemon look like its moved task.
        procfs::mount_namespace(&self.proc_root, pid).ok().filter(|namespace| !self.hosts.contains(namespace))
    }

    /// Makes `pid` the anchor of container `id`: the task whose mount namespace identifies the container's other tasks.
    pub(crate) fn anchor(&mut self, id: &ContainerId, pid: Pid) {
        if let Some(namespace) = self.namespace(pid) {
            self.anchors.insert(id.clone(), (pid, namespace));
        }
    }

    /// Gives a running container an anchor task, by whose mount namespace its moved tasks are known, if it has none
    /// that is alive.
    pub(crate) fn keep_anchored(&mut self, id: &ContainerId, containers: &Containers, cgroupfs: &Cgroupfs) {
        let running = containers.get(id).filter(|tracked| tracked.container.lifecycle == Lifecycle::Running);
        let Some(tracked) = running.filter(|_| !self.is_anchored(id)) else {
            self.unreadable.remove(id);
            return;
        };
        match optional(self.find_anchor(id, &tracked.root, &tracked.container, cgroupfs)) {
            Ok(_) => self.unreadable.remove(id),
            Err(error) => self.unreadable.insert(id.clone(), format!("a moved task would go unseen: {error}").into()),
        };
    }

    /// Makes the container's lowest thread ID its anchor task, or records that its tasks are invisible.
    fn find_anchor(
        &mut self,
        id: &ContainerId,
        root: &CgroupPath,
        container: &Container,
        cgroupfs: &Cgroupfs,
    ) -> Result<(), InputError> {
        let Some(oldest) = cgroupfs.threads(root)?.into_iter().min() else {
            self.has_hidden_tasks |= cgroupfs.hides_tasks(&container.cgroup)?;
            return Ok(());
        };
        procfs::mount_namespace(&self.proc_root, oldest)?;
        self.anchor(id, oldest);
        Ok(())
    }

    /// Stops looking for tasks that were moved out of this container.
    pub(crate) fn forget(&mut self, id: &ContainerId) {
        self.anchors.remove(id);
        self.unreadable.remove(id);
    }

    /// Whether the anchor task is still in its namespace. The kernel reuses a namespace's inode once its tasks exit.
    fn is_anchored(&self, id: &ContainerId) -> bool {
        self.anchors.get(id).is_some_and(|&(pid, namespace)| self.namespace(pid) == Some(namespace))
    }

    /// The only container with this mount namespace. `None` if two have it, as when a debugger has entered it.
    fn home(&self, namespace: MountNamespace) -> Option<&ContainerId> {
        let mut homes = self.anchors.iter().filter(|(id, (_, theirs))| *theirs == namespace && self.is_anchored(id));
        homes.next().filter(|_| homes.next().is_none()).map(|(id, _)| id)
    }

    /// Records that a task was attached to container `target`, or to none. Returns the task's home container, if any.
    pub(crate) fn attached(
        &mut self,
        pid: Pid,
        moved: Moved,
        target: Option<&ContainerId>,
        by: Cause,
    ) -> Option<ContainerId> {
        self.tasks.remove(&pid);
        let namespace = self.namespace(pid)?;
        let home = self.home(namespace)?.clone();
        if target != Some(&home) {
            self.tasks.insert(pid, Stray { home: home.clone(), namespace, moved, mover: Some(by) });
        }
        Some(home)
    }

    /// Finds the moved tasks that no event reported: those moved before the agent started, and their children.
    ///
    /// A namespace is not proof enough here, because tools such as `nsenter` enter one from outside. The process must
    /// also be the parent or a child of a process in the container.
    pub(crate) fn search(&mut self, containers: &Containers, cgroupfs: &Cgroupfs) -> Result<(), InputError> {
        let mut by_namespace = BTreeMap::<MountNamespace, Vec<Pid>>::new();
        for pid in procfs::processes(&self.proc_root)? {
            if let Some(namespace) = self.namespace(pid) {
                by_namespace.entry(namespace).or_default().push(pid);
            }
        }
        for (namespace, processes) in by_namespace {
            let Some(home) = self.home(namespace).cloned() else { continue };
            let members = containers.get(&home).map(|tracked| optional(cgroupfs.threads(&tracked.root)));
            let mut family: BTreeSet<Pid> = members.transpose()?.flatten().into_iter().flatten().collect();
            family.extend(processes.iter().filter(|pid| self.tasks.contains_key(pid)));
            if processes.iter().all(|pid| family.contains(pid)) {
                continue;
            }
            let mut parents = BTreeMap::new();
            for &pid in &processes {
                parents.extend(optional(procfs::parent(&self.proc_root, pid))?.map(|parent| (pid, parent)));
            }
            for (&child, &parent) in parents.iter().filter(|(_, parent)| parents.contains_key(parent)) {
                if family.contains(&child) != family.contains(&parent) {
                    let pid = if family.contains(&child) { parent } else { child };
                    family.insert(pid);
                    let mover = self.mover(&home);
                    self.tasks.insert(pid, Stray { home: home.clone(), namespace, moved: Moved::Process, mover });
                }
            }
        }
        Ok(())
    }

    /// Maps each moved thread to its home container's cgroup, and forgets exited tasks.
    /// After an error, some threads may be missing.
    pub(crate) fn threads(&mut self, containers: &mut Containers) -> (BTreeMap<Pid, CgroupId>, Result<(), InputError>) {
        let (mut threads, mut result) = (BTreeMap::new(), Ok(()));
        let proc_root = &self.proc_root;
        self.tasks.retain(|&pid, stray| {
            let living = optional(stray.threads(proc_root, pid)).unwrap_or_else(|error| {
                result = Err(error);
                Some(vec![pid])
            });
            let home = containers.get(&stray.home).map(|tracked| tracked.cgroup);
            let Some((home, living)) = home.zip(living.filter(|living| !living.is_empty())) else {
                containers.touch(&stray.home);
                return false;
            };
            threads.extend(living.into_iter().map(|thread| (thread, home)));
            true
        });
        (threads, result)
    }
}

impl Stray {
    /// The threads that were moved. Empty if another task has reused `pid`.
    fn threads(&self, proc_root: &Path, pid: Pid) -> Result<Vec<Pid>, InputError> {
        match self.moved {
            _ if procfs::mount_namespace(proc_root, pid)? != self.namespace => Ok(Vec::new()),
            Moved::Process => procfs::threads_of(proc_root, pid),
            Moved::Thread => Ok(vec![pid]),
        }
    }
}

#[cfg(test)]
mod tests {
    use agent_engine::cgroup_path::classify;

    use super::*;
    use crate::sources::test_tree::Tree;

    /// A container whose cgroup lists `threads`, on a node where task 7 has a namespace and task 8's cannot be read.
    fn anchored(threads: &str) -> (Tree, MovedTasks, Containers) {
        let (id, mut containers) = ("a".repeat(64), Containers::default());
        let files = Tree::with(&[("cgroup.controllers", ""), ("proc/1/ns/mnt", ""), ("proc/7/ns/mnt", "")]);
        files.link("proc/8/ns/mnt", "mnt");
        files.write(&format!("kubepods/podu/{id}/cgroup.threads"), threads);
        let path = CgroupPath::from(format!("/kubepods/podu/{id}"));
        containers.add(CgroupId(1), &path, &classify(&path), None);
        let mut moved_tasks = MovedTasks::new(files.root().join("proc"));
        moved_tasks.keep_anchored(&id.into(), &containers, &Cgroupfs::open(files.root()).unwrap());
        (files, moved_tasks, containers)
    }

    #[test]
    fn a_container_that_cannot_be_anchored_says_why_unless_its_task_has_gone() {
        for (threads, expected) in
            [("7", (1, 0, false)), ("8", (0, 1, false)), ("9", (0, 0, false)), ("0", (0, 0, true))]
        {
            let (_files, moved_tasks, _) = anchored(threads);
            assert_eq!(
                (moved_tasks.anchors.len(), moved_tasks.unreadable().count(), moved_tasks.has_hidden_tasks),
                expected,
                "{threads}"
            );
        }
    }

    #[test]
    fn a_moved_task_that_cannot_be_read_is_still_followed() {
        let (files, mut moved_tasks, mut containers) = anchored("7");
        moved_tasks.attached(Pid(7), Moved::Thread, None, Cause::default()).unwrap();
        let namespace = files.root().join("proc/7/ns/mnt");
        std::fs::remove_file(&namespace).unwrap();
        files.link("proc/7/ns/mnt", "mnt");
        let (threads, result) = moved_tasks.threads(&mut containers);
        assert!(threads.contains_key(&Pid(7)) && result.is_err());

        std::fs::remove_file(&namespace).unwrap();
        let (threads, result) = moved_tasks.threads(&mut containers);
        assert!(threads.is_empty() && result.is_ok());
    }
}
