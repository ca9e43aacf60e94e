//! The per-CPU slot, and what a context switch does to it.
//!
//! A *stretch* is one turn of an offending task on a CPU. The probe times it and charges it when it closes. But a
//! task may never switch out, and may begin or cease to offend while it runs. So user space can *claim* the turn in
//! progress: from then on it does that turn's accounting, and the probe only says when the turn ended. Each turn
//! is charged by exactly one side.
//!
//! Nearly every switch takes the *fast path*, which only notes the incoming task. It is open on a promised CPU for the
//! owner's cgroup, and on a shared CPU for everyone, unless that CPU is *armed* because an owner's thread may be on it.

use core::hint::cold_path;

use crate::stalls::Handover;
use crate::{Comm, RunKey, RunTotal, Shared, order};

const CACHE_BITS: u32 = 3;
/// Enough for the kernel threads of a tuned CPU, so that a switch there needs no hash map.
const TALLY_BITS: u32 = 3;
const TALLIES: usize = 1 << TALLY_BITS;

/// The values of [`Slot::fast_path`] that are no cgroup's key.
const CLOSED: u64 = 0;
const ANYONE: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct SchedTask {
    /// Zero if it came by the fast path, which reads only the IDs.
    pub cgroup: u64,
    /// Zero for the idle task.
    pub tid: u32,
    pub tgid: u32,
    pub kernel_thread: u32,
    pub cpu: u32,
}

/// What the fast path may read of a context switch.
pub trait Incoming {
    /// The incoming task's thread ID and process ID.
    fn ids(&self) -> (u32, u32);
    /// A unique key of the incoming task's cgroup, which is cheaper to read than its ID.
    fn cgroup_key(&self) -> u64;
    /// Whether the incoming task preempts the outgoing one, which is still runnable.
    fn displaces(&self) -> bool;
}

/// The clock, maps and tasks that a context switch may need. A routine switch calls none of these.
pub trait Kernel: Incoming {
    /// The monotonic clock, in nanoseconds.
    fn now(&self) -> u64;
    /// Makes the earlier stores to `word` visible before any later load.
    fn fence(&self, word: &Shared<u64>);
    /// The container's cgroup that this thread was moved out of, if the agent tracks it by ID.
    fn home(&self, tid: u32) -> Option<u64>;
    /// Whether `cpu` is promised to the container of `cgroup`; `None` if that has no promise.
    fn owns(&self, cgroup: u64, cpu: u32) -> Option<bool>;
    /// The incoming task's command name.
    fn incoming_comm(&self) -> Comm;
    /// The outgoing task's command name.
    fn outgoing_comm(&self) -> Comm;
    /// Adds run time that does not fit in the per-CPU slot to the overflow hash map of buffer `half`.
    fn spill(&self, half: usize, key: &RunKey, stretch: &RunTotal);

    /// Reads the outgoing task from the kernel, for when the slot's copy predates the present promises.
    fn outgoing_task(&self, _cpu: u32) -> SchedTask {
        SchedTask::default()
    }

    /// Called for each switch on a promised CPU that ends or begins a foreign task's turn, to track stalls.
    fn hand_over(&self, _cpu: u32, _handover: Handover) {}
}

/// In whole cache lines: all that the fast path touches, what else a switch needs, what is rarely used, remembered
/// verdicts, and closed stretches.
#[derive(Default)]
#[repr(C)]
pub struct Slot {
    /// Odd during a switch. It names the turn while it is even.
    pub sequence: Shared<u64>,
    /// The key of the cgroup whose tasks may take the fast path, or [`ANYONE`] or [`CLOSED`]. Only the slot's own CPU opens it.
    fast_path: Shared<u64>,
    /// When the turn began if it is a stretch, and otherwise zero.
    pub since: Shared<u64>,
    pub cgroup: Shared<u64>,
    pub home: Shared<u64>,
    pub tid: Shared<u32>,
    pub tgid: Shared<u32>,
    pub kernel_thread: Shared<u32>,
    /// The `generation` by which the turn was judged.
    pub judged: Shared<u32>,
    /// The sequence of the claimed turn, plus one.
    pub claim: Shared<u64>,

    /// Only set for a stretch.
    pub comm: [Shared<u64>; 2],
    /// Advances after each change to the promises.
    pub generation: Shared<u32>,
    pub promised: Shared<u32>,
    /// Non-zero while any thread is followed.
    pub following: Shared<u32>,
    /// The half of the double buffer that takes closed stretches.
    pub half: Shared<u32>,
    /// By half: non-zero if the hash map has stretches from this CPU.
    spilled: [Shared<u32>; 2],
    /// Non-zero while a thread of the owner is throttled here. Only the probes use it.
    pub throttled: Shared<u32>,
    pub numa_node: Shared<u32>,
    /// How often an owner's thread has been seen on this CPU, or on its way here, while it was shared.
    pub sightings: Shared<u64>,
    /// The CPU is disarmed while this is one more than `sightings`.
    disarmed_at: Shared<u64>,

