//! Corrects the runtime's own record of a container's cpuset, which a later resize would otherwise bring back.

use std::path::{Path, PathBuf};
use std::time::Duration;

use agent_engine::cpuset::CpuSet;
use agent_engine::ids::ContainerId;
use agent_engine::text::Text;
use cli_common::network_error::describe;

use crate::sources::grpc::{Client, Failure};

/// The CRI sockets of CRI-O, k3s and RKE2, k0s, `MicroK8s` and containerd. Docker's containerd can run beside the others.
const SOCKETS: [&str; 5] = [
    "run/crio/crio.sock",
    "run/k3s/containerd/containerd.sock",
    "run/k0s/containerd.sock",
    "var/snap/microk8s/common/run/containerd.sock",
    "run/containerd/containerd.sock",
];
/// CRI-O holds an update back while its container is stopping.
const TIMEOUT: Duration = Duration::from_secs(30);
/// Kubelet's default CFS period, in microseconds.
const QUOTA_PERIOD: i64 = 100_000;

pub(super) struct Runtime {
    socket: PathBuf,
    tasks: tokio::runtime::Runtime,
}

impl Runtime {
    /// The runtime that listens on `given`, or else on one of the usual sockets.
    pub(super) fn find(given: Option<&Path>, proc_root: &Path) -> Result<Self, Text> {
        let mut usual = SOCKETS.iter().map(|socket| proc_root.join("1/root").join(socket));
        let socket = given
            .map(Path::to_owned)
            .or_else(|| usual.find(|socket| std::os::unix::net::UnixStream::connect(socket).is_ok()));
        let socket = socket.ok_or("the runtime's socket was not found; give --runtime-socket")?;
        let tasks = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Text::message)?;
        Ok(Self { socket, tasks })
    }

    /// Sets the container's cpuset, and its quota in whole CPUs if one is given. The runtime keeps its other resources.
    pub(super) fn update(&self, id: &ContainerId, cpus: &CpuSet, quota: Option<usize>) -> Result<(), Text> {
        let quota = quota.and_then(|cpus| i64::try_from(cpus).ok()).map(|cpus| cpus * QUOTA_PERIOD);
        let linux =
            Resources { period: quota.map_or(0, |_| QUOTA_PERIOD), quota: quota.unwrap_or(0), cpus: cpus.to_string() };
        let request = Update { container: id.raw().into(), linux: Some(linux) };
        let call = async {
            let mut runtime = Client::connect(self.socket.clone()).await?;
            let update = runtime.call("/runtime.v1.RuntimeService/UpdateContainerResources", request);
            tokio::time::timeout(TIMEOUT, update).await?
        };
        self.tasks
            .block_on(call)
            .map_err(|error: Failure| format!("{}: {}", self.socket.display(), describe(&*error)).into())
    }
}

#[derive(prost::Message)]
struct Update {
    #[prost(string, tag = "1")]
    container: String,
    #[prost(message, optional, tag = "2")]
    linux: Option<Resources>,
}

#[derive(prost::Message)]
struct Resources {
    #[prost(int64, tag = "1")]
    period: i64,
    #[prost(int64, tag = "2")]
    quota: i64,
    #[prost(string, tag = "6")]
    cpus: String,
}
