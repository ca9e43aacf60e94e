//! Converts between NRI's messages and the engine's types.

use std::path::Path;

use agent_engine::cpuset::CpuSet;
use agent_engine::enforce::{Adjustment, QuotaChange, RuntimeContainer, RuntimeResources};
use agent_engine::ids::ContainerId;
use agent_engine::pod::{SHARED_CPUS_ON, SHARED_CPUS_PREFIX};
use agent_engine::quantity::Quantity;
use agent_engine::status::Subject;
use agent_engine::topology::NumaId;

use super::api;

/// Kubelet sets this annotation itself, overriding any value in the pod.
const SOURCE_ANNOTATION: &str = "kubernetes.io/config.source";
const SHARES_PER_CPU: u64 = 1024;
const MAX_SHARES: i64 = 1 << 18;
/// The longest CFS period that the kernel takes, in microseconds.
const LONGEST_PERIOD: i64 = 1_000_000;
const NO_QUOTA: i64 = -1;
const CPUS_DIR: &str = "/run/pinwarden";

/// Converts an NRI pod and container to the engine's type.
pub(super) fn container(pod: &api::Sandbox, container: &api::Container) -> RuntimeContainer {
    let parent = pod.linux.as_ref().map_or("", |linux| &linux.cgroup_parent);
    RuntimeContainer {
        id: container.id.as_str().into(),
        subject: Subject {
            namespace: pod.namespace.as_str().into(),
            pod: pod.name.as_str().into(),
            container: container.name.as_str().into(),
            pod_uid: pod.uid.as_str().into(),
        },
        labels: pod.labels.iter().map(|(name, value)| (name.as_str().into(), value.as_str().into())).collect(),
        slice: agent_engine::cgroup_path::qos_slice(&parent.into()),
        asks_for_shared_cpus: (pod.annotations.get(&format!("{SHARED_CPUS_PREFIX}{}", container.name)))
            .is_some_and(|value| value == SHARED_CPUS_ON),
        is_static: pod.annotations.get(SOURCE_ANNOTATION).is_some_and(|source| source != "api"),
        resources: resources(container.linux.as_ref().and_then(|linux| linux.resources.as_ref())),
    }
}

/// Converts NRI's resources to the engine's type.
pub(super) fn resources(given: Option<&api::Resources>) -> RuntimeResources {
    let cpu = given.and_then(|given| given.cpu.clone()).unwrap_or_default();
    let positive = |number: Option<api::Number>| number.map(|number| number.value).filter(|&value| value > 0);
    // An unparsable list still means that someone set one, so it must not read as empty.
    let list = |text: &str| text.parse::<CpuSet>().or_else(|_| "0".parse()).unwrap_or_default();
    let mut found = RuntimeResources::default();
    // Kubelet rounds shares down, and caps them.
    let shares = positive(cpu.shares).filter(|&shares| shares < MAX_SHARES).map(i64::cast_unsigned);
    found.cpu_request = shares.map(|shares| Quantity::from_milli((shares * 1000).div_ceil(SHARES_PER_CPU)));
    found.has_quota = positive(cpu.quota).is_some();

    found.memory_limit = positive(given.and_then(|given| given.memory.as_ref()?.limit)).map(i64::cast_unsigned);
    found.cpus = list(&cpu.cpus);
    found.memory_nodes = list(&cpu.mems).iter().map(|node| NumaId(node.number())).collect();
    found
}

/// Builds the NRI adjustment for a container that is being created.
pub(super) fn adjust(adjustment: &Adjustment, mount: Option<api::Mount>) -> api::Adjust {
    api::Adjust {
        mounts: Vec::from_iter(mount),
        linux: Some(api::LinuxAdjust { resources: Some(nri_resources(adjustment)) }),
    }
}

/// Builds the NRI update of the container that the runtime asked about.
pub(super) fn update(container: &ContainerId, adjustment: &Adjustment) -> api::Update {
    let linux = Some(api::LinuxUpdate { resources: Some(nri_resources(adjustment)) });
    api::Update { container: container.raw().into(), linux, ignore_failure: true }
}

/// The cpuset, memory nodes and quota of `adjustment`, as NRI resources.
fn nri_resources(adjustment: &Adjustment) -> api::Resources {
    let (quota, period) = match adjustment.quota {
        QuotaChange::Keep => (None, None),
        QuotaChange::Lift => (Some(NO_QUOTA), None),
        QuotaChange::RecordOnly(cpus) => {
            (i64::try_from(cpus).ok().map(|cpus| cpus * LONGEST_PERIOD), Some(LONGEST_PERIOD))
        }
    };
    let cpu = api::Cpu {
        shares: None,
        quota: quota.map(|value| api::Number { value }),
        period: period.map(|value| api::Number { value }),
        cpus: adjustment.cpus.to_string(),
        mems: adjustment.memory_nodes.iter().map(|node| node.0.to_string()).collect::<Vec<_>>().join(","),
    };
    api::Resources { memory: None, cpu: Some(cpu) }
}

/// A read-only bind mount of the directory of `cpus.json`; a mount of the file would miss its replacement by rename.
/// `None` if the container's own mounts conflict with it.
pub(super) fn mount(source: &Path, container: &api::Container) -> Option<api::Mount> {
    let conflicts = |mount: &api::Mount| {
        let place = Path::new(mount.destination.strip_prefix("/var").unwrap_or(&mount.destination));
        place.starts_with(CPUS_DIR) || (place == Path::new("/run") && mount.kind != "tmpfs")
    };
    (!container.mounts.iter().any(conflicts)).then(|| api::Mount {
        destination: CPUS_DIR.into(),
        kind: "bind".into(),
        source: source.display().to_string(),
        options: ["bind", "ro", "nosuid", "nodev", "noexec"].map(String::from).into(),
    })
}