    /// The last claim that the probe honoured, and when that turn ended.
    pub ended_claim: Shared<u64>,
    pub ended_at: Shared<u64>,
    padding: [u64; 6],

    verdict_cache: [CachedVerdict; 1 << CACHE_BITS],
    /// The totals of closed stretches, for each half of the double buffer.
    tallies: [[ClosedRuns; TALLIES]; 2],
}

/// The closed stretches of one key on this CPU. It is free while `count` is zero.
#[derive(Default)]
#[repr(C)]
struct ClosedRuns {
    cgroup: Shared<u64>,
    home: Shared<u64>,
    kernel_thread: Shared<u32>,
    tgid: Shared<u32>,
    count: Shared<u64>,
    nanos: Shared<u64>,
    longest: Shared<u64>,
    comm: [Shared<u64>; 2],
}

impl ClosedRuns {
    /// The map key of these totals: their cgroup, CPU and kind of task.
    #[inline]
    fn key(&self, cpu: u32) -> RunKey {
        let (cgroup, home, kernel_thread) = (self.cgroup.get(), self.home.get(), self.kernel_thread.get());
        RunKey { cgroup, home, cpu, kernel_thread, comm: Comm::default() }.with_comm(self.comm())
    }

    /// The name of the task that had the longest stretch.
    #[inline]
    fn comm(&self) -> Comm {
        [self.comm[0].get(), self.comm[1].get()]
    }

    /// Whether these totals can take a stretch of `key` by a task called `comm`: they are free, or already its own.
    #[inline]
    fn takes(&self, key: &RunKey, comm: Comm) -> bool {
        self.count.get() == 0
            || (self.cgroup.get() == key.cgroup
                && self.home.get() == key.home
                && self.kernel_thread.get() == key.kernel_thread
                && (!key.goes_by_comm() || (self.comm[0].get() == comm[0] && self.comm[1].get() == comm[1])))
    }

    /// Reads these totals of misplaced run time, and resets them.
    #[inline]
    fn take(&self) -> RunTotal {
        let (count, nanos, longest) = (self.count.take(), self.nanos.take(), self.longest.take());
        RunTotal { nanos, count, longest, comm: self.comm(), tgid: self.tgid.get().into() }
    }
}

/// A table index by Fibonacci hashing: cgroup IDs advance in even strides, so their low bits would collide.
#[inline]
fn table_index(value: u64, bits: u32) -> usize {
    #[expect(clippy::cast_possible_truncation, reason = "only a few bits are left")]
    let index = (value.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - bits)) as usize;
    index
}

/// A recent verdict on this CPU, which saves the look-up in a hash map.
#[derive(Default)]
#[repr(C)]
struct CachedVerdict {
    cgroup: Shared<u64>,
    generation: Shared<u32>,
    offends: Shared<u32>,
}

impl CachedVerdict {
    /// The cached answer to whether `cgroup` is misplaced on this CPU, if it is for that cgroup and still current.
    #[inline]
    fn get(&self, cgroup: u64, generation: u32) -> Option<bool> {
        (self.cgroup.get() == cgroup && self.generation.get() == generation).then(|| self.offends.get() != 0)
    }
}

impl Slot {
    /// The fast path of a context switch, for a task that is known to belong on this CPU. If it returns false, call
    /// [`Self::switch`].
    #[inline]
    pub fn take_fast_path(&self, next: &impl Incoming) -> bool {
        let (fast_path, (thread, process)) = (self.fast_path.get(), next.ids());
        // An owner that is runnable as its CPU goes idle is being throttled.
        let is_open = fast_path == ANYONE
            || (fast_path != CLOSED && (next.cgroup_key() == fast_path || (thread == 0 && !next.displaces())));
        if is_open {
            self.change_turn(|_| {
                self.cgroup.set(0);
                self.tid.set(thread);
                self.tgid.set(process);
            });
        }
        is_open
    }

    /// Handles a context switch: ends the outgoing task's turn and begins that of `next`. Only the slot's own CPU may
    /// call this.
    #[inline]
    pub fn switch(&self, next: &SchedTask, kernel: &impl Kernel) {
        self.change_turn(|switching| self.judge(switching, next, kernel));
    }

    /// Runs `write` as the writer of a seqlock, and gives it the odd sequence.
    #[inline]
    fn change_turn(&self, write: impl FnOnce(u64)) {
        let switching = self.sequence.get().wrapping_add(1);
        self.sequence.set(switching);
        order::release();
        write(switching);
        order::release();
        self.sequence.set(switching.wrapping_add(1));
    }

