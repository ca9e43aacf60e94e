//! Reads kubelet's CPU policy and configuration, for the checks that precede any write.

use agent_engine::kubelet::config::{CpuPolicy, KubeletConfig};

use crate::config::NodeFlags;
use crate::sources::checkpoint::{self, CheckpointError};
use crate::sources::kubelet;
use cli_common::input::InputError;

/// Kubelet's CPU policy and configuration. The policy is `static` if the checkpoint or the configuration says so.
pub(super) fn kubelet_settings(node: &NodeFlags) -> (Result<CpuPolicy, InputError>, Option<KubeletConfig>) {
    let config = kubelet::read_config(kubelet::find(&node.proc_root).as_ref(), node.kubelet_config.as_deref()).ok();
    let policy = match (checkpoint::read(&node.kubelet_dir), config.as_ref().map(|config| config.cpu_policy)) {
        (_, Some(CpuPolicy::Static)) => Ok(CpuPolicy::Static),
        (Ok(checkpoint), _) => Ok(checkpoint.policy),
        (Err(CheckpointError::Refused(error) | CheckpointError::Unreadable(error)), configured) => {
            configured.ok_or(error)
        }
    };
    (policy, config)
}
