//! The timeline of one container's resize.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, IntoStaticStr};

use crate::model::ResizeStage;
use crate::quantity::Quantity;
use crate::text::Text;
use crate::time::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumIter, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ResizeState {
    /// Not granted yet: new, gated or deferred.
    Waiting,
    Infeasible,
    /// Granted, and not yet in force.
    Applying,
    Done,
    /// A later request took its place.
    Replaced,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StageReached {
    pub stage: ResizeStage,
    pub at: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resize {
    pub from: Quantity,
    pub to: Quantity,
    pub state: ResizeState,
    /// In the order reached.
    pub stages: Vec<StageReached>,
    /// Why it waits or was refused, in kubelet's or the engine's words.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<Text>,
}

impl Resize {
    /// Whether the two are one resize, at any stage.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        (self.from, self.to, self.stages.first()) == (other.from, other.to, other.stages.first())
    }
}