    /// Decides at a context switch whether either task is misplaced, and if so starts or stops timing it.
    #[inline]
    fn judge(&self, switching: u64, next: &SchedTask, kernel: &impl Kernel) {
        // Read before the maps, so that a verdict from maps in mid-change carries the old generation.
        let generation = self.generation.get();
        if self.is_routine(switching, generation, next) {
            self.open_fast_path(generation, next, kernel);
        } else {
            self.close_fast_path();
            let was_stretch = self.since.get() != 0;
            let now = self.end_turn(switching, next.cpu, kernel);
            // The maps are at least as new as `generation`.
            order::acquire();
            self.begin_turn(now, generation, next, kernel);
            let since = self.since.get();
            if let Some(now) = now.or((since != 0).then_some(since)).filter(|_| self.promised.get() != 0) {
                let is_fresh = self.judged.get() == generation && self.claim.get() != switching;
                let from_foreign = if is_fresh { was_stretch } else { Self::was_foreign(next.cpu, kernel) };
                kernel.hand_over(next.cpu, Handover { now, from_foreign, to_foreign: since != 0 });
            }
        }
        self.cgroup.set(next.cgroup);
        self.tid.set(next.tid);
        self.tgid.set(next.tgid);
        self.kernel_thread.set(next.kernel_thread);
        self.judged.set(generation);
    }

    /// Enables the context switch's fast path on this CPU, if it is off and nothing forbids it.
    #[inline]
    fn open_fast_path(&self, generation: u32, next: &SchedTask, kernel: &impl Kernel) {
        if self.fast_path.get() != CLOSED || next.tid == 0 {
            return;
        }
        let sightings = self.sightings.get();
        if self.promised.get() != 0 {
            if self.throttled.get() != 0 {
                return;
            }
            self.fast_path.set(kernel.cgroup_key());
        } else if self.disarmed_at.get() == sightings.wrapping_add(1) {
            self.fast_path.set(ANYONE);
        } else {
            return;
        }
        // Whoever changes one of these two closes the fast path afterwards, so at least one side closes it.
        kernel.fence(&self.sequence);
        if self.generation.get() != generation || self.sightings.get() != sightings {
            self.close_fast_path();
        }
    }

    /// Disables the fast path, so that the next context switch on this CPU is checked in full.
    #[inline]
    pub fn close_fast_path(&self) {
        self.fast_path.set(CLOSED);
    }

    /// Whether this is a shared CPU on which every context switch takes the fast path.
    pub fn is_open_to_anyone(&self) -> bool {
        self.fast_path.get() == ANYONE
    }

    /// Makes a shared CPU check each context switch in full, since an owner's thread may be on it.
    #[inline]
    pub fn arm(&self) {
        if self.promised.get() == 0 {
            order::add_then_full(&self.sightings, 1);
            self.close_fast_path();
        }
    }

    /// Lets a shared CPU take the fast path again, unless it was armed after its count of `sightings` was read.
    pub fn disarm(&self, sightings: u64) {
        self.disarmed_at.set(sightings.wrapping_add(1));
    }

    /// Invalidates the cached verdicts and the fast path, and arms the CPU. User space calls this after changing the maps
    /// or `promised`.
    #[cfg(not(target_arch = "bpf"))]
    pub fn advance_generation(&self) {
        self.disarmed_at.set(0);
        order::release();
        self.generation.set(self.generation.get().wrapping_add(1));
        order::full();
        self.close_fast_path();
    }

    /// Makes the probe fill this half of the double buffer. User space must have emptied it.
    pub fn fill_half(&self, half: u32) {
        order::release();
        self.half.set(half);
    }

    /// Whether neither task of a context switch needs timing, as far as the slot's cache can tell.
    #[inline]
    fn is_routine(&self, switching: u64, generation: u32, next: &SchedTask) -> bool {
        self.since.get() == 0
            && self.claim.get() != switching
            && self.following.get() == 0
            && (self.cached(next.cgroup).get(next.cgroup, generation) == Some(false) || next.tid == 0)
    }

    /// Starts timing the incoming task if it is misplaced on this CPU.
    #[inline]
    fn begin_turn(&self, now: Option<u64>, generation: u32, next: &SchedTask, kernel: &impl Kernel) {
        self.since.set(0);
        if next.tid == 0 {
            return;
        }
        let home = if self.following.get() == 0 { None } else { kernel.home(next.tid) };
        let home = home.filter(|&home| home != next.cgroup);
        if self.offends(home.unwrap_or(next.cgroup), generation, next.cpu, kernel) {
            self.since.set(now.unwrap_or_else(|| kernel.now()));
            self.home.set(home.unwrap_or(0));
            let comm = kernel.incoming_comm();
            self.comm[0].set(comm[0]);
            self.comm[1].set(comm[1]);
        }
    }

