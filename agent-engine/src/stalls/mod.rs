//! Stalls: how closely each owner is watched, the records that are kept of it, and what they add up to.
//!
//! [`Tracing`] plans the watching, [`WatchLog`] turns judgements into [`WatchRecord`]s, and [`StallReport`] sums those.

mod causes;
mod ledger;
mod log;
mod record;
mod report;
#[cfg(test)]
mod tests;
mod tracing;

pub use self::causes::CauseTotal;
pub use self::log::WatchLog;
pub use self::record::{PodHash, WatchRecord, WatchRecords};
pub(crate) use self::report::EDGE;
pub use self::report::{Acquittal, ContainerResize, ContainerStall, Period, StallReport};
pub(crate) use self::tracing::own_threshold;
pub use self::tracing::{StallSettings, Tracing, TracingPolicy};
pub use crate::model::{
    Culprit, CulpritClass, CulpritTotal, Disturbances, NotSeen, Sent, SentKind, Stall, Task, Watch,
};
