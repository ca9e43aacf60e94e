//! What the scheduler must know of a node: its `NodeResourceTopology`, and whether it overestimates the node's CPUs.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use xxhash_rust::xxh64::xxh64;

use crate::cpuset::CpuSet;
use crate::kubelet::config::{KubeletConfig, TopologyPolicy, TopologyScope};
use crate::model::Source;
use crate::pod::{Phase, Pod};
use crate::status::Status;
use crate::topology::NumaId;
use crate::view::{MemoryAmount, NodeView};

/// How pinwarden's own `--reserved-cpus` disagrees with what kubelet reserves, if it keeps back more CPUs than kubelet
/// does or leaves out some of kubelet's.
pub fn reserved_mismatch(reserved: &CpuSet, kubelet: &KubeletConfig) -> Option<String> {
    let (counted, promisable) = (kubelet.reserved_quantity(), &kubelet.reserved_cpus - reserved);
    if reserved.len() > counted.rounded_up() {
        Some(format!(
            "--reserved-cpus {reserved} keeps {} CPUs back and kubelet only {counted}, so the scheduler sends pods that get no room",
            reserved.len()
        ))
    } else {
        (!promisable.is_empty()).then(|| {
            format!(
                "--reserved-cpus {reserved} lets CPUs {promisable} be promised, which kubelet reserves for the system"
            )
        })
    }
}

/// The memory of one NUMA node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeMemory {
    pub total: MemoryAmount,
    pub free: MemoryAmount,
}

/// The part of a `NodeResourceTopology` that comes from a judgement.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResourceTopology {
    policy: TopologyPolicy,
    scope: TopologyScope,
    fingerprint: String,
    zones: BTreeMap<NumaId, Zone>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Zone {
    capacity: usize,
    allocatable: usize,
    available: usize,
    distances: Vec<(NumaId, u32)>,
}

impl ResourceTopology {
    /// Builds the node's `NodeResourceTopology`; `None` while the pods, the free CPUs or kubelet's settings are not
    /// known.
    pub fn of(view: &NodeView, status: &Status) -> Option<Self> {
        let (config, free) = view.kubelet.as_ref().zip(status.free.as_ref()).filter(|_| view.is_up(Source::Pods))?;
        // The scheduler's filter knows nothing of cores.
        let in_whole_cores = || view.topology.whole_cores(free).values().flatten().collect();
        let usable: CpuSet = if config.assigns_whole_cores() { in_whole_cores() } else { free.clone() };
        let zone = |(numa, cpus): (NumaId, CpuSet)| {
            let row = view.topology.distances.get(&numa).into_iter().flatten().copied();
            let zone = Zone {
                capacity: cpus.len(),
                allocatable: (&cpus - &status.reserved).len(),
                available: cpus.count_common(&usable),
                distances: view.topology.distances.keys().copied().zip(row).collect(),
            };
            (numa, zone)
        };
        // The plugin compares the fingerprint with the node's running pods.
        let running = view.pods.values().filter(|pod| pod.status.phase == Phase::Running);
        Some(Self {
            policy: config.topology_policy,
            scope: config.topology_scope,
            fingerprint: fingerprint(running.map(AsRef::as_ref)),
            zones: view.topology.grouped(|place| place.numa).into_iter().map(zone).collect(),
        })
    }

    /// The object's `attributes` and `zones`.
    ///
    /// A zone offers all its ordinary memory: nothing is refused for lack of it, and the free amount changes all the time.
    pub fn fields(&self, memory: &BTreeMap<NumaId, NodeMemory>) -> Value {
        let name_of = |numa: &NumaId| format!("node-{}", numa.0);
        let resource = |name: &str, [capacity, allocatable, available]: [String; 3]| json!({"name": name, "capacity": capacity, "allocatable": allocatable, "available": available});
        let zone = |(numa, zone): (&NumaId, &Zone)| {
            let mut resources =
                vec![resource("cpu", [zone.capacity, zone.allocatable, zone.available].map(|count| count.to_string()))];
            if let Some(NodeMemory { total, free }) = memory.get(numa) {
                let ordinary = total.ordinary.saturating_sub(total.huge.values().sum());
                resources.push(resource("memory", [total.ordinary, ordinary, ordinary].map(binary_quantity)));
                resources.extend(total.huge.iter().map(|(size, &all)| {
                    let amounts = [all, all, free.huge.get(size).copied().unwrap_or_default()];
                    resource(&format!("hugepages-{}", binary_quantity(*size)), amounts.map(binary_quantity))
                }));
            }
            let costs = zone.distances.iter().filter(|(to, _)| self.zones.contains_key(to));
            let costs: Value = costs.map(|(to, value)| json!({"name": name_of(to), "value": value})).collect();
            json!({"name": name_of(numa), "type": "Node", "costs": costs, "resources": resources})
        };
        let attributes = [
            ("topologyManagerPolicy", self.policy.to_string()),
            ("topologyManagerScope", self.scope.to_string()),
            ("nodeTopologyPodsFingerprint", self.fingerprint.clone()),
            ("nodeTopologyPodsFingerprintMethod", "all".into()),
        ];
        json!({
            "attributes": attributes.map(|(name, value)| json!({"name": name, "value": value})),
            "zones": self.zones.iter().map(zone).collect::<Value>(),
        })
    }
}

