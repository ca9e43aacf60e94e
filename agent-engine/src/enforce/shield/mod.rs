//! Keeps the host off the promised CPUs by narrowing the operator's affinity settings, and restores them later.
//!
//! In each pass the caller reads each setting, calls [`Shield::decide`], saves [`Shield::store`], and only then writes.

mod knob;
mod store;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use self::knob::{Knob, ShieldPart};
use self::store::Narrowed;
pub use self::store::ShieldStore;
use super::contest::Contest;
use super::masks::FoundMask;
use crate::cpuset::CpuSet;
use crate::text::Text;
use crate::time::{Duration, Timestamp, between};

/// irqbalance shows a new ban only after its next round, which is 10 s away by default.
const APPLY_TIMEOUT: Duration = Duration::from_secs(25);

/// What to do with one setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ShieldStep {
    Nothing,
    Write(CpuSet),
    /// The setting allows only promised CPUs, and is left alone because it must not become empty.
    NoOtherCpu,
    /// Another writer keeps widening the setting, so the shield has given up.
    Contested,
}

/// The CPUs by which one setting is narrowed.
#[derive(Clone, Copy, Debug)]
pub struct ShieldCpus<'a> {
    pub promised: &'a CpuSet,
    pub online: &'a CpuSet,
    /// Isolated CPUs, onto which the kernel could move what leaves a promised one.
    pub avoided: &'a CpuSet,
}

