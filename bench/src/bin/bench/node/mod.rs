//! Nodes for the agent to watch: kubelet's files and socket and an API server, over real cgroups or simulated ones.

mod api;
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
use agent_engine::view::{AllocatedPod, Assignment, Assignments};
use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;

pub use self::real::RealNode;
pub use self::simulated::SimulatedNode;

const NAMESPACE: &str = "bench";
const APP: &str = "app";

/// A pod with a sandbox and one container.
struct Pod {
    number: u32,
    /// Empty on the shared pool.
    promise: CpuSet,
}

impl Pod {
    fn name(&self) -> String {
        format!("pod-{}", self.number)
    }

    /// Eight hexadecimal digits, so that IDs come in no order, as a real node's do.
    fn scrambled(&self) -> String {
        format!("{:08x}", (self.number + 1).wrapping_mul(0x9e37_79b9))
    }

    fn uid(&self) -> String {
        format!("{}-0000-4000-8000-{:012}", self.scrambled(), self.number)
    }

    fn app_id(&self) -> String {
        format!("{}{:a<56}", self.scrambled(), "")
    }

    fn sandbox_id(&self) -> String {
        format!("{}{:b<56}", self.scrambled().chars().rev().collect::<String>(), "")
    }

    fn resources(&self) -> Value {
        let amounts = |cpu: String| json!({"cpu": cpu, "memory": "64Mi"});
        match self.promise.len() {
            0 => json!({"requests": amounts("100m".into())}),
            whole => json!({"requests": amounts(whole.to_string()), "limits": amounts(whole.to_string())}),
        }
    }

    fn allocated(&self) -> Result<AllocatedPod> {
        Ok(AllocatedPod { containers: [(APP.into(), serde_json::from_value(self.resources())?)].into(), budget: None })
    }

    fn object(&self) -> Value {
        let (resources, class) = (self.resources(), if self.promise.is_empty() { "Burstable" } else { "Guaranteed" });
        let started = "2026-01-05T01:00:00Z";
        let conditions = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"]
            .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": started}));
        let env: Vec<_> =
            (0..40).map(|index| json!({"name": format!("SETTING_{index}"), "value": "x".repeat(60)})).collect();
        json!({
            "metadata": {
                "name": self.name(), "namespace": NAMESPACE, "uid": self.uid(), "resourceVersion": "1",
                "generation": 1, "creationTimestamp": started,
                "labels": {"app.kubernetes.io/name": "bench", "app.kubernetes.io/instance": self.uid(), "pod-template-hash": "5d8f"},
            },
            "spec": {"containers": [{"name": APP, "image": "bench.invalid/app:1", "env": env, "resources": resources}]},
            "status": {
                "phase": "Running", "qosClass": class, "conditions": conditions,
                "containerStatuses": [{
                    "name": APP, "containerID": format!("containerd://{}", self.app_id()), "restartCount": 0,
                    "state": {"running": {"startedAt": started}}, "allocatedResources": resources["requests"],
                    "resources": resources,
                }],
            },
        })
    }
}

/// What it takes to start an agent on a node.
pub struct Node {
    pub agent: PathBuf,
    pub flags: Vec<String>,
    pub owners: usize,
    api: api::Server,
    files: TempDir,
}

impl Node {
    fn new(agent: &Path, pods: &[Pod], shared: &CpuSet) -> Result<Self> {
        let api = api::Server::start(&pods.iter().map(Pod::object).collect::<Vec<_>>())?;
        let owners = pods.iter().filter(|pod| !pod.promise.is_empty());
        let mut node = Self {
            agent: agent.into(),
            flags: vec!["--node-name=bench".into()],
            owners: owners.clone().count(),
            api,
            files: tempfile::tempdir()?,
        };

        let entry =
            |pod: &Pod| BTreeMap::from([(APP.into(), Assignment { cpus: pod.promise.clone(), baseline: None })]);
        let containers = owners.map(|pod| (pod.uid().into(), entry(pod))).collect();
        let assignments = Assignments { shared: shared.clone(), containers, ..Assignments::default() };
        let checkpoint = node.write("kubelet/cpu_manager_state", encode_v2(CpuPolicy::Static, &assignments))?;
        // Long settled.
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

    fn path(&self, relative: &str) -> PathBuf {
        self.files.path().join(relative)
    }

    fn write(&self, relative: &str, content: impl std::fmt::Display) -> Result<PathBuf> {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        fs::write(&path, format!("{content}\n"))?;
        Ok(path)
    }

    fn point(&mut self, flag: &str, relative: &str) {
        self.flags.push(format!("--{flag}={}", self.path(relative).display()));
    }
}
