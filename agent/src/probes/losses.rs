//! Keeps account of what the probes could not record, so that unseen time is never taken for clean time.

use std::collections::BTreeMap;
use std::{io, mem};

use agent_common::Signals;
use agent_engine::text::Text;
use agent_engine::view::Source;
use strum::{Display, EnumIter, IntoStaticStr};

use super::load::Programs;
use super::sys::Mapped;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum DropReason {
    /// An event found the ring buffer full.
    RingFull,
    /// A stretch or a new cgroup found its map full.
    MapFull,
    /// The kernel skipped a probe that was already running on that CPU.
    Recursion,
}

pub(super) struct Losses {
    signals: Mapped<Signals>,
    /// Recursion misses by source, cached at each collection since the query takes a system call for each program.
    misses: BTreeMap<Source, u64>,
    reported_runs_full: u64,
    reported_events: u64,
    failure: Option<Text>,
}

impl Losses {
    pub(super) fn new(signals: Mapped<Signals>) -> Self {
        Self { signals, misses: BTreeMap::new(), reported_runs_full: 0, reported_events: 0, failure: None }
    }

    /// The flags and loss counters that the probes share with the agent.
    pub(super) fn signals(&self) -> &Signals {
        &self.signals[0]
    }

    /// Records a failed read or write of a map, so that the time counts as unknown.
    pub(super) fn note_failure(&mut self, action: &str, error: &io::Error) {
        self.failure = Some(format!("cannot {action}: {error}").into());
    }

    /// Records that a CPU's slot could not be read, so that the time counts as unknown.
    pub(super) fn note_unread_cpu(&mut self, cpu: u32) {
        self.failure = Some(format!("CPU {cpu} stayed in the middle of a context switch, and was not read").into());
    }

    /// Why runs went unrecorded since the last call, if any did.
    pub(super) fn take_gap(&mut self, programs: &Programs) -> Option<Text> {
        let earlier_misses = self.missed(Source::SchedulerProbes);
        match programs.recursion_misses() {
            Ok(misses) => self.misses = misses,
            Err(error) => self.note_failure("ask how often the kernel skipped the probes", &error),
        }
        let missed = self.missed(Source::SchedulerProbes).saturating_sub(earlier_misses);
        let runs_full = self.signals().runs_full.get();
        let unrecorded = runs_full - mem::replace(&mut self.reported_runs_full, runs_full);
        self.failure.take().or_else(|| match (unrecorded, missed) {
            (0, 0) => None,
            (0, _) => Some(format!("the kernel skipped the probe on {missed} context switches").into()),
            _ => Some(format!("the probes' map was full, so {unrecorded} stretches were not recorded").into()),
        })
    }

    /// Whether any event went unsent since the last call.
    pub(super) fn take_lost_events(&mut self) -> bool {
        let lost =
            self.signals().ring_full.get() + self.missed(Source::WriteProbes) + self.missed(Source::LifecycleProbes);
        mem::replace(&mut self.reported_events, lost) != lost
    }

    /// How many observations the probes have dropped, by reason.
    pub(super) fn totals(&self) -> BTreeMap<DropReason, u64> {
        let signals = self.signals();
        BTreeMap::from([
            (DropReason::RingFull, signals.ring_full.get()),
            (DropReason::MapFull, signals.runs_full.get() + signals.cgroups_full.get()),
            (DropReason::Recursion, self.misses.values().sum()),
        ])
    }

    /// How often the kernel has skipped the probes of `source` for recursion.
    fn missed(&self, source: Source) -> u64 {
        self.misses.get(&source).copied().unwrap_or(0)
    }
}
