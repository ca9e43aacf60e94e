//! Undoes `manage` on this node.

use std::path::Path;

use agent_engine::cgroup_path;
use agent_engine::cpuset::CpuSet;
use agent_engine::enforce::{Annotations, Outcome};
use agent_engine::kubelet::config::CpuPolicy;
use agent_engine::text::Text;
use serde::Serialize;

use super::publish::{self, REQUEST_LIMIT};
use super::store_file::StoreFile;
use super::writer::Writer;
use super::{SystemdSocket, kubelet_settings};
use crate::cli::flags::NodeFlags;
use crate::input::InputError;
use crate::sources::cgroups::Cgroupfs;
use crate::sources::pods::{self, PodUpdate};
use crate::sources::{api, topology};

#[derive(Debug, Default, Serialize)]
pub struct Released {
    /// What each container was given; `None` under policy `static`, where the cpusets are kubelet's.
    pub cpus: Option<CpuSet>,
    pub containers: usize,
    /// The pods that lost their annotations.
    pub pods: usize,
    /// What is left to undo. Running the command again is safe.
    pub failures: Vec<Text>,
}

pub fn release(node: &NodeFlags, state_dir: &Path, systemd: &SystemdSocket) -> Result<Released, InputError> {
    let io = |error| InputError::io(state_dir, error);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(io)?;
    let client = runtime.block_on(api::client(node))?;
    let (cgroups, online) = (Cgroupfs::open(&node.cgroup_root)?, topology::online(&node.sys_root)?);
    // Under an unknown policy, widening every cpuset could break kubelet's own promises.
    let policy = kubelet_settings(node).0?;
    let store = state_dir.exists().then(|| StoreFile::lock(state_dir)).transpose()?;

    let mut released = Released::default();
    if policy == CpuPolicy::None {
        let mut writer = Writer::new(&cgroups, Some(&systemd.systemd_socket));
        for (_, cgroup) in cgroups.walk(&"/".into())? {
            if cgroup_path::container_root(&cgroup)
                .is_some_and(|root| root == cgroup || cgroups.configured(&cgroup).is_ok_and(|cpus| !cpus.is_empty()))
            {
                match writer.set(&cgroup, &online) {
                    Outcome::Failed(error) | Outcome::Unsaved(error) => released.failures.push(error),
                    _ => released.containers += 1,
                }
            }
        }
        released.cpus = Some(online);
    }
    if let Err(error) = runtime.block_on(remove_annotations(client, node, &mut released)) {
        released.failures.push(format!("the annotations are still there: {error}").into());
    }
    store.map_or(Ok(()), StoreFile::remove)?;
    Ok(released)
}

async fn remove_annotations(
    client: Option<kube::Client>,
    node: &NodeFlags,
    released: &mut Released,
) -> Result<(), Text> {
    let client = client.ok_or("there are no credentials for the API server; give --kubeconfig")?;
    let mut updates = pods::watch(client.clone(), &node.node_name());
    let pods = match tokio::time::timeout(REQUEST_LIMIT, updates.recv()).await {
        Ok(Some(PodUpdate::Synced(pods))) => pods,
        Ok(Some(PodUpdate::Down(reason))) => return Err(reason),
        _ => return Err("the API server did not list the node's pods".into()),
    };
    for pod in pods.iter().filter(|pod| Annotations::of(pod) != Annotations::default()) {
        match publish::patch(&client, pod, &Annotations::default()).await {
            Ok(()) => released.pods += 1,
            Err(error) => released.failures.push(error.into()),
        }
    }
    Ok(())
}
