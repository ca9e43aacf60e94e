//! Undoes `manage` and the shield on this node, and nothing that anyone else did.

mod cpusets;
mod runtime;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use agent_engine::cpuset::CpuSet;
use agent_engine::enforce::{Annotations, Stored};
use agent_engine::judge::Selector;
use agent_engine::kubelet::config::CpuPolicy;
use agent_engine::pod::{CPUS_ASSIGNED_CONDITION, Pod};
use agent_engine::text::Text;
use cli_common::input::InputError;
use serde::Serialize;

use self::cpusets::CpusetRelease;
use self::runtime::Runtime;
use super::flags::SystemdSocket;
use super::kubelet_settings::kubelet_settings;
use super::publish::{self, PodPatch};
use super::writer::Writer;
use super::{resource_topology, shield};
use crate::config::NodeFlags;
use crate::nri::{self, cpu_files};
use crate::sources::cgroups::Cgroupfs;
use crate::sources::{api, kubelet, pods, topology};
use crate::store_file::StoreFile;

/// The runtime makes this socket if it has NRI.
const NRI_SOCKET: &str = "1/root/run/nri/nri.sock";

const NO_CREDENTIALS: &str = "there are no credentials for the API server; give --kubeconfig";

#[derive(clap::Args, Clone, Debug, Default)]
pub struct ReleaseFlags {
    /// For a lost store: widen every container that has a cpuset, whoever set it
    #[arg(long)]
    pub all: bool,
    /// Pods to leave alone, as NAMESPACE or NAMESPACE/label=value,...; the store knows those that manage left alone
    #[arg(long, env = "PINWARDEN_EXEMPT", value_name = "SELECTOR", value_delimiter = ';')]
    pub exempt: Vec<Selector>,
    /// The container runtime's CRI socket, to correct its record of cpusets [default: containerd's or CRI-O's usual one]
    #[arg(long, env = "PINWARDEN_RUNTIME_SOCKET", value_name = "FILE")]
    pub runtime_socket: Option<PathBuf>,
}

