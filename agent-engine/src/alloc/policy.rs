//! The allocator's settings, checked as kubelet checks them when it starts.

use std::collections::BTreeSet;

use strum::{Display, EnumIter, EnumString, IntoEnumIterator};

use super::machine::{Level, Machine};
use super::numa_mask::NumaMask;
use crate::cpuset::CpuSet;
use crate::kubelet::config::{KubeletConfig, KubeletVersion, Options, TopologyPolicy};
use crate::text::Text;

const MAX_NODES_OPTION: &str = "max-allowable-numa-nodes";
pub(super) const CLOSEST_NODES_OPTION: &str = "prefer-closest-numa-nodes";
const DEFAULT_MAX_NODES: usize = 8;

/// Which kubelet's choices to reproduce.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString)]
pub enum Rules {
    /// Releases up to 1.37.
    #[default]
    #[strum(serialize = "1.36")]
    V1_36,
    #[strum(serialize = "1.38")]
    V1_38,
}

impl Rules {
    /// The rules for a kubelet version; those up to 1.37 if the version is not known.
    pub(crate) fn of(version: Option<KubeletVersion>) -> Self {
        if version >= Some(Self::V1_38.version()) { Self::V1_38 } else { Self::V1_36 }
    }

    /// A kubelet version that follows these rules.
    pub fn version(self) -> KubeletVersion {
        KubeletVersion { major: 1, minor: if self == Self::V1_38 { 38 } else { 36 } }
    }
}

/// Reads a Kubernetes version such as `1.36` or `v1.36.3`.
pub fn parse_version(text: &str) -> Option<KubeletVersion> {
    let minor = text.trim_start_matches('v').strip_prefix("1.")?.split('.').next()?.parse().ok()?;
    Some(KubeletVersion { major: 1, minor })
}

/// An option of the static policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString, EnumIter)]
#[strum(serialize_all = "kebab-case")]
pub enum PolicyOption {
    FullPcpusOnly,
    DistributeCpusAcrossNuma,
    AlignBySocket,
    DistributeCpusAcrossCores,
    StrictCpuReservation,
    PreferAlignCpusByUncorecache,
}

/// A configuration with which kubelet would not start. Each message begins with the setting's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("topology: there are no CPUs")]
    NoCpus,
    #[error("cpuManagerPolicyOptions: unknown option \"{0}\"; the options are {all}", all = option_names())]
    UnknownOption(Text),
    #[error("{setting}: {name} is \"{value}\", which is not {expected}")]
    BadValue { setting: &'static str, name: Text, value: Text, expected: &'static str },
    #[error("cpuManagerPolicyOptions: {0} needs the feature gate {1}, which is switched off")]
    GateOff(PolicyOption, &'static str),
    #[error("cpuManagerPolicyOptions: {0} cannot be combined with {1}")]
    Conflict(PolicyOption, PolicyOption),
    #[error("cpuManagerPolicyOptions: align-by-socket cannot be used {0}")]
    CannotAlignBySocket(&'static str),
    #[error(
        "topologyManagerPolicyOptions: unknown option \"{0}\"; the options are {CLOSEST_NODES_OPTION}, {MAX_NODES_OPTION}"
    )]
    UnknownTopologyOption(Text),
    #[error("topologyManagerPolicy: {nodes} NUMA nodes are more than {allowed}; raise the option {MAX_NODES_OPTION}")]
    TooManyNodes { nodes: usize, allowed: usize },
    #[error("topologyManagerPolicy: NUMA node IDs must be below {}", NumaMask::LIMIT)]
    NodeIdTooHigh,
    #[error("reservedSystemCPUs: CPUs {0} are not in the topology")]
    ReservedOutside(CpuSet),
    #[error("kubeReserved and systemReserved: {0} CPUs cannot be reserved on this topology")]
    ReservedTooMany(usize),
}

/// Every policy option's name, separated by commas.
fn option_names() -> String {
    PolicyOption::iter().map(|option| option.to_string()).collect::<Vec<_>>().join(", ")
}

