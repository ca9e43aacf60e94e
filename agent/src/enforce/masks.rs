//! Reads the masks of the threads below a cgroup, and sets those again that a cpuset write has reset.

use agent_engine::enforce::{OwnMasks, ThreadMask};
use agent_engine::ids::CgroupPath;
use cli_common::input::InputError;

use crate::affinity;
use crate::sources::cgroups::Cgroupfs;
use crate::sources::optional;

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

/// Gives the threads their `own` affinity masks again after a cpuset write, as far as those fit. `before` is the
/// threads before the write.
pub(super) fn restore(
    cgroups: &Cgroupfs,
    root: &CgroupPath,
    own: &OwnMasks,
    before: &[ThreadMask],
) -> Result<(), InputError> {
    if !own.has_pins() {
        return Ok(());
    }
    let mut result = Ok(());
    for (thread, mask) in own.to_restore(before, &read(cgroups, root)?) {
        match affinity::set_mask(thread, &mask) {
            // The thread has exited, or has been moved to another cpuset.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ESRCH | libc::EINVAL)) => {}
            Err(error) => {
                let why = format!("thread {thread} cannot be pinned to {mask} again: {error}; that needs CAP_SYS_NICE");
                result = Err(InputError::invalid(&cgroups.dir(root), why));
            }
            Ok(()) => {}
        }
    }
    result
}
