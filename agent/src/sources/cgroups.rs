//! Reads cgroups, v1 and v2. On v1, paths and IDs are those of the cpuset hierarchy.
//!
//! A cgroup can go at any moment; errors for one that went answer to [`InputError::is_gone`].

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use agent_engine::cgroup_path::{self, CgroupKind};
use agent_engine::cpuset::CpuSet;
use agent_engine::ids::{CgroupId, CgroupPath, Pid};
use agent_engine::quantity::Quantity;
use agent_engine::time::Duration;
use agent_engine::view::Quota;

use super::{list, optional, read_value};
use cli_common::input::{self, InputError, SizeLimit};

/// Room for every possible thread ID.
const THREADS_LIMIT: SizeLimit = SizeLimit::mib(32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum CgroupVersion {
    V1,
    V2,
}

#[derive(Clone, Debug)]
pub(crate) struct Cgroupfs {
    version: CgroupVersion,
    cpuset_root: PathBuf,
    cpu_root: PathBuf,
}

/// What a cgroup has lost to memory reclaim in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemoryStalls {
    /// By PSI: the time for which some task was stalled.
    Time(Duration),
    /// Where PSI is off: how often the cgroup met a limit.
    LimitHits(u64),
}

pub(crate) struct Walk {
    pub found: Vec<(CgroupId, CgroupPath)>,
    /// Cgroups that are there, and whose children are not known.
    pub unlisted: Vec<(CgroupPath, InputError)>,
}

impl Cgroupfs {
    /// Finds the cpuset hierarchy under `root`, in cgroup v1 or v2.
    pub(crate) fn open(root: &Path) -> Result<Self, InputError> {
        if root.join("cgroup.controllers").exists() {
            return Ok(Self { version: CgroupVersion::V2, cpuset_root: root.into(), cpu_root: root.into() });
        }
        if root.join("cpuset/cpuset.cpus").exists() {
            let cpu = if root.join("cpu").exists() { "cpu" } else { "cpu,cpuacct" };
            return Ok(Self { version: CgroupVersion::V1, cpuset_root: root.join("cpuset"), cpu_root: root.join(cpu) });
        }
        let advice = "neither cgroup v2 nor a v1 cpuset hierarchy is here; mount the host's /sys/fs/cgroup and set \
                      --cgroup-root to it";
        Err(InputError::invalid(root, advice))
    }

    pub(crate) fn version(&self) -> CgroupVersion {
        self.version
    }

    /// Whether this is the kernel's own hierarchy, and not a copy in ordinary files.
    pub(crate) fn is_mounted(&self) -> bool {
        const MAGIC_NUMBERS: [rustix::fs::FsWord; 2] = [0x0027_e0eb, 0x6367_7270];
        rustix::fs::statfs(&self.cpuset_root).is_ok_and(|found| MAGIC_NUMBERS.contains(&found.f_type))
    }

    /// Whether the cgroup is a cpuset partition, valid or not.
    pub(crate) fn is_partition(&self, path: &CgroupPath) -> Result<bool, InputError> {
        let kind: Option<String> = optional(read_value(&self.dir(path).join("cpuset.cpus.partition")))?;
        Ok(kind.is_some_and(|kind| kind != "member"))
    }

    /// The cgroup's directory in the cpuset hierarchy.
    pub(crate) fn dir(&self, path: &CgroupPath) -> PathBuf {
        self.cpuset_root.join(path.raw().trim_start_matches('/'))
    }

    /// The cgroup's directory for another controller than cpuset.
    pub(crate) fn dir_of(&self, controller: &str, path: &CgroupPath) -> PathBuf {
        match self.version {
            CgroupVersion::V1 => self.cpuset_root.with_file_name(controller).join(path.raw().trim_start_matches('/')),
            CgroupVersion::V2 => self.dir(path),
        }
    }

    /// The cgroup's ID, which is its directory's inode number.
    pub(crate) fn id(&self, path: &CgroupPath) -> Result<CgroupId, InputError> {
        let dir = self.dir(path);
        fs::metadata(&dir).map(|found| CgroupId(found.ino())).map_err(|error| InputError::io(&dir, error))
    }

