//! Tasks that someone moved out of their container's cgroup. They are still that container's, which their mount
//! namespace shows.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use agent_engine::ids::{CgroupId, ContainerId, Pid};
use agent_engine::status::Cause;
use agent_engine::view::Lifecycle;
use rustix::thread::{CapabilitySet, capabilities};

use super::containers::Containers;
use crate::probes::Moved;
use crate::sources::cgroups::Cgroupfs;
use crate::sources::procfs::{self, MountNamespace};

pub struct Strays {
    proc_root: PathBuf,
    /// The namespaces of the host's own processes.
    hosts: Vec<MountNamespace>,
    /// One task of each container, and its namespace.
    anchors: BTreeMap<ContainerId, (Pid, MountNamespace)>,
    tasks: BTreeMap<Pid, Stray>,
}

struct Stray {
    home: ContainerId,
    namespace: MountNamespace,
    moved: Moved,
    mover: Option<Cause>,
}

impl Strays {
    pub fn new(proc_root: PathBuf) -> Self {
        // Some hosts hide init's even from root. The kernel's threads have the same, or else the agent itself may.
        let known = [Pid(1), Pid(2), Pid(std::process::id())];
        let hosts = known.into_iter().filter_map(|pid| procfs::mount_namespace(&proc_root, pid).ok()).collect();
        Self { proc_root, hosts, anchors: BTreeMap::new(), tasks: BTreeMap::new() }
    }

    /// Whether tasks' namespaces can be read at all.
    pub fn can_see(&self) -> bool {
        let may_trace = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_PTRACE));
        may_trace && !self.hosts.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    pub fn has(&self, home: &ContainerId) -> bool {
        self.tasks.values().any(|stray| stray.home == *home)
    }

    pub fn mover(&self, home: &ContainerId) -> Option<Cause> {
        self.tasks.values().filter(|stray| stray.home == *home).find_map(|stray| stray.mover.clone())
    }

    fn namespace(&self, pid: Pid) -> Option<MountNamespace> {
        // A privileged container can enter the host's namespace, which must not make every daemon its stray.
        procfs::mount_namespace(&self.proc_root, pid).ok().filter(|namespace| !self.hosts.contains(namespace))
    }

    pub fn anchor(&mut self, id: &ContainerId, pid: Pid) {
        if let Some(namespace) = self.namespace(pid) {
            self.anchors.insert(id.clone(), (pid, namespace));
        }
    }

    /// Gives a running container an anchor, if it has none or its anchor has exited.
    pub fn keep_anchored(&mut self, id: &ContainerId, containers: &Containers, cgroupfs: &Cgroupfs) {
        let running = containers.get(id).filter(|tracked| tracked.container.lifecycle == Lifecycle::Running);
        if let Some(tracked) = running.filter(|_| !self.is_anchored(id))
            && let Some(oldest) = cgroupfs.threads(&tracked.root).ok().and_then(|all| all.into_iter().min())
        {
            self.anchor(id, oldest);
        }
    }

    pub fn forget(&mut self, id: &ContainerId) {
        self.anchors.remove(id);
    }

    /// The kernel reuses a namespace's number as soon as its last task exits.
    fn is_anchored(&self, id: &ContainerId) -> bool {
        self.anchors.get(id).is_some_and(|&(pid, namespace)| self.namespace(pid) == Some(namespace))
    }

    /// The one container that has this namespace. With two, as when a debugger has entered, nobody can tell.
    fn home(&self, namespace: MountNamespace) -> Option<&ContainerId> {
        let mut homes = self.anchors.iter().filter(|(id, (_, theirs))| *theirs == namespace && self.is_anchored(id));
        homes.next().filter(|_| homes.next().is_none()).map(|(id, _)| id)
    }

    /// A task was put in the container `target`, or in none. Returns its home if it has one.
    pub fn attached(&mut self, pid: Pid, moved: Moved, target: Option<&ContainerId>, by: Cause) -> Option<ContainerId> {
        self.tasks.remove(&pid);
        let namespace = self.namespace(pid)?;
        let home = self.home(namespace)?.clone();
        if target != Some(&home) {
            self.tasks.insert(pid, Stray { home: home.clone(), namespace, moved, mover: Some(by) });
        }
        Some(home)
    }

    /// Finds the strays that no event told of: those from before the agent started, and the children of strays.
    ///
    /// A namespace is not proof enough here, because tools such as `nsenter` enter one from outside. The process must
    /// also be the parent or a child of one that is the container's.
    pub fn search(&mut self, containers: &Containers, cgroupfs: &Cgroupfs) {
        let mut by_namespace = BTreeMap::<MountNamespace, Vec<Pid>>::new();
        for pid in procfs::processes(&self.proc_root).unwrap_or_default() {
            if let Some(namespace) = self.namespace(pid) {
                by_namespace.entry(namespace).or_default().push(pid);
            }
        }
        for (namespace, processes) in by_namespace {
            let Some(home) = self.home(namespace).cloned() else { continue };
            let members = containers.get(&home).and_then(|tracked| cgroupfs.threads(&tracked.root).ok());
            let mut family: BTreeSet<Pid> = members.into_iter().flatten().collect();
            family.extend(processes.iter().filter(|pid| self.tasks.contains_key(pid)));
            if processes.iter().all(|pid| family.contains(pid)) {
                continue;
            }
            let parents: BTreeMap<Pid, Pid> =
                processes.iter().filter_map(|&pid| Some((pid, procfs::parent(&self.proc_root, pid).ok()?))).collect();
            for (&child, &parent) in parents.iter().filter(|(_, parent)| parents.contains_key(parent)) {
                if family.contains(&child) != family.contains(&parent) {
                    let pid = if family.contains(&child) { parent } else { child };
                    family.insert(pid);
                    let mover = self.mover(&home);
                    self.tasks.insert(pid, Stray { home: home.clone(), namespace, moved: Moved::Process, mover });
                }
            }
        }
    }

    /// Forgets what has exited, and gives each thread to follow with its home's cgroup.
    pub fn threads(&mut self, containers: &mut Containers) -> BTreeMap<Pid, CgroupId> {
        let mut threads = BTreeMap::new();
        let proc_root = &self.proc_root;
        self.tasks.retain(|&pid, stray| {
            let alive = procfs::mount_namespace(proc_root, pid).is_ok_and(|namespace| namespace == stray.namespace);
            let Some(home) = containers.get(&stray.home).map(|tracked| tracked.cgroup).filter(|_| alive) else {
                containers.touch(&stray.home);
                return false;
            };
            let all = match stray.moved {
                Moved::Process => procfs::threads_of(proc_root, pid).unwrap_or_default(),
                Moved::Thread => vec![pid],
            };
            threads.extend(all.into_iter().map(|thread| (thread, home)));
            true
        });
        threads
    }
}
