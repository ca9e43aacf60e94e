//! What `repair`, `manage` and the shield decide to write.
//!
//! Each is a state machine that turns a view into [`Order`]s and is then told their [`Outcome`]s. The agent does the
//! writing, and the judge verifies the result as it would anyone's.

mod contest;
mod due;
mod manage;
mod order;
mod pause;
mod rate_limit;
mod repair;
mod shield;
#[cfg(test)]
mod tests;

// Its name in 0.1.0.
#[doc(hidden)]
pub use self::TokenBucket as Allowance;
pub use self::manage::annotations::Annotations;
pub use self::manage::placements::{ContainerPlacement, Place, Placements};
pub use self::manage::runtime::{Adjustment, OnNoRoom, RuntimeContainer, RuntimeRecords, RuntimeResources};
pub use self::manage::store::{MemoryBinding, Store, StoreError};
pub use self::manage::{Job, Manage, Stored};
pub use self::order::{Order, Outcome, carry_out};
pub use self::pause::Pause;
pub use self::rate_limit::TokenBucket;
pub use self::repair::Repair;
pub use self::shield::{Knob, Shield, ShieldPart, ShieldStep, ShieldStore};
