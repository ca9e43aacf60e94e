//! Loads the kernel probes and reads what they count.

mod arming;
pub mod btf;
mod events;
mod link;
mod load;
mod losses;
mod object;
mod open_runs;
mod owners;
mod programs;
mod setup;
mod stalls;
mod support;
mod sys;
mod tasks;
mod threads;
mod writes;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use agent_common::stalls::{CulpritKind, RawCulprit};
use agent_common::{Comm, MAP_ENTRIES, RunKey, RunTotal, Slot};
use agent_engine::cpuset::{Cpu, CpuSet};
use agent_engine::ids::{CgroupId, Pid};
use agent_engine::status::{MigrationScope, Tally};
use agent_engine::text::Text;
use agent_engine::time::Duration;
use agent_engine::view::{Source, SourceState};

use self::arming::Arming;
pub(crate) use self::events::Actor;
pub(crate) use self::events::comm_text;
pub use self::events::{Event, EventKind, Moved};
pub(crate) use self::load::ProbeError;
use self::load::Programs;
pub(crate) use self::load::prime_loader;
pub use self::losses::DropReason;
use self::losses::Losses;
use self::open_runs::OpenRuns;
pub use self::owners::OwnedCpus;
use self::owners::Owners;
pub(crate) use self::programs::SOURCES;
pub use self::setup::ProbeSetup;
use self::stalls::Stalls;
pub(crate) use self::stalls::{CpuStalls, TakenStalls, WatchedCpu};
use self::sys::{Mapped, Table};
use self::threads::ThreadReader;
pub(crate) use self::threads::{OwnerThreads, ThreadReadings};
use self::writes::Writes;
pub(crate) use self::writes::{NoticedWrite, NoticedWrites};
use crate::clock;
pub use crate::config::WriteProbe;
pub use crate::sources::cgroups::CgroupVersion;
use cli_common::input::{self, SizeLimit};

/// What the probes counted since they were last asked.
#[derive(Clone, Debug, Default)]
pub struct Collected {
    pub runs: Vec<RawRun>,
    /// By the owner's own cgroup.
    pub migrations: Vec<(CgroupId, MigrationScope, u64)>,
    /// Why some runs may be missing.
    pub gap: Option<Text>,
}

/// Time on a promised CPU by someone other than its owner, or by an owner off its CPUs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RawRun {
    pub cpu: Cpu,
    pub cgroup: CgroupId,
    pub who: Who,
    /// The process of the task that had the longest stretch.
    pub pid: Pid,
    pub comm: Text,
    /// A stretch that spans several collections counts in the first, and is `longest` for all its length so far.
    pub tally: Tally,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Who {
    User,
    KernelThread,
    /// A followed thread.
    Stray {
        home: CgroupId,
    },
}

/// The attached probes. Dropping this detaches them. Its descriptor is readable when there are events.
pub struct Probes {
    setup: ProbeSetup,
    writes: Writes,
    programs: Programs,
    slots: Mapped<Slot>,
    runs: [Table<RunKey, RunTotal>; 2],
    /// The half of the double buffer, in `slots` and `runs`, that the probe is filling.
    half: u32,
    owners: Owners,
    open_runs: OpenRuns,
    arming: Arming,
    /// No tracepoint fires on an offline CPU, so its slot goes on showing the `migration` thread that took it down.
    offline: CpuSet,
    stalls: Stalls,
    threads: ThreadReader,
    ring: events::EventReader,
    losses: Losses,
}

impl Probes {
    /// Attaches every probe that this kernel takes; [`Self::sources`] says which it did not.
    pub fn attach(setup: &ProbeSetup) -> Result<Self, ProbeError> {
        Self::attach_with_capacity(setup, MAP_ENTRIES)
    }

