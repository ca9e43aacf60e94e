//! The lab's node itself, with no agent. When these fail, the fault is the lab's.

use anyhow::{Result, ensure};

use crate::host::control_plane::API_IN_GUEST;
use crate::lab::{Container, Guest, Lab, Pod, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("node-pins-a-pod", pins_a_pod),
    Scenario::new("node-pod-network", pod_network),
    Scenario::new("node-v1-pins-a-pod", pins_a_pod).on(Guest::CgroupV1),
];

/// Proves that the guest has the expected topology, and that kubelet pins a Guaranteed pod.
fn pins_a_pod(lab: &Lab) -> Result<()> {
    let siblings = lab.read("/sys/devices/system/cpu/cpu10/topology/thread_siblings_list")?;
    let second_node = lab.read("/sys/devices/system/node/node1/cpulist")?;
    ensure!(siblings == "10-11" && second_node == "6-11", "siblings {siblings}, second NUMA node {second_node}");
    let owner = lab.run(&Pod::exclusive("owner", 2, "--threads 2"))?;
    let promise = &lab.checkpoint()?["entries"][&owner.pod_uid]["app"];
    ensure!(owner.cpus.len() == 2 && *promise == owner.cpus.to_string(), "promised {promise}, has {}", owner.cpus);
    Ok(())
}

/// Proves that a pod on the pod network can reach the API server.
fn pod_network(lab: &Lab) -> Result<()> {
    let connect = format!("[ $KUBERNETES_SERVICE_HOST = {API_IN_GUEST} ]; busybox nc -w 5 {API_IN_GUEST} 443 -e true");
    let pod = Pod::shared("client", "").init([Container::unlimited("connect").script(&connect)]);
    lab.run(&pod.spec("hostNetwork", false.into()).spec("restartPolicy", "Never".into())).map(drop)
}
