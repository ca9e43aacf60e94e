//! Detects another writer that keeps undoing pinwarden's writes, and backs off.

use crate::model::Cause;
use crate::time::{Duration, Timestamp, between};

/// The most repairs of one drift within [`WINDOW`], after which repair gives up.
pub(super) const ROUNDS: usize = 5;
/// The period over which repairs are counted, and how long the other writer must be idle before repair retries.
const WINDOW: Duration = Duration::from_mins(5);
/// A contest ends early once someone has corrected the cpuset and it has stayed correct this long.
const STABLE_PERIOD: Duration = Duration::from_secs(30);

/// The recent repairs of one cpuset or shield setting, and whether pinwarden has given up on it.
#[derive(Clone, Debug, Default)]
pub(super) struct Contest {
    repairs: Vec<Timestamp>,
    /// When the other writer was last active since repair gave up. `None` if repair has not given up.
    given_up: Option<Timestamp>,
    /// The last other process that wrote the cpuset.
    pub rival: Option<Cause>,
}

impl Contest {
    /// Whether `repair` or the shield has stopped fighting another writer over this cpuset or setting.
    pub(crate) fn has_given_up(&self) -> bool {
        self.given_up.is_some()
    }

    /// Records that someone other than pinwarden changed or wrote the cpuset, which extends the back-off.
    pub(crate) fn record_other_write(&mut self, now: Timestamp) {
        self.given_up = self.given_up.map(|_| now);
    }

    /// Counts one of pinwarden's own repairs of the contested cpuset.
    pub(crate) fn record_repair(&mut self, now: Timestamp) {
        self.repairs.push(now);
    }

    /// Whether another repair is allowed. Gives up after [`ROUNDS`] recent repairs.
    pub(crate) fn allows_another(&mut self, now: Timestamp) -> bool {
        self.repairs.retain(|&at| between(at, now) < WINDOW);
        if self.given_up.is_none() && self.repairs.len() >= ROUNDS {
            self.given_up = Some(now);
        }
        self.given_up.is_none()
    }

    /// Ends the back-off once the other writer has been idle long enough. `is_right`: the cpuset is as desired.
    pub(crate) fn expire(&mut self, is_right: bool, now: Timestamp) {
        let expiry = if is_right { STABLE_PERIOD } else { WINDOW };
        if self.given_up.take_if(|other_write_at| between(*other_write_at, now) >= expiry).is_some() {
            self.repairs.clear();
        }
    }
}