    /// Attaches the probes with only `entries` entries in each hash map, so that a test can fill them.
    pub fn attach_with_capacity(setup: &ProbeSetup, entries: u32) -> Result<Self, ProbeError> {
        let mut programs = Programs::prepare(setup, entries)?;
        programs.attach_missing();
        let mut probes = Self {
            setup: setup.clone(),
            slots: programs.mapped("SLOTS")?,
            runs: [programs.table("RUNS_0")?, programs.table("RUNS_1")?],
            half: 0,
            owners: Owners::new(&mut programs)?,
            open_runs: OpenRuns::default(),
            arming: Arming::default(),
            offline: CpuSet::new(),
            stalls: Stalls::new(&mut programs)?,
            threads: ThreadReader::new(&mut programs)?,
            ring: events::EventReader::new(&mut programs)?,
            losses: Losses::new(programs.mapped("SIGNALS")?),
            writes: Writes::attach(setup, &mut programs),
            programs,
        };
        probes.programs.finish_loading();
        probes.reseed();
        Ok(probes)
    }

    /// Whether each group of probes is attached, or why not.
    pub fn sources(&self) -> BTreeMap<Source, SourceState> {
        let state =
            |source| if source == Source::WriteProbes { self.writes.state() } else { self.programs.state(source) };
        SOURCES.into_iter().map(|source| (source, state(source))).collect()
    }

    /// Has fanotify name the writers of the cgroups mounted here, whenever fexit does not.
    pub(crate) fn watch_writes(&mut self, hierarchy: &Path) {
        self.writes.fall_back_on(hierarchy, &mut self.programs);
        self.programs.attach_budget = link::AttachBudget::default();
        self.programs.finish_loading();
    }

    /// How writers are named, and what that way misses.
    pub(crate) fn describe_writes(&self) -> Option<String> {
        self.writes.description()
    }

    /// Stops naming cgroup writers by fexit if real-time tasks can now starve kernel work, or pins the fexit probe if
    /// detaching it could hang. Returns whether the method has changed, as it also does when a late attach returns.
    pub(crate) fn follow_tuning(&mut self) -> bool {
        let changed = self.writes.follow_tuning(&mut self.programs);
        if changed {
            self.programs.finish_loading();
        }
        changed
    }

    /// Returns when fanotify has seen a cgroup write, which [`Self::noticed_writes`] then gives. Safe to cancel.
    pub(crate) async fn write_noticed(&self) {
        self.writes.changed().await;
    }

    /// Takes the cgroup writes that fanotify has seen. Take these before the events, which then name every cgroup in
    /// them.
    pub(crate) fn noticed_writes(&self) -> NoticedWrites {
        self.writes.take()
    }

    /// Whether the agent's process IDs are not the kernel's own.
    fn is_nested(&self) -> bool {
        self.programs.support.nested_in.is_some()
    }

    /// Whether a probe is down that another try might bring up.
    pub(crate) fn has_failures(&self) -> bool {
        self.programs.has_failures() || self.writes.is_missing()
    }

    /// Whether a slow attach has finished, so that [`Self::attach_missing`] has something to do.
    pub(crate) fn has_late_outcome(&self) -> bool {
        self.programs.has_late_outcome()
    }

    /// Retries the probes that failed to attach, and leaves the others as they are.
    pub(crate) fn attach_missing(&mut self) {
        let was_blind = self.programs.state(Source::SchedulerProbes) != SourceState::Up;
        self.programs.attach_missing();
        if self.writes.is_missing() {
            self.writes.choose_again(&mut self.programs);
        }
        self.programs.finish_loading();
        if was_blind {
            self.reseed();
        }
    }

    /// Stops counting time and stalls on every CPU but `online`. Call it before [`Self::watch`] and [`Self::publish`].
    pub(crate) fn set_online(&mut self, online: &CpuSet) {
        let possible = (0_u32..).take(self.slots.len()).filter_map(|cpu| Cpu::try_from(cpu).ok());
        self.offline = possible.filter(|&cpu| !online.contains(cpu)).collect();
    }

