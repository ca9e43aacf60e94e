//! Loads the kernel probes and reads what they count.

pub mod btf;
mod events;
mod load;
mod losses;
mod owners;
mod sys;
mod turns;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use agent_common::{Comm, MAP_ENTRIES, RunKey, RunTotal, Slot};
use agent_engine::cpuset::{Cpu, CpuSet};
use agent_engine::ids::{CgroupId, Pid};
use agent_engine::status::{MigrationScope, Tally};
use agent_engine::text::Text;
use agent_engine::time::Duration;
use agent_engine::view::{Source, SourceState};

pub use self::events::{Actor, Event, EventKind, Moved};
pub use self::load::ProbeError;
use self::load::Programs;
pub use self::losses::DropReason;
use self::losses::Losses;
use self::owners::Owners;
use self::sys::{Mapped, Table};
use self::turns::Turns;
use crate::clock;
use crate::input::{self, SizeLimit};

#[derive(Clone, Debug)]
pub struct ProbeSetup {
    pub sys_root: PathBuf,
    pub proc_root: PathBuf,
    pub hierarchy: Hierarchy,
    pub write_probe: WriteProbe,
}

/// The write probe is the only one that patches kernel code, and taking it out waits for a turn on every CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum WriteProbe {
    On,
    Off,
}

/// Which version of cgroups has the cpusets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hierarchy {
    V1,
    V2,
}

/// A container with a promise.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    /// Its own cgroup, which identifies it, and then those below.
    pub cgroups: Vec<CgroupId>,
    pub cpus: CpuSet,
}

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
    /// The process of the last task.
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
    programs: Programs,
    slots: Mapped<Slot>,
    runs: [Table<RunKey, RunTotal>; 2],
    /// The half of the double buffer, in `slots` and `runs`, that the probe is filling.
    half: u32,
    owners: Owners,
    turns: Turns,
    ring: events::Ring,
    losses: Losses,
}

impl Probes {
    /// Attaches every probe that this kernel takes; [`Self::sources`] says which it did not.
    pub fn attach(setup: &ProbeSetup) -> Result<Self, ProbeError> {
        Self::attach_with_capacity(setup, MAP_ENTRIES)
    }

    /// With that many entries in each hash map, so that a test can fill them.
    #[doc(hidden)]
    pub fn attach_with_capacity(setup: &ProbeSetup, entries: u32) -> Result<Self, ProbeError> {
        let mut programs = Programs::attach(setup, entries)?;
        let mut probes = Self {
            setup: setup.clone(),
            slots: programs.mapped("SLOTS")?,
            runs: [programs.table("RUNS_0")?, programs.table("RUNS_1")?],
            half: 0,
            owners: Owners::new(&mut programs)?,
            turns: Turns::default(),
            ring: events::Ring::new(&mut programs)?,
            losses: Losses::new(programs.mapped("SIGNALS")?),
            programs,
        };
        probes.reseed();
        Ok(probes)
    }

    pub fn sources(&self) -> BTreeMap<Source, SourceState> {
        self.programs.sources()
    }

    /// Puts these promises in force, also for the tasks that are running now. `promised` may have CPUs that no
    /// owner has yet. It costs little when nothing has changed.
    pub fn publish(&mut self, owners: &[Owner], promised: &CpuSet) {
        if self.owners.publish(owners, promised, &self.slots) {
            self.note_numa_nodes();
            self.rejudge();
        }
    }

    /// Counts these threads as their home cgroups', wherever they are. It replaces the earlier list.
    pub fn follow(&mut self, threads: &BTreeMap<Pid, CgroupId>) {
        if self.owners.follow(threads, &self.slots) {
            self.rejudge();
        }
    }

    pub fn collect(&mut self) -> Collected {
        let filled = self.half;
        self.half ^= 1;
        for slot in self.slots.iter() {
            slot.half.set(self.half);
        }
        // This also waits out any switch that is still charging the filled half.
        self.settle(&turns::Sightings::new());
        let mut totals = self.take_closed(filled as usize);
        for (key, total) in self.turns.take_charges() {
            totals.entry(key).or_default().add(&total);
        }
        Collected {
            runs: totals.iter().filter_map(|(key, total)| raw_run(key, total)).collect(),
            migrations: self.owners.take_migrations(),
            gap: self.losses.take_gap(&self.programs).or_else(|| self.owners.gap()),
        }
    }

    /// The events so far, oldest first. After a storm it returns some, and the descriptor is soon readable again.
    pub fn events(&mut self) -> Vec<Event> {
        let mut events = self.ring.read(self.losses.signals());
        let lost = self.losses.take_lost_events();
        if lost {
            events.push(Event { at: clock::now(), kind: EventKind::Lost });
        }
        let moves: BTreeMap<u32, u64> = events
            .iter()
            .filter_map(|event| match event.kind {
                EventKind::Attached { cgroup, pid, .. } => Some((pid.0, cgroup.0)),
                _ => None,
            })
            .collect();
        if lost || self.turns.any_moved(&self.slots, &moves) {
            self.reseed();
        }
        events
    }

    /// Totals since the probes were attached.
    pub fn drops(&self) -> BTreeMap<DropReason, u64> {
        self.losses.totals()
    }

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

    /// Asks the kernel what each CPU is running, for the tasks that no switch has told us about.
    fn reseed(&mut self) {
        let sequences: Vec<u64> = self.slots.iter().map(|slot| slot.sequence.get()).collect();
        match self.programs.running_tasks() {
            Ok(tasks) => {
                let sighted = |task: agent_common::Task| Some((task.cpu, (*sequences.get(task.cpu as usize)?, task)));
                self.settle(&tasks.into_iter().filter_map(sighted).collect());
            }
            Err(error) => self.losses.note_failure("list the running tasks", &error),
        }
    }

    fn rejudge(&mut self) {
        for slot in self.slots.iter() {
            slot.generation.set(slot.generation.get().wrapping_add(1));
        }
        self.settle(&turns::Sightings::new());
    }

    fn settle(&mut self, sightings: &turns::Sightings) {
        self.turns.settle(&self.slots, sightings, &Surroundings { setup: &self.setup, owners: &self.owners });
    }

    /// Read again with each change, because a node lists only the CPUs that are online.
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

struct Surroundings<'a> {
    setup: &'a ProbeSetup,
    owners: &'a Owners,
}

impl turns::Node for Surroundings<'_> {
    fn now(&self) -> u64 {
        clock::monotonic().as_nanos().try_into().unwrap_or(u64::MAX)
    }

    fn home(&self, tid: u32) -> Option<u64> {
        self.owners.home(tid)
    }

    fn owns(&self, cgroup: u64, cpu: u32) -> Option<bool> {
        self.owners.owns(cgroup, cpu)
    }

    fn comm(&self, tid: u32) -> Option<Comm> {
        let name = input::read_bytes(&self.setup.proc_root.join(format!("{tid}/comm")), SizeLimit::kib(1)).ok()?;
        let mut padded = [0; 16];
        io::Read::read(&mut name.strip_suffix(b"\n")?, &mut padded[..15]).ok()?;
        sys::from_bytes(&padded)
    }
}

fn comm_text(comm: Comm) -> Text {
    Text::from_c_bytes(comm.map(u64::to_ne_bytes).as_flattened())
}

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
