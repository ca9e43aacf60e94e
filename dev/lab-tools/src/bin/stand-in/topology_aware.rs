//! Mocks the topology-aware policy: a Guaranteed container gets its whole CPUs, and the shared pool for any fraction.

use std::collections::BTreeMap;
use std::path::Path;

use agent_engine::cpuset::CpuSet;
use anyhow::Result;
use serde_json::{Value, json};

use crate::runtime::{self, Creation, Policy};
use crate::{pick, replace};

const CACHE: &str = "/var/lib/nri-resource-policy/cache";

#[derive(Default)]
struct TopologyAware {
    cpus: CpuSet,
    pods: BTreeMap<String, Value>,
    containers: BTreeMap<String, Value>,
    /// By container ID: its exclusive CPUs, and its millicores of the shared pool.
    grants: BTreeMap<String, (CpuSet, usize)>,
}

/// Writes an empty cache file, and serves the runtime, allocating from `cpus`.
pub fn run(cpus: CpuSet) -> Result<()> {
    let policy = TopologyAware { cpus, ..TopologyAware::default() };
    policy.save()?;
    runtime::serve(policy)
}

impl TopologyAware {
    /// Writes the policy's cache file, from which the agent reads the promises.
    fn save(&self) -> Result<()> {
        let grants = self.grants.iter().map(|(id, (cpus, part))| (id, json!({"Exclusive": cpus, "Part": part})));
        let allocations = serde_json::to_string(&grants.collect::<BTreeMap<_, _>>())?;
        let cache = json!({
            "Version": "1", "PolicyName": "topology-aware", "Pods": self.pods, "Containers": self.containers,
            "PolicyJSON": {"allocations": allocations},
        });
        replace(Path::new(CACHE), &cache)
    }
}

impl Policy for TopologyAware {
    fn create(&mut self, Creation { pod, container, environment }: &Creation) -> Result<Option<CpuSet>> {
        let is_guaranteed = pod
            .linux
            .as_ref()
            .is_some_and(|linux| agent_engine::cgroup_path::is_guaranteed(&linux.cgroup_parent.as_str().into()));
        let shares = || container.linux.as_ref()?.resources.as_ref()?.cpu.as_ref()?.shares;
        let millicores = usize::try_from(shares().unwrap_or_default().value * 1000 / 1024)?;
        let exclusive = pick(&self.pool(), if is_guaranteed { millicores / 1000 } else { 0 });
        let part = millicores - exclusive.len() * 1000;
        self.grants.insert(container.id.clone(), (exclusive.clone(), part));
        let cpus = if part == 0 && !exclusive.is_empty() { exclusive.clone() } else { &exclusive | &self.pool() };

        self.pods
            .insert(pod.id.clone(), json!({"Pod": {"id": pod.id, "uid": pod.uid, "annotations": pod.annotations}}));
        let described = json!({
            "id": container.id, "pod_sandbox_id": pod.id, "name": container.name, "env": environment,
            "linux": {"resources": {"cpu": {"cpus": cpus}}},
        });
        self.containers.insert(container.id.clone(), json!({"Ctr": described}));
        self.save()?;
        Ok((!exclusive.is_empty()).then_some(cpus))
    }

    fn stop(&mut self, id: &str) -> Result<bool> {
        let had_cpus = self.grants.remove(id).is_some_and(|(cpus, _)| !cpus.is_empty());
        self.save().map(|()| had_cpus)
    }

    fn pool(&self) -> CpuSet {
        &self.cpus - &self.grants.values().map(|(cpus, _)| cpus).collect()
    }
}