    /// Puts these promises in force, also for the tasks that are running now. `promised` may have CPUs that no
    /// owner has yet. It costs little when nothing has changed.
    pub fn publish(&mut self, owners: &[OwnedCpus], promised: &CpuSet) {
        let published = self.owners.publish(owners, &(promised - &self.offline), &self.slots);
        if published.inspect_err(|error| self.losses.note_failure("update the probes' maps", error)).unwrap_or(true) {
            self.note_numa_nodes();
            self.rejudge();
        }
        let is_nested = self.is_nested();
        self.stalls.update_coverage(|cpu| foreign_task(&self.open_runs, cpu, is_nested), now());
    }

    /// Records the stalls of these CPUs, and of no others. Call it before [`Self::publish`].
    pub(crate) fn watch(&mut self, mut cpus: BTreeMap<Cpu, WatchedCpu>) {
        cpus.retain(|&cpu, _| !self.offline.contains(cpu));
        self.stalls.watch(cpus, now());
    }

    /// Attaches or detaches the probes that time interrupts, which interrupts every CPU. Returns their state, or `None`
    /// if they are not wanted or still attaching.
    pub(crate) fn time_interrupts(&mut self, is_wanted: bool) -> Option<SourceState> {
        self.stalls.time_interrupts(is_wanted, &mut self.programs)
    }

    /// Takes the recorded stalls; call it right after [`Self::collect`]. The error is why some senders or functions are
    /// not named.
    pub(crate) fn take_stalls(&mut self) -> (TakenStalls, io::Result<()>) {
        let is_nested = self.is_nested();
        let mut taken = self.stalls.take(|cpu| foreign_task(&self.open_runs, cpu, is_nested), now());
        let named = self.stalls.add_names(&mut taken, self.losses.signals(), &self.programs);
        (taken, named)
    }

    /// Reads every owner's threads, and takes their events. Call it before [`Self::collect`], which then has the culprit
    /// of each wait in them.
    pub(crate) fn read_threads(&mut self) -> io::Result<ThreadReadings> {
        let readings = self.threads.read(&self.programs, &self.owners)?;
        if self.sees_every_arrival() {
            self.arming.after_scan(&self.slots);
        }
        Ok(readings)
    }

    /// Scans the owners' threads, and returns the shared CPUs on which every context switch takes the fast path.
    pub fn disarmed_cpus(&mut self) -> io::Result<CpuSet> {
        self.read_threads()?;
        let open = (0_u32..).zip(self.slots.iter()).filter(|(_, slot)| slot.is_open_to_anyone());
        Ok(open.filter_map(|(cpu, _)| Cpu::try_from(cpu).ok()).collect())
    }

    /// Whether the probes notice each CPU that an owner's thread comes to, and any running task can be looked up. The
    /// fast path on shared CPUs needs both.
    fn sees_every_arrival(&self) -> bool {
        let is_up = |source| self.programs.state(source) == SourceState::Up;
        is_up(Source::MigrationProbes) && is_up(Source::ThreadProbes) && !self.is_nested()
    }

    /// Has the probes count these moved threads as their containers', whatever cgroup they are in. It replaces the
    /// earlier list.
    pub fn follow(&mut self, threads: &BTreeMap<Pid, CgroupId>) {
        let mut followed = BTreeMap::new();
        for (&tid, &home) in threads {
            match self.scheduler_pid(tid) {
                Ok(found) => followed.extend(found.map(|tid| (tid, home))),
                Err(error) => self.losses.note_failure("look up a moved thread", &error),
            }
        }
        if self.owners.follow(&followed, &self.slots) {
            self.rejudge();
        }
    }

    /// The ID by which the probes know a thread, unless it is gone.
    fn scheduler_pid(&self, tid: Pid) -> io::Result<Option<Pid>> {
        let Some(tasks) = self.programs.tasks().filter(|_| self.is_nested()) else { return Ok(Some(tid)) };
        Ok(tasks.find(tid)?.map(|found| Pid(found.task.tid)))
    }

