//! Keeps the agent's own threads off promised CPUs.

use std::fs;

use agent_engine::cpuset::{CPU_LIMIT, Cpu, CpuSet};

const WORDS: usize = (CPU_LIMIT / u64::BITS) as usize;

pub(crate) struct Affinity {
    /// The mask that the agent started with, such as systemd's `CPUAffinity`.
    given: CpuSet,
    avoided: CpuSet,
    /// The mask after the last attempt, to notice when the kernel resets it along with a cpuset.
    result: CpuSet,
}

impl Affinity {
    pub(crate) fn new() -> Self {
        Self { given: own_mask(), avoided: CpuSet::new(), result: own_mask() }
    }

    /// Moves the agent's threads off `promised`: within its original mask if possible, else to any other online CPU.
    pub(crate) fn avoid(&mut self, promised: &CpuSet, online: &CpuSet) {
        if *promised == self.avoided && own_mask() == self.result {
            return;
        }
        let moved = [&self.given, online].into_iter().any(|allowed| move_threads(&(allowed - promised)));
        if !moved && !online.is_empty() {
            tracing::warn!(
                "the agent's cpuset has only promised CPUs; give it a fraction of a CPU, on the shared pool"
            );
        }
        (self.avoided, self.result) = (promised.clone(), own_mask());
    }
}

/// The calling thread's affinity mask.
fn own_mask() -> CpuSet {
    let mut words = [0u64; WORDS];
    // SAFETY: the kernel writes at most the size given, which is the array's.
    unsafe { libc::sched_getaffinity(0, size_of_val(&words), words.as_mut_ptr().cast()) };
    let is_set = |&number: &u32| words[(number / u64::BITS) as usize] >> (number % u64::BITS) & 1 == 1;
    let highest = words.iter().rposition(|&word| word != 0).map_or(0, |index| index + 1);
    (0..CPU_LIMIT).take(highest * 64).filter(is_set).filter_map(|number| Cpu::try_from(number).ok()).collect()
}

/// Sets every agent thread's affinity, which later threads inherit. Returns false if the kernel refuses `cpus`.
fn move_threads(cpus: &CpuSet) -> bool {
    let mut words = [0u64; WORDS];
    words[..cpus.words().len()].copy_from_slice(cpus.words());
    // SAFETY: the kernel reads at most the size given, which is the array's.
    let set = |thread: libc::pid_t| unsafe { libc::sched_setaffinity(thread, size_of_val(&words), words.as_ptr().cast()) } == 0;
    if !set(0) {
        return false;
    }
    for task in fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
        if let Some(thread) = task.file_name().to_str().and_then(|name| name.parse().ok()) {
            set(thread);
        }
    }
    true
}