    /// Whether the outgoing task is neither idle nor this CPU's owner, by the promises as they are now.
    #[inline]
    fn was_foreign(cpu: u32, kernel: &impl Kernel) -> bool {
        cold_path();
        let SchedTask { cgroup, tid, .. } = kernel.outgoing_task(cpu);
        tid != 0 && kernel.owns(kernel.home(tid).unwrap_or(cgroup), cpu) != Some(true)
    }

    /// The map key of the running misplaced task, but for its name, which can change until its time is counted.
    #[inline]
    pub fn key(&self, cpu: u32) -> RunKey {
        let (cgroup, home, kernel_thread) = (self.cgroup.get(), self.home.get(), self.kernel_thread.get());
        RunKey { cgroup, home, cpu, kernel_thread, comm: Comm::default() }
    }

    /// Counts the outgoing task's time if it was misplaced, or leaves that to the agent if it has claimed the turn.
    /// Returns the time if it read the clock.
    #[inline]
    fn end_turn(&self, switching: u64, cpu: u32, kernel: &impl Kernel) -> Option<u64> {
        let since = self.since.get();
        if since == 0 && self.claim.get() != switching {
            return None;
        }
        // User space writes `claim` or `half` and then reads `sequence`; this is the mirror image, so at least one
        // side sees the other's write.
        kernel.fence(&self.sequence);
        let now = kernel.now();
        if self.claim.get() == switching {
            self.ended_at.set(now);
            self.ended_claim.set(switching);
        } else {
            self.charge(&self.key(cpu), now.saturating_sub(since), kernel);
        }
        Some(now)
    }

    /// Adds a misplaced task's finished run to the slot's totals.
    #[inline]
    fn charge(&self, key: &RunKey, nanos: u64, kernel: &impl Kernel) {
        let (half, comm) = (self.half.get() as usize & 1, kernel.outgoing_comm());
        order::acquire();
        let tally = self.tally_for(half, key, comm, kernel);
        let count = tally.count.get();
        if count == 0 {
            tally.cgroup.set(key.cgroup);
            tally.home.set(key.home);
            tally.kernel_thread.set(key.kernel_thread);
        }
        tally.count.set(count.wrapping_add(1));
        tally.nanos.set(tally.nanos.get().wrapping_add(nanos));
        if nanos >= tally.longest.get() {
            tally.longest.set(nanos);
            tally.tgid.set(self.tgid.get());
            tally.comm[0].set(comm[0]);
            tally.comm[1].set(comm[1]);
        }
    }

    /// Finds the totals of `key`, or free ones, by linear probing. If all are others', one spills to the hash map.
    #[inline]
    fn tally_for(&self, half: usize, key: &RunKey, comm: Comm, kernel: &impl Kernel) -> &ClosedRuns {
        let start = table_index(key.cgroup ^ if key.goes_by_comm() { comm[0] } else { 0 }, TALLY_BITS);
        let nth = |step: usize| &self.tallies[half][(start + step) % TALLIES];
        let first = nth(0);
        if first.takes(key, comm) {
            return first;
        }
        cold_path();
        (1..TALLIES).map(nth).find(|tally| tally.takes(key, comm)).unwrap_or_else(|| {
            // The newcomer gets the place, so that a task which ran once cannot cost a busy one a look-up at every turn.
            self.spilled[half].set(1);
            kernel.spill(half, &first.key(key.cpu), &first.take());
            first
        })
    }

    /// Takes the totals of misplaced run time from the half of the double buffer that the probe is not filling.
    pub fn take_closed(&self, half: usize, cpu: u32) -> impl Iterator<Item = (RunKey, RunTotal)> {
        self.tallies[half]
            .iter()
            .filter(|tally| tally.count.get() != 0)
            .map(move |tally| (tally.key(cpu), tally.take()))
    }

    /// Whether that half of the double buffer overflowed into its hash map, which then needs emptying too. Clears the
    /// flag.
    pub fn take_spilled(&self, half: usize) -> bool {
        self.spilled[half].take() != 0
    }

    /// Whether the tasks of `cgroup` do not belong on `cpu`, from the cache or else from the maps.
    #[inline]
    fn offends(&self, cgroup: u64, generation: u32, cpu: u32, kernel: &impl Kernel) -> bool {
        let cached = self.cached(cgroup);
        cached.get(cgroup, generation).unwrap_or_else(|| {
            cold_path();
            let offends = crate::offends(kernel.owns(cgroup, cpu), self.promised.get() != 0);
            cached.cgroup.set(cgroup);
            cached.generation.set(generation);
            cached.offends.set(offends.into());
            offends
        })
    }

    /// The cache entry that `cgroup` hashes to, which may hold another cgroup's verdict.
    #[inline]
    fn cached(&self, cgroup: u64) -> &CachedVerdict {
        &self.verdict_cache[table_index(cgroup, CACHE_BITS)]
    }
}
