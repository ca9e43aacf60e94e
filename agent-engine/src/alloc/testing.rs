//! Machines, configurations and pods for the engine's tests.

use serde_json::{Value, json};

use crate::cpuset::CpuSet;
use crate::kubelet::config::{CpuPolicy, KubeletConfig, Options, TopologyPolicy};
use crate::pod::Pod;
use crate::topology::{CoreId, CpuPlace, NumaId, SocketId, Topology, UncoreId};

/// Parses a CPU list.
pub(crate) fn cpus(list: &str) -> CpuSet {
    list.parse().unwrap()
}

/// A topology with `nodes` per socket, `cores` per node and `threads` per core.
/// SMT siblings have adjacent numbers, and every two cores share a cache.
pub(crate) fn machine(sockets: u32, nodes: u32, cores: u32, threads: u32) -> Topology {
    let place = |cpu: u32| CpuPlace {
        cpu: cpu.try_into().unwrap(),
        core: CoreId(cpu / threads * threads),
        uncore: UncoreId(cpu / threads / 2),
        numa: NumaId(cpu / threads / cores),
        socket: SocketId(cpu / threads / cores / nodes),
    };
    Topology { cpus: (0..sockets * nodes * cores * threads).map(place).collect(), ..Topology::default() }
}

/// A static-policy configuration with the given options on.
pub(crate) fn config(reserved: &str, options: &[&str], topology_policy: TopologyPolicy) -> KubeletConfig {
    KubeletConfig {
        cpu_policy: CpuPolicy::Static,
        cpu_policy_options: Options(options.iter().map(|&name| (name.into(), "true".into())).collect()),
        reserved_cpus: cpus(reserved),
        topology_policy,
        ..KubeletConfig::default()
    }
}

/// Resources that are Guaranteed once the requests default to the limits.
pub(crate) fn limits(cpu: &str) -> Value {
    json!({"limits": {"cpu": cpu, "memory": "1Gi"}})
}

/// A pod with this spec, whose name is also its UID.
pub(crate) fn manifest(name: &str, spec: &Value) -> Pod {
    serde_json::from_value(json!({"metadata": {"name": name, "uid": name}, "spec": spec})).unwrap()
}

/// A Guaranteed pod from words such as `init:setup=4 sidecar:proxy=1 app=2`.
pub(crate) fn guaranteed(containers: &str) -> Pod {
    let (mut init, mut apps) = (Vec::new(), Vec::new());
    for (name, cpu) in containers.split(' ').map(|word| word.split_once('=').unwrap()) {
        match name.split_once(':') {
            Some(("sidecar", name)) => {
                init.push(json!({"name": name, "resources": limits(cpu), "restartPolicy": "Always"}));
            }
            Some((_, name)) => init.push(json!({"name": name, "resources": limits(cpu)})),
            None => apps.push(json!({"name": name, "resources": limits(cpu)})),
        }
    }
    manifest("pod", &json!({"initContainers": init, "containers": apps}))
}
