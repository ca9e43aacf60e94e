//! The one table of programs: the hook of each, the source that it feeds, and the kernel's fields that they read.

use agent_common::Field;
use agent_engine::view::Source::{self, LifecycleProbes, MigrationProbes, SchedulerProbes, WriteProbes};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ProgramInfo {
    /// Its function in `agent-ebpf`.
    pub name: &'static str,
    pub hook: &'static str,
    pub source: Source,
}

const fn program(name: &'static str, hook: &'static str, source: Source) -> ProgramInfo {
    ProgramInfo { name, hook, source }
}

pub(super) const RUNNING_TASKS: ProgramInfo = program("pw_running", "task", SchedulerProbes);
pub(super) const ONE_TASK: ProgramInfo = program("pw_task", "task", SchedulerProbes);
pub(super) const WRITE: ProgramInfo = program("pw_write", "cgroup_file_write", WriteProbes);
pub(super) const EXIT: ProgramInfo = program("pw_exit", "sched_process_exit", WriteProbes);

/// In the order in which they attach. `writes` chooses among those of its source.
pub(super) const PROGRAMS: [ProgramInfo; 10] = [
    program("pw_switch", "sched_switch", SchedulerProbes),
    RUNNING_TASKS,
    ONE_TASK,
    program("pw_migrate", "sched_migrate_task", MigrationProbes),
    program("pw_rmdir", "cgroup_rmdir", LifecycleProbes),
    program("pw_mkdir", "cgroup_mkdir", LifecycleProbes),
    program("pw_attach", "cgroup_attach_task", LifecycleProbes),
    program("pw_exec", "sched_process_exec", LifecycleProbes),
    WRITE,
    EXIT,
];

pub(crate) const SOURCES: [Source; 4] = [SchedulerProbes, MigrationProbes, WriteProbes, LifecycleProbes];

/// The sources that cannot do without this field.
pub(super) fn readers_of(field: Field) -> &'static [Source] {
    match field {
        Field::TaskOnCpu | Field::TaskFlags | Field::TaskPolicy => &[SchedulerProbes],
        Field::TaskCpu => &[SchedulerProbes, MigrationProbes],
        Field::TaskParent | Field::TaskFs | Field::FsRoot => &[LifecycleProbes],
        Field::NodeName | Field::NodePrivate | Field::FileNode => &[WriteProbes],
        Field::CgroupRoot | Field::RootId | Field::RootControllers | Field::NodeParent | Field::TaskLeader => {
            &[WriteProbes, LifecycleProbes]
        }
        _ => &SOURCES,
    }
}

pub(super) fn unseen_without(source: Source) -> &'static str {
    match source {
        SchedulerProbes => "who runs on which CPU is not seen",
        MigrationProbes => "migrations are not counted",
        WriteProbes => "a changed cpuset is still found, but not who wrote it",
        _ => "new cgroups are found late, and tasks moved between cgroups not at all",
    }
}
