//! Why enforcement waits.

use strum::IntoEnumIterator;

use crate::model::{Authority, Source};
use crate::view::NodeView;

/// Why nothing is being written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Pause {
    #[error("{}", why_source(*.0))]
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

/// The message for a pause caused by `source`.
fn why_source(source: Source) -> String {
    if source == Source::Allocators {
        "another allocator assigns CPUs on this node, or may".into()
    } else if Authority::iter().any(|authority| authority.source() == Some(source)) {
        format!("the source {source} is not up, or has not kept up with the containers")
    } else {
        format!("the source {source} is not up")
    }
}

/// Pauses if an unsupported allocator may be present: it could undo pinwarden's writes, or have its own undone.
pub(super) fn require_known_allocators(view: &NodeView) -> Result<(), Pause> {
    if view.sources.contains_key(&Source::Allocators) { require_up(view, &[Source::Allocators]) } else { Ok(()) }
}

/// Pauses unless all of `sources` are up.
pub(super) fn require_up(view: &NodeView, sources: &[Source]) -> Result<(), Pause> {
    sources.iter().find(|&&source| !view.is_up(source)).map_or(Ok(()), |&source| Err(Pause::Source(source)))
}
