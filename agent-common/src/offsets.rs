//! The fields of kernel structures that the probes read. User space finds their offsets in the kernel's BTF.

macro_rules! fields {
    ($($field:ident: $structure:literal $($path:literal)|+;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Field {
            $($field),*
        }

        impl Field {
            pub const ALL: &[Self] = &[$(Self::$field),*];

            /// The kernel structure that holds this field, and the member's path in it under each name that kernels
            /// have used.
            pub fn location(self) -> (&'static str, &'static [&'static str]) {
                match self {
                    $(Self::$field => ($structure, &[$($path),+])),*
                }
            }
        }
    };
}

/// Calls a macro with the list of fields.
#[macro_export]
macro_rules! with_fields {
    ($then:ident) => {
        $then! {
            TaskPid: "task_struct" "pid";
            TaskTgid: "task_struct" "tgid";
            TaskFlags: "task_struct" "flags";
            TaskComm: "task_struct" "comm";
            TaskCgroups: "task_struct" "cgroups";
            TaskOnCpu: "task_struct" "on_cpu";
            TaskCpu: "task_struct" "thread_info.cpu" | "cpu";
            TaskParent: "task_struct" "real_parent";
            TaskFs: "task_struct" "fs";
            FsRoot: "fs_struct" "root.dentry";
            SetDefault: "css_set" "dfl_cgrp";
            SetControllers: "css_set" "subsys";
            StateCgroup: "cgroup_subsys_state" "cgroup";
            StateSerial: "cgroup_subsys_state" "serial_nr";
            CgroupSerial: "cgroup" "self.serial_nr";
            CgroupNode: "cgroup" "kn";
            CgroupRoot: "cgroup" "root";
            RootId: "cgroup_root" "hierarchy_id";
            RootControllers: "cgroup_root" "subsys_mask";
            NodeId: "kernfs_node" "id";
            NodeParent: "kernfs_node" "__parent" | "parent";
            NodeName: "kernfs_node" "name";
            NodePrivate: "kernfs_node" "priv";
            FileNode: "kernfs_open_file" "kn";
            TaskPolicy: "task_struct" "policy";
            TaskLeader: "task_struct" "group_leader";
            TaskIds: "task_struct" "thread_pid";
            IdsLevel: "pid" "level";
            IdsNumbers: "pid" "numbers";
            NamespaceInode: "pid_namespace" "ns.inum";
            TaskQueued: "task_struct" "sched_info.last_queued";
            TaskArrived: "task_struct" "sched_info.last_arrival";
            CallFlags: "__call_single_data" "node.u_flags";
            CallFunction: "__call_single_data" "func";
            WorkFunction: "work_struct" "func";
            QueuePool: "pool_workqueue" "pool";
            PoolCpu: "worker_pool" "cpu";
            TaskStack: "task_struct" "stack";
            RegistersSyscall: "pt_regs" "orig_ax" | "syscallno";
            RegistersFirstArgument: "pt_regs" "di" | "regs";
            TaskState: "task_struct" "__state" | "state";
            TaskMask: "task_struct" "cpus_mask";
            TaskPrio: "task_struct" "prio";
            TaskDeadlineRuntime: "task_struct" "dl.runtime";
            TaskFairQueue: "task_struct" "se.cfs_rq";
            FairQueueThrottles: "cfs_rq" "throttle_count";
            FairQueueRunQueue: "cfs_rq" "rq";
            RunQueueClock: "rq" "clock";
            RunQueueFairServer: "rq" "fair_server";
            TaskRunDelay: "task_struct" "sched_info.run_delay";
            TaskArrivals: "task_struct" "sched_info.pcount";
            TaskRuntime: "task_struct" "se.sum_exec_runtime";
            TaskMajorFaults: "task_struct" "maj_flt";
            TaskStarted: "task_struct" "start_time";
            TaskJobControl: "task_struct" "jobctl";
            TaskSignal: "task_struct" "signal";
            SignalThreads: "signal_struct" "nr_threads";
        }
    };
}
with_fields!(fields);

/// The constants of the probes that the loader fills in: each field's offset in bytes, and then those below. The
/// verifier knows them, so it neither checks nor keeps a branch that they rule out.
pub type Constants = [u32; PID_NAMESPACE + 1];
/// The index of the constant that is 1 on cgroup v1, and 0 on v2.
pub const CGROUP_V1: usize = Field::ALL.len();
/// 0 where the ring buffer's lock can sleep, so that events go through the queue.
pub const USES_RING: usize = CGROUP_V1 + 1;
/// 0 where the kernel refuses `bpf_probe_read_kernel`.
pub const MAY_READ_KERNEL: usize = USES_RING + 1;
/// 0 where the kernel has no `bpf_get_current_task_btf`.
pub const HAS_TYPED_CURRENT: usize = MAY_READ_KERNEL + 1;
/// The inode of the agent's PID namespace, or 0 if IDs need no translation.
pub const PID_NAMESPACE: usize = HAS_TYPED_CURRENT + 1;
/// A probe loads constant `n` with the instruction `r = PLACEHOLDER + n`, whose operand the loader replaces. Loading
/// them from read-only data instead costs about 10 ns on each context switch.
pub const PLACEHOLDER: usize = 0x7077_a500;
/// The instruction `if r == FIELD_MARK + n goto +0` marks the next as a load of field `n`. The loader adds the field's
/// offset to that load, and leaves a jump to nowhere, which the verifier removes.
pub const FIELD_MARK: usize = 0x7077_a600;
