//! The settings of kubelet that bear on CPUs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, EnumString};

use crate::cpuset::CpuSet;
use crate::quantity::Quantity;
use crate::text::Text;
use crate::time::{Duration, seconds};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, EnumIter)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum CpuPolicy {
    #[default]
    None,
    Static,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, EnumIter)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum TopologyPolicy {
    #[default]
    None,
    BestEffort,
    Restricted,
    SingleNumaNode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, EnumIter)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum TopologyScope {
    #[default]
    Container,
    Pod,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display, EnumString)]
pub enum MemoryPolicy {
    #[default]
    None,
    Static,
}

/// Kubelet's `name: value` options, as written; their names and values differ by version.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options(pub BTreeMap<Text, Text>);

impl Options {
    /// Whether the option is set to one of Go's spellings of true.
    pub fn is_on(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|value| matches!(value.raw(), "1" | "t" | "T" | "true" | "TRUE" | "True"))
    }

    /// Parses the policy option as a duration such as `5s`.
    pub(crate) fn span(&self, name: &str) -> Option<Duration> {
        go_duration(self.0.get(name)?.raw())
    }
}

/// Parses a non-negative Go duration, such as `1m30s` or `0`.
pub(super) fn go_duration(text: &str) -> Option<Duration> {
    if text == "0" { "0s" } else { text }.parse::<jiff::SignedDuration>().ok()?.try_into().ok()
}

/// A Kubernetes release, such as 1.34.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct KubeletVersion {
    pub major: u16,
    pub minor: u16,
}

/// Kubelet's file, drop-ins and flags, merged.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KubeletConfig {
    pub version: Option<KubeletVersion>,
    pub cpu_policy: CpuPolicy,
    pub cpu_policy_options: Options,
    #[serde(with = "seconds")]
    pub reconcile_period: Duration,
    pub topology_policy: TopologyPolicy,
    pub topology_scope: TopologyScope,
    pub topology_policy_options: Options,
    pub memory_policy: MemoryPolicy,
    /// `reservedSystemCPUs`; when empty, kubelet picks CPUs for `reserved_amount`.
    pub reserved_cpus: CpuSet,
    /// `kubeReserved.cpu` plus `systemReserved.cpu`.
    pub reserved_amount: Quantity,
    pub cfs_quota: bool,
    /// Only the gates that were set.
    pub feature_gates: BTreeMap<Text, bool>,
    /// Whether OpenShift's workload partitioning is on. A file on the node enables it, and no kubelet setting shows it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub workload_partitioning: bool,
    /// Whether `pinwarden.io/min-cpus` applies, as it does in `manage` and under no kubelet.
    #[serde(skip)]
    pub follows_min_cpus: bool,
}

impl Default for KubeletConfig {
    fn default() -> Self {
        Self {
            version: None,
            cpu_policy: CpuPolicy::default(),
            cpu_policy_options: Options::default(),
            reconcile_period: Duration::from_secs(10),
            topology_policy: TopologyPolicy::default(),
            topology_scope: TopologyScope::default(),
            topology_policy_options: Options::default(),
            memory_policy: MemoryPolicy::default(),
            reserved_cpus: CpuSet::new(),
            reserved_amount: Quantity::ZERO,
            cfs_quota: true,
            feature_gates: BTreeMap::new(),
            workload_partitioning: false,
            follows_min_cpus: false,
        }
    }
}

impl KubeletConfig {
    /// The settings by which `manage` allocates on a node with this kubelet configuration.
    pub(crate) fn for_manage(self) -> Self {
        Self { cpu_policy: CpuPolicy::Static, follows_min_cpus: true, ..self }
    }

    /// The CPU that kubelet takes off the node's allocatable amount.
    pub(crate) fn reserved_quantity(&self) -> Quantity {
        if self.reserved_cpus.is_empty() {
            self.reserved_amount
        } else {
            Quantity::from_whole(self.reserved_cpus.len())
        }
    }

    /// Whether only whole cores are assigned.
    pub(crate) fn assigns_whole_cores(&self) -> bool {
        self.cpu_policy_options.is_on("full-pcpus-only")
    }

    /// Whether the reserved CPUs are no part of the shared pool.
    pub fn keeps_reserved_cpus_apart(&self) -> bool {
        self.workload_partitioning || self.cpu_policy_options.is_on("strict-cpu-reservation")
    }

    /// Whether the feature gate is explicitly set to true.
    pub(crate) fn gate_is_on(&self, gate: &str) -> bool {
        self.feature_gates.get(gate) == Some(&true)
    }
}
