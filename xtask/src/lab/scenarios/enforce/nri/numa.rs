//! Placement under a topology policy: beside devices, with memory, and for whole pods.

use agent_engine::cpuset::CpuSet;

use anyhow::{Result, ensure};
use serde_json::json;

use super::steps::{
    first_cpus, pod_budget, stage_pod_level_grant, start_plugin, telling, wait_for_condition, wait_for_promise,
};
use crate::lab::{APP, Container, Lab, Pod, wait_until};

const DEVICES: &str = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";

/// Proves that CPUs and memory are placed on the NUMA node of a container's device.
/// The lab has no device plugin, so this records a device on node 1 as kubelet would, before kubelet admits the pod.
pub(super) fn devices_and_memory(lab: &Lab) -> Result<()> {
    start_plugin(lab, "--topology-policy single-numa-node --bind-memory")?;
    let sized = |name, amounts: serde_json::Value| {
        Pod::new(
            name,
            [telling(Container::unlimited(APP)).set("resources", json!({"requests": amounts, "limits": amounts}))],
        )
    };
    lab.undo_later(&format!("systemctl kill --signal=CONT kubelet; rm -f {DEVICES}"));
    lab.sh("systemctl kill --signal=STOP kubelet")?;
    lab.create(&sized("du", json!({"cpu": "2", "memory": "64Mi", "example.com/vf": "1"})))?;
    let entry = json!({"PodUID": lab.pod("du")?["metadata"]["uid"], "ContainerName": APP, "DeviceIDs": {"1": ["vf0"]}});
    lab.write(DEVICES, json!({"Data": {"PodDeviceEntries": [entry]}}).to_string())?;
    lab.sh("systemctl kill --signal=CONT kubelet")?;
    let (du, second_node) = (lab.container("du", APP)?, "6-11".parse::<CpuSet>()?);
    ensure!(first_cpus(lab, "du", APP)?.1.is_subset(&second_node), "its CPUs are not beside its device");
    ensure!(lab.read(&du.file("cpuset.mems"))? == "1", "its memory does not follow its CPUs");

    // More memory than one NUMA node has.
    let large = lab.run(&sized("large", json!({"cpu": "1", "memory": "2500Mi"})))?;
    wait_for_promise(lab, "large", APP, 1)?;
    ensure!(lab.read(&large.file("cpuset.mems.effective"))? == "0-1", "it is confined to a node that is too small");
    lab.kubectl(&["delete", "pod", "large"])?;

    lab.resize("du", 6)?;
    ensure!(wait_for_promise(lab, "du", APP, 6)? == second_node);
    lab.resize("du", 8)?;
    wait_for_condition(lab, "du", "ResizeDeferred")?;
    ensure!(lab.read(&du.file("cpuset.mems"))? == "1", "its memory nodes were rewritten");
    lab.ensure_no_violation()
}

/// Proves that a pod-level CPU set is split among its containers, and follows resizes of the pod.
/// This kubelet cannot resize pod-level resources, so it is frozen and its `allocated_pods_state` is edited.
pub(super) fn pod_set(lab: &Lab) -> Result<()> {
    start_plugin(lab, "--topology-policy best-effort --topology-scope pod")?;

    let containers = [telling(Container::new(APP, 2)), telling(Container::unlimited("side"))];
    let [du, web] =
        lab.run_all([Pod::new("du", containers).spec("resources", pod_budget(3)), Pod::shared("web", "")])?;
    let (own, pool) = (first_cpus(lab, "du", APP)?.1, first_cpus(lab, "du", "side")?.1);
    ensure!((own.len(), pool.len()) == (2, 1) && !own.intersects(&pool), "app has {own} and side has {pool}");
    lab.wait_for_cpus_assigned("du")?;
    let side = lab.container("du", "side")?;

    lab.freeze_kubelet()?;
    for cpus in [5, 3] {
        stage_pod_level_grant(lab, &du, cpus)?;
        let rest = wait_for_promise(lab, "du", "side", cpus as usize - 2)?;
        ensure!(pool.is_subset(&rest) && lab.effective(&side.cgroup)? == rest && lab.effective(&du.cgroup)? == own);
        wait_until("web has all the other CPUs", || Ok(lab.effective(&web.cgroup)?.len() == 12 - cpus as usize))?;
    }
    lab.ensure_no_violation()
}