/// Validates `cpuManagerPolicyOptions` as kubelet does, and returns the options that are on.
pub(super) fn checked_options(
    config: &KubeletConfig,
    machine: &Machine,
) -> Result<BTreeSet<PolicyOption>, ConfigError> {
    use PolicyOption::{
        AlignBySocket, DistributeCpusAcrossCores, DistributeCpusAcrossNuma, FullPcpusOnly, PreferAlignCpusByUncorecache,
    };
    let mut on = BTreeSet::new();
    // The delay of a shrink changes no choice of CPUs.
    for name in config.cpu_policy_options.0.keys().filter(|name| name.raw() != "scale-delay-time") {
        let option = name.raw().parse().map_err(|_| ConfigError::UnknownOption(Text::excerpt(name.raw())))?;
        if parse_bool_option("cpuManagerPolicyOptions", &config.cpu_policy_options, name)? {
            on.insert(option);
        }
    }
    // An unset gate is accepted, so that a simulation need not list it.
    for (option, gate) in
        [(AlignBySocket, "CPUManagerPolicyAlphaOptions"), (DistributeCpusAcrossCores, "CPUManagerPolicyAlphaOptions")]
    {
        if on.contains(&option) && config.feature_gates.get(gate) == Some(&false) {
            return Err(ConfigError::GateOff(option, gate));
        }
    }
    for (one, other) in [
        (DistributeCpusAcrossCores, FullPcpusOnly),
        (DistributeCpusAcrossCores, DistributeCpusAcrossNuma),
        (PreferAlignCpusByUncorecache, DistributeCpusAcrossCores),
        (PreferAlignCpusByUncorecache, DistributeCpusAcrossNuma),
    ] {
        if on.contains(&one) && on.contains(&other) {
            return Err(ConfigError::Conflict(one, other));
        }
    }
    if on.contains(&AlignBySocket) {
        if config.topology_policy == TopologyPolicy::SingleNumaNode {
            return Err(ConfigError::CannotAlignBySocket("with topologyManagerPolicy single-numa-node"));
        }
        if machine.units(Level::Socket).len() > machine.units(Level::Numa).len() {
            return Err(ConfigError::CannotAlignBySocket("on a machine with more sockets than NUMA nodes"));
        }
    }
    Ok(on)
}

/// Validates the topology manager's options and its limit on NUMA nodes, as kubelet does.
pub(super) fn check_topology_manager(config: &KubeletConfig, machine: &Machine) -> Result<(), ConfigError> {
    const SETTING: &str = "topologyManagerPolicyOptions";
    if config.topology_policy == TopologyPolicy::None {
        return Ok(());
    }
    let mut allowed = DEFAULT_MAX_NODES;
    for (name, value) in &config.topology_policy_options.0 {
        match name.raw() {
            CLOSEST_NODES_OPTION => drop(parse_bool_option(SETTING, &config.topology_policy_options, name)?),
            MAX_NODES_OPTION => {
                let number = value.raw().parse().ok().filter(|&number| number >= DEFAULT_MAX_NODES);
                allowed = number.ok_or_else(|| bad_value(SETTING, name, value, "a number of 8 or more"))?;
            }
            _ => return Err(ConfigError::UnknownTopologyOption(Text::excerpt(name.raw()))),
        }
    }
    let nodes = machine.node_ids.len().max(machine.distances.len());
    if nodes > allowed {
        return Err(ConfigError::TooManyNodes { nodes, allowed });
    }
    if machine.node_ids.iter().any(|id| id.0 >= NumaMask::LIMIT) {
        return Err(ConfigError::NodeIdTooHigh);
    }
    Ok(())
}

/// Parses the option `name` as a Go boolean. `setting` is for the error message.
fn parse_bool_option(setting: &'static str, options: &Options, name: &Text) -> Result<bool, ConfigError> {
    let value = &options.0[name];
    let on = options.is_on(name.raw());
    let off = matches!(value.raw(), "0" | "f" | "F" | "false" | "FALSE" | "False");
    if on || off { Ok(on) } else { Err(bad_value(setting, name, value, "true or false")) }
}

/// The error for a policy option whose value is not the `expected` kind.
fn bad_value(setting: &'static str, name: &Text, value: &Text, expected: &'static str) -> ConfigError {
    ConfigError::BadValue { setting, name: name.clone(), value: Text::excerpt(value.raw()), expected }
}
