//! How an admission or a resize ends.

use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    /// The only outcome that changes CPUs.
    #[default]
    Applied,
    /// An admission that was refused.
    Rejected,
    /// A resize that waits for room.
    Deferred,
    /// A resize that was refused, and is not retried.
    Infeasible,
    /// A resize that waits for its gates to be removed.
    Gated,
}
