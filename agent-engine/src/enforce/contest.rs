//! Notices a second writer who keeps undoing a repair, and gives way.

use crate::model::Cause;
use crate::time::{Duration, Timestamp, between};

/// This many repairs of the same drift within [`MEMORY`] are the last.
pub(super) const ROUNDS: usize = 5;
/// Also how long the other writer must keep still before repair tries again.
const MEMORY: Duration = Duration::from_mins(5);
/// A cpuset that someone has put right, and that stays right this long, ends the contest early.
const PEACE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default)]
pub(super) struct Contest {
    repairs: Vec<Timestamp>,
    /// The latest sign of the other writer since repair gave up.
    conceded: Option<Timestamp>,
    pub rival: Option<Cause>,
}

impl Contest {
    pub(crate) fn is_conceded(&self) -> bool {
        self.conceded.is_some()
    }

    /// The cpuset changed or was written, and not by pinwarden.
    pub(crate) fn stirred(&mut self, now: Timestamp) {
        self.conceded = self.conceded.map(|_| now);
    }

    pub(crate) fn repaired(&mut self, now: Timestamp) {
        self.repairs.push(now);
    }

    /// Gives up if one more repair would be too many.
    pub(crate) fn allows_another(&mut self, now: Timestamp) -> bool {
        self.repairs.retain(|&at| between(at, now) < MEMORY);
        if self.conceded.is_none() && self.repairs.len() >= ROUNDS {
            self.conceded = Some(now);
        }
        self.conceded.is_none()
    }

    pub(crate) fn expire(&mut self, is_right: bool, now: Timestamp) {
        let expiry = if is_right { PEACE } else { MEMORY };
        if self.conceded.take_if(|stirred| between(*stirred, now) >= expiry).is_some() {
            self.repairs.clear();
        }
    }
}
