//! The probes on cgroups: writes, creation, removal, membership and a workload's first exec.

use agent_common::{EventTag, Field, Ownership};
use aya_ebpf::bindings::BPF_ANY;
use aya_ebpf::helpers::generated;
use aya_ebpf::macros::{btf_tracepoint, fexit, map};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::{BtfTracePointContext, FExitContext};
use aya_log_ebpf::warn;

use crate::events;
use crate::kernel::{Pointer, Typed, Untyped, may_read_kernel, uses_ring};
use crate::maps::{self, OWNERS, STARTING};

/// The size of the buffer in which the kernel gives tracepoints a cgroup's path.
const PATH_BYTES: u32 = 1024;

/// Scratch space for measuring a path, which takes a copy. It is never read, so all CPUs can share it.
#[map]
static PATH: Array<[u8; PATH_BYTES as usize]> = Array::with_max_entries(1, 0);

/// Copies a string and returns its length.
fn copy_string<const SIZE: usize>(from: Untyped, to: *mut [u8; SIZE]) -> u64 {
    #[expect(clippy::cast_possible_truncation, reason = "the buffers are small")]
    // SAFETY: the size is the buffer's, and the helper checks the source.
    let copied = unsafe { generated::bpf_probe_read_kernel_str(to.cast(), SIZE as u32, from.0 as *const _) };
    u64::try_from(copied - 1).unwrap_or(0)
}

/// Whether writes to this cgroup file are reported: it holds a cpuset setting, the CFS quota, the cgroup's tasks or its
/// enabled controllers.
fn affects_cpus(file: &[u8; 32]) -> bool {
    // The first eight bytes tell these files from all others, and compare as one word.
    let start = u64::from_le_bytes([file[0], file[1], file[2], file[3], file[4], file[5], file[6], file[7]]);
    let is = |name: &[u8; 8]| start == u64::from_le_bytes(*name);
    start << 8 == u64::from_le_bytes(*b"\0cpuset.")
        || is(b"cpu.max\0")
        || (is(b"cpu.cfs_") && file[8] == b'q')
        || is(b"tasks\0\0\0")
        || (is(b"cgroup.p") && file[9] == b'o')
        || (is(b"cgroup.t") && file[8] == b'h')
        || is(b"cgroup.s")
}

/// Reports a write to a cgroup file that affects CPUs, with its value and result.
#[fexit(function = "cgroup_file_write")]
fn pw_write(context: FExitContext) {
    let node = Untyped(context.arg(0)).follow(Field::FileNode);
    let directory = node.follow(Field::NodeParent);
    let mut file = [0; _];
    copy_string(node.follow(Field::NodeName), &raw mut file);
    if !affects_cpus(&file) {
        return;
    }
    let cgroup = directory.follow(Field::NodePrivate);
    if cgroup == Untyped(0) || !cgroup.is_watched() {
        return;
    }
    let mut header = events::header(EventTag::Write, directory.get(Field::NodeId));
    header.file = file;
    header.text_len = context.arg(2);
    // The return value follows the four arguments.
    header.result = context.arg(4);
    events::send_with_text(&header, Untyped(context.arg(1)));
}

/// The ID of the tracepoint's cgroup, if it is in the hierarchy that has the cpusets.
fn watched_cgroup(context: &BtfTracePointContext) -> Option<u64> {
    let cgroup = Typed(context.arg(0));
    cgroup.is_watched().then(|| cgroup.cgroup_id())
}

/// Reports a new cgroup, marks it as starting, and gives it its parent's owner.
#[btf_tracepoint(function = "cgroup_mkdir")]
fn pw_mkdir(context: BtfTracePointContext) {
    let Some(cgroup) = watched_cgroup(&context) else { return };
    let parent = Typed(context.arg(0)).follow(Field::CgroupNode).follow(Field::NodeParent).get(Field::NodeId);
    // No task can join before this returns, so a task in an owner's child cgroup never counts as foreign.
    let inherited = maps::ownership(parent)
        .map_or(Ok(()), |owner| OWNERS.insert(cgroup, Ownership { inherited: 1, ..owner }, BPF_ANY.into()));
    if inherited.and(STARTING.insert(cgroup, 0, BPF_ANY.into())).is_err()
        && maps::count_loss(|signals| &signals.cgroups_full) == 0
        && events::on_shared_cpu()
        && uses_ring()
    {
        warn!(&context, "the probes' maps have no room for cgroup {}", cgroup);
    }

    let mut header = events::header(EventTag::Created, cgroup);
    header.parent = parent;
    if uses_ring() && may_read_kernel() {
        let path = Untyped(context.arg(1));
        header.text_len = PATH.get_ptr_mut(0).map_or(0, |scratch| copy_string(path, scratch));
        events::send_with_text(&header, path);
    } else {
        events::send(&header);
    }
}

/// Reports a removed cgroup, and deletes the map entries that `pw_mkdir` made for it.
#[btf_tracepoint(function = "cgroup_rmdir")]
fn pw_rmdir(context: BtfTracePointContext) {
    let Some(cgroup) = watched_cgroup(&context) else { return };
    if maps::ownership(cgroup).is_some_and(|owner| owner.inherited != 0) {
        _ = OWNERS.remove(cgroup);
    }
    _ = STARTING.remove(cgroup);
    events::send(&events::header(EventTag::Removed, cgroup));
}

/// Reports that a process or thread was moved into a cgroup.
#[btf_tracepoint(function = "cgroup_attach_task")]
fn pw_attach(context: BtfTracePointContext) {
    let Some(cgroup) = watched_cgroup(&context) else { return };
    let whole_process = context.arg::<u8>(3) != 0;
    let tag = if whole_process { EventTag::ProcessAttached } else { EventTag::ThreadAttached };
    let mut header = events::header(tag, cgroup);
    let task = Typed(context.arg(2));
    header.tid = task.get(Field::TaskPid);
    header.local_tid = task.local_tid().into();
    events::send(&header);
}

/// Reports a new cgroup's first exec by a task whose parent is outside both the cgroup and the task's root.
///
/// The runtime's exec of itself still has its parent's root, and a hook has a parent in the cgroup. The workload's
/// parent is the shim, on the host. None of this can be forged from inside the container before it has started.
#[btf_tracepoint(function = "sched_process_exec")]
fn pw_exec(context: BtfTracePointContext) {
    let task = Typed(context.arg(0));
    let cgroup = task.task_cgroup();
    if STARTING.get_ptr(cgroup).is_none() {
        return;
    }
    let parent = task.follow(Field::TaskParent);
    let root = |task: Typed| task.follow(Field::TaskFs).follow(Field::FsRoot).0;
    if parent.task_cgroup() != cgroup && root(parent) != root(task) && STARTING.remove(cgroup).is_ok() {
        events::send(&events::header(EventTag::Exec, cgroup));
    }
}
