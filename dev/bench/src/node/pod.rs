//! The pods on a benchmark's node.

use agent_engine::cpuset::CpuSet;
use agent_engine::view::AllocatedPod;
use anyhow::Result;
use pinwarden::nri::api;
use serde_json::{Value, json};

pub(super) const NAMESPACE: &str = "bench";
pub(super) const APP: &str = "app";

/// A pod with a sandbox and one container.
pub(super) struct Pod {
    pub number: u32,
    /// The pod's exclusive CPUs; empty for a pod in the shared pool.
    pub promise: CpuSet,
}

impl Pod {
    pub(super) fn name(&self) -> String {
        format!("pod-{}", self.number)
    }

    /// Eight hexadecimal digits hashed from the pod's number, so that IDs are unordered, as on a real node.
    fn scrambled(&self) -> String {
        format!("{:08x}", (self.number + 1).wrapping_mul(0x9e37_79b9))
    }

    /// The pod's UID.
    pub(super) fn uid(&self) -> String {
        format!("{}-0000-4000-8000-{:012}", self.scrambled(), self.number)
    }

    /// The container ID of the pod's one container.
    pub(super) fn app_id(&self) -> String {
        format!("{}{:a<56}", self.scrambled(), "")
    }

    /// The container ID of the pod's sandbox.
    pub(super) fn sandbox_id(&self) -> String {
        format!("{}{:b<56}", self.scrambled().chars().rev().collect::<String>(), "")
    }

    /// The container's `resources`: Guaranteed if the pod has a promise, and otherwise Burstable.
    pub(super) fn resources(&self) -> Value {
        let amounts = |cpu: String| json!({"cpu": cpu, "memory": "64Mi"});
        match self.promise.len() {
            0 => json!({"requests": amounts("100m".into())}),
            whole => json!({"requests": amounts(whole.to_string()), "limits": amounts(whole.to_string())}),
        }
    }

    /// The pod's entry in kubelet's `allocated_pods_state`.
    pub(super) fn allocated(&self) -> Result<AllocatedPod> {
        Ok(AllocatedPod { containers: [(APP.into(), serde_json::from_value(self.resources())?)].into(), budget: None })
    }

    /// The pod's sandbox and container, as the runtime sends them over NRI.
    pub(super) fn for_nri(&self) -> (api::Sandbox, api::Container) {
        let cgroup_parent = if self.promise.is_empty() { "/kubepods/burstable" } else { "/kubepods" }.into();
        let (id, linux) = (self.sandbox_id(), Some(api::LinuxSandbox { cgroup_parent }));
        let container =
            api::Container { id: self.app_id(), sandbox: id.clone(), name: APP.into(), ..Default::default() };
        (
            api::Sandbox {
                id,
                name: self.name(),
                uid: self.uid(),
                namespace: NAMESPACE.into(),
                linux,
                ..Default::default()
            },
            container,
        )
    }

    /// The pod as the API server would return it, padded to a realistic size.
    pub(super) fn object(&self) -> Value {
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
