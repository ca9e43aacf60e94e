//! The allocation engine: which exclusive CPUs a container gets. Admission reproduces kubelet's static policy, and
//! resize follows KEP-5554.
//!
//! [`Node`] holds the pods and takes the requests. Each decision is drafted on a copy of the shared pool: `numa` picks
//! the NUMA nodes, `choose` picks CPUs there, and `admit` or `resize` takes the pod's containers through those in order.

mod admit;
mod allocator;
mod audit;
mod choose;
pub(crate) mod eligibility;
mod machine;
mod node;
mod numa;
mod numa_mask;
mod outcome;
pub mod plan;
mod policy;
mod preempt;
mod refusal;
pub(crate) mod request;
mod resize;

pub(crate) mod step;
mod tenants;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
pub(crate) mod tests;

pub use self::allocator::{Grant, Holding, reserved_cpus};
pub use self::audit::{Agreement, Audit};
pub use self::eligibility::pod_quota;
pub use self::node::Node;
pub(crate) use self::node::with_pod_cpus;
pub(crate) use self::node::{Decision, NodeError, resize_order, with_cpus};
pub(crate) use self::numa::misalignment::misalignment;
pub use self::outcome::Outcome;
pub use self::policy::{ConfigError, Rules, parse_version};
pub(crate) use self::refusal::Refusal;
pub use self::refusal::{Caveat, Caveats, Reason};
pub(crate) use self::step::Action;
pub use self::step::{Requests, Step, UNEVEN_CORES};

/// The steps that a decision is made of, for checking one at a time against test vectors.
pub mod parts {
    pub use super::choose::chooser::Chooser;
    pub use super::numa_mask::{Hint, Merger, NumaMask};
    pub use super::policy::PolicyOption;
}
