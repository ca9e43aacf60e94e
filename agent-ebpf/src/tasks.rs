//! Answers questions about tasks and kernel functions, without interrupting any task.

use agent_common::{EXIT_PLACES, Field, TaskDetails};
use aya_ebpf::bindings::seq_file;
use aya_ebpf::helpers::generated;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;

use crate::kernel::{Pointer, Typed};
use crate::maps::{EXITS, SIGNALS};

/// The kernel's `bpf_iter__task`, whose `meta` begins with the output file.
#[repr(C)]
pub struct TaskVisit {
    meta: *const *mut seq_file,
    pub task: Typed,
}

impl TaskVisit {
    /// Adds a record to the iterator's output.
    #[expect(clippy::cast_possible_truncation, reason = "a few words")]
    pub fn write<T>(&self, record: &T) {
        // SAFETY: the kernel passes a valid `meta`, and the length is that of the value.
        unsafe { generated::bpf_seq_write(*self.meta, core::ptr::from_ref(record).cast(), size_of::<T>() as u32) };
    }
}

/// Lists the tasks that are on a CPU now.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn pw_running(visit: &TaskVisit) -> i32 {
    let task = visit.task;
    // `on_cpu` is an `int` in some kernels and a byte in others.
    if !task.0.is_null() && task.get::<u8>(Field::TaskOnCpu) != 0 {
        describe(visit, task);
    }
    0
}

/// A task iterator that gives a task's name and cgroup. User space limits it to the one that it looks up.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn pw_task(visit: &TaskVisit) -> i32 {
    let task = visit.task;
    if !task.0.is_null() {
        describe(visit, task);
    }
    0
}

/// Prints a kernel function's name, given its address. That needs no `/proc/kallsyms`, which takes `CAP_SYSLOG` and is
/// megabytes long.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn pw_name(visit: &TaskVisit) -> i32 {
    if let Some(signals) = SIGNALS.get(0).filter(|_| !visit.task.0.is_null()) {
        let (format, address) = (*b"%ps\n\0\0\0\0", signals.function_to_name.get());
        // SAFETY: the kernel passes a valid `meta`, and the lengths are those of the two values.
        unsafe { generated::bpf_seq_printf(*visit.meta, format.as_ptr().cast(), 8, (&raw const address).cast(), 8) };
    }
    0
}

/// Writes the task's `TaskDetails` to the iterator's output.
fn describe(visit: &TaskVisit, task: Typed) {
    let details = TaskDetails {
        task: task.task(task.get(Field::TaskCpu)),
        comm: task.comm(),
        local_tid: task.local_tid(),
        policy: task.get(Field::TaskPolicy),
    };
    visit.write(&details);
}

/// Records an exiting process's cgroup and name: fanotify gives only a writer's PID, and a script may be gone by then.
#[btf_tracepoint(function = "sched_process_exit")]
fn pw_exit(context: BtfTracePointContext) {
    let task = Typed(context.arg(0));
    if task.get::<u32>(Field::TaskPid) != task.get::<u32>(Field::TaskTgid) {
        return;
    }
    let pid = task.local_tid();
    if let Some(exit) = EXITS.get(pid % EXIT_PLACES) {
        exit.record(pid, task.task_cgroup(), task.comm());
    }
}
