//! Reads kernel structures at offsets that user space took from the kernel's BTF.

use core::mem::MaybeUninit;

use agent_common::stalls::{CulpritKind, RawCulprit};
use agent_common::{
    CGROUP_V1, Comm, FIELD_MARK, Field, HAS_TYPED_CURRENT, MAY_READ_KERNEL, PID_NAMESPACE, PLACEHOLDER, SchedTask,
    USES_RING,
};
use aya_ebpf::helpers::generated::{bpf_probe_read_kernel, bpf_task_pt_regs};
use aya_ebpf::helpers::{bpf_get_current_task, bpf_get_current_task_btf, bpf_get_smp_processor_id, bpf_ktime_get_ns};

pub const PF_EXITING: u32 = 0x4;
pub const PF_WQ_WORKER: u32 = 0x20;
const PF_KTHREAD: u32 = 0x0020_0000;
pub const TASK_RUNNING: u32 = 0;
/// Cpuset is the first controller in every kernel that has it.
const CPUSET_BIT: u8 = 1;
/// How deep the agent's PID namespace may be nested.
const NAMESPACE_LEVELS: usize = 4;

/// Reads a constant that the loader patches into the instruction, such as a field's offset in this kernel.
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

/// Loads a kernel field, from `EXTRA` bytes into it, in one instruction. The loader patches in the field's offset, and
/// drops the mark before it.
#[cfg(target_arch = "bpf")]
#[inline(always)]
#[expect(clippy::pointers_in_nomem_asm_block, reason = "the pointer is to the kernel's memory")]
fn load<T: Copy, const INDEX: usize, const EXTRA: usize>(base: *const u8) -> T {
    macro_rules! as_word {
        ($word:ty) => {{
            let value: u64;
            // SAFETY: the verifier checks the load against the type, and the kernel turns a fault into zero. It reads no
            // memory of the program's own, and so the compiler may put it off until the value is needed.
            unsafe {
                core::arch::asm!(
                    "if {base} == {mark} goto +0",
                    concat!("{value} = *(", stringify!($word), " *)({base} + {extra})"),
                    base = in(reg) base, mark = const FIELD_MARK + INDEX, extra = const EXTRA, value = lateout(reg) value,
                    options(pure, nomem, nostack),
                );
                core::hint::assert_unchecked(value <= <$word>::MAX.into());
            }
            value
        }};
    }
    const { assert!(matches!(size_of::<T>(), 1 | 4 | 8)) };
    let value = match size_of::<T>() {
        1 => as_word!(u8),
        4 => as_word!(u32),
        _ => as_word!(u64),
    };
    // SAFETY: `T` is an integer or a pointer, and the machine is little-endian.
    unsafe { core::mem::transmute_copy(&value) }
}

/// A stand-in for the BPF load, so that the crate type-checks on the host.
#[cfg(not(target_arch = "bpf"))]
fn load<T: Copy, const INDEX: usize, const EXTRA: usize>(_base: *const u8) -> T {
    unreachable!("field {} + {EXTRA} is only read in the kernel", FIELD_MARK + INDEX)
}

macro_rules! offsets {
    ($($field:ident: $($_location:literal)+ $(| $_older:literal)*;)*) => {
        // Each match must fold to one instruction.
        /// The offset of a kernel structure's field, which the loader found in BTF.
        #[inline(always)]
        fn offset(field: Field) -> usize {
            match field {
                $(Field::$field => constant::<{ Field::$field as usize }>()),*
            }
        }

        /// Reads a field of the kernel structure at `base`.
        #[inline(always)]
        fn load_field<T: Copy>(base: *const u8, field: Field) -> T {
            match field {
                $(Field::$field => load::<T, { Field::$field as usize }, 0>(base)),*
            }
        }
    };
}
agent_common::with_fields!(offsets);

/// Whether events go through the ring buffer on this kernel, and not the queue map.
pub fn uses_ring() -> bool {
    constant::<USES_RING>() != 0
}

/// Whether `bpf_probe_read_kernel`, which [`Untyped`] pointers need, is allowed. Lockdown forbids it.
pub fn may_read_kernel() -> bool {
    constant::<MAY_READ_KERNEL>() != 0
}

/// Whether this kernel has `bpf_get_current_task_btf`.
fn has_typed_current() -> bool {
    constant::<HAS_TYPED_CURRENT>() != 0
}

