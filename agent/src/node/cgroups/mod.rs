//! Follows the node's cgroups from the probes' events, with scans to catch changes that raise no event.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};

use agent_engine::cgroup_path::{self, CgroupKind};
use agent_engine::cpuset::CpuSet;
use agent_engine::ids::{CgroupId, CgroupPath, ContainerId, PodUid};
use agent_engine::status::Cause;
use agent_engine::text::Text;
use agent_engine::time::Timestamp;
use agent_engine::view::{Activity, Assignments, CpusetWrite, Join, Lifecycle, Migrations, Occupant, Run};

use self::containers::Containers;
use self::index::CgroupIndex;
use self::moved_tasks::MovedTasks;
use crate::probes::{Actor, Collected, Event, EventKind, NoticedWrite, OwnedCpus, RawRun, Who};
use crate::sources::cgroups::{CgroupVersion, Cgroupfs, Walk};
use crate::sources::optional;
use cli_common::input::InputError;

pub(super) struct Cgroups {
    /// Whether any cgroup's `cpu.max` was written since this was last cleared.
    pub quota_was_written: bool,
    pub cgroupfs: Cgroupfs,
    pub tree: CgroupIndex,
    pub containers: Containers,
    pub moved_tasks: MovedTasks,
    /// Where the mounted root lies in the whole hierarchy, once a new cgroup has shown it.
    mounted_at: Option<String>,
    /// Containers with a cgroup that the last walk could not list.
    unlisted: BTreeMap<ContainerId, Text>,
}

/// Each parent's effective cpuset, read once for a batch of events.
type Parents = BTreeMap<CgroupPath, Option<CpuSet>>;
/// Each parent's children, listed once for a batch of events.
type Families = HashMap<CgroupId, HashMap<CgroupId, CgroupPath>>;

/// A successful write, seen by the probes or by fanotify.
struct SeenWrite {
    at: Timestamp,
    cgroup: CgroupId,
    file: Text,
    writer: Cause,
    /// What the file held afterwards, where the value written is not known.
    read_back: Option<Text>,
}

impl Cgroups {
    pub(super) fn new(cgroupfs: Cgroupfs, moved_tasks: MovedTasks) -> Self {
        Self {
            quota_was_written: false,
            cgroupfs,
            tree: CgroupIndex::default(),
            containers: Containers::default(),
            moved_tasks,
            mounted_at: None,
            unlisted: BTreeMap::default(),
        }
    }

    /// Walks the whole cgroup hierarchy, to find cgroups that no event reported. New ones are dated `created`, or else
    /// before the agent started.
    pub(super) fn scan(&mut self, created: Option<Timestamp>, now: Timestamp) -> Result<(), InputError> {
        let Walk { found, unlisted } = self.cgroupfs.walk_all(&"/".into())?;
        let mut present: HashSet<CgroupId> = found.iter().map(|(id, _)| *id).collect();
        // What could not be looked for has not gone.
        present.extend(unlisted.iter().flat_map(|(path, _)| self.tree.below(path)).map(|(id, _)| id));
        for id in self.tree.live().filter(|id| !present.contains(id)).collect::<Vec<_>>() {
            self.removed(id, now);
        }
        for (id, path) in found {
            self.created(id, path, created, now);
        }
        self.unlisted.clear();
        let mut result = Ok(());
        for (path, error) in unlisted {
            // A workload that nests its cgroups too deep must not blind the agent to the others.
            if let CgroupKind::Container { id, .. } = cgroup_path::classify(&path) {
                self.unlisted.insert(id, Text::message(format!("a cgroup below its own cannot be listed: {error}")));
            } else {
                result = Err(error);
            }
        }
        result
    }

    /// Reads `cpuset.cpus` of each `QoS` slice that still exists.
    pub(super) fn qos_slices(&self) -> Result<BTreeMap<CgroupPath, CpuSet>, InputError> {
        let read = |slice: &CgroupPath| {
            Some(optional(self.cgroupfs.configured(slice)).transpose()?.map(|cpus| (slice.clone(), cpus)))
        };
        self.tree.qos_slices.iter().filter_map(read).collect()
    }

