//! Finds the running kubelet and reads its configuration.

mod config;
mod document;
mod embedded;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use agent_engine::cgroup_path::{CgroupKind, classify};
use agent_engine::ids::Pid;
use agent_engine::kubelet::settings::Flags;

pub(crate) use self::config::read_config;
use super::files::Files;
use super::procfs::{START_TIME_FIELD, processes, read_task_file, stat_field, status_field, task_dir};
use cli_common::input::InputError;

/// OpenShift's kubelet looks for this file when it starts, and never reads it.
const WORKLOAD_PINNING_FILE: &str = "/etc/kubernetes/openshift-workload-pinning";

/// The process that kubelet runs in. Values from before and after a restart compare unequal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Kubelet {
    pub pid: Pid,
    /// In clock ticks since boot, which tells apart processes that had the same ID.
    started: u64,
    program: Program,
    dir: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Program {
    /// Kubelet's own binary, as kubeadm, k0s, RKE2 and the managed services run it.
    Kubelet,
    K3s,
    /// MicroK8s.
    Kubelite,
}

/// Finds the running kubelet. Reads every process's name, so repeat it only once [`Kubelet::is_running`] is false.
pub(crate) fn find(proc_root: &Path) -> Option<Kubelet> {
    search(proc_root).ok().flatten()
}

/// Finds the running kubelet as [`find`] does, but returns an error if the processes cannot be listed.
pub(crate) fn search(proc_root: &Path) -> Result<Option<Kubelet>, InputError> {
    let candidates = processes(proc_root)?.into_iter().filter_map(|pid| examine(proc_root, pid));
    // The oldest, since someone may be running `kubelet --version`.
    Ok(candidates.min_by_key(|kubelet| kubelet.started))
}

/// Returns process `pid` if it is a real kubelet, or a distribution's binary that embeds one.
fn examine(proc_root: &Path, pid: Pid) -> Option<Kubelet> {
    let dir = task_dir(proc_root, pid);
    let program = match read_task_file(&dir.join("comm")).ok()?.trim_end() {
        "kubelet" => Program::Kubelet,
        "k3s-server" | "k3s-agent" => Program::K3s,
        "kubelite" => Program::Kubelite,
        _ => return None,
    };
    // Any process can take the name. The real kubelet runs as root, in the node's PID namespace and in no pod.
    let status = read_task_file(&dir.join("status")).ok()?;
    let is_root = status_field(&status, "Uid")?.split('\t').all(|uid| uid == "0");
    let is_nested = status_field(&status, "NSpid").is_some_and(|ids| ids.contains('\t'));
    let has_exited = status_field(&status, "State").is_some_and(|state| state.starts_with('Z'));
    let cgroups = read_task_file(&dir.join("cgroup")).ok()?;
    let mut paths = cgroups.lines().filter_map(|line| line.splitn(3, ':').nth(2));
    if !is_root || is_nested || has_exited || paths.any(|path| classify(&path.into()) != CgroupKind::Host) {
        return None;
    }
    Some(Kubelet { pid, started: stat_field(&dir, START_TIME_FIELD).ok()?, program, dir })
}

impl Kubelet {
    /// Whether this same process still runs. Costs one small read.
    pub(crate) fn is_running(&self) -> bool {
        stat_field(&self.dir, START_TIME_FIELD).is_ok_and(|started: u64| started == self.started)
    }

    /// Kubelet's `--root-dir`, as a path on the host, if it was given one.
    pub(crate) fn root_dir(&self) -> Option<PathBuf> {
        self.flags().ok()?.value("root-dir").map(PathBuf::from)
    }

    /// Whether OpenShift's workload partitioning is on.
    pub(crate) fn partitions_workloads(&self) -> Result<bool, InputError> {
        self.files().exists(Path::new(WORKLOAD_PINNING_FILE))
    }

    /// The filesystem as kubelet sees it.
    fn files(&self) -> Files<'_> {
        Files::of(&self.dir)
    }

    /// Kubelet's flags, from its command line or its distribution's files.
    fn flags(&self) -> Result<Flags, InputError> {
        let path = self.dir.join("cmdline");
        let line = read_task_file(&path)?;
        if line.is_empty() {
            return Err(InputError::invalid(&path, "kubelet is starting or exiting"));
        }
        let own = Flags(line.split_terminator('\0').skip(1).map(String::from).collect());
        match self.program {
            Program::Kubelet => Ok(own),
            Program::K3s => embedded::k3s_flags(&own, self.files()),
            Program::Kubelite => embedded::kubelite_flags(&own, self.files()),
        }
    }
}
