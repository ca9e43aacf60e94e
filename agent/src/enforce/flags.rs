//! The flags that choose a mode, and those that stand in for kubelet's settings in `manage`.

use std::path::PathBuf;

use agent_engine::cpuset::CpuSet;
use agent_engine::enforce::{OnNoRoom, ShieldPart};
use agent_engine::kubelet::config::{CpuPolicy, KubeletConfig, Options, TopologyPolicy, TopologyScope};
use agent_engine::scheduler::reserved_mismatch;
use agent_engine::status::FindingKind;
use agent_engine::time::Duration;
use agent_engine::view::{Mode, Notice};
use clap::Args;
use clap::builder::BoolishValueParser;

use super::kubelet_settings::kubelet_settings;
use crate::config::{NodeFlags, one_of};
use cli_common::moment::parse_span;

/// Kubelet's feature gate for pod-level CPU sets. `manage` turns it on whether or not kubelet supports it.
const POD_SETS_GATE: &str = "PodLevelResourceManagers";

#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Enforcement")]
#[expect(clippy::struct_excessive_bools, reason = "each is a switch on the command line")]
pub(crate) struct EnforceFlags {
    /// observe changes nothing; repair writes kubelet's values back; manage assigns CPUs itself
    #[arg(long, env = "PINWARDEN_MODE", default_value = "observe", value_parser = one_of::<Mode>())]
    pub mode: Mode,
    /// Say what would be written, and write nothing
    #[arg(long, env = "PINWARDEN_DRY_RUN", value_parser = BoolishValueParser::new())]
    pub dry_run: bool,
    /// For repair and manage: what to keep off the CPUs that are promised now [default: nothing]
    #[arg(long, env = "PINWARDEN_SHIELD", value_name = "PART,...", value_delimiter = ',', value_parser = one_of::<ShieldPart>())]
    pub shield: Vec<ShieldPart>,
    /// For manage: CPUs that are never exclusive [default: kubelet's]
    #[arg(long, env = "PINWARDEN_RESERVED_CPUS", value_name = "LIST")]
    pub reserved_cpus: Option<CpuSet>,
    /// For manage: CPU policy options, such as full-pcpus-only=true [default: kubelet's]
    #[arg(long, env = "PINWARDEN_POLICY_OPTIONS", value_name = "NAME=VALUE,...", value_parser = parse_options)]
    pub policy_options: Option<Options>,
    /// For manage: the topology policy [default: kubelet's]
    #[arg(long, env = "PINWARDEN_TOPOLOGY_POLICY", value_name = "POLICY", value_parser = one_of::<TopologyPolicy>())]
    pub topology_policy: Option<TopologyPolicy>,
    /// For manage: what the topology policy aligns [default: kubelet's]
    #[arg(long, env = "PINWARDEN_TOPOLOGY_SCOPE", value_name = "SCOPE", value_parser = one_of::<TopologyScope>())]
    pub topology_scope: Option<TopologyScope>,
    /// For manage: among CPUs that rank alike, take those with the least noise
    #[arg(long, env = "PINWARDEN_PREFER_QUIET", value_parser = BoolishValueParser::new())]
    pub prefer_quiet: bool,
    /// For manage: bind each new owner's memory to the NUMA nodes of its CPUs, as pinwarden.io/bind-memory does for one pod
    #[arg(long, env = "PINWARDEN_BIND_MEMORY", value_parser = BoolishValueParser::new())]
    pub bind_memory: bool,
    /// For manage: whether a container that cannot be placed fails to be created, or starts on the shared pool
    #[arg(long, env = "PINWARDEN_ON_NO_ROOM", value_name = "CHOICE", default_value = "reject", value_parser = one_of::<OnNoRoom>())]
    pub on_no_room: OnNoRoom,
    /// For manage: what to do if kubelet's CPU policy is static as the agent starts
    #[arg(long, env = "PINWARDEN_IF_STATIC", value_name = "CHOICE", default_value = "refuse")]
    pub if_static: IfStatic,
    /// Keep the node's `NodeResourceTopology` current, for the NUMA-aware scheduler
    #[arg(long, env = "PINWARDEN_PUBLISH_TOPOLOGY", value_parser = BoolishValueParser::new())]
    pub publish_topology: bool,
    /// For manage: the longest that pinwarden.io/shrink-notice may hold back a shrink
    #[arg(long, env = "PINWARDEN_MAX_SHRINK_NOTICE", value_name = "SPAN", default_value = "1m", value_parser = parse_span)]
    pub max_shrink_notice: Duration,
    /// For manage: the state directory's path on the node, if the agent has it mounted elsewhere [default: --state-dir]
    #[arg(long, env = "PINWARDEN_HOST_STATE_DIR", value_name = "DIR")]
    pub host_state_dir: Option<PathBuf>,
    #[command(flatten)]
    pub nri: NriSocket,
    #[command(flatten)]
    pub systemd: SystemdSocket,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum IfStatic {
    #[default]
    Refuse,
    Observe,
}

#[derive(Args, Clone, Debug, Default)]
pub(crate) struct NriSocket {
    /// For manage: the container runtime's NRI socket
    #[arg(long, env = "PINWARDEN_NRI_SOCKET", value_name = "FILE", default_value = "/var/run/nri/nri.sock")]
    pub nri_socket: PathBuf,
}

#[derive(Args, Clone, Debug, Default)]
pub struct SystemdSocket {
    /// For repair and manage: systemd's private socket, used where containers are systemd scopes
    #[arg(long, env = "PINWARDEN_SYSTEMD_SOCKET", value_name = "FILE", default_value = "/run/systemd/private")]
    pub systemd_socket: PathBuf,
}

impl EnforceFlags {
    /// The flags that apply on this node: these, or `observe` if kubelet's policy is static and `--if-static` says so.
    pub(crate) fn for_node(self, node: &NodeFlags) -> Self {
        let stands_back = self.mode == Mode::Manage
            && self.if_static == IfStatic::Observe
            && matches!(kubelet_settings(node).0, Ok(CpuPolicy::Static));
        if stands_back { Self { mode: Mode::Observe, shield: Vec::new(), ..self } } else { self }
    }