    /// A pod's cgroup in a layout that is not known, if there is one.
    pub(super) fn unknown_pod(&self) -> Option<CgroupPath> {
        self.tree.unknown_pods.first().cloned()
    }

    /// The pods in which a task could go unseen, and why.
    pub(super) fn unverifiable(&self) -> impl Iterator<Item = (PodUid, Text)> {
        let reasons = self.unlisted.iter().chain(self.moved_tasks.unreadable());
        reasons.filter_map(|(id, why)| Some((self.containers.get(id)?.container.pod.clone(), why.clone())))
    }

    /// Finds the path of a new cgroup whose event had none, by listing its parent. One that has gone already gets a
    /// made-up path below the parent, so that its time is still attributed. `None` if the parent is not known.
    fn find_child(
        &self,
        parent: CgroupId,
        id: CgroupId,
        families: &mut Families,
    ) -> Result<Option<CgroupPath>, InputError> {
        let Some(above) = self.tree.get(parent).map(|cgroup| &cgroup.path) else { return Ok(None) };
        let children = match families.entry(parent) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(optional(self.cgroupfs.children(above))?.unwrap_or_default()),
        };
        let gone = || format!("{}/(gone {})", above.raw().trim_end_matches('/'), id.0).into();
        Ok(Some(children.remove(&id).unwrap_or_else(gone)))
    }

    /// Indexes a new cgroup, and tracks it if it is a container's.
    fn created(&mut self, id: CgroupId, path: CgroupPath, created: Option<Timestamp>, now: Timestamp) {
        if let Some(cgroup) = self.tree.insert(id, path, now) {
            self.containers.add(id, &cgroup.path, &cgroup.kind, created);
        }
    }

    /// Makes a path from the probes, which starts at the hierarchy's true root, relative to the mount. They differ on a
    /// node that is itself a container, as in kind.
    fn as_mounted(&mut self, id: CgroupId, path: &CgroupPath) -> CgroupPath {
        let whole = path.raw();
        if self.mounted_at.is_none() {
            let mut splits = whole.match_indices('/').map(|(start, _)| whole.split_at(start));
            let found = splits.find(|&(_, inside)| self.cgroupfs.id(&inside.into()).is_ok_and(|found| found == id));
            self.mounted_at = found.map(|(outside, _)| outside.to_owned());
        }
        let inside = self.mounted_at.as_ref().and_then(|outside| whole.strip_prefix(outside));
        inside.filter(|inside| inside.starts_with('/')).unwrap_or(whole).into()
    }

    /// Marks a cgroup as removed, and has its container read again.
    fn removed(&mut self, id: CgroupId, now: Timestamp) {
        if let Some(CgroupKind::Container { id, .. }) = self.tree.remove(id, now).map(|cgroup| &cgroup.kind) {
            self.containers.touch(id);
        }
    }

    /// Applies the probes' events and fanotify's writes. After an error, a new cgroup is missing until the next walk.
    pub(super) fn apply(
        &mut self,
        events: Vec<Event>,
        noticed: Vec<NoticedWrite>,
        activity: &mut Activity,
        now: Timestamp,
    ) -> Result<(), InputError> {
        let (mut families, mut writes, mut result) = (Families::new(), Vec::new(), Ok(()));
        for Event { at, kind } in events {
            match kind {
                EventKind::Created { cgroup, parent, path } if path.raw().is_empty() => {
                    match self.find_child(parent, cgroup, &mut families) {
                        Ok(Some(path)) => self.created(cgroup, path, Some(at), now),
                        Ok(None) => {}
                        Err(error) => result = Err(error),
                    }
                }
                EventKind::Created { cgroup, path, .. } => {
                    let path = self.as_mounted(cgroup, &path);
                    self.created(cgroup, path, Some(at), now);
                }
                EventKind::Removed { cgroup } => self.removed(cgroup, now),
                EventKind::Exec { cgroup, pid } => {
                    if let Some(id) = self.tree.container(cgroup) {
                        self.containers.executed(id, at);
                        if self
                            .containers
                            .get(id)
                            .is_some_and(|tracked| tracked.container.lifecycle == Lifecycle::Starting)
                        {
                            self.moved_tasks.anchor(id, pid);
                        }
                    }
                }
                EventKind::Attached { cgroup, pid, scheduler_pid, moved, by } => {
                    let target = self.tree.container(cgroup);
                    let home = self.moved_tasks.attached(pid, moved, target, self.cause(by, None, at));
                    target.into_iter().chain(&home).for_each(|id| self.containers.touch(id));
                    activity.joins.extend(target.map(|id| Join { container: id.clone(), pid: scheduler_pid }));
                }
                EventKind::Write { cgroup, file, value, result: Ok(()), writer } => {
                    writes.push(SeenWrite {
                        at,
                        cgroup,
                        file,
                        writer: self.cause(writer, Some(value), at),
                        read_back: None,
                    });
                }
                EventKind::Write { .. } | EventKind::Lost => {}
            }
        }
        writes.extend(noticed.into_iter().map(|NoticedWrite { at, cgroup, file, writer, read_back }| SeenWrite {
            at,
            cgroup,
            file,
            writer: self.cause(writer, None, at),
            read_back,
        }));
        self.apply_writes(writes, activity);
        result
    }

    /// Adds cpuset writes to `activity`, and marks the containers that they affect to be read again.
    fn apply_writes(&mut self, writes: Vec<SeenWrite>, activity: &mut Activity) {
        let (mut parents, mut written) = (Parents::new(), HashSet::new());
        for write in writes {
            // A partition takes its CPUs from every cgroup outside it.
            if matches!(write.file.raw(), "cpuset.cpus.partition" | "cpuset.cpus.exclusive") {
                self.containers.touch_all();
            }
            self.quota_was_written |= write.file.raw() == "cpu.max";
            let cgroup = write.cgroup;
            if let Some(write) = self.cpuset_write(write, &mut parents) {
                written.insert(cgroup);
                activity.writes.push(write);
            }
        }
        for cgroup in written {
            let path = self.tree.path(cgroup);
            let below = self.tree.below(&path).map(|(id, _)| id);
            for id in below.chain([cgroup]).filter_map(|id| self.tree.container(id)) {
                self.containers.touch(id);
            }
        }
    }

    /// Describes the process behind a cgroup event as the cause of a finding.
    fn cause(&self, actor: Actor, value: Option<Text>, at: Timestamp) -> Cause {
        let value = value.map(|value| if written_cpus(&value).is_some() { value } else { Text::excerpt(value.raw()) });
        Cause { pid: actor.pid, comm: actor.comm, cgroup: self.tree.path(actor.cgroup), value, at: Some(at) }
    }

    /// Converts a cgroup write for the view, if it can change which CPUs a container has.
    fn cpuset_write(&self, write: SeenWrite, parents: &mut Parents) -> Option<CpusetWrite> {
        let SeenWrite { at, cgroup, file, writer, read_back } = write;
        let turns_cpusets_off = match (&writer.value, &read_back) {
            (Some(value), _) => value.raw().contains("-cpuset"),
            (None, controllers) => controllers.as_ref().is_some_and(|enabled| !enabled.raw().contains("cpuset")),
        };
        let target = self.tree.get(cgroup)?;
        let tracked = self.tree.container(cgroup).and_then(|id| self.containers.get(id));
        let is_container = tracked.is_some_and(|tracked| tracked.container.cgroup == target.path);
        let applied = match file.raw() {
            "cpuset.cpus" if is_container => {
                self.applied(cgroup, writer.value.as_ref().or(read_back.as_ref()), parents)
            }
            "cpuset.cpus" => None,
            "cgroup.subtree_control" if !is_container && turns_cpusets_off => None,
            _ => return None,
        };
        Some(CpusetWrite { at, cgroup: target.path.clone(), applied, writer })
    }

    /// The effective cpuset that writing `value` gives. On cgroup v2, a value disjoint from the parent's CPUs gives
    /// those.
    fn applied(&self, cgroup: CgroupId, value: Option<&Text>, parents: &mut Parents) -> Option<CpuSet> {
        let value = written_cpus(value?)?;
        let known = &self.containers.get(self.tree.container(cgroup)?)?.container;
        // If it is a partition, the CPUs that it has are missing from its parent's set.
        let (kept, path) = (&value & &known.effective, &known.cgroup);
        let parent =
            parents.entry(cgroup_path::parent(path)?).or_insert_with_key(|parent| self.cgroupfs.effective(parent).ok());
        let parent = parent.as_ref()?;
        let common = Some(&(&value & parent) | &kept).filter(|common| !common.is_empty());
        common.or_else(|| (self.cgroupfs.version() == CgroupVersion::V2).then(|| parent.clone()))
    }

    /// Attributes each run and migration to a container, the host or the kernel, and puts them in `activity`.
    pub(super) fn attribute(&self, collected: Collected, activity: &mut Activity) {
        let run = |raw: RawRun| Run {
            occupant: self.occupant(&raw),
            cpu: raw.cpu,
            pid: raw.pid,
            comm: raw.comm,
            tally: raw.tally,
        };
        activity.runs = collected.runs.into_iter().map(run).collect();
        activity.migrations = (collected.migrations.into_iter())
            .filter_map(|(cgroup, scope, count)| {
                Some(Migrations { container: self.tree.container(cgroup)?.clone(), scope, count })
            })
            .collect();
        activity.gap = activity.gap.take().or(collected.gap);
    }

    /// Whose task had the CPU in a misplaced run: a container's, the host's or the kernel's.
    fn occupant(&self, run: &RawRun) -> Occupant {
        let home = match run.who {
            Who::KernelThread => return Occupant::KernelThread,
            // Not from the tree: systemd removes a scope whose last task was moved out, and the container lives on.
            Who::Stray { home } => self.containers.iter().find(|(_, tracked)| tracked.cgroup == home).map(|(id, _)| id),
            Who::User => None,
        };
        if let Some(home) = home.filter(|&home| self.tree.container(run.cgroup) != Some(home)) {
            return Occupant::Stray {
                home: home.clone(),
                now_in: self.tree.path(run.cgroup),
                mover: self.moved_tasks.mover(home),
            };
        }
        match self.tree.get(run.cgroup).map(|cgroup| &cgroup.kind) {
            Some(CgroupKind::Container { id, .. }) => Occupant::Container(id.clone()),
            Some(CgroupKind::Pod(_) | CgroupKind::Helper(_)) => Occupant::Helper(self.tree.path(run.cgroup)),
            Some(CgroupKind::Host) | None => Occupant::Host(self.tree.path(run.cgroup)),
        }
    }

    /// The containers that have a promise and have not exited, each as the probes need it.
    pub(super) fn owners(&self, assignments: &Assignments) -> BTreeMap<ContainerId, OwnedCpus> {
        let alive = self.containers.iter().filter(|(_, tracked)| tracked.container.lifecycle != Lifecycle::Exited);
        let owners = alive.filter_map(|(id, tracked)| {
            let container = &tracked.container;
            let cpus = assignments.containers.get(&container.pod)?.get(&container.subject()?.container)?.cpus.clone();
            let cgroups = std::iter::once(&tracked.cgroup).chain(&tracked.below).copied().collect();
            Some((id.clone(), OwnedCpus { cgroups, cpus }))
        });
        owners.collect()
    }
}

/// Parses a written CPU list. The kernel takes spaces between ranges as well as commas, and systemd writes them.
fn written_cpus(value: &Text) -> Option<CpuSet> {
    let ranges = value.raw().split(|character: char| character == ',' || character.is_whitespace());
    ranges.filter(|range| !range.is_empty()).collect::<Vec<_>>().join(",").parse().ok()
}

pub(super) mod containers;
pub(super) mod cpuset_watch;
pub(super) mod index;
pub(super) mod moved_tasks;
#[cfg(test)]
mod tests;
