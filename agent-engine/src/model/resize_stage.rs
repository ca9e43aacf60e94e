//! The stages that a resize goes through.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, IntoStaticStr};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display, EnumIter, IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ResizeStage {
    Requested,
    Gated,
    Deferred,
    Infeasible,
    Allocated,
    PromiseChanged,
    CpusetWritten,
    NeighboursGone,
    QuotaRight,
    ThreadsMoved,
}