    /// The `reserved_mismatch` advisory, if `manage`'s `--reserved-cpus` disagrees with kubelet. `kubelet` is kubelet's
    /// configuration before these flags override it.
    pub(super) fn reserved_mismatch(&self, kubelet: Option<&KubeletConfig>) -> Option<Notice> {
        let reserved = self.reserved_cpus.as_ref().filter(|_| self.mode == Mode::Manage)?;
        Some(Notice::of_node(FindingKind::ReservedMismatch, reserved_mismatch(reserved, kubelet?)?.into()))
    }

    /// Kubelet's configuration with these flags on top. Without kubelet's, the flags must at least reserve CPUs.
    pub(super) fn override_config(&self, kubelet: Option<KubeletConfig>) -> Option<KubeletConfig> {
        let mut config = kubelet.or_else(|| self.reserved_cpus.as_ref().map(|_| KubeletConfig::default()))?;
        config.reserved_cpus = self.reserved_cpus.clone().unwrap_or(config.reserved_cpus);
        config.cpu_policy_options = self.policy_options.clone().unwrap_or(config.cpu_policy_options);
        config.topology_policy = self.topology_policy.unwrap_or(config.topology_policy);
        config.topology_scope = self.topology_scope.unwrap_or(config.topology_scope);
        config.feature_gates.insert(POD_SETS_GATE.into(), true);
        Some(config)
    }
}

/// Parses `NAME=VALUE,...` as kubelet does. A name alone means `name=true`.
fn parse_options(text: &str) -> Result<Options, String> {
    let option = |item: &str| {
        let (name, value) = item.split_once('=').unwrap_or((item, "true"));
        let named = Some(name.trim()).filter(|name| !name.is_empty());
        named.map(|name| (name.into(), value.trim().into())).ok_or("write NAME=VALUE, such as full-pcpus-only=true")
    };
    Ok(Options(text.split(',').filter(|item| !item.trim().is_empty()).map(option).collect::<Result<_, _>>()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_replace_only_what_they_name() {
        let flags =
            EnforceFlags { policy_options: parse_options(" full-pcpus-only, a = b ,").ok(), ..Default::default() };
        let kubelet = KubeletConfig { reserved_cpus: "0".parse().unwrap(), ..KubeletConfig::default() };
        let config = flags.override_config(Some(kubelet.clone())).unwrap();
        assert!(config.cpu_policy_options.is_on("full-pcpus-only") && !config.cpu_policy_options.is_on("a"));
        assert_eq!(config.reserved_cpus, kubelet.reserved_cpus);
        assert_eq!(flags.override_config(None), None);
    }
}