    /// Takes the runs and migrations counted since the last call, including the stretches still in progress.
    pub fn collect(&mut self) -> Collected {
        let filled = self.half;
        self.half ^= 1;
        for slot in self.slots.iter() {
            slot.fill_half(self.half);
        }
        // This also waits out any switch that is still charging the filled half.
        self.catch_up();
        let mut totals = self.take_closed(filled as usize);
        for (key, total) in self.open_runs.take_charges() {
            totals.entry(key).or_default().add(&total);
        }
        if let Some(cpu) = self.open_runs.take_unread() {
            self.losses.note_unread_cpu(cpu);
        }
        Collected {
            runs: totals.iter().filter_map(|(key, total)| raw_run(key, total)).collect(),
            migrations: self.owners.take_migrations(),
            gap: self.losses.take_gap(&self.programs).or_else(|| self.owners.gap()),
        }
    }

    /// The events so far, oldest first. After a storm it returns some, and the descriptor is soon readable again.
    pub fn events(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        let read = self.ring.read(self.losses.signals(), &mut events);
        if self.losses.signals().unannounced.get() != 0 {
            self.slots.iter().filter(|slot| slot.is_open_to_anyone()).for_each(Slot::close_fast_path);
        }
        let lost = self.losses.take_lost_events() || read.is_err();
        if let Err(error) = read {
            self.losses.note_failure("read the probes' events", &error);
        }
        if lost {
            events.push(Event { at: clock::now(), kind: EventKind::Lost });
        }
        let moves: BTreeMap<u32, u64> = events
            .iter()
            .filter_map(|event| match event.kind {
                EventKind::Attached { cgroup, scheduler_pid, .. } => Some((scheduler_pid.0, cgroup.0)),
                _ => None,
            })
            .collect();
        if lost || self.open_runs.any_moved(&self.slots, &moves) {
            self.reseed();
        }
        events
    }

    /// How many observations the probes have dropped since they were attached, by reason.
    pub fn drops(&self) -> BTreeMap<DropReason, u64> {
        self.losses.totals()
    }

    /// Takes the finished misplaced runs from one half of the double buffer: from each CPU's slot, and from the
    /// overflow map.
    fn take_closed(&mut self, half: usize) -> BTreeMap<RunKey, RunTotal> {
        let mut totals: BTreeMap<_, _> =
            (0..).zip(self.slots.iter()).flat_map(|(cpu, slot)| slot.take_closed(half, cpu)).collect();
        if self.slots.iter().filter(|slot| slot.take_spilled(half)).count() > 0 {
            match self.runs[half].drain() {
                Ok(spilled) => spilled.iter().for_each(|(key, total)| totals.entry(*key).or_default().add(total)),
                Err(error) => self.losses.note_failure("read the probes' counters", &error),
            }
        }
        totals
    }

    /// Asks the kernel what each CPU is running, to account for tasks that no context switch has shown.
    fn reseed(&mut self) {
        let sequences: Vec<u64> = self.slots.iter().map(|slot| slot.sequence.get()).collect();
        let Some(tasks) = self.programs.tasks() else { return };
        match tasks.running() {
            Ok(running) => {
                let sighted =
                    |task: agent_common::SchedTask| Some((task.cpu, (*sequences.get(task.cpu as usize)?, task)));
                self.catch_up_with(&running.into_iter().filter_map(|one| sighted(one.task)).collect());
            }
            Err(error) => self.losses.note_failure("list the running tasks", &error),
        }
    }

    /// Invalidates the probes' cached verdicts, and judges the running tasks by the present promises.
    fn rejudge(&mut self) {
        self.arming.arm_all(&self.slots);
        self.catch_up();
    }

    /// Counts the time of each misplaced task that is still running, up to now.
    fn catch_up(&mut self) {
        self.catch_up_with(&open_runs::RunningTasks::new());
        let is_online = |&cpu: &u32| Cpu::try_from(cpu).is_ok_and(|cpu| !self.offline.contains(cpu));
        if self.open_runs.unjudged_cpus().iter().any(is_online) {
            self.reseed();
        }
    }

