//! Builds the manifests of the lab's pods.

use serde_json::{Value, json};

use crate::host::disks::WORK_IMAGE;

/// The name of the container that `Pod::exclusive` and `Pod::shared` make.
pub const APP: &str = "app";

#[derive(Clone)]
pub struct Container(Value);

impl Container {
    /// A container with equal requests and limits, as a Guaranteed pod needs. It idles until it is given `work`.
    pub fn new(name: &str, cpu: impl std::fmt::Display) -> Self {
        let amounts = json!({"cpu": cpu.to_string(), "memory": "64Mi"});
        Self::unlimited(name).set("resources", json!({"requests": amounts, "limits": amounts}))
    }

    /// An idle container with no requests or limits.
    pub fn unlimited(name: &str) -> Self {
        Self(json!({"name": name, "image": WORK_IMAGE, "imagePullPolicy": "Never"})).work("")
    }

    /// Runs `lab-guest work` with these flags.
    pub fn work(self, flags: &str) -> Self {
        self.set("command", ["lab-guest", "work"].into_iter().chain(flags.split_whitespace()).collect())
    }

    /// Runs a script with the image's busybox.
    pub fn script(self, script: &str) -> Self {
        self.set("command", json!(["sh", "-ec", script]))
    }

    /// Sets a field of the container's spec.
    pub fn set(mut self, field: &str, value: Value) -> Self {
        self.0[field] = value;
        self
    }

    /// The container's spec, as JSON.
    pub fn json(&self) -> &Value {
        &self.0
    }
}

/// A pod in the namespace `default`, bound to the node so that kubelet and not the scheduler decides on it.
#[derive(Clone)]
pub struct Pod(Value);

impl Pod {
    /// A pod with these app containers.
    pub fn new(name: &str, containers: impl IntoIterator<Item = Container>) -> Self {
        let containers: Value = containers.into_iter().map(|container| container.0).collect();
        Self(json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": name, "namespace": "default"},
            "spec": {
                "nodeName": "node1", "hostNetwork": true, "automountServiceAccountToken": false,
                "terminationGracePeriodSeconds": 1, "containers": containers,
            },
        }))
    }

    /// A Guaranteed pod with whole CPUs. `work` is the flags of `lab-guest work`; with none it idles.
    pub fn exclusive(name: &str, cpus: u32, work: &str) -> Self {
        Self::new(name, [Container::new(APP, cpus).work(work)])
    }

    /// A Burstable pod with no CPU limit, which runs in the shared pool.
    pub fn shared(name: &str, work: &str) -> Self {
        Self::new(name, [Container::unlimited(APP).work(work).set("resources", json!({"requests": {"cpu": "10m"}}))])
    }

    /// A pod that runs `examples/follow_cpus.rs` on two exclusive CPUs, with five seconds' notice of a shrink.
    pub fn follower(name: &str) -> Self {
        Self::new(name, [Container::new(APP, 2).set("command", json!(["follow-cpus"]))])
            .annotation("pinwarden.io/shrink-notice", "5s")
    }

    /// Sets the init containers.
    pub fn init(self, containers: impl IntoIterator<Item = Container>) -> Self {
        self.spec("initContainers", containers.into_iter().map(|container| container.0).collect())
    }

    /// Sets the runtime class: `crun`, `old-runc` (1.1), `gvisor`, or `no-cpusets`, a runtime that sets no cpuset. The
    /// default is runc 1.4.
    pub fn runtime(self, class: &str) -> Self {
        self.spec("runtimeClassName", class.into())
    }

    /// Adds an annotation to the pod.
    pub fn annotation(mut self, name: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][name] = value.into();
        self
    }

    /// Adds a label to the pod.
    pub fn label(mut self, name: &str, value: &str) -> Self {
        self.0["metadata"]["labels"][name] = value.into();
        self
    }

    /// Sets a field of the pod's spec.
    pub fn spec(mut self, field: &str, value: Value) -> Self {
        self.0["spec"][field] = value;
        self
    }

    pub fn name(&self) -> &str {
        self.0["metadata"]["name"].as_str().unwrap_or_default()
    }

    /// The pod's manifest, as JSON.
    pub fn json(&self) -> &Value {
        &self.0
    }
}
