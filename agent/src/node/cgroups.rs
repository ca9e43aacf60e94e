//! Follows the node's cgroups from the probes' events, with scans to catch what no event tells.

use std::collections::{BTreeMap, HashSet};

use agent_engine::cgroup_path::{self, Place};
use agent_engine::cpuset::CpuSet;
use agent_engine::ids::{CgroupId, CgroupPath, ContainerId};
use agent_engine::status::Cause;
use agent_engine::text::Text;
use agent_engine::time::Timestamp;
use agent_engine::view::{Activity, Assignments, CpusetWrite, Join, Lifecycle, Migrations, Occupant, Run};

use super::containers::Containers;
use super::strays::Strays;
use super::tree::Tree;
use crate::input::InputError;
use crate::probes::{Actor, Collected, Event, EventKind, Owner, RawRun, Who};
use crate::sources::cgroups::{Cgroupfs, Version};

pub struct Cgroups {
    pub cgroupfs: Cgroupfs,
    pub tree: Tree,
    pub containers: Containers,
    pub strays: Strays,
    /// Where the mounted root lies in the whole hierarchy, once a new cgroup has shown it.
    pub mounted_at: Option<String>,
}

/// Each parent's effective cpuset, read once for a batch of events.
type Parents = BTreeMap<CgroupPath, Option<CpuSet>>;

impl Cgroups {
    /// Walks the whole hierarchy. What is new was `created` then, or else before the agent started.
    pub fn scan(&mut self, created: Option<Timestamp>, now: Timestamp) -> Result<(), InputError> {
        let found = self.cgroupfs.walk(&"/".into())?;
        let present: HashSet<CgroupId> = found.iter().map(|(id, _)| *id).collect();
        for id in self.tree.live().filter(|id| !present.contains(id)).collect::<Vec<_>>() {
            self.removed(id, now);
        }
        for (id, path) in found {
            self.created(id, path, created, now);
        }
        Ok(())
    }

    fn created(&mut self, id: CgroupId, path: CgroupPath, created: Option<Timestamp>, now: Timestamp) {
        if let Some(cgroup) = self.tree.insert(id, path, now) {
            self.containers.add(id, &cgroup.path, &cgroup.place, created);
        }
    }

    /// The probes give a path from the hierarchy's true root. On a node that is itself a container, as in kind, only a
    /// part of the hierarchy is mounted.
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

    fn removed(&mut self, id: CgroupId, now: Timestamp) {
        if let Some(Place::Container { id, .. }) = self.tree.remove(id, now).map(|cgroup| &cgroup.place) {
            self.containers.touch(id);
        }
    }

