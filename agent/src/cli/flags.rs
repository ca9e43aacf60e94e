//! Flags that several commands share.

use std::path::PathBuf;

use agent_engine::ids::NodeName;
use agent_engine::time::Duration;
use clap::Args;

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
}

impl NodeFlags {
    /// Kubelet lowers the host name's case to get the node's name.
    pub fn node_name(&self) -> NodeName {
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

/// A span such as `500ms`, `5s`, `1h30m` or `7d`.
pub fn parse_span(text: &str) -> Result<Duration, String> {
    let days_are_24_hours = jiff::SpanRelativeTo::days_are_24_hours();
    let span = text.parse::<jiff::Span>().and_then(|span| span.to_duration(days_are_24_hours));
    span.ok().and_then(|span| span.try_into().ok()).ok_or_else(|| "write a span such as 500ms, 5s, 1h30m or 7d".into())
}
