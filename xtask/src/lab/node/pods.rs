//! Pods: through the API server, and as cgroups in the guest.

use std::io::{Seek, Write};
use std::time::Duration;

use agent_engine::cpuset::{Cpu, CpuSet};
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::Lab;
use super::manifest::{APP, Pod};
use crate::host::process::output;
use crate::host::wait::{wait_until, wait_within};

/// Generous, since a pod with several containers starts slowly on a busy host.
const START_TIMEOUT: Duration = Duration::from_mins(3);

/// One run of a container.
#[derive(Clone, Debug)]
pub struct Running {
    pub pod: String,
    pub pod_uid: String,
    pub id: String,
    /// Its cgroup's directory in the guest; on cgroup v1, in the cpuset hierarchy.
    pub cgroup: String,
    /// Its effective cpuset when it was found.
    pub cpus: CpuSet,
}

impl Running {
    /// The path of a file in its cgroup.
    pub fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.cgroup)
    }

    /// The container's lowest CPU.
    pub fn cpu(&self) -> Result<Cpu> {
        self.cpus.first().with_context(|| format!("{} has no CPUs", self.pod))
    }

    /// The name of the container's systemd scope.
    pub fn scope(&self) -> String {
        format!("cri-containerd-{}.scope", self.id)
    }
}