    /// Counts the time of each misplaced task that is still running, given what the kernel says is on each CPU.
    fn catch_up_with(&mut self, running: &open_runs::RunningTasks) {
        let inputs = ProbeInputs { setup: &self.setup, owners: &self.owners, programs: &self.programs };
        self.open_runs.catch_up(&self.slots, running, &inputs);
    }

    /// Writes each CPU's NUMA node to its slot. This is repeated at each change, since sysfs lists only online CPUs.
    fn note_numa_nodes(&self) {
        let nodes = std::fs::read_dir(self.setup.sys_root.join("devices/system/node")).into_iter().flatten().flatten();
        for entry in nodes {
            let node = entry.file_name().to_str().and_then(|name| name.strip_prefix("node")?.parse().ok());
            let Some(node) = node else { continue };
            let cpus = load::read_cpus(&entry.path().join("cpulist")).unwrap_or_default();
            for slot in cpus.iter().filter_map(|cpu| self.slots.get(cpu.index())) {
                slot.numa_node.set(node);
            }
        }
    }
}

impl AsFd for Probes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

struct ProbeInputs<'a> {
    setup: &'a ProbeSetup,
    owners: &'a Owners,
    programs: &'a Programs,
}

impl open_runs::SlotInputs for ProbeInputs<'_> {
    fn now(&self) -> u64 {
        now()
    }

    fn home(&self, tid: u32) -> Option<u64> {
        self.owners.home(tid)
    }

    fn owns(&self, cgroup: u64, cpu: u32) -> Option<bool> {
        self.owners.owns(cgroup, cpu)
    }

    fn comm(&self, tid: u32) -> Option<Comm> {
        if self.programs.support.nested_in.is_some() {
            // There, `/proc` has another task under this ID.
            let running = self.programs.tasks()?.running().ok()?;
            return running.into_iter().find(|one| one.task.tid == tid).map(|one| one.comm);
        }
        let name = input::read_bytes(&self.setup.proc_root.join(format!("{tid}/comm")), SizeLimit::kib(1)).ok()?;
        let mut padded = [0; 16];
        io::Read::read(&mut name.strip_suffix(b"\n")?, &mut padded[..15]).ok()?;
        sys::from_bytes(&padded)
    }
}

/// `CLOCK_MONOTONIC` in nanoseconds, as the probes read it.
fn now() -> u64 {
    clock::monotonic().as_nanos().try_into().unwrap_or(u64::MAX)
}

/// The foreign task on `cpu`, as a thread ID and a culprit. On a nested node its PID is left out, since that would mean
/// another process here.
fn foreign_task(open_runs: &OpenRuns, cpu: Cpu, is_nested: bool) -> Option<(u32, RawCulprit)> {
    let (task, comm) = open_runs.offender(cpu.number())?;
    let kind = if task.kernel_thread == 0 { CulpritKind::Process } else { CulpritKind::KernelThread } as u32;
    Some((
        task.tid,
        RawCulprit { kind, number: if is_nested { 0 } else { task.tgid }, cgroup: task.cgroup, comm, function: 0 },
    ))
}

/// Converts an entry of the probes' totals to a run on a wrong CPU.
fn raw_run(key: &RunKey, total: &RunTotal) -> Option<RawRun> {
    let who = match key {
        RunKey { home: 0, kernel_thread: 0, .. } => Who::User,
        RunKey { home: 0, .. } => Who::KernelThread,
        RunKey { home, .. } => Who::Stray { home: CgroupId(*home) },
    };
    Some(RawRun {
        cpu: key.cpu.try_into().ok()?,
        cgroup: CgroupId(key.cgroup),
        who,
        pid: Pid(total.tgid.try_into().ok()?),
        comm: comm_text(total.comm),
        tally: Tally {
            time: Duration::from_nanos(total.nanos),
            count: total.count,
            longest: Duration::from_nanos(total.longest),
        },
    })
}
