//! Decides what `repair`, `manage` and the shield write.
//!
//! Each is a state machine that turns a view into [`Order`]s and is then given their [`OrderOutcome`]s. The agent does
//! the writing, and the judge verifies the result as it would any other writer's.

mod contest;
mod due;
mod manage;
mod masks;
mod order;
mod pause;

mod repair;
mod shield;
#[cfg(test)]
mod tests;

pub use self::manage::annotations::Annotations;
pub use self::manage::placements::{ContainerPlacement, CpuPlacement, Placements, SliceState};
pub use self::manage::runtime::{Adjustment, OnNoRoom, QuotaChange, RuntimeContainer, RuntimeResources};
pub use self::manage::stopping::{KillingEvent, stopping_pod};
pub use self::manage::store::{Store, StoreError};
pub use self::manage::{Job, Manage, ManageSettings, Stored};
pub use self::masks::{FoundMask, OwnMasks, ThreadMask};
pub use self::order::{Order, OrderOutcome, carry_out};
pub use self::pause::Pause;

pub use self::repair::Repair;
pub use self::shield::{Knob, Shield, ShieldCpus, ShieldPart, ShieldStep, ShieldStore};
