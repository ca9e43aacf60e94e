//! User space's half of the probes for stalls: it says which CPUs to watch, and takes what they recorded.

mod cpu;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::io;

use agent_common::Signals;
use agent_common::stalls::{SendKey, SendTotal, StallSlot};
use agent_engine::cpuset::Cpu;
use agent_engine::ids::{CgroupId, Pid};
use agent_engine::text::Text;
use agent_engine::time::Duration;
use agent_engine::view::{Source, SourceState};

pub(crate) use self::cpu::CpuStalls;
use self::cpu::{CpuReader, ForeignTask};
use super::link::Link;
use super::load::{ProbeError, Programs, refusal};
use super::programs::{
    FUNCTION_NAME, INTERRUPT_PROGRAMS, IPI_FUNCTION, ProgramInfo, X86_INTERRUPT_PROGRAMS, unseen_without,
};
use super::sys::{self, Mapped, Table};

/// The size of the cache of function names. A kernel has a few hundred that are queued as work or called by IPI.
const NAMES_KEPT: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WatchedCpu {
    pub owner: CgroupId,
    pub threshold: Duration,
    pub times_interrupts: bool,
}

/// What the probes recorded since they were last asked.
#[derive(Debug, Default)]
pub(crate) struct TakenStalls {
    pub cpus: BTreeMap<Cpu, (WatchedCpu, CpuStalls)>,
    pub sends: Vec<(SendKey, SendTotal)>,
    /// The names of the kernel functions in those, by their addresses.
    pub functions: BTreeMap<u64, Text>,
}

pub(super) struct Stalls {
    slots: Mapped<StallSlot>,
    senders: Table<SendKey, SendTotal>,
    watched: BTreeMap<Cpu, WatchedCpu>,
    readers: BTreeMap<Cpu, CpuReader>,
    unnamed_sends: BTreeMap<Cpu, u64>,
    functions: HashMap<u64, Option<Text>>,
    /// The interrupt probes' links, while they are wanted. A failure is not retried, since each try interrupts every
    /// CPU.
    interrupt_links: Option<Result<Vec<(ProgramInfo, Link)>, Text>>,
}

impl Stalls {
    /// Opens the maps in which the probes record stalls and their senders.
    pub(super) fn new(programs: &mut Programs) -> Result<Self, ProbeError> {
        let (slots, senders) = (programs.mapped("STALLS")?, programs.table("SENDERS")?);
        Ok(Self {
            slots,
            senders,
            watched: BTreeMap::default(),
            readers: BTreeMap::default(),
            unnamed_sends: BTreeMap::default(),
            functions: HashMap::default(),
            interrupt_links: None,
        })
    }

    /// Attaches or detaches the probes that time interrupts. Returns their state, or `None` if they are not wanted
    /// or still attaching.
    pub(super) fn time_interrupts(&mut self, is_wanted: bool, programs: &mut Programs) -> Option<SourceState> {
        if !is_wanted {
            self.interrupt_links = None;
            return None;
        }
        let links = self.interrupt_links.get_or_insert_with(|| {
            let x86 = X86_INTERRUPT_PROGRAMS.iter().filter(|_| cfg!(target_arch = "x86_64"));
            let function = (programs.state(Source::IpiProbes) == SourceState::Up).then_some(&IPI_FUNCTION);
            INTERRUPT_PROGRAMS
                .iter()
                .chain(x86)
                .chain(function)
                .map(|&info| Ok((info, programs.attach_raw(info)?)))
                .collect()
        });
        let failure = |(info, link): &(_, Link)| Some(refusal(*info, link.outcome()?.as_ref().err()?));
        if let Some(why) = links.iter().flatten().find_map(failure) {
            *links = Err(why);
        }
        Some(match links {
            Ok(links) => links.iter().all(|(_, link)| link.outcome().is_some()).then_some(SourceState::Up)?,
            Err(why) => SourceState::Down(format!("{why}; {}", unseen_without(Source::InterruptProbes)).into()),
        })
    }

