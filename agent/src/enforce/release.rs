//! Undoes `manage` and the shield on this node, and nothing that anyone else did.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use agent_engine::cgroup_path::{self, CgroupKind};
use agent_engine::cpuset::CpuSet;
use agent_engine::enforce::{Annotations, OrderOutcome, Store, Stored};
use agent_engine::ids::PodUid;
use agent_engine::judge::{Exemptions, Selector};
use agent_engine::kubelet::config::CpuPolicy;
use agent_engine::pod::{CPUS_ASSIGNED_CONDITION, Pod};
use agent_engine::status::Subject;
use agent_engine::text::Text;
use serde::Serialize;

use super::flags::SystemdSocket;
use super::kubelet_settings::kubelet_settings;
use super::publish::{self, PodPatch};
use super::store_file::StoreFile;
use super::writer::Writer;
use super::{cpu_files, shield};
use crate::config::NodeFlags;
use crate::sources::cgroups::Cgroupfs;
use crate::sources::pods;
use crate::sources::{api, kubelet, topology};
use cli_common::input::InputError;

const NO_CREDENTIALS: &str = "there are no credentials for the API server; give --kubeconfig";
const USE_ALL: &str = "give --all to widen every container, with --exempt for the pods that others pin";

#[derive(clap::Args, Clone, Debug, Default)]
pub struct ReleaseFlags {
    /// For a lost store: widen every container that has a cpuset, whoever set it
    #[arg(long)]
    pub all: bool,
    /// Pods to leave alone, as NAMESPACE or NAMESPACE/label=value,...; the store knows those that manage left alone
    #[arg(long, env = "PINWARDEN_EXEMPT", value_name = "SELECTOR", value_delimiter = ';')]
    pub exempt: Vec<Selector>,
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
    undo(node, state_dir, systemd, flags, list, clear)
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
    let pods = list();

    let mut released = Released { unshielded, ..Released::default() };
    if policy == CpuPolicy::None {
        let is_partitioned = kubelet::find(&node.proc_root).and_then(|found| found.partitions_workloads().ok());
        let choice = CpusetRelease { stored: &stored, flags, pods: &pods, is_partitioned, has_quotas };
        choice.widen(&cgroups, &mut Writer::new(&cgroups, Some(&systemd.systemd_socket)), &online, &mut released)?;
        released.cpus = Some(online);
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

/// Decides which cpusets to undo.
struct CpusetRelease<'a> {
    stored: &'a Stored,
    flags: &'a ReleaseFlags,
    pods: &'a Pods,
    /// OpenShift's workload partitioning; `None` if kubelet's root is out of reach.
    is_partitioned: Option<bool>,
    /// Whether kubelet sets CFS quotas.
    has_quotas: bool,
}

impl CpusetRelease<'_> {
    /// Resets each cpuset that is to be undone to `online`, restoring the CFS quota of former owners.
    fn widen(
        &self,
        cgroups: &Cgroupfs,
        writer: &mut Writer,
        online: &CpuSet,
        released: &mut Released,
    ) -> Result<(), InputError> {
        if let Some(why) = self.why_unknown() {
            released.failures.push(why.into());
            return Ok(());
        }
        // Read every cpuset before writing any, since widening a child cgroup widens its scope too.
        let mut chosen = Vec::new();
        for (_, cgroup) in cgroups.walk(&"/".into())? {
            let CgroupKind::Container { pod, .. } = cgroup_path::classify(&cgroup) else { continue };
            match cgroup_path::container_root(&cgroup).map(|_| cgroups.configured(&cgroup)) {
                Some(Ok(cpus)) if cpus.is_empty() => {}
                Some(Ok(cpus)) if self.should_widen(&pod, &cpus, online) => {
                    let had_quota =
                        self.has_quotas && self.store().is_some_and(|store| store.gave_exclusively(&pod, &cpus));
                    chosen.push((cgroup, had_quota.then(|| cpus.len())));
                }
                Some(Ok(_)) => released.left_alone += 1,
                Some(Err(error)) if !error.is_gone() => released.failures.push(error.to_string().into()),
                _ => {}
            }
        }
        for (cgroup, quota) in chosen {
            // Restore the quota first: only the cpuset limited this container's CPU use.
            if let Some(Err(error)) = quota.map(|cpus| writer.set_quota(&cgroup, Some(cpus))) {
                released.failures.push(error);
            }
            match writer.set(&cgroup, online) {
                OrderOutcome::Failed(error) | OrderOutcome::Unsaved(error) => released.failures.push(error),
                _ => released.containers += 1,
            }
        }
        Ok(())
    }

    /// Why the cpusets to undo cannot be identified, if there may be any.
    fn why_unknown(&self) -> Option<String> {
        let needs_pods = !self.flags.exempt.is_empty() || (self.flags.all && self.is_partitioned == Some(true));
        match (self.stored, self.pods) {
            (_, Err(why)) if needs_pods && (self.flags.all || self.store().is_some()) => {
                Some(format!("no cpuset was changed, since the pods to leave alone are not known: {why}"))
            }
            _ if self.flags.all => None,
            (Stored::Damaged(why), _) => Some(format!("no cpuset was changed: {why}; {USE_ALL}")),
            (Stored::Absent, Ok(pods)) if pods.iter().any(|pod| is_annotated(pod)) => {
                Some(format!("pods have manage's annotations, and its store is not in --state-dir; {USE_ALL}"))
            }
            _ => None,
        }
    }

    fn store(&self) -> Option<&Store> {
        if let Stored::Sound(store) = self.stored { Some(store) } else { None }
    }

    /// Whether to widen a container of pod `uid` whose cpuset is `cpus`.
    fn should_widen(&self, uid: &PodUid, cpus: &CpuSet, online: &CpuSet) -> bool {
        let pod = self.pods.iter().flatten().find(|pod| pod.kubelet_uid() == *uid);
        let is_exempt = |pod: &Arc<Pod>| {
            let subject = Subject { namespace: pod.metadata.namespace.clone(), ..Subject::default() };
            Exemptions(self.flags.exempt.clone()).covers(&subject, Some(pod))
        };
        if pod.is_some_and(is_exempt) || self.store().is_some_and(|store| !store.manages(uid)) {
            false
        } else if self.flags.all {
            match pod {
                Some(pod) => !pod.has_workload_target() || self.is_partitioned == Some(false),
                // The control plane's static pods can be missing from the API.
                None => self.is_partitioned != Some(true),
            }
        } else {
            // An earlier attempt may have widened the cgroup and failed to update systemd.
            self.store().is_some_and(|store| cpus == online || store.gave(uid, cpus))
        }
    }
}

fn has_condition(pod: &Pod) -> bool {
    pod.status.conditions.iter().any(|condition| condition.kind.raw() == CPUS_ASSIGNED_CONDITION)
}

/// Whether the pod has any of `manage`'s annotations.
fn is_annotated(pod: &Pod) -> bool {
    Annotations::of(pod) != Annotations::default()
}

async fn list_pods(client: Option<&kube::Client>, node: &NodeFlags) -> Pods {
    let client = client.ok_or(NO_CREDENTIALS)?;
    pods::list(client, &node.node_name()).await.map_err(|error| error.to_string().into())
}

#[cfg(test)]
mod tests;