    /// Lists `from` and every cgroup below it, parents first. A container's cgroup that cannot be listed, such as one
    /// nested too deep, is no error unless it is `from`; those below it are left out.
    pub(crate) fn walk(&self, from: &CgroupPath) -> Result<Vec<(CgroupId, CgroupPath)>, InputError> {
        let Walk { found, unlisted } = self.walk_all(from)?;
        let is_fatal =
            |path: &CgroupPath| path == from || !matches!(cgroup_path::classify(path), CgroupKind::Container { .. });
        unlisted.into_iter().find(|(path, _)| is_fatal(path)).map_or(Ok(found), |(_, error)| Err(error))
    }

    /// Lists the cgroups as [`Self::walk`] does, and goes on past any that cannot be listed.
    pub(crate) fn walk_all(&self, from: &CgroupPath) -> Result<Walk, InputError> {
        let mut walk = Walk { found: vec![(self.id(from)?, from.clone())], unlisted: Vec::new() };
        let mut pending = vec![(self.dir(from), from.clone())];
        while let Some((dir, path)) = pending.pop() {
            match children_in(&dir, &path) {
                Ok(children) => {
                    for (id, child, dir) in children {
                        walk.found.push((id, child.clone()));
                        pending.push((dir, child));
                    }
                }
                Err(error) if error.is_gone() && path != *from => {}
                Err(error) => walk.unlisted.push((path, error)),
            }
        }
        Ok(walk)
    }

    /// The child cgroups of `parent`, by ID.
    pub(crate) fn children(&self, parent: &CgroupPath) -> Result<HashMap<CgroupId, CgroupPath>, InputError> {
        Ok(children_in(&self.dir(parent), parent)?.into_iter().map(|(id, path, _)| (id, path)).collect())
    }

    /// Whether the cgroup has tasks that are outside the reader's PID namespace.
    pub(crate) fn hides_tasks(&self, path: &CgroupPath) -> Result<bool, InputError> {
        let text = input::read_text(&self.dir(path).join(self.by_version("tasks", "cgroup.threads")), THREADS_LIMIT)?;
        Ok(text.lines().any(|line| line == "0"))
    }

    /// The cgroup's `cpuset.cpus`; empty where the controller is off.
    pub(crate) fn configured(&self, path: &CgroupPath) -> Result<CpuSet, InputError> {
        Ok(self.cpuset(path, "cpuset.cpus")?.unwrap_or_default())
    }

    /// The cgroup's effective cpuset. Where the controller is off, that is the nearest ancestor's.
    pub(crate) fn effective(&self, path: &CgroupPath) -> Result<CpuSet, InputError> {
        let file = self.by_version("cpuset.effective_cpus", "cpuset.cpus.effective");
        for cgroup in std::iter::successors(Some(path.clone()), cgroup_path::parent) {
            if let Some(cpus) = self.cpuset(&cgroup, file)? {
                return Ok(cpus);
            }
        }
        Err(InputError::invalid(&self.cpuset_root, "the cpuset controller is not available"))
    }

    /// Whether a task is in the cgroup or below it.
    pub(crate) fn populated(&self, path: &CgroupPath) -> Result<bool, InputError> {
        match self.version {
            CgroupVersion::V1 => Ok(!self.own_threads(path)?.is_empty() || !self.threads(path)?.is_empty()),
            CgroupVersion::V2 => {
                let events: String = read_value(&self.dir(path).join("cgroup.events"))?;
                Ok(counter(&events, "populated") == Some(1))
            }
        }
    }

    /// The threads in the cgroup and below it.
    pub(crate) fn threads(&self, path: &CgroupPath) -> Result<Vec<Pid>, InputError> {
        let mut threads = Vec::new();
        for (_, cgroup) in self.walk(path)? {
            threads.extend(optional(self.own_threads(&cgroup))?.unwrap_or_default());
        }
        Ok(threads)
    }

