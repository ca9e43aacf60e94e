//! A simulated node for `repair` and `manage`: 12 CPUs on two NUMA nodes, with CPU 0 reserved.

mod bench;
mod cluster;
mod manage;
mod other_writers;
mod placement;
mod repair;

use std::sync::Arc;

use serde_json::{Value, json};
use strum::IntoEnumIterator;

use crate::alloc::testing::{config, cpus, machine};
use crate::ids::{ContainerId, ContainerKey};
use crate::kubelet::config::{CpuPolicy, KubeletConfig, TopologyPolicy};
use crate::model::{Source, SourceState, Subject};
use crate::pod::Pod;
use crate::view::{Container, Identity, NodeView};

const WORKLOAD: &str = "target.workload.openshift.io/management";

/// A node with no pods and every source up.
fn node(policy: CpuPolicy) -> NodeView {
    NodeView {
        topology: machine(2, 1, 3, 2),
        kubelet: Some(KubeletConfig { cpu_policy: policy, ..config("0", &[], TopologyPolicy::None) }),
        policy: Some(policy),
        sources: Source::iter().map(|source| (source, SourceState::Up)).collect(),
        ..NodeView::default()
    }
}

fn subject(pod: &str) -> Subject {
    Subject { namespace: "ns".into(), pod: pod.into(), container: "app".into(), pod_uid: pod.into() }
}

fn key(pod: &str) -> ContainerKey {
    subject(pod).key()
}

/// Guaranteed resources: `cpu` and 1 GiB, as both requests and limits.
fn resources(cpu: &str) -> Value {
    json!({"requests": {"cpu": cpu, "memory": "1Gi"}, "limits": {"cpu": cpu, "memory": "1Gi"}})
}

/// Test operations on a node view. Each pod has one container, whose ID is the pod's name.
trait Simulated {
    /// Adds a running Guaranteed pod with the given CPU request and cpuset.
    fn start(&mut self, pod: &str, cpu: &str, cpuset: &str);
    /// Sets the pod's CPU request in both its spec and its status, as after a resize that kubelet has applied.
    fn grant(&mut self, pod: &str, cpu: &str);
    /// Removes the pod and its container.
    fn end(&mut self, pod: &str);
    fn pod(&mut self, pod: &str) -> &mut Pod;
    fn annotate(&mut self, pod: &str, name: &str, value: &str);
    fn container(&mut self, pod: &str) -> &mut Container;
    /// Sets `cpuset.cpus` and the effective cpuset. An empty list inherits all CPUs.
    fn set_cpuset(&mut self, pod: &str, cpuset: &str);
    /// The effective cpuset of the pod's container.
    fn cpuset(&self, pod: &str) -> String;
    /// Turns the pod's container into a sandbox that holds the workload, as under gVisor or Kata.
    fn run_in_sandbox(&mut self, pod: &str);
}

impl Simulated for NodeView {
    fn start(&mut self, pod: &str, cpu: &str, cpuset: &str) {
        let manifest = json!({
            "metadata": {"name": pod, "namespace": "ns", "uid": pod},
            "spec": {"containers": [{"name": "app"}]},
            "status": {"phase": "Running", "qosClass": "Guaranteed", "containerStatuses": [{"name": "app"}]},
        });
        self.pods.insert(pod.into(), Arc::new(serde_json::from_value(manifest).unwrap()));
        let (identity, cgroup) = (Identity::Named(subject(pod)), format!("/{pod}").into());
        self.containers
            .insert(pod.into(), Container { pod: pod.into(), identity, cgroup, ..Container::default() }.into());
        self.grant(pod, cpu);
        self.set_cpuset(pod, cpuset);
    }

    fn grant(&mut self, pod: &str, cpu: &str) {
        let pod = self.pod(pod);
        pod.spec.containers[0].resources = serde_json::from_value(resources(cpu)).unwrap();
        pod.status.container_statuses[0].allocated_resources = pod.spec.containers[0].resources.requests.clone();
        pod.status.container_statuses[0].resources = Some(pod.spec.containers[0].resources.clone());
    }

    fn end(&mut self, pod: &str) {
        self.pods.remove(pod);
        self.containers.remove(&ContainerId::from(pod));
    }

    fn pod(&mut self, pod: &str) -> &mut Pod {
        Arc::make_mut(self.pods.get_mut(pod).unwrap())
    }

    fn annotate(&mut self, pod: &str, name: &str, value: &str) {
        self.pod(pod).metadata.annotations.insert(name.into(), value.into());
    }

    fn container(&mut self, pod: &str) -> &mut Container {
        Arc::make_mut(self.containers.get_mut(pod).unwrap())
    }

    fn set_cpuset(&mut self, pod: &str, cpuset: &str) {
        let container = self.container(pod);
        container.configured = cpus(cpuset);
        container.effective = cpus(if cpuset.is_empty() { "0-11" } else { cpuset });
    }

    fn run_in_sandbox(&mut self, pod: &str) {
        let container = self.container(pod);
        container.stands_for = vec!["app".into()];
        container.cgroup = format!("/kubepods/pod{pod}/{}", "a".repeat(64)).into();
    }

    fn cpuset(&self, pod: &str) -> String {
        self.containers[pod].effective.to_string()
    }
}