#[derive(Debug, Default, Serialize)]
pub struct Released {
    /// The cpuset given to each released container; `None` under policy `static`, where kubelet owns the cpusets.
    pub cpus: Option<CpuSet>,
    pub containers: usize,
    /// The containers that keep a cpuset which is not from `manage`.
    pub left_alone: usize,
    /// The pods that lost their annotations.
    pub pods: usize,
    pub store: StoreAfterRelease,
    /// How many settings narrowed by the shield were restored.
    pub unshielded: usize,
    /// What is left to undo. Running the command again is safe.
    pub failures: Vec<Text>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum StoreAfterRelease {
    /// There was no store.
    #[default]
    Absent,
    Removed,
    /// The store is kept for the next attempt.
    Kept,
}

/// The node's pods, or why they are not known.
type Pods = Result<Vec<Arc<Pod>>, Text>;

/// Gives back what `manage` and the shield took, and removes their annotations and stores.
pub fn release(
    node: &NodeFlags,
    state_dir: &Path,
    systemd: &SystemdSocket,
    flags: &ReleaseFlags,
) -> Result<Released, InputError> {
    let io = |error| InputError::io(state_dir, error);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(io)?;
    let client = runtime.block_on(api::client(node))?;
    let list = || runtime.block_on(list_pods(client.as_ref(), node));
    let clear = |pod: &Pod| match &client {
        Some(client) => {
            runtime.block_on(publish::patch(client, pod, &PodPatch::Annotations(Annotations::default())))?;
            if has_condition(pod) {
                runtime.block_on(publish::patch(client, pod, &PodPatch::Condition(None)))
            } else {
                Ok(())
            }
        }
        None => Err(NO_CREDENTIALS.to_owned()),
    };
    let mut released = undo(node, state_dir, systemd, flags, list, clear)?;
    let withdrawn = client.map(|client| runtime.block_on(resource_topology::withdraw(client, &node.node_name())));
    if let Some(Err(why)) = withdrawn {
        released.failures.push(format!("any NodeResourceTopology is still there: {why}").into());
    }
    Ok(released)
}

/// Implements [`release`]. `list` fetches the node's pods, and `clear` removes a pod's annotations and condition.
fn undo(
    node: &NodeFlags,
    state_dir: &Path,
    systemd: &SystemdSocket,
    flags: &ReleaseFlags,
    list: impl FnOnce() -> Pods,
    clear: impl Fn(&Pod) -> Result<(), String>,
) -> Result<Released, InputError> {
    let (cgroups, online) = (Cgroupfs::open(&node.cgroup_root)?, topology::online(&node.sys_root)?);
    // Under an unknown policy, widening a cpuset could break kubelet's own promises.
    let (policy, config) = kubelet_settings(node);
    let (policy, has_quotas) = (policy?, config.is_none_or(|config| config.cfs_quota));
    let has_state = state_dir.try_exists().map_err(|error| InputError::io(state_dir, error))?;
    let file = has_state.then(|| StoreFile::lock(state_dir)).transpose()?;
    let stored = file.as_ref().map_or(Ok(Stored::Absent), StoreFile::load)?;
    let (unshielded, still_shielded) = shield::release(node, state_dir, &systemd.systemd_socket, online.clone())?;
    // First, or it would go on placing containers by the store.
    nri::uninstall(state_dir, &node.proc_root)?;
    let pods = list();

    let mut released = Released { unshielded, ..Released::default() };
    if policy == CpuPolicy::None {
        let is_partitioned = kubelet::find(&node.proc_root).and_then(|found| found.partitions_workloads().ok());
        let has_nri = flags.runtime_socket.is_some() || node.proc_root.join(NRI_SOCKET).exists();
        let runtime = has_nri.then(|| Runtime::find(flags.runtime_socket.as_deref(), &node.proc_root));
        let choice = CpusetRelease { stored: &stored, flags, pods: &pods, is_partitioned, has_quotas, runtime };
        choice.widen(&cgroups, &mut Writer::new(&cgroups, Some(&systemd.systemd_socket)), &online, &mut released)?;
        released.cpus = Some(online);
    } else if let Stored::Sound(store) = &stored {
        // Kubelet rewrites its containers' cpusets, and never those of the slices.
        let mut writer = Writer::new(&cgroups, Some(&systemd.systemd_socket));
        let slices = store.slices().filter(|slice| cgroups.dir(slice).exists());
        released.failures.extend(slices.filter_map(|slice| writer.reset_slice(slice, &online).err()));
    }
    // Only the store and the annotations record what is left to undo, so they stay after a failure.
    let is_undone = released.failures.is_empty();
    match &pods {
        _ if !is_undone => {}
        Err(why) => released.failures.push(format!("any annotations are still there: {}", why.raw()).into()),
        Ok(pods) => {
            for pod in pods.iter().filter(|pod| is_annotated(pod) || has_condition(pod)) {
                match clear(pod) {
                    Ok(()) => released.pods += 1,
                    Err(error) => released.failures.push(error.into()),
                }
            }
        }
    }
    // Without the store, the annotations that are left would look like those of a lost one.
    let is_undone = released.failures.is_empty();
    released.store = match (stored, is_undone) {
        (Stored::Absent, _) => StoreAfterRelease::Absent,
        (_, true) => StoreAfterRelease::Removed,
        (_, false) => StoreAfterRelease::Kept,
    };
    if is_undone {
        let dir = state_dir.join(cpu_files::DIR);
        cpu_files::remove_all_but(&dir, &BTreeSet::new()).map_err(|error| InputError::io(&dir, error))?;
    }
    file.filter(|_| is_undone).map_or(Ok(()), StoreFile::remove)?;
    released.failures.extend(still_shielded);
    Ok(released)
}

/// Whether the pod has `manage`'s `CPUsAssigned` condition.
fn has_condition(pod: &Pod) -> bool {
    pod.status.conditions.iter().any(|condition| condition.kind.raw() == CPUS_ASSIGNED_CONDITION)
}

/// Whether the pod has any of `manage`'s annotations.
fn is_annotated(pod: &Pod) -> bool {
    Annotations::of(pod) != Annotations::default()
}

/// Lists the node's pods for `release`, or gives the reason why it cannot.
async fn list_pods(client: Option<&kube::Client>, node: &NodeFlags) -> Pods {
    let client = client.ok_or(NO_CREDENTIALS)?;
    pods::list(client, &node.node_name()).await.map_err(|error| error.to_string().into())
}

#[cfg(test)]
mod tests;
