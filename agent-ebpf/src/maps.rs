//! The maps. User space sizes those that depend on the number of CPUs.

use agent_common::stalls::{MAX_SENDERS, SendKey, SendTotal, StallSlot};
use agent_common::threads::{EventQuotas, THREAD_EVENTS, ThreadEvent};
use agent_common::{
    EXIT_PLACES, EventHeader, Exit, MAP_ENTRIES, MAX_OWNERS, Migrations, Ownership, RING_BYTES, RunKey, RunTotal,
    Shared, Signals, Slot,
};
use aya_ebpf::Global;
use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, Queue, RingBuf};

#[map]
pub static SLOTS: Array<Slot> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static SIGNALS: Array<Signals> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// A bitmap of `ROW_WORDS` words for each owner.
#[map]
static OWNED_CPUS: Array<Shared<u64>> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static MIGRATIONS: Array<Migrations> = Array::with_max_entries(MAX_OWNERS, BPF_F_MMAPABLE);
#[map]
pub static OWNERS: HashMap<u64, Ownership> = HashMap::with_max_entries(MAP_ENTRIES, 0);
/// Threads that were moved out of their container, and the cgroups that they came from.
#[map]
pub static FOLLOWED: HashMap<u32, u64> = HashMap::with_max_entries(MAP_ENTRIES, 0);
/// Cgroups made since the probes were attached, in which no workload has started.
#[map]
pub static STARTING: HashMap<u64, u8> = HashMap::with_max_entries(MAP_ENTRIES, 0);
/// Totals of stretches that overflow the slots. The probe fills one map while user space empties the other.
#[map]
pub static RUNS_0: HashMap<RunKey, RunTotal> = HashMap::with_max_entries(MAP_ENTRIES, 0);
#[map]
pub static RUNS_1: HashMap<RunKey, RunTotal> = HashMap::with_max_entries(MAP_ENTRIES, 0);
#[map]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);
/// Carries the events where the ring buffer's lock can sleep. A queue's lock never does.
#[map]
pub static QUEUE: Queue<EventHeader> = Queue::with_max_entries(1, 0);
#[map]
pub static EXITS: Array<Exit> = Array::with_max_entries(EXIT_PLACES, BPF_F_MMAPABLE);
#[map]
pub static STALLS: Array<StallSlot> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static SENDERS: HashMap<SendKey, SendTotal> = HashMap::with_max_entries(MAX_SENDERS, 0);

#[map]
pub static THREAD_QUEUE: Queue<ThreadEvent> = Queue::with_max_entries(THREAD_EVENTS, 0);
/// The limits on each owner's thread events, by its row.
#[map]
pub static EVENT_QUOTAS: Array<EventQuotas> = Array::with_max_entries(MAX_OWNERS, BPF_F_MMAPABLE);

#[unsafe(no_mangle)]
static ROW_WORDS: Global<u32> = Global::new(0);

/// Looks up the container with a promise that `cgroup` belongs to, if any.
pub fn ownership(cgroup: u64) -> Option<Ownership> {
    // SAFETY: the entry stays allocated while the program runs, and is copied at once.
    unsafe { OWNERS.get(cgroup) }.copied()
}

/// The container's cgroup that this thread was moved out of, if the agent tracks it by ID.
pub fn home(tid: u32) -> Option<u64> {
    // SAFETY: as above.
    unsafe { FOLLOWED.get(tid) }.copied()
}

/// Whether `cpu` is in the owner's promise.
pub fn owns(owner: Ownership, cpu: u32) -> bool {
    OWNED_CPUS.get(owner.row * ROW_WORDS.load() + cpu / 64).is_some_and(|word| word.get() >> (cpu % 64) & 1 != 0)
}

/// Increments one counter of dropped observations, and returns its earlier value.
pub fn count_loss(counter: impl FnOnce(&Signals) -> &Shared<u64>) -> u64 {
    SIGNALS.get(0).map(counter).map_or(0, |counter| {
        let before = counter.get();
        counter.add(1);
        before
    })
}