/// Whether this kernel has `field`. A missing field has offset zero, so this works only for one that is never first in
/// its structure.
#[inline(always)]
#[expect(clippy::inline_always, reason = "it must fold to one constant")]
pub fn has(field: Field) -> bool {
    offset(field) != 0
}

/// Whether the agent is in a nested PID namespace, so that the scheduler's process IDs are not its own.
pub fn is_nested() -> bool {
    constant::<PID_NAMESPACE>() != 0
}

/// The monotonic clock, in nanoseconds.
pub fn now() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_ktime_get_ns() }
}

/// The code of a task's kind as a culprit: process or kernel thread.
pub fn task_kind(kernel_thread: u32) -> u32 {
    (if kernel_thread == 0 { CulpritKind::Process } else { CulpritKind::KernelThread }) as u32
}

/// The number of the CPU on which the probe is running.
pub fn this_cpu() -> u32 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_get_smp_processor_id() }
}

/// Whether the current task itself reached the tracepoint, and not an interrupt or a softirq that it merely suffered.
///
/// Those run on the CPU's interrupt stack, or else came from user mode and so outside any system call. `arguments` is
/// the tracepoint's context, which lies on the stack in use.
pub fn is_in_task(arguments: *const u8) -> bool {
    let task = current_task();
    // SAFETY: the argument is the current task, which is typed in every kernel that has this helper.
    let registers = Typed(unsafe { bpf_task_pt_regs(task.0.cast_mut().cast()) } as *const u8);
    // The saved registers are at the top of the task's stack.
    arguments >= task.get(Field::TaskStack)
        && arguments < registers.0
        && registers.get::<i32>(Field::RegistersSyscall) != -1
}

/// The address of a kernel structure, and what the probes read through one.
#[expect(clippy::inline_always, reason = "each field must fold to one constant")]
pub trait Pointer: Copy {
    /// Reads a field of the kernel structure that this points to.
    fn get<T: Copy>(self, field: Field) -> T;
    /// Follows a pointer field of the kernel structure that this points to.
    fn follow(self, field: Field) -> Self;
    /// The command name of the task that this points to.
    fn comm(self) -> Comm;
    /// The same address, as a pointer that is read by helper and not checked by the verifier.
    fn untyped(self) -> Untyped;

    /// The ID of this task's cgroup in the hierarchy that has the cpusets.
    #[inline(always)]
    fn task_cgroup(self) -> u64 {
        let set = self.follow(Field::TaskCgroups);
        if constant::<CGROUP_V1>() == 0 {
            set.follow(Field::SetDefault).cgroup_id()
        } else {
            set.follow(Field::SetControllers).follow(Field::StateCgroup).cgroup_id()
        }
    }

    /// The serial number of this task's cgroup. Its address would save a load, but is used again once it is freed.
    #[inline(always)]
    fn cgroup_key(self) -> u64 {
        let set = self.follow(Field::TaskCgroups);
        if constant::<CGROUP_V1>() == 0 {
            set.follow(Field::SetDefault).get(Field::CgroupSerial)
        } else {
            set.follow(Field::SetControllers).get(Field::StateSerial)
        }
    }

    /// The ID of the cgroup that this points to.
    #[inline(always)]
    fn cgroup_id(self) -> u64 {
        self.follow(Field::CgroupNode).get(Field::NodeId)
    }

    /// Reads what the switch probe needs of this task: its IDs, its cgroup, and whether it is a kernel thread.
    fn task(self, cpu: u32) -> SchedTask {
        SchedTask {
            cgroup: self.task_cgroup(),
            tid: self.get(Field::TaskPid),
            tgid: self.get(Field::TaskTgid),
            kernel_thread: self.get::<u32>(Field::TaskFlags) & PF_KTHREAD,
            cpu,
        }
    }

    /// Describes this task as the culprit of a stall.
    fn culprit(self) -> RawCulprit {
        let kind = task_kind(self.get::<u32>(Field::TaskFlags) & PF_KTHREAD);
        RawCulprit { kind, number: self.local_tgid(), cgroup: self.task_cgroup(), comm: self.comm(), function: 0 }
    }

    /// This task's thread ID in the agent's PID namespace, or zero if it is outside that.
    fn local_tid(self) -> u32 {
        if is_nested() { self.untyped().nested_tid() } else { self.get(Field::TaskPid) }
    }