    /// Sets which CPUs the probes watch for stalls, and each one's threshold and interrupt timing.
    pub(super) fn watch(&mut self, mut wanted: BTreeMap<Cpu, WatchedCpu>, now: u64) {
        wanted.retain(|cpu, _| cpu.index() < self.slots.len());
        for cpu in self.watched.keys().filter(|cpu| !wanted.contains_key(cpu)) {
            self.slots[cpu.index()].traced.set(0);
            self.slots[cpu.index()].threshold.set(0);
        }
        for (cpu, new) in wanted.iter().filter(|&(cpu, new)| self.watched.get(cpu) != Some(new)) {
            let slot = &self.slots[cpu.index()];
            if self.watched.get(cpu).is_none_or(|old| old.owner != new.owner) {
                self.readers.entry(*cpu).or_default().restart(slot, now);
            }
            slot.threshold.set(new.threshold.as_nanos().try_into().unwrap_or(u64::MAX));
            slot.traced.set(new.times_interrupts.into());
        }
        self.watched = wanted;
    }

    /// Starts the time in which every stall is recorded, on each watched CPU that no foreign task from before the watch
    /// still has. Call it once the promises are in force.
    pub(super) fn update_coverage(&mut self, foreign_task: impl Fn(Cpu) -> ForeignTask, now: u64) {
        for &cpu in self.watched.keys() {
            self.readers.entry(cpu).or_default().update_coverage(&self.slots[cpu.index()], foreign_task(cpu), now);
        }
    }

    /// Reads the stalls of each watched CPU since the last call.
    pub(super) fn take(&mut self, foreign_task: impl Fn(Cpu) -> ForeignTask, now: u64) -> TakenStalls {
        let mut taken = TakenStalls::default();
        for (&cpu, &watched) in &self.watched {
            let slot = &self.slots[cpu.index()];
            taken.cpus.insert(cpu, (watched, self.readers.entry(cpu).or_default().read(slot, foreign_task(cpu), now)));
            let unnamed = slot.unnamed_sends.get();
            let count = unnamed.wrapping_sub(self.unnamed_sends.insert(cpu, unnamed).unwrap_or(0));
            let key = SendKey { cpu: cpu.number(), kind: u32::MAX, ..SendKey::default() };
            taken.sends.extend((count > 0).then(|| (key, SendTotal { count, ..SendTotal::default() })));
        }
        taken
    }

    /// Adds the senders and kernel functions' names. Call it after taking the stalls, so that their senders are in the
    /// map.
    pub(super) fn add_names(
        &mut self,
        taken: &mut TakenStalls,
        signals: &Signals,
        programs: &Programs,
    ) -> io::Result<()> {
        if signals.has_senders.get() != 0 {
            signals.has_senders.set(0);
            taken.sends.extend(self.senders.drain()?);
        }
        let Some(program) = programs.descriptor(FUNCTION_NAME) else { return Ok(()) };
        let stalls = taken.cpus.values().flat_map(|(_, found)| found.ended.iter().chain(&found.ongoing));
        let addresses =
            stalls.map(|stall| stall.culprit.function).chain(taken.sends.iter().map(|(key, _)| key.function));
        for address in addresses.filter(|&address| address != 0) {
            if !self.functions.contains_key(&address) {
                if self.functions.len() >= NAMES_KEPT {
                    self.functions.clear();
                }
                signals.function_to_name.set(address);
                let printed = sys::iterate(program, Some(Pid(std::process::id())))?;
                // The kernel prints an address for which it has no name.
                let name = String::from_utf8_lossy(&printed).lines().next().map(Text::from);
                self.functions.insert(address, name.filter(|name| !name.raw().starts_with("0x")));
            }
            taken.functions.extend(self.functions[&address].clone().map(|name| (address, name)));
        }
        Ok(())
    }
}
