//! The allocation engine: which exclusive CPUs a container gets. Admission reproduces kubelet's static policy, and
//! resize follows KEP-5554.
//!
//! [`Node`] holds the pods and takes the requests. Each decision is drafted on a copy of the shared pool: `numa` picks
//! the NUMA nodes, `choose` picks CPUs there, and `admit` or `resize` takes the pod's containers through those in order.

mod admit;
mod allocator;
mod audit;
mod choose;
pub mod eligibility;
mod machine;
mod node;
mod numa;
pub mod plan;
mod policy;
mod preempt;
mod refusal;
mod request;
mod resize;
pub mod scenario;
mod step;
mod tenants;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;

pub use self::allocator::{Grant, Holding, reserved_cpus};
pub use self::audit::{Agreement, Audit};
pub(crate) use self::node::with_pod_cpus;
pub use self::node::{Decision, Node, NodeError, Outcome, resize_order, with_cpus};
pub use self::numa::misalignment::{Misalignment, misalignment};
pub use self::policy::{ConfigError, Rules, parse_version};
pub use self::preempt::Victims;
pub use self::refusal::{Caveat, Caveats, Reason, Refusal};
pub use self::step::{Action, Requests, Retried, Step, UNEVEN_CORES};

/// The steps that a decision is made of, for checking one at a time against test vectors.
pub mod parts {
    pub use super::choose::chooser::Chooser;
    pub use super::numa::mask::{Hint, Merger, NumaMask};
    pub use super::policy::PolicyOption;
}