    /// The threads in the cgroup itself.
    pub(crate) fn own_threads(&self, path: &CgroupPath) -> Result<Vec<Pid>, InputError> {
        let text = input::read_text(&self.dir(path).join(self.by_version("tasks", "cgroup.threads")), THREADS_LIMIT)?;
        // Threads outside the reader's PID namespace are listed as 0.
        Ok(text.lines().filter_map(|line| line.parse().ok()).filter(|&id| id != 0).map(Pid).collect())
    }

    /// The tighter of a container's CFS quota and its pod's; of equal ones, the one that throttled more.
    pub(crate) fn quota(&self, container: &CgroupPath) -> Result<Option<Quota>, InputError> {
        let pod =
            cgroup_path::parent(container).filter(|above| matches!(cgroup_path::classify(above), CgroupKind::Pod(_)));
        let mut quotas = Vec::new();
        for cgroup in std::iter::once(container).chain(&pod) {
            quotas.extend(optional(self.own_quota(cgroup))?.flatten());
        }
        Ok(quotas.into_iter().min_by_key(|quota| (quota.cpus, std::cmp::Reverse(quota.throttled))))
    }

    /// Reads how long the cgroup has stalled on memory, or how often. `None` if it is gone, or has neither PSI nor the
    /// memory controller.
    pub(crate) fn memory_stalls(&self, path: &CgroupPath) -> Result<Option<MemoryStalls>, InputError> {
        let dir = self.dir_of("memory", path);
        if self.version == CgroupVersion::V1 {
            return Ok(optional(read_value(&dir.join("memory.failcnt")))?.map(MemoryStalls::LimitHits));
        }
        // With PSI off the file is missing, or before Linux 6.1 unreadable.
        let pressure: Option<String> = match optional(read_value(&dir.join("memory.pressure"))) {
            Err(_) if !Path::new("/proc/pressure").exists() => None,
            read => read?,
        };
        let total = pressure
            .and_then(|text| text.split_ascii_whitespace().find_map(|word| word.strip_prefix("total=")?.parse().ok()));
        if let Some(micros) = total {
            return Ok(Some(MemoryStalls::Time(Duration::from_micros(micros))));
        }
        let events: Option<String> = optional(read_value(&dir.join("memory.events")))?;
        Ok(events.map(|events| {
            MemoryStalls::LimitHits(["high", "max"].iter().filter_map(|name| counter(&events, name)).sum())
        }))
    }

    /// The CFS quota of the cgroup itself.
    pub(crate) fn own_quota(&self, path: &CgroupPath) -> Result<Option<Quota>, InputError> {
        let dir = self.cpu_root.join(path.raw().trim_start_matches('/'));
        let limit: String = read_value(&dir.join(self.by_version("cpu.cfs_quota_us", "cpu.max")))?;
        let mut numbers = limit.split(' ').map(str::parse::<u64>);
        // No quota reads as `max` or `-1`.
        let Some(Ok(quota)) = numbers.next() else { return Ok(None) };
        let period = match numbers.next() {
            Some(Ok(period)) => period,
            _ => read_value(&dir.join("cpu.cfs_period_us"))?,
        };
        let stat: String = read_value(&dir.join("cpu.stat"))?;
        let throttled = match self.version {
            CgroupVersion::V1 => counter(&stat, "throttled_time").map(Duration::from_nanos),
            CgroupVersion::V2 => counter(&stat, "throttled_usec").map(Duration::from_micros),
        };
        let cpus = Quantity::from_milli(quota.saturating_mul(1000) / period.max(1));
        Ok(Some(Quota { cgroup: path.clone(), cpus, throttled: throttled.unwrap_or_default() }))
    }

    /// Reads a CPU list from one of the cgroup's files; `None` if the cgroup is there and the file is not.
    fn cpuset(&self, path: &CgroupPath, file: &str) -> Result<Option<CpuSet>, InputError> {
        let dir = self.dir(path);
        match read_value(&dir.join(file)) {
            // The kernel removes a cgroup's files before its directory, so a core file tells the two cases apart.
            Err(error) if error.is_gone() && dir.join("cgroup.procs").exists() => Ok(None),
            result => result.map(Some),
        }
    }

