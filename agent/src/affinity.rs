//! Threads' affinity masks: reads and sets them, and keeps the agent's own off promised CPUs.

use std::{fs, io};

use agent_engine::cpuset::{CPU_LIMIT, CpuSet};
use agent_engine::ids::Pid;

const WORDS: usize = (CPU_LIMIT / u64::BITS) as usize;

pub(crate) struct Affinity {
    /// The mask that the agent started with, such as systemd's `CPUAffinity`.
    given: CpuSet,
    avoided: CpuSet,
    /// The mask after the last attempt, to notice when the kernel resets it along with a cpuset.
    result: CpuSet,
}

impl Affinity {
    /// Notes the affinity mask that the agent started with.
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

/// A thread's affinity mask. `Pid(0)` is the calling thread.
pub(crate) fn mask_of(thread: Pid) -> io::Result<CpuSet> {
    let mut words = [0u64; WORDS];
    // SAFETY: the kernel writes at most the size given, which is the array's.
    let result =
        unsafe { libc::sched_getaffinity(thread.0.cast_signed(), size_of_val(&words), words.as_mut_ptr().cast()) };
    if result == 0 { Ok(CpuSet::from_words(&words)) } else { Err(io::Error::last_os_error()) }
}

/// Sets a thread's affinity mask.
pub(crate) fn set_mask(thread: Pid, cpus: &CpuSet) -> io::Result<()> {
    let words = cpus.words();
    // SAFETY: the kernel reads at most the size given, which is the slice's.
    let result = unsafe { libc::sched_setaffinity(thread.0.cast_signed(), size_of_val(words), words.as_ptr().cast()) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The calling thread's affinity mask.
fn own_mask() -> CpuSet {
    // The call fails only for a thread that is gone.
    mask_of(Pid(0)).unwrap_or_default()
}

/// Sets every agent thread's affinity, which later threads inherit. Returns false if the kernel refuses `cpus`.
fn move_threads(cpus: &CpuSet) -> bool {
    if set_mask(Pid(0), cpus).is_err() {
        return false;
    }
    for task in fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
        if let Some(thread) = task.file_name().to_str().and_then(|name| name.parse().ok()) {
            // The thread may have exited.
            let _ = set_mask(Pid(thread), cpus);
        }
    }
    true
}
