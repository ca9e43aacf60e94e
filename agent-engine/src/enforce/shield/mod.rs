//! Keeps the host off the promised CPUs, by narrowing settings that the operator made and giving them back later.
//!
//! A pass goes: read each setting and [`Shield::decide`], save [`Shield::store`], and only then write.

mod knob;
mod store;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use self::knob::{Knob, ShieldPart};
use self::store::Narrowed;
pub use self::store::ShieldStore;
use super::contest::Contest;
use crate::cpuset::CpuSet;
use crate::text::Text;
use crate::time::{Duration, Timestamp, between};

/// irqbalance shows a new ban only after its next round, which is 10 s away by default.
const TIME_TO_TAKE: Duration = Duration::from_secs(25);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ShieldStep {
    Nothing,
    Write(CpuSet),
    /// It has only promised CPUs, and is never narrowed to none.
    NoOtherCpu,
    /// Another writer keeps widening it.
    Contested,
}

#[derive(Clone, Debug, Default)]
pub struct Shield {
    boot: Text,
    narrowed: BTreeMap<Knob, Narrowed>,
    /// When each write that does not show yet was made.
    pending: BTreeMap<Knob, Timestamp>,
    /// With the value that was last read.
    contests: BTreeMap<Knob, (Contest, CpuSet)>,
}

impl Shield {
    pub fn resume(store: ShieldStore, boot: Text) -> Self {
        let narrowed = store.narrowed.into_iter().filter(|_| store.boot == boot);
        Self { narrowed: narrowed.map(|entry| (entry.knob.clone(), entry)).collect(), boot, ..Self::default() }
    }

    pub fn store(&self) -> ShieldStore {
        ShieldStore { boot: self.boot.clone(), narrowed: self.narrowed.values().cloned().collect() }
    }

    /// Those that have yet to be given back.
    pub fn narrowed(&self) -> impl Iterator<Item = &Knob> {
        self.narrowed.keys()
    }

    /// Whether a write to it has yet to show.
    pub fn awaits(&self, knob: &Knob) -> bool {
        self.pending.contains_key(knob)
    }

    /// With no `promised` CPUs, this gives back what was taken.
    pub fn decide(
        &mut self,
        knob: &Knob,
        current: &CpuSet,
        promised: &CpuSet,
        online: &CpuSet,
        now: Timestamp,
    ) -> ShieldStep {
        let (original, was_undone) = self.original(knob, current, now);
        let rest = &original - promised;
        let has_room = rest.intersects(online);
        let wanted = if has_room { rest } else { original.clone() };
        if let Some((contest, last)) = self.contests.get_mut(knob) {
            if std::mem::replace(last, current.clone()) != *current {
                contest.stirred(now);
            }
            contest.expire(wanted == *current, now);
        }
        let awaited = self.pending.contains_key(knob).then(|| self.narrowed.get(knob).map(|entry| &entry.written));
        match awaited.flatten() {
            Some(written) if *written == wanted => return ShieldStep::Nothing,
            None if wanted == *current => {
                if wanted == original {
                    self.narrowed.remove(knob);
                }
                return if has_room || !original.intersects(promised) {
                    ShieldStep::Nothing
                } else {
                    ShieldStep::NoOtherCpu
                };
            }
            _ => {}
        }
        let narrows = wanted != original;
        let has_rival_writer = was_undone || self.contests.get(knob).is_some_and(|(contest, _)| contest.is_conceded());
        if narrows && has_rival_writer {
            let (contest, _) =
                self.contests.entry(knob.clone()).or_insert_with(|| (Contest::default(), current.clone()));
            if !contest.allows_another(now) {
                return ShieldStep::Contested;
            }
            contest.repaired(now);
        }
        let entry = Narrowed { knob: knob.clone(), original, written: wanted.clone(), earlier: Some(current.clone()) };
        self.narrowed.insert(knob.clone(), entry);
        ShieldStep::Write(wanted)
    }

    /// What the operator has set, and whether a value of the shield's has been replaced or never took.
    fn original(&mut self, knob: &Knob, current: &CpuSet, now: Timestamp) -> (CpuSet, bool) {
        let Some(entry) = self.narrowed.get_mut(knob) else { return (current.clone(), false) };
        if entry.written == *current {
            entry.earlier = None;
            self.pending.remove(knob);
        } else if entry.earlier.as_ref() == Some(current) {
            let is_overdue = self.pending.get(knob).is_some_and(|&made| between(made, now) >= TIME_TO_TAKE);
            if is_overdue {
                self.pending.remove(knob);
            }
            return (entry.original.clone(), is_overdue);
        } else {
            self.forget(knob);
            return (current.clone(), true);
        }
        (entry.original.clone(), false)
    }

    /// The write that was decided on has been made.
    pub fn wrote(&mut self, knob: &Knob, now: Timestamp) {
        let is_given_back = self.narrowed.get(knob).is_some_and(|entry| entry.written == entry.original);
        if *knob == Knob::Irqbalance {
            // Its old ban shows for one more round, and must not be taken for the operator's.
            self.pending.insert(knob.clone(), now);
        } else if is_given_back {
            self.forget(knob);
        } else if let Some(entry) = self.narrowed.get_mut(knob) {
            entry.earlier = None;
        }
    }

    /// The write was refused, so the setting is as it was.
    pub fn failed(&mut self, knob: &Knob) {
        let Some(entry) = self.narrowed.get_mut(knob) else { return };
        if let Some(earlier) = entry.earlier.take() {
            entry.written = earlier;
        }
        if entry.written == entry.original {
            self.forget(knob);
        }
    }

    /// For a setting that is no longer there, or no longer the shield's.
    pub fn forget(&mut self, knob: &Knob) {
        self.narrowed.remove(knob);
        self.pending.remove(knob);
    }
}
