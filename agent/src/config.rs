//! The settings that several commands share, as their flags.

use std::path::PathBuf;

use agent_engine::ids::NodeName;
use agent_engine::judge::{Exemptions, Selector, Settings, Share};
use agent_engine::stalls::{StallSettings, TracingPolicy};
use agent_engine::time::Duration;
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use cli_common::moment::parse_span;
use strum::IntoEnumIterator;

/// Where the node's files and its API server are.
#[derive(Args, Clone, Debug)]
pub struct NodeFlags {
    /// This node's name in the cluster [default: the host name]
    #[arg(long, env = "PINWARDEN_NODE_NAME", value_name = "NAME")]
    pub node_name: Option<String>,
    /// Credentials for the API server [default: in-cluster credentials, else no API server]
    #[arg(long, env = "PINWARDEN_KUBECONFIG", value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Kubelet's root directory
    #[arg(long, env = "PINWARDEN_KUBELET_DIR", value_name = "DIR", default_value = "/var/lib/kubelet")]
    pub kubelet_dir: PathBuf,
    /// Kubelet's configuration file [default: found from the running kubelet]
    #[arg(long, env = "PINWARDEN_KUBELET_CONFIG", value_name = "FILE")]
    pub kubelet_config: Option<PathBuf>,
    /// Where the host's cgroups are mounted
    #[arg(long, env = "PINWARDEN_CGROUP_ROOT", value_name = "DIR", default_value = "/sys/fs/cgroup")]
    pub cgroup_root: PathBuf,
    /// The directory that holds kubelet's links to container logs, in `containers`
    #[arg(long, env = "PINWARDEN_LOG_DIR", value_name = "DIR", default_value = "/var/log")]
    pub log_dir: PathBuf,
    /// Where the host's procfs is mounted
    #[arg(long, env = "PINWARDEN_PROC_ROOT", value_name = "DIR", default_value = "/proc")]
    pub proc_root: PathBuf,
    /// Where sysfs is mounted
    #[arg(long, env = "PINWARDEN_SYS_ROOT", value_name = "DIR", default_value = "/sys")]
    pub sys_root: PathBuf,
    /// How to name who writes cgroups: auto is fexit where it cannot wait on a promised CPU, else fanotify; on is fexit
    #[arg(long, env = "PINWARDEN_WRITE_PROBE", value_name = "STATE", default_value = "auto")]
    pub write_probe: WriteProbe,
}

impl NodeFlags {
    /// `--node-name`, or else the host name in lower case, as kubelet derives it.
    pub(crate) fn node_name(&self) -> NodeName {
        let host_name = || rustix::system::uname().nodename().to_string_lossy().to_lowercase();
        self.node_name.clone().unwrap_or_else(host_name).into()
    }
}

#[derive(Args, Clone, Debug)]
pub struct StateDir {
    /// Where the agent keeps its journal, its assignments and its socket
    #[arg(long = "state-dir", env = "PINWARDEN_STATE_DIR", value_name = "DIR", default_value = "/var/lib/pinwarden")]
    pub path: PathBuf,
}

#[derive(Args, Clone, Debug)]
pub struct JudgeFlags {
    /// How long the node may take to follow a change of promise [default: two of kubelet's reconcile periods plus 5s]
    #[arg(long, env = "PINWARDEN_SETTLE", value_name = "SPAN", value_parser = parse_span)]
    pub settle: Option<Duration>,
    /// How long a finding about an event stays after the last occurrence
    #[arg(long, env = "PINWARDEN_CLEAR_AFTER", value_name = "SPAN", value_parser = parse_span, default_value = "30s")]
    pub clear_after: Duration,
    /// The share of a promised CPU that noise may take before it is a violation, such as 0.5% [default: no limit]
    #[arg(long, env = "PINWARDEN_NOISE_BUDGET", value_name = "PERCENT")]
    pub noise_budget: Option<Share>,
    /// Pods that others pin on purpose, as NAMESPACE or NAMESPACE/label=value,...; repeat it, or separate with ;
    #[arg(long, env = "PINWARDEN_EXEMPT", value_name = "SELECTOR", value_delimiter = ';')]
    pub exempt: Vec<Selector>,
}

impl JudgeFlags {
    /// The judge's settings from these flags.
    pub(crate) fn settings(&self) -> Settings {
        let Self { settle, clear_after, noise_budget, exempt } = self.clone();
        Settings { settle, clear_after, noise_budget, exemptions: Exemptions(exempt), ..Settings::default() }
    }
}

#[derive(Args, Clone, Debug)]
pub(crate) struct StallFlags {
    /// A promised CPU that is taken from its runnable owner for longer is stalled; pinwarden.io/stall-threshold overrides it
    #[arg(long, env = "PINWARDEN_STALL_THRESHOLD", value_name = "SPAN", value_parser = parse_span, default_value = "1ms")]
    stall_threshold: Duration,
    /// The lowest threshold that a pod may ask for
    #[arg(long, env = "PINWARDEN_MIN_STALL_THRESHOLD", value_name = "SPAN", value_parser = parse_span, default_value = "10us")]
    min_stall_threshold: Duration,
    /// Whether a pod with its own threshold has its interrupts timed; unanimous is only while all with a promise have one
    #[arg(long, env = "PINWARDEN_INTERRUPT_TRACING", value_name = "POLICY", default_value = "unanimous", value_parser = one_of::<TracingPolicy>())]
    interrupt_tracing: TracingPolicy,
}

impl StallFlags {
    /// Returns `settings` with the stall settings from these flags.
    pub(crate) fn added_to(&self, settings: Settings) -> Settings {
        let stalls = StallSettings {
            threshold: self.stall_threshold,
            floor: self.min_stall_threshold,
            tracing: self.interrupt_tracing,
        };
        Settings { stalls, ..settings }
    }
}

/// A clap parser for an enum, which lists the variants as the possible values.
pub(crate) fn one_of<T>() -> impl TypedValueParser<Value = T>
where
    T: IntoEnumIterator + ToString + std::str::FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    // clap needs `'static` names. Leaking them is harmless, since the command line is parsed once.
    let names = T::iter().map(|value| &*value.to_string().leak());
    PossibleValuesParser::new(names).try_map(|name| name.parse::<T>())
}

/// How to learn who writes cgroups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum WriteProbe {
    // By fexit, even where attaching or detaching it can wait for a promised CPU.
    On,
    Off,
    // By fexit where that cannot wait for a promised CPU, and otherwise by fanotify.
    Auto,
    Fanotify,
}
