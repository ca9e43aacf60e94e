//! Types shared by the view, the status and the parsers, and exported through `status`, `stalls` and `view`.

mod account;
mod assignments;
mod authority;
mod cause;
mod disturbances;
mod finding_kind;
mod mode;
mod resize_stage;
mod source;
mod stall;
mod subject;
mod tally;
mod watch;

pub use self::account::{Account, AccountSlice, Charge, Migration, MigrationReason};
pub use self::assignments::{AllocatedPod, Assignment, Assignments};
pub use self::authority::Authority;
pub(crate) use self::authority::Terms;
pub use self::cause::Cause;
pub use self::disturbances::{CulpritTotal, Disturbances, Sent, SentKind};
pub use self::finding_kind::{FindingKind, Severity};
pub use self::mode::Mode;
pub use self::resize_stage::ResizeStage;
pub(crate) use self::source::sources;
pub use self::source::{Source, SourceState};
pub use self::stall::{Culprit, CulpritClass, Mechanism, Stall, Task};
pub use self::subject::Subject;
pub use self::tally::{MigrationScope, Tally};
pub use self::watch::{NotSeen, Watch};
