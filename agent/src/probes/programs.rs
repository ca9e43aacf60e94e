//! The one table of programs: the hook of each, the source that it feeds, and the kernel's fields that they read.

use agent_common::Field;
use agent_engine::view::Source::{
    self, AffinityProbes, InterruptProbes, IpiProbes, LifecycleProbes, MigrationProbes, SchedulerProbes, ThreadProbes,
    WorkProbes, WriteProbes,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ProgramInfo {
    /// Its function in `agent-ebpf`.
    pub name: &'static str,
    pub hook: &'static str,
    pub source: Source,
}

/// One row of the table of probes.
const fn program(name: &'static str, hook: &'static str, source: Source) -> ProgramInfo {
    ProgramInfo { name, hook, source }
}

pub(super) const RUNNING_TASKS: ProgramInfo = program("pw_running", "task", SchedulerProbes);
pub(super) const ONE_TASK: ProgramInfo = program("pw_task", "task", SchedulerProbes);
pub(super) const FUNCTION_NAME: ProgramInfo = program("pw_name", "task", WorkProbes);
pub(super) const OWNER_THREADS: ProgramInfo = program("pw_threads", "task", ThreadProbes);
pub(super) const SET_AFFINITY: ProgramInfo = program("pw_affinity", "cpuset_cpus_allowed", AffinityProbes);
pub(super) const WRITE: ProgramInfo = program("pw_write", "cgroup_file_write", WriteProbes);
pub(super) const EXIT: ProgramInfo = program("pw_exit", "sched_process_exit", WriteProbes);

/// The programs, in the order in which they attach. `writes` chooses among those of its source.
pub(super) const PROGRAMS: [ProgramInfo; 22] = [
    program("pw_switch", "sched_switch", SchedulerProbes),
    RUNNING_TASKS,
    ONE_TASK,
    program("pw_migrate", "sched_migrate_task", MigrationProbes),
    program("pw_rmdir", "cgroup_rmdir", LifecycleProbes),
    program("pw_mkdir", "cgroup_mkdir", LifecycleProbes),
    program("pw_attach", "cgroup_attach_task", LifecycleProbes),
    program("pw_exec", "sched_process_exec", LifecycleProbes),
    FUNCTION_NAME,
    program("pw_work", "workqueue_execute_start", WorkProbes),
    program("pw_send_work", "workqueue_queue_work", WorkProbes),
    program("pw_send_ipi", "csd_queue_cpu", IpiProbes),
    OWNER_THREADS,
    program("pw_thread_start", "sched_wakeup_new", ThreadProbes),
    program("pw_thread_exit", "sched_process_exit", ThreadProbes),
    program("pw_thread_join", "cgroup_attach_task", ThreadProbes),
    program("pw_signal", "signal_generate", ThreadProbes),
    program("pw_thaw", "cgroup_unfreeze", ThreadProbes),
    program("pw_freeze", "cgroup_freeze", ThreadProbes),
    SET_AFFINITY,
    WRITE,
    EXIT,
];

/// The programs that time interrupts, attached on request. Each exit precedes its entry, so no interrupt is left open.
pub(super) const INTERRUPT_PROGRAMS: &[ProgramInfo] = &[
    program("pw_hard_out", "irq_handler_exit", InterruptProbes),
    program("pw_device_in", "irq_handler_entry", InterruptProbes),
    program("pw_soft_out", "softirq_exit", InterruptProbes),
    program("pw_soft_in", "softirq_entry", InterruptProbes),
];

/// The hooks for x86's timer and IPIs. Elsewhere those are numbered lines, like a device's.
pub(super) const X86_INTERRUPT_PROGRAMS: &[ProgramInfo] = &[
    program("pw_hard_out", "local_timer_exit", InterruptProbes),
    program("pw_timer_in", "local_timer_entry", InterruptProbes),
    program("pw_hard_out", "call_function_exit", InterruptProbes),
    program("pw_ipi_in", "call_function_entry", InterruptProbes),
    program("pw_hard_out", "call_function_single_exit", InterruptProbes),
    program("pw_ipi_in", "call_function_single_entry", InterruptProbes),
    program("pw_hard_out", "reschedule_exit", InterruptProbes),
    program("pw_ipi_in", "reschedule_entry", InterruptProbes),
    program("pw_hard_out", "irq_work_exit", InterruptProbes),
    program("pw_ipi_in", "irq_work_entry", InterruptProbes),
];

/// Records the function that an IPI calls. Its hook exists on the same kernels as that of [`IpiProbes`].
pub(super) const IPI_FUNCTION: ProgramInfo = program("pw_call", "csd_function_entry", InterruptProbes);

/// The probes' sources that are always wanted, which is all but the timing of interrupts.
pub(crate) const SOURCES: [Source; 8] = [
    SchedulerProbes,
    MigrationProbes,
    WriteProbes,
    LifecycleProbes,
    WorkProbes,
    IpiProbes,
    ThreadProbes,
    AffinityProbes,
];

/// The sources whose probes cannot do without this kernel field.
pub(super) fn readers_of(field: Field) -> &'static [Source] {
    match field {
        Field::TaskOnCpu | Field::TaskFlags => &[SchedulerProbes, ThreadProbes],
        Field::TaskPolicy | Field::TaskPrio | Field::TaskDeadlineRuntime => &[SchedulerProbes],
        Field::TaskMask => &[MigrationProbes],
        Field::TaskState => &[SchedulerProbes, MigrationProbes, ThreadProbes],
        Field::TaskFairQueue
        | Field::FairQueueRunQueue
        | Field::RunQueueClock
        | Field::TaskRunDelay
        | Field::TaskArrivals
        | Field::TaskRuntime
        | Field::TaskMajorFaults
        | Field::TaskStarted
        | Field::TaskJobControl
        | Field::TaskSignal
        | Field::SignalThreads => &[ThreadProbes],
        Field::RegistersFirstArgument => &[AffinityProbes],
        Field::TaskCpu => &[SchedulerProbes, MigrationProbes],
        Field::TaskParent | Field::TaskFs | Field::FsRoot => &[LifecycleProbes],
        Field::NodeName | Field::NodePrivate | Field::FileNode => &[WriteProbes],
        Field::CgroupRoot | Field::RootId | Field::RootControllers | Field::NodeParent | Field::TaskLeader => {
            &[WriteProbes, LifecycleProbes]
        }
        // Without the first two, a stall of an owner that was asleep counts from when the other task came. The others
        // exist only where their kind of throttling does.
        Field::TaskQueued | Field::TaskArrived | Field::FairQueueThrottles | Field::RunQueueFairServer => &[],
        Field::CallFlags | Field::CallFunction => &[IpiProbes],
        Field::WorkFunction | Field::TaskStack | Field::RegistersSyscall | Field::QueuePool | Field::PoolCpu => {
            &[WorkProbes]
        }
        _ => &SOURCES,
    }
}

/// What the user loses while this source is down.
pub(super) fn unseen_without(source: Source) -> &'static str {
    match source {
        SchedulerProbes => "who runs on which CPU is not seen",
        MigrationProbes => "migrations are not counted",
        WriteProbes => "a changed cpuset is still found, but not who wrote it",
        IpiProbes => "IPIs are counted, but their senders are not named",
        WorkProbes => "kernel work is not named, nor who queued it",
        ThreadProbes => "the time that threads wait is not counted, so no pod is acquitted",
        AffinityProbes => "a mask that another process sets is taken for the thread's own choice",
        InterruptProbes => "interrupts are counted, but not timed",
        _ => "new cgroups are found late, and tasks moved between cgroups not at all",
    }
}
