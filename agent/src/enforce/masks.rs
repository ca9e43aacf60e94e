//! Reads the masks of the threads below a cgroup, and sets those that a cpuset write has reset or missed.

use std::collections::BTreeSet;

use agent_engine::cpuset::CpuSet;
use agent_engine::enforce::{OwnMasks, ThreadMask};
use agent_engine::ids::{CgroupPath, Pid};
use cli_common::input::InputError;

use crate::affinity;
use crate::sources::cgroups::Cgroupfs;
use crate::sources::optional;

/// How many generations of strays are followed, since each can fork before its mask is set.
const STRAY_GENERATIONS: usize = 8;

/// Reads the affinity mask of every thread in `root` and below it. The list is empty if the hierarchy is only a copy in
/// ordinary files, whose thread IDs are not this kernel's.
pub(super) fn read(cgroups: &Cgroupfs, root: &CgroupPath) -> Result<Vec<ThreadMask>, InputError> {
    let mut all = Vec::new();
    for (_, cgroup) in optional(cgroups.walk(root))?.filter(|_| cgroups.is_mounted()).unwrap_or_default() {
        let threads = optional(cgroups.own_threads(&cgroup))?.unwrap_or_default();
        let Some(cpuset) = (!threads.is_empty()).then(|| optional(cgroups.effective(&cgroup))).transpose()?.flatten()
        else {
            continue;
        };
        // Reading a mask fails only for a thread that has exited.
        let masks = threads.into_iter().filter_map(|id| Some((id, affinity::mask_of(id).ok()?)));
        all.extend(masks.map(|(id, mask)| ThreadMask { id, cgroup: cgroup.clone(), cpuset: cpuset.clone(), mask }));
    }
    Ok(all)
}

/// After a cpuset write, gives the threads their `own` affinity masks again, as far as those fit, and brings the threads
/// that it missed into their cpusets. `before` is the threads before the write.
pub(super) fn restore(
    cgroups: &Cgroupfs,
    root: &CgroupPath,
    own: &OwnMasks,
    before: &[ThreadMask],
) -> Result<(), InputError> {
    let invalid = |why| InputError::invalid(&cgroups.dir(root), why);
    let mut after = read(cgroups, root)?;
    let mut result = if own.has_pins() { set_each(own.to_restore(before, &after)) } else { Ok(()) };
    // Each is tried once, since the kernel refuses to set an io_uring worker's mask.
    let mut tried = BTreeSet::new();
    for _ in 0..STRAY_GENERATIONS {
        let mut strays = own.strays(before, &after);
        strays.retain(|&(thread, _)| tried.insert(thread));
        if strays.is_empty() {
            return result.map_err(invalid);
        }
        result = result.and(set_each(strays));
        after = read(cgroups, root)?;
    }
    Err(invalid("threads that the write missed are forking outside the cpuset faster than they can be moved".into()))
}

/// Sets each thread's affinity mask, and returns the last failure.
fn set_each(masks: Vec<(Pid, CpuSet)>) -> Result<(), String> {
    let mut result = Ok(());
    for (thread, mask) in masks {
        match affinity::set_mask(thread, &mask) {
            // The thread has exited, or has been moved to another cpuset.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ESRCH | libc::EINVAL)) => {}
            Err(error) => {
                result =
                    Err(format!("thread {thread} cannot be given the mask {mask}: {error}; that needs CAP_SYS_NICE"));
            }
            Ok(()) => {}
        }
    }
    result
}
