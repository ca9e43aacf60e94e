//! Reads kernel structures at offsets that user space took from the kernel's BTF.

use agent_common::{CGROUP_V1, Comm, Field, PLACEHOLDER, Task};
use aya_ebpf::helpers::{bpf_get_current_task_btf, bpf_get_smp_processor_id, bpf_probe_read_kernel};

const PF_KTHREAD: u32 = 0x0020_0000;
/// Cpuset is the first controller in every kernel that has it.
const CPUSET_BIT: u8 = 1;

/// A value that the loader writes into the instruction, so the verifier checks each load against the kernel's types.
fn constant<const INDEX: usize>() -> usize {
    #[cfg(not(target_arch = "bpf"))]
    let value = PLACEHOLDER + INDEX;
    #[cfg(target_arch = "bpf")]
    let value;
    #[cfg(target_arch = "bpf")]
    // SAFETY: it only sets a register. The compiler cannot see through it, which is the point.
    unsafe {
        core::arch::asm!("{} = {}", out(reg) value, const PLACEHOLDER + INDEX, options(pure, nomem, nostack));
    }
    value
}

macro_rules! offsets {
    ($($field:ident: $($_location:literal)+ $(| $_older:literal)*;)*) => {
        // The match must fold to one instruction.
        #[inline(always)]
        fn offset(field: Field) -> usize {
            match field {
                $(Field::$field => constant::<{ Field::$field as usize }>()),*
            }
        }
    };
}
agent_common::with_fields!(offsets);

pub fn this_cpu() -> u32 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_get_smp_processor_id() }
}

/// A pointer whose type the verifier knows, so that a field costs one load.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Typed(pub *const u8);

impl Typed {
    pub fn current_task() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { bpf_get_current_task_btf() }.cast())
    }

    pub fn get<T: Copy>(self, field: Field) -> T {
        self.at(offset(field))
    }

    pub fn follow(self, field: Field) -> Self {
        self.get(field)
    }

    fn at<T: Copy>(self, offset: usize) -> T {
        // SAFETY: the verifier checks the load against the type, and the kernel turns a fault into zero.
        unsafe { self.0.wrapping_add(offset).cast::<T>().read_volatile() }
    }

    /// Of a task: the ID of its cgroup in the hierarchy that has the cpusets.
    pub fn task_cgroup(self) -> u64 {
        let set = self.follow(Field::TaskCgroups);
        if constant::<CGROUP_V1>() == 0 {
            set.follow(Field::SetDefault).cgroup_id()
        } else {
            set.follow(Field::SetControllers).follow(Field::StateCgroup).cgroup_id()
        }
    }

    pub fn cgroup_id(self) -> u64 {
        self.follow(Field::CgroupNode).get(Field::NodeId)
    }

    pub fn task(self, cpu: u32) -> Task {
        Task {
            cgroup: self.task_cgroup(),
            tid: self.get(Field::TaskPid),
            tgid: self.get(Field::TaskTgid),
            kernel_thread: self.get::<u32>(Field::TaskFlags) & PF_KTHREAD,
            cpu,
        }
    }

    pub fn comm(self) -> Comm {
        let start = offset(Field::TaskComm);
        [self.at(start), self.at(start + 8)]
    }
}

/// Any kernel address. Each field costs a call to a helper, which is fine for rare events.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Untyped(pub usize);

impl Untyped {
    pub fn get<T: Default>(self, field: Field) -> T {
        // SAFETY: the helper checks the address, and `T` is always an integer.
        unsafe { bpf_probe_read_kernel((self.0 + offset(field)) as *const T) }.unwrap_or_default()
    }

    pub fn follow(self, field: Field) -> Self {
        self.get(field)
    }

    /// Of a cgroup: whether it is in the hierarchy that has the cpusets. IDs repeat in the others.
    pub fn is_watched(self) -> bool {
        let root = self.follow(Field::CgroupRoot);
        if constant::<CGROUP_V1>() == 0 {
            root != Self(0) && root.get::<u32>(Field::RootId) == 0
        } else {
            root.get::<u8>(Field::RootControllers) & CPUSET_BIT != 0
        }
    }
}

impl From<Typed> for Untyped {
    fn from(pointer: Typed) -> Self {
        Self(pointer.0 as usize)
    }
}