    pub fn apply(&mut self, events: Vec<Event>, activity: &mut Activity, now: Timestamp) {
        let mut parents = Parents::new();
        let mut written = HashSet::new();
        for Event { at, kind } in events {
            match kind {
                EventKind::Created { cgroup, path } => {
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
                            self.strays.anchor(id, pid);
                        }
                    }
                }
                EventKind::Attached { cgroup, pid, moved, by } => {
                    let target = self.tree.container(cgroup);
                    let home = self.strays.attached(pid, moved, target, self.cause(by, None));
                    target.into_iter().chain(&home).for_each(|id| self.containers.touch(id));
                    activity.joins.extend(target.map(|id| Join { container: id.clone(), pid }));
                }
                EventKind::Write { cgroup, file, value, result: Ok(()), writer } => {
                    if let Some(write) =
                        self.cpuset_write(at, cgroup, &file, self.cause(writer, Some(value)), &mut parents)
                    {
                        written.insert(cgroup);
                        activity.writes.push(write);
                    }
                    // A partition takes its CPUs from every cgroup outside it.
                    if matches!(file.raw(), "cpuset.cpus.partition" | "cpuset.cpus.exclusive") {
                        self.containers.touch_all();
                    }
                }
                EventKind::Write { .. } | EventKind::Lost => {}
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

    fn cause(&self, actor: Actor, value: Option<Text>) -> Cause {
        let value = value.map(|value| if written_cpus(&value).is_some() { value } else { Text::excerpt(value.raw()) });
        Cause { pid: actor.pid, comm: actor.comm, cgroup: self.tree.path(actor.cgroup), value }
    }

    /// The write, if it can change which CPUs a container has.
    fn cpuset_write(
        &self,
        at: Timestamp,
        cgroup: CgroupId,
        file: &Text,
        writer: Cause,
        parents: &mut Parents,
    ) -> Option<CpusetWrite> {
        let target = self.tree.get(cgroup)?;
        let tracked = self.tree.container(cgroup).and_then(|id| self.containers.get(id));
        let is_container = tracked.is_some_and(|tracked| tracked.container.cgroup == target.path);
        let applied = match file.raw() {
            "cpuset.cpus" if is_container => self.applied(cgroup, writer.value.as_ref(), parents),
            "cpuset.cpus" => None,
            "cgroup.subtree_control" if !is_container && writer.value.as_ref()?.raw().contains("-cpuset") => None,
            _ => return None,
        };
        Some(CpusetWrite { at, cgroup: target.path.clone(), applied, writer })
    }

    /// What the kernel makes of a value. On cgroup v2, one that shares nothing with the parent's gives all of those.
    fn applied(&self, cgroup: CgroupId, value: Option<&Text>, parents: &mut Parents) -> Option<CpuSet> {
        let value = written_cpus(value?)?;
        let known = &self.containers.get(self.tree.container(cgroup)?)?.container;
        // If it is a partition, the CPUs that it has are missing from its parent's set.
        let (kept, path) = (&value & &known.effective, &known.cgroup);
        let parent =
            parents.entry(cgroup_path::parent(path)?).or_insert_with_key(|parent| self.cgroupfs.effective(parent).ok());
        let parent = parent.as_ref()?;
        let common = Some(&(&value & parent) | &kept).filter(|common| !common.is_empty());
        common.or_else(|| (self.cgroupfs.version() == Version::V2).then(|| parent.clone()))
    }

    /// Says whose each run and migration was.
    pub fn attribute(&self, collected: Collected, activity: &mut Activity) {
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
                mover: self.strays.mover(home),
            };
        }
        match self.tree.get(run.cgroup).map(|cgroup| &cgroup.place) {
            Some(Place::Container { id, .. }) => Occupant::Container(id.clone()),
            Some(Place::Pod(_) | Place::Helper(_)) => Occupant::Helper(self.tree.path(run.cgroup)),
            Some(Place::Host) | None => Occupant::Host(self.tree.path(run.cgroup)),
        }
    }

    /// The containers that have a promise and have not exited, each as the probes need it.
    pub fn owners(&self, assignments: &Assignments) -> BTreeMap<ContainerId, Owner> {
        let alive = self.containers.iter().filter(|(_, tracked)| tracked.container.lifecycle != Lifecycle::Exited);
        let owners = alive.filter_map(|(id, tracked)| {
            let container = &tracked.container;
            let cpus = assignments.containers.get(&container.pod)?.get(&container.subject()?.container)?.cpus.clone();
            let cgroups =
                std::iter::once(tracked.cgroup).chain(self.tree.below(&tracked.root).map(|(id, _)| id)).collect();
            Some((id.clone(), Owner { cgroups, cpus }))
        });
        owners.collect()
    }
}

/// The kernel takes spaces between ranges as well as commas, and systemd writes them.
fn written_cpus(value: &Text) -> Option<CpuSet> {
    let ranges = value.raw().split(|character: char| character == ',' || character.is_whitespace());
    ranges.filter(|range| !range.is_empty()).collect::<Vec<_>>().join(",").parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_written_list_reads_as_the_kernel_reads_it() {
        for (value, cpus) in [("0-1 4-11", Some("0-1,4-11")), ("2, 3,", Some("2-3")), ("", Some("")), ("all", None)] {
            assert_eq!(written_cpus(&value.into()).map(|cpus| cpus.to_string()).as_deref(), cpus);
        }
    }
}