    /// This task's process ID in the agent's PID namespace, or zero if it is outside that.
    fn local_tgid(self) -> u32 {
        if is_nested() { self.follow(Field::TaskLeader).untyped().nested_tid() } else { self.get(Field::TaskTgid) }
    }

    /// Whether this cgroup is in the hierarchy that has the cpusets. IDs repeat in the others.
    fn is_watched(self) -> bool {
        let root = self.follow(Field::CgroupRoot);
        if constant::<CGROUP_V1>() == 0 {
            root.get::<u32>(Field::RootId) == 0
        } else {
            root.get::<u8>(Field::RootControllers) & CPUSET_BIT != 0
        }
    }
}

/// A pointer whose type the verifier knows, so that a field costs one load.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Typed(pub *const u8);

#[expect(clippy::inline_always, reason = "each must fold to one instruction")]
impl Pointer for Typed {
    #[inline(always)]
    fn get<T: Copy>(self, field: Field) -> T {
        load_field(self.0, field)
    }

    #[inline(always)]
    fn follow(self, field: Field) -> Self {
        load_field(self.0, field)
    }

    fn comm(self) -> Comm {
        [self.get(Field::TaskComm), load::<_, { Field::TaskComm as usize }, 8>(self.0)]
    }

    fn untyped(self) -> Untyped {
        Untyped(self.0 as usize)
    }
}

/// The kernel's `upid`: a task's ID at one level of PID namespaces.
#[derive(Clone, Copy)]
#[repr(C)]
struct LevelId {
    number: u32,
    namespace: Untyped,
}

/// Any kernel address. Each field costs a call to a helper, which is fine for rare events, and which a kernel in
/// lockdown refuses.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Untyped(pub usize);

#[expect(clippy::inline_always, reason = "each field must fold to one constant")]
impl Pointer for Untyped {
    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "a few words")]
    fn get<T>(self, field: Field) -> T {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: `T` holds only integers, and the helper gives zeros for a bad address. Testing its result would double
        // the verifier's paths at each field.
        unsafe {
            bpf_probe_read_kernel(
                value.as_mut_ptr().cast(),
                size_of::<T>() as u32,
                (self.0 + offset(field)) as *const _,
            );
            value.assume_init()
        }
    }

    #[inline(always)]
    fn follow(self, field: Field) -> Self {
        self.get(field)
    }

    fn comm(self) -> Comm {
        self.get(Field::TaskComm)
    }

    fn untyped(self) -> Self {
        self
    }
}

impl Untyped {
    /// This task's thread ID in the agent's nested PID namespace, found by searching its `struct pid`.
    #[inline(never)]
    fn nested_tid(self) -> u32 {
        #[expect(clippy::cast_possible_truncation, reason = "the instruction extends the sign of 32 bits")]
        let namespace = constant::<PID_NAMESPACE>() as u32;
        let ids = self.follow(Field::TaskIds);
        let deepest = ids.get::<u32>(Field::IdsLevel) as usize;
        #[expect(clippy::range_plus_one, reason = "a half-open range compiles to a plainer loop for the verifier")]
        for level in (1..NAMESPACE_LEVELS + 1).take_while(|&level| level <= deepest) {
            let id: LevelId = Untyped(ids.0 + level * size_of::<LevelId>()).get(Field::IdsNumbers);
            if id.namespace.get::<u32>(Field::NamespaceInode) == namespace {
                return id.number;
            }
        }
        0
    }
}

/// The current task, or a structure reached from it: [`Typed`] where the kernel has that helper, and else [`Untyped`].
#[derive(Clone, Copy)]
pub struct Current(*const u8);

/// The task in whose context the probe is running.
pub fn current_task() -> Current {
    // SAFETY: the helpers have no preconditions.
    Current(unsafe {
        if has_typed_current() { bpf_get_current_task_btf().cast() } else { bpf_get_current_task() as *const u8 }
    })
}

#[expect(clippy::inline_always, reason = "each field must fold to one constant")]
impl Pointer for Current {
    #[inline(always)]
    fn get<T: Copy>(self, field: Field) -> T {
        if has_typed_current() { Typed(self.0).get(field) } else { self.untyped().get(field) }
    }

    #[inline(always)]
    fn follow(self, field: Field) -> Self {
        Self(self.get::<usize>(field) as *const u8)
    }

    fn comm(self) -> Comm {
        if has_typed_current() { Typed(self.0).comm() } else { self.untyped().comm() }
    }

    fn untyped(self) -> Untyped {
        Untyped(self.0 as usize)
    }
}
