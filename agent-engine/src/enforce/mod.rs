//! What `repair` and `manage` decide to write.
//!
//! Each is a state machine that turns a view into [`Order`]s and is then told their [`Outcome`]s. The agent does the
//! writing, and the judge verifies the result as it would anyone's.

mod allocate;
mod allowance;
mod annotations;
mod contest;
mod due;
mod manage;
mod order;
mod repair;
mod store;
#[cfg(test)]
mod tests;
mod witness;

pub use self::allowance::Allowance;
pub use self::annotations::Annotations;
pub use self::manage::{Job, Manage, Stored};
pub use self::order::{Order, Outcome, carry_out};
pub use self::repair::Repair;
pub use self::store::{Store, StoreError};
use crate::judge::Exemptions;
use crate::pod::Pod;
use crate::status::Subject;
use crate::view::{NodeView, Source};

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

fn need(view: &NodeView, sources: &[Source]) -> Result<(), Pause> {
    sources.iter().find(|&&source| !view.is_up(source)).map_or(Ok(()), |&source| Err(Pause::Source(source)))
}

/// The pod as a subject, with no container named.
fn subject_of(pod: &Pod) -> Subject {
    let (namespace, name) = (pod.metadata.namespace.clone(), pod.metadata.name.clone());
    Subject { namespace, pod: name, pod_uid: pod.kubelet_uid(), ..Subject::default() }
}

fn is_exempt(pod: &Pod, exemptions: &Exemptions) -> bool {
    exemptions.covers(&subject_of(pod), Some(pod))
}
