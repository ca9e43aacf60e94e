//! Nodes for the agent to watch: kubelet's files and socket and an API server, over real cgroups or simulated ones.

mod api;
mod pod;
mod pod_resources;
mod real;
mod simulated;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use agent_engine::cpuset::CpuSet;
use agent_engine::kubelet::allocated;
use agent_engine::kubelet::checkpoint::encode_v2;
use agent_engine::kubelet::config::CpuPolicy;
use agent_engine::view::{Assignment, Assignments};
use anyhow::Result;
use serde_json::json;
use tempfile::TempDir;

use self::pod::{APP, NAMESPACE, Pod};
pub use self::real::RealNode;
pub use self::simulated::SimulatedNode;

/// The binary, flags, files and mock servers needed to start an agent.
pub struct Node {
    pub agent: PathBuf,
    pub flags: Vec<String>,
    pub owners: usize,
    /// The initial assignment store, for `manage`.
    store: Option<agent_engine::enforce::Store>,
    api: api::Server,
    files: TempDir,
}

impl Node {
    /// Writes kubelet's files for `pods`, and starts the mock API server and pod-resources socket.
    fn new(agent: &Path, pods: &[Pod], shared: &CpuSet) -> Result<Self> {
        let api = api::Server::start(&pods.iter().map(Pod::object).collect::<Vec<_>>())?;
        let owners = pods.iter().filter(|pod| !pod.promise.is_empty());
        let mut node = Self {
            agent: agent.into(),
            flags: vec!["--node-name=bench".into()],
            owners: owners.clone().count(),
            store: None,
            api,
            files: tempfile::tempdir()?,
        };

        let entry =
            |pod: &Pod| BTreeMap::from([(APP.into(), Assignment { cpus: pod.promise.clone(), baseline: None })]);
        let containers = owners.map(|pod| (pod.uid().into(), entry(pod))).collect();
        let assignments = Assignments { shared: shared.clone(), containers, ..Assignments::default() };
        let checkpoint = node.write("kubelet/cpu_manager_state", encode_v2(CpuPolicy::Static, &assignments))?;
        // Backdate the checkpoint, so that no promise is still settling.
        fs::File::open(checkpoint)?
            .set_modified(SystemTime::UNIX_EPOCH + std::time::Duration::from_hours(24 * 365 * 50))?;
        let granted = pods.iter().map(|pod| Ok((pod.uid().into(), pod.allocated()?))).collect::<Result<_>>()?;
        node.write("kubelet/allocated_pods_state", allocated::encode(&granted))?;
        let reserved: CpuSet = shared.first().into_iter().collect();
        fs::create_dir(node.path("kubelet/pod-resources"))?;
        let allocatable = &(shared | &assignments.assigned()) - &reserved;
        pod_resources::serve(&node.path("kubelet/pod-resources/kubelet.sock"), pods, &allocatable)?;
        let config = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "cpuManagerPolicy": "static", "reservedSystemCPUs": reserved,
        });
        node.write("kubelet/config.json", config)?;
        node.write("kubeconfig", node.api.kubeconfig())?;
        fs::create_dir_all(node.path("log/containers"))?;
        for pod in pods {
            let link = format!("log/containers/{}_{NAMESPACE}_{APP}-{}.log", pod.name(), pod.app_id());
            symlink(format!("../pods/{NAMESPACE}_{}_{}/{APP}/0.log", pod.name(), pod.uid()), node.path(&link))?;
        }
        for (flag, path) in [
            ("kubelet-dir", "kubelet"),
            ("kubelet-config", "kubelet/config.json"),
            ("kubeconfig", "kubeconfig"),
            ("log-dir", "log"),
        ] {
            node.point(flag, path);
        }
        Ok(node)
    }

    /// Makes the state directory with `manage`'s store in it, if the node has one.
    pub fn write_store(&self, state_dir: &Path) -> Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        fs::create_dir(state_dir)?;
        Ok(fs::write(state_dir.join("assignments.json"), store.encode())?)
    }

    /// Resolves `relative` in the node's temporary directory.
    pub fn path(&self, relative: &str) -> PathBuf {
        self.files.path().join(relative)
    }

    /// Writes a file in the node's temporary directory, creating its parents.
    fn write(&self, relative: &str, content: impl std::fmt::Display) -> Result<PathBuf> {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        fs::write(&path, format!("{content}\n"))?;
        Ok(path)
    }

    /// Adds the agent flag `--FLAG=PATH`, for a path in the node's temporary directory.
    fn point(&mut self, flag: &str, relative: &str) {
        self.flags.push(format!("--{flag}={}", self.path(relative).display()));
    }
}
