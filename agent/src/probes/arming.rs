//! Decides when a shared CPU may stop judging its context switches. `docs/dev/probes.md` says why that is sound.

use agent_common::{DISARMABLE_CPUS, Slot};

/// One scan can miss a thread that changes its ID by an exec.
const CLEAR_SCANS: u8 = 2;

#[derive(Default)]
pub(super) struct Arming {
    /// By CPU: its count of sightings after the last scan, and for how many whole scans that has stood.
    cpus: Vec<(u64, u8)>,
}

impl Arming {
    /// Makes every CPU check its context switches in full, and invalidates its cached verdicts.
    pub(super) fn arm_all(&mut self, slots: &[Slot]) {
        self.cpus.clear();
        for slot in slots {
            slot.advance_generation();
        }
    }

    /// Restores the fast path on the shared CPUs where no owner's thread has been seen lately. Call it after each scan
    /// of the owners' threads.
    pub(super) fn after_scan(&mut self, slots: &[Slot]) {
        for (cpu, slot) in slots.iter().enumerate().take(DISARMABLE_CPUS as usize) {
            let sightings = slot.sightings.get();
            match self.cpus.get_mut(cpu) {
                None => self.cpus.push((sightings, 0)),
                Some(known) if known.0 != sightings => *known = (sightings, 0),
                Some((_, scans)) if *scans < CLEAR_SCANS => {
                    *scans += 1;
                    if *scans == CLEAR_SCANS {
                        slot.disarm(sightings);
                    }
                }
                Some(_) => {}
            }
        }
    }
}