    /// Picks a file's name for this node's cgroup version.
    fn by_version(&self, v1: &'static str, v2: &'static str) -> &'static str {
        if self.version == CgroupVersion::V1 { v1 } else { v2 }
    }
}

/// Lists the child cgroups in `dir`, each with its ID and its directory, since a name need not be UTF-8.
fn children_in(dir: &Path, parent: &CgroupPath) -> Result<Vec<(CgroupId, CgroupPath, PathBuf)>, InputError> {
    let mut children = Vec::new();
    for entry in list(dir)? {
        if entry.file_type().map_err(|error| InputError::io(dir, error))?.is_dir() {
            let path = format!("{}/{}", parent.raw().trim_end_matches('/'), entry.file_name().to_string_lossy());
            children.push((CgroupId(entry.ino()), path.into(), entry.path()));
        }
    }
    Ok(children)
}

/// Reads one counter from a cgroup file with lines of `name value`.
fn counter(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::test_tree::Tree;

    #[test]
    fn v2_falls_back_to_the_ancestor_where_the_controller_is_off() {
        let tree = Tree::with(&[
            ("cgroup.controllers", "cpuset cpu"),
            ("kubepods/podu/cpuset.cpus.effective", "2-3\n"),
            ("kubepods/podu/cpu.max", "150000 100000\n"),
            ("kubepods/podu/cpu.stat", "nr_throttled 4\nthrottled_usec 2500\n"),
            ("kubepods/podu/c/cgroup.procs", ""),
            ("kubepods/podu/c/cgroup.events", "populated 1\nfrozen 0\n"),
            ("kubepods/podu/c/cpu.max", "max 100000\n"),
            ("kubepods/podu/c/child/cgroup.threads", "7\n0\n8\n"),
        ]);
        let (cgroups, container) = (Cgroupfs::open(tree.root()).unwrap(), "/kubepods/podu/c".into());
        assert_eq!(cgroups.effective(&container).unwrap().to_string(), "2-3");
        assert!(cgroups.configured(&container).unwrap().is_empty() && cgroups.populated(&container).unwrap());
        assert_eq!(cgroups.threads(&container).unwrap(), [Pid(7), Pid(8)]);
        let quota = cgroups.quota(&container).unwrap().unwrap();
        assert_eq!(
            (quota.cgroup.raw(), quota.cpus.milli(), quota.throttled.as_micros()),
            ("/kubepods/podu", 1500, 2500)
        );
        assert!(cgroups.effective(&"/kubepods/podu/gone".into()).unwrap_err().is_gone());

        let walked = cgroups.walk(&"/".into()).unwrap();
        assert_eq!(walked.len(), 5);
        assert!(walked.iter().all(|(id, path)| cgroups.id(path).unwrap() == *id));
    }

    #[test]
    fn v1_reads_the_cpuset_and_cpu_hierarchies() {
        let tree = Tree::with(&[
            ("cpuset/cpuset.cpus", "0-7"),
            ("cpuset/c/cpuset.effective_cpus", "4-5\n"),
            ("cpuset/c/tasks", ""),
            ("cpu,cpuacct/c/cpu.cfs_quota_us", "100000\n"),
            ("cpu,cpuacct/c/cpu.cfs_period_us", "50000\n"),
            ("cpu,cpuacct/c/cpu.stat", "throttled_time 3000\n"),
        ]);
        let (cgroups, container) = (Cgroupfs::open(tree.root()).unwrap(), "/c".into());
        assert_eq!(cgroups.effective(&container).unwrap().to_string(), "4-5");
        assert_eq!(cgroups.quota(&container).unwrap().unwrap().cpus, Quantity::from_whole(2));
        assert!(!cgroups.populated(&container).unwrap());
        tree.write("cpuset/c/child/tasks", "9\n");
        assert!(cgroups.populated(&container).unwrap());
    }

    #[test]
    fn a_missing_mount_names_the_flag() {
        assert!(Cgroupfs::open(Tree::with(&[]).root()).unwrap_err().to_string().contains("--cgroup-root"));
    }
}