impl Lab {
    /// Runs `kubectl ARGUMENTS` as the administrator, which must succeed, and returns its output.
    pub fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        output(self.plane.borrow().client("kubectl").args(arguments))
    }

    /// Runs `kubectl get ARGUMENTS`, and parses its JSON.
    pub fn get(&self, arguments: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&self.kubectl(&[&["get", "--output=json"], arguments].concat())?)?)
    }

    /// Creates a Kubernetes object from its manifest.
    pub fn create_object(&self, object: &Value) -> Result<()> {
        let mut file = tempfile::tempfile()?;
        write!(file, "{object}")?;
        file.rewind()?;
        let mut kubectl = self.plane.borrow().client("kubectl");
        output(kubectl.args(["create", "--validate=false", "--filename=-"]).stdin(file)).map(drop)
    }

    /// Creates a pod without waiting for it.
    pub fn create(&self, pod: &Pod) -> Result<()> {
        self.create_object(pod.json())
    }

    /// Creates a pod and waits until its first container runs.
    pub fn run(&self, pod: &Pod) -> Result<Running> {
        self.create(pod)?;
        self.first_container(pod)
    }

    /// Creates several pods at once, and waits until each runs. Kubelet may admit them in any order.
    pub fn run_all<const N: usize>(&self, pods: [Pod; N]) -> Result<[Running; N]> {
        pods.iter().try_for_each(|pod| self.create(pod))?;
        let running = pods.into_iter().map(|pod| self.first_container(&pod)).collect::<Result<Vec<_>>>()?;
        running.try_into().ok().context("a pod is missing")
    }

    /// Fetches a pod of the namespace `default` from the API server.
    pub fn pod(&self, name: &str) -> Result<Value> {
        self.read_api(&format!("namespaces/default/pods/{name}"))
    }

    /// Fetches a path below `/api/v1`. Much cheaper than `get`.
    pub fn read_api(&self, path: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.plane.borrow().read(&format!("/api/v1/{path}"))?)?)
    }

    /// Waits until a container of any type runs, and finds its cgroup.
    pub fn container(&self, pod: &str, container: &str) -> Result<Running> {
        wait_within(START_TIMEOUT, &format!("{pod}/{container} runs"), || {
            let object = self.pod(pod)?;
            let status = &object["status"];
            ensure!(status["phase"] != "Failed", "pod {pod} failed: {} {}", status["reason"], status["message"]);
            let id = ["containerStatuses", "initContainerStatuses", "ephemeralContainerStatuses"]
                .into_iter()
                .filter_map(|list| status[list].as_array())
                .flatten()
                .find(|entry| entry["name"] == container && entry["state"]["running"].is_object())
                .and_then(|entry| entry["containerID"].as_str()?.strip_prefix("containerd://"));
            let Some(id) = id else { return Ok(None) };
            let cgroup = self.try_sh(&format!("find {} -name '*{id}*' -print -quit", self.cgroup_root()))?.stdout;
            let cgroup = cgroup.trim().to_owned();
            if cgroup.is_empty() {
                return Ok(None);
            }
            let pod_uid = object["metadata"]["uid"].as_str().unwrap_or_default().to_owned();
            // The API still calls a container running for a while after its cgroup has gone.
            let Ok(cpus) = self.effective(&cgroup) else { return Ok(None) };
            Ok(Some(Running { pod: pod.to_owned(), pod_uid, id: id.to_owned(), cgroup, cpus }))
        })
    }

    /// Asks for a new CPU request and limit for the container `app`, without waiting.
    pub fn resize(&self, pod: &str, cpus: impl std::fmt::Display) -> Result<()> {
        let amounts = json!({"cpu": cpus.to_string()});
        let container = json!({"name": APP, "resources": {"requests": amounts, "limits": amounts}});
        self.patch(pod, "resize", &json!({"spec": {"containers": [container]}}))
    }

    /// Waits until kubelet reports `cpus` in the first container's `allocatedResources`.
    pub fn wait_for_grant(&self, pod: &str, cpus: u32) -> Result<()> {
        let cpus = cpus.to_string();
        wait_until(&format!("kubelet grants {pod} {cpus} CPUs"), || {
            Ok(self.pod(pod)?["status"]["containerStatuses"][0]["allocatedResources"]["cpu"] == cpus)
        })
    }

    /// Waits as a user would, until `manage` has answered the pod's latest resize.
    pub fn wait_for_cpus_assigned(&self, pod: &str) -> Result<String> {
        self.kubectl(&["wait", "--for=condition=pinwarden.io/CPUsAssigned", "--timeout=90s", &format!("pod/{pod}")])
    }

    /// A container's log, with a timestamp at the start of each line.
    pub fn log_of(&self, pod: &str, container: &str) -> Result<String> {
        Ok(self.try_sh(&format!("cat /var/log/pods/default_{pod}_*/{container}/*.log"))?.stdout)
    }

    /// Patches a subresource of a pod.
    pub fn patch(&self, pod: &str, subresource: &str, patch: &Value) -> Result<()> {
        self.kubectl(&["patch", "pod", pod, "--subresource", subresource, "--patch", &patch.to_string()]).map(drop)
    }

    /// Removes a pod from the API at once, and waits until kubelet has taken back its CPUs.
    pub fn delete(&self, pod: &str) -> Result<()> {
        let uid = self.pod(pod)?["metadata"]["uid"].as_str().unwrap_or_default().to_owned();
        self.kubectl(&["delete", "pod", pod, "--force", "--wait=false"])?;
        wait_until(&format!("{pod} has no promise"), || Ok(self.checkpoint()?["entries"][&uid].is_null()))
    }

    /// The root of the hierarchy that has the cpuset controller.
    pub fn cgroup_root(&self) -> &'static str {
        if self.guest.has_cgroup_v1() { "/sys/fs/cgroup/cpuset" } else { "/sys/fs/cgroup" }
    }

    /// The cpuset that the kernel applies to a cgroup's directory.
    pub fn effective(&self, cgroup: &str) -> Result<CpuSet> {
        let file = if self.guest.has_cgroup_v1() { "cpuset.effective_cpus" } else { "cpuset.cpus.effective" };
        Ok(self.read(&format!("{cgroup}/{file}"))?.parse()?)
    }

    /// Creates a `RuntimeClass` for each of the lab's other runtimes, and waits until the API server accepts pods.
    pub(super) fn create_runtime_classes(&self) -> Result<()> {
        for name in ["crun", "old-runc", "no-cpusets", "gvisor"] {
            self.create_object(&json!({
                "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}, "handler": name,
            }))?;
        }
        wait_until("pods can be created", || Ok(self.get(&["serviceaccount", "default"]).is_ok()))
    }

    /// Waits until the pod's first container runs and, if it is shared, until kubelet has first updated its cpuset.
    pub fn first_container(&self, pod: &Pod) -> Result<Running> {
        let name = pod.json()["spec"]["containers"][0]["name"].as_str().unwrap_or_default();
        let running = self.container(pod.name(), name)?;
        let checkpoint = self.checkpoint()?;
        if checkpoint["policyName"] == "static" && checkpoint["entries"][&running.pod_uid][name].is_null() {
            self.wait_for_first_update(&running)?;
        }
        Ok(running)
    }

    /// Waits for kubelet's first reconcile of a new shared container, which would undo a scenario's cpuset write.
    fn wait_for_first_update(&self, container: &Running) -> Result<()> {
        let Running { id, cgroup, pod, .. } = container;
        let updated = format!("grep -q 'UpdateContainerResources.*{id}.*successfully' /var/log/containerd.log");
        wait_until(&format!("kubelet has updated {pod}"), || {
            Ok(self.try_sh(&format!("[ ! -d {cgroup} ] || {updated}"))?.code == 0)
        })
    }
}