/// Bytes in Kubernetes' canonical form, on which the name of a huge page resource depends.
fn binary_quantity(bytes: u64) -> String {
    let units = [(30, "Gi"), (20, "Mi"), (10, "Ki")];
    let exact = units.into_iter().find(|&(shift, _)| bytes != 0 && bytes.trailing_zeros() >= shift);
    exact.map_or_else(|| bytes.to_string(), |(shift, unit)| format!("{}{unit}", bytes >> shift))
}

/// Hashes the pods' namespaces and names into the fingerprint by which the scheduler knows that a
/// `NodeResourceTopology` accounts for the pods that it has sent.
fn fingerprint<'a>(pods: impl Iterator<Item = &'a Pod>) -> String {
    let hash = |pod: &Pod| xxh64(pod.metadata.name.raw().as_bytes(), xxh64(pod.metadata.namespace.raw().as_bytes(), 0));
    let mut hashes: Vec<_> = pods.map(hash).collect();
    hashes.sort_unstable();
    format!("pfp0v001{:016x}", xxh64(&hashes.into_iter().flat_map(u64::to_le_bytes).collect::<Vec<_>>(), 0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::alloc::testing::{config, cpus, machine};
    use crate::model::SourceState;

    #[test]
    fn fingerprints_are_those_of_the_schedulers_library() {
        let pods = [("ran", "du-7"), ("default", "a")].map(|(namespace, name)| {
            serde_json::from_value::<Pod>(json!({"metadata": {"namespace": namespace, "name": name}})).unwrap()
        });
        assert_eq!(fingerprint(pods[..0].iter()), "pfp0v001ef46db3751d8e999");
        assert_eq!(fingerprint(pods.iter()), "pfp0v001f0c02c65fb7cae39");
    }

    #[test]
    fn a_zone_offers_only_cpus_that_can_be_assigned_and_names_huge_pages_as_pods_do() {
        let total = MemoryAmount { ordinary: 8 << 30, huge: [(2 << 20, 1 << 30), (1 << 30, 0)].into() };
        let free = MemoryAmount { ordinary: 1, huge: [(2 << 20, 512 << 20)].into() };
        let memory = [(NumaId(0), NodeMemory { total, free })].into();
        let status = Status { reserved: cpus("0"), free: Some(cpus("1,4-11")), ..Status::default() };
        for (options, available) in [(&[][..], "3"), (&["full-pcpus-only"], "2")] {
            let view = NodeView {
                topology: machine(2, 1, 3, 2),
                kubelet: Some(config("0", options, TopologyPolicy::SingleNumaNode)),
                sources: [(Source::Pods, SourceState::Up)].into(),
                ..NodeView::default()
            };
            let fields = ResourceTopology::of(&view, &status).unwrap().fields(&memory);
            let rows = fields["zones"][0]["resources"].as_array().unwrap().iter();
            let rows: Vec<_> =
                rows.map(|row| ["name", "allocatable", "available"].map(|key| row[key].as_str().unwrap())).collect();
            let pages = [["hugepages-2Mi", "1Gi", "512Mi"], ["hugepages-1Gi", "0", "0"]];
            assert_eq!(rows, [["cpu", "5", available], ["memory", "7Gi", "7Gi"], pages[0], pages[1]]);
        }
    }

    #[test]
    fn reserving_more_or_other_cpus_than_kubelet_is_a_mismatch() {
        let by_list = config("0-1", &[], TopologyPolicy::None);
        let by_amount = KubeletConfig { reserved_amount: "1500m".parse().unwrap(), ..KubeletConfig::default() };
        let found = |reserved, kubelet| reserved_mismatch(&cpus(reserved), kubelet).unwrap_or_default();
        assert_eq!([found("0-1", &by_list), found("4-5", &by_amount), found("0", &by_amount)], [""; 3]);
        assert!(found("0-2", &by_amount).contains("no room") && found("0,2", &by_list).contains("CPUs 1 be promised"));
    }
}