impl ShieldCpus<'_> {
    /// `original` less the promised CPUs, and less the avoided ones if others remain. `None` if no online CPU is left.
    fn narrow(&self, original: &CpuSet) -> Option<CpuSet> {
        let rest = original - self.promised;
        let preferred = original.intersects(self.promised).then(|| &rest - self.avoided);
        preferred.into_iter().chain([rest]).find(|cpus| cpus.intersects(self.online))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Shield {
    boot: Text,
    narrowed: BTreeMap<Knob, Narrowed>,
    /// The writes that are not visible yet, each with when it was made.
    pending: BTreeMap<Knob, Timestamp>,
    /// The settings that another writer has changed, each with the value last read.
    contests: BTreeMap<Knob, (Contest, CpuSet)>,
}

impl Shield {
    /// Restores the shield from its store. Entries from another boot are dropped.
    pub fn resume(store: ShieldStore, boot: Text) -> Self {
        let narrowed = store.narrowed.into_iter().filter(|_| store.boot == boot);
        Self { narrowed: narrowed.map(|entry| (entry.knob.clone(), entry)).collect(), boot, ..Self::default() }
    }

    /// The state to save before writing, so that the original values survive a restart.
    pub fn store(&self) -> ShieldStore {
        ShieldStore { boot: self.boot.clone(), narrowed: self.narrowed.values().cloned().collect() }
    }

    /// The settings that the shield has changed and not yet restored.
    pub fn narrowed(&self) -> impl Iterator<Item = &Knob> {
        self.narrowed.keys()
    }

    /// The masks that a unit's threads had before the shield narrowed it.
    pub fn masks(&self, knob: &Knob) -> &[FoundMask] {
        self.narrowed.get(knob).map_or(&[], |entry| &entry.masks)
    }

    /// Replaces the recorded affinity masks of a unit's threads. Call it between [`Self::decide`] and saving the store.
    pub fn set_masks(&mut self, knob: &Knob, masks: Vec<FoundMask>) {
        if let Some(entry) = self.narrowed.get_mut(knob) {
            entry.masks = masks;
        }
    }

    /// Whether a write to `knob` has been made and is not visible yet.
    pub fn awaits(&self, knob: &Knob) -> bool {
        self.pending.contains_key(knob)
    }

    /// Decides what to write to a setting that reads `current`. With no promised CPUs, restores the original value.
    pub fn decide(&mut self, knob: &Knob, current: &CpuSet, cpus: ShieldCpus, now: Timestamp) -> ShieldStep {
        let promised = cpus.promised;
        let (original, was_undone) = self.original(knob, current, promised, now);
        let rest = cpus.narrow(&original);
        let has_room = rest.is_some();
        let desired = rest.unwrap_or_else(|| original.clone());
        if let Some((contest, last)) = self.contests.get_mut(knob) {
            if std::mem::replace(last, current.clone()) != *current {
                contest.record_other_write(now);
            }
            contest.expire(desired == *current, now);
        }
        let awaited = self.pending.contains_key(knob).then(|| self.narrowed.get(knob).map(|entry| &entry.written));
        match awaited.flatten() {
            Some(written) if *written == desired => return ShieldStep::Nothing,
            None if desired == *current => {
                if desired == original {
                    self.narrowed.remove(knob);
                } else if let Some(entry) = self.narrowed.get_mut(knob) {
                    entry.promised.clone_from(promised);
                }
                return if has_room || !original.intersects(promised) {
                    ShieldStep::Nothing
                } else {
                    ShieldStep::NoOtherCpu
                };
            }
            _ => {}
        }
        let narrows = desired != original;
        let has_rival_writer = was_undone || self.contests.get(knob).is_some_and(|(contest, _)| contest.has_given_up());
        if narrows && has_rival_writer {
            let (contest, _) =
                self.contests.entry(knob.clone()).or_insert_with(|| (Contest::default(), current.clone()));
            if !contest.allows_another(now) {
                return ShieldStep::Contested;
            }
            contest.record_repair(now);
        }
        let (written, earlier, masks) = (desired.clone(), Some(current.clone()), self.masks(knob).to_vec());
        let entry = Narrowed { knob: knob.clone(), original, written, earlier, promised: promised.clone(), masks };
        self.narrowed.insert(knob.clone(), entry);
        ShieldStep::Write(desired)
    }

    /// The operator's value of `knob`, and whether the shield's write was overwritten or never took effect.
    fn original(&mut self, knob: &Knob, current: &CpuSet, promised: &CpuSet, now: Timestamp) -> (CpuSet, bool) {
        let Some(entry) = self.narrowed.get_mut(knob) else { return (current.clone(), false) };
        if entry.written == *current {
            entry.earlier = None;
            self.pending.remove(knob);
        } else if entry.earlier.as_ref() == Some(current) {
            let is_overdue = self.pending.get(knob).is_some_and(|&made| between(made, now) >= APPLY_TIMEOUT);
            if is_overdue {
                self.pending.remove(knob);
            }
            return (entry.original.clone(), is_overdue);
        } else {
            // CRI-O and TuneD read a mask, flip some CPUs and write it back, with the shield's narrowing in it.
            let flipped = &entry.written ^ current;
            let is_edit = flipped.len() == 1 || flipped.is_subset(&(promised | &entry.promised));
            let hidden = if is_edit { &entry.original - &entry.written } else { CpuSet::new() };
            (entry.original, entry.written, entry.earlier) = (current | &hidden, current.clone(), None);
            self.pending.remove(knob);
            return (entry.original.clone(), true);
        }
        (entry.original.clone(), false)
    }

    /// Records that the write from [`Self::decide`] succeeded.
    pub fn wrote(&mut self, knob: &Knob, now: Timestamp) {
        let is_restored = self.narrowed.get(knob).is_some_and(|entry| entry.written == entry.original);
        if *knob == Knob::Irqbalance {
            // irqbalance reports the old ban for one more round, which must not be mistaken for the operator's.
            self.pending.insert(knob.clone(), now);
        } else if is_restored {
            self.forget(knob);
        } else if let Some(entry) = self.narrowed.get_mut(knob) {
            entry.earlier = None;
        }
    }

    /// Records that the write from [`Self::decide`] failed, so the setting is unchanged.
    pub fn failed(&mut self, knob: &Knob) {
        let Some(entry) = self.narrowed.get_mut(knob) else { return };
        if let Some(earlier) = entry.earlier.take() {
            entry.written = earlier;
        }
        if entry.written == entry.original {
            self.forget(knob);
        }
    }

    /// Stops tracking a setting that no longer exists, or that the shield no longer controls.
    pub fn forget(&mut self, knob: &Knob) {
        self.narrowed.remove(knob);
        self.pending.remove(knob);
    }
}
