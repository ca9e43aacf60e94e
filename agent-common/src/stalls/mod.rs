//! Each CPU's record of the times that it was taken from a runnable owner.
//!
//! Nothing here wakes user space, which reads the records with the other counters.

mod episode;
mod interrupts;
mod senders;
mod table;
mod throttle;

pub use self::episode::{Episode, Handover, Switching};
pub use self::interrupts::InterruptLevel;
pub use self::senders::{MAX_SENDERS, SendKey, SendKind, SendTotal};
pub use self::table::{CulpritKind, RawCulprit, StallRecord, StallTable, Unlisted};
pub use self::throttle::Throttle;
use crate::Shared;

#[derive(Default)]
#[repr(C)]
pub struct StallSlot {
    /// In nanoseconds; zero while the CPU is not watched.
    pub threshold: Shared<u64>,
    /// When its present owner got it.
    pub watched_since: Shared<u64>,
    /// Non-zero while its interrupts are timed.
    pub traced: Shared<u64>,
    /// Every CPU reads the words above, so those that this one writes are in other cache lines.
    padding: [u64; 5],
    pub episode: Episode,
    /// These three can interrupt one another, so each has its own table.
    pub tasks: StallTable,
    pub soft: InterruptLevel,
    pub hard: InterruptLevel,
    pub throttle: Throttle,
    /// IPIs and work for this CPU that found the map of senders full.
    pub unnamed_sends: Shared<u64>,
}
