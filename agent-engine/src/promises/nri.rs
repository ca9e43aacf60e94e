//! The cache that nri-plugins' resource policies keep. Only the topology-aware policy records its promises there.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

use super::{Record, RecordError, Terms, decode};
use crate::cpuset::CpuSet;
use crate::ids::{ContainerId, ContainerKey, ContainerName, PodUid};
use crate::model::Authority;
use crate::text::Text;
use crate::time::Timestamp;
use crate::topology::Topology;
use crate::view::{Lifecycle, NodeView};

const VERSION: &str = "1";
const TOPOLOGY_AWARE: &str = "topology-aware";
const HIDE_SIBLINGS: &str = "hide-hyperthreads.resource-policy.nri.io";
/// Go's spellings of true.
const TRUE: [&str; 6] = ["1", "t", "T", "true", "TRUE", "True"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cache {
    TopologyAware(Grants),
    /// A policy that records no promises, with its name, such as `balloons`.
    OtherPolicy(Text),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grants {
    exclusive: BTreeMap<ContainerId, Grant>,
    /// Every container that the policy has seen.
    listed: BTreeSet<ContainerId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Grant {
    key: ContainerKey,
    cpus: CpuSet,
    shares_pool: bool,
    /// The pod asked to be given one thread of each core.
    hides_siblings: bool,
    /// The cpuset that the policy last set. Releases before 0.14 save it late.
    last_set: Option<CpuSet>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Head {
    version: Text,
    policy_name: Text,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct File {
    pods: Option<BTreeMap<Text, CachedPod>>,
    containers: Option<BTreeMap<ContainerId, CachedContainer>>,
    #[serde(rename = "PolicyJSON")]
    policy: Option<PolicyData>,
}

#[derive(Deserialize)]
struct PolicyData {
    /// The allocations, as JSON embedded in a string.
    allocations: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Allocation {
    exclusive: CpuSet,
    /// Millicores of the shared pool.
    #[serde(default)]
    part: i64,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct CachedPod {
    pod: Sandbox,
}

#[derive(Deserialize)]
struct Sandbox {
    uid: PodUid,
    #[serde(default, rename = "annotations", deserialize_with = "sibling_annotations")]
    hiding: BTreeMap<String, bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct CachedContainer {
    ctr: Described,
}

#[derive(Deserialize)]
struct Described {
    pod_sandbox_id: Text,
    name: ContainerName,
    linux: Option<Linux>,
}

#[derive(Deserialize)]
struct Linux {
    resources: Option<Resources>,
}

#[derive(Deserialize)]
struct Resources {
    cpu: Option<CpuResources>,
}

#[derive(Deserialize)]
struct CpuResources {
    cpus: Option<String>,
}

/// Reads the `hide-hyperthreads` annotations, keyed by scope suffix: empty, `/pod` or `/container.NAME`. An invalid
/// value counts as false and never fails, since a pod's author sets them.
fn sibling_annotations<'de, D: Deserializer<'de>>(reader: D) -> Result<BTreeMap<String, bool>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Value {
        Text(String),
        Other(IgnoredAny),
    }
    let all = Option::<BTreeMap<String, Value>>::deserialize(reader)?;
    let setting = |(name, value): (String, Value)| {
        let is_on = matches!(value, Value::Text(value) if TRUE.contains(&value.as_str()));
        Some((name.strip_prefix(HIDE_SIBLINGS)?.to_owned(), is_on))
    };
    Ok(all.into_iter().flatten().filter_map(setting).collect())
}

/// Parses the cache file of NRI's topology-aware policy, which has its exclusive CPU grants.
pub fn cache(json: &str) -> Result<Cache, RecordError> {
    let not_understood = |why: String| RecordError::NotUnderstood(why.into());
    let Head { version, policy_name } = decode(json)?;
    if version.raw() != VERSION {
        return Err(not_understood(format!(
            "its version is \"{}\", and only {VERSION} is known",
            Text::excerpt(version.raw())
        )));
    }
    if policy_name.raw() != TOPOLOGY_AWARE {
        return Ok(Cache::OtherPolicy(Text::excerpt(policy_name.raw())));
    }
    let File { pods, containers, policy } = decode(json)?;
    let (pods, containers) = (pods.unwrap_or_default(), containers.unwrap_or_default());
    let allocations = policy.and_then(|policy| policy.allocations).map(|json| decode(&json)).transpose();
    let allocations: Option<BTreeMap<ContainerId, Allocation>> =
        allocations.map_err(|error| not_understood(format!("in PolicyJSON.allocations, {error}")))?;

    let mut exclusive = BTreeMap::new();
    for (id, allocation) in allocations.into_iter().flatten().filter(|(_, one)| !one.exclusive.is_empty()) {
        // The policy can drop a container before its grant, but only once that has stopped.
        let Some(container) = containers.get(&id).map(|cached| &cached.ctr) else { continue };
        let missing = || not_understood(format!("it has no pod for container {id}"));
        let pod = &pods.get(&container.pod_sandbox_id).ok_or_else(missing)?.pod;
        let scopes = [&format!("/container.{}", container.name.raw()), "/pod", ""];
        let last_set = || container.linux.as_ref()?.resources.as_ref()?.cpu.as_ref()?.cpus.as_ref()?.parse().ok();
        let grant = Grant {
            key: ContainerKey { pod: pod.uid.clone(), container: container.name.clone() },
            cpus: allocation.exclusive,
            shares_pool: allocation.part > 0,
            hides_siblings: scopes.into_iter().find_map(|scope| pod.hiding.get(scope)) == Some(&true),
            last_set: last_set(),
        };
        exclusive.insert(id, grant);
    }
    Ok(Cache::TopologyAware(Grants { exclusive, listed: containers.into_keys().collect() }))
}

impl Grants {
    /// Every exclusively granted CPU.
    pub fn cpus(&self) -> CpuSet {
        self.exclusive.values().map(|grant| &grant.cpus).collect()
    }

    /// The promises that the grants make. A grant is for one run of a container, so counts only while that has a
    /// cgroup.
    pub fn record(&self, modified: Timestamp, view: &NodeView) -> Record {
        let promise = |grant: &Grant| {
            let cpus =
                if grant.hides_siblings { first_threads(&grant.cpus, &view.topology) } else { grant.cpus.clone() };
            let terms = Terms {
                authority: Authority::NriTopologyAware,
                shares_pool: grant.shares_pool,
                follows_request: !grant.shares_pool && !grant.hides_siblings,
                is_complete: !grant.shares_pool && grant.last_set.as_ref() == Some(&cpus),
                rival: None,
            };
            (grant.key.clone(), (cpus, terms))
        };
        let is_alive = |id| view.containers.get(id).is_some_and(|one| one.lifecycle != Lifecycle::Exited);
        let promises = self.exclusive.iter().filter(|&(id, _)| is_alive(id)).map(|(_, grant)| promise(grant)).collect();
        let mut running =
            view.containers.iter().filter(|(_, one)| one.lifecycle == Lifecycle::Running && one.subject().is_some());
        Record { promises, is_current: running.all(|(id, _)| self.listed.contains(id)), modified }
    }
}

/// The first of `cpus` on each core. Offline CPUs are kept, so that they still raise a finding.
fn first_threads(cpus: &CpuSet, topology: &Topology) -> CpuSet {
    let mut cores = BTreeSet::new();
    cpus.iter().filter(|&cpu| topology.place(cpu).is_none_or(|place| cores.insert(place.core))).collect()
}
