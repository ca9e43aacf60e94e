//! Why enforcement waits.

use crate::model::Source;
use crate::view::NodeView;

/// Why nothing is being written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Pause {
    #[error("the source {0} is not up")]
    Source(Source),
    #[error("kubelet's CPU policy is not known to be {0}")]
    Policy(crate::kubelet::config::CpuPolicy),
    #[error("kubelet's pod-resources API and its checkpoint disagree")]
    Disputed,
    #[error("kubelet's configuration is not known; set --kubelet-config, or give --reserved-cpus")]
    NoConfig,
    #[error(transparent)]
    BadConfig(crate::alloc::ConfigError),
}

pub(super) fn need(view: &NodeView, sources: &[Source]) -> Result<(), Pause> {
    sources.iter().find(|&&source| !view.is_up(source)).map_or(Ok(()), |&source| Err(Pause::Source(source)))
}
