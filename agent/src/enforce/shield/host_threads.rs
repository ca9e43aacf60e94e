//! The masks of a host unit's threads, from `isolcpus` or `CPUAffinity`, across the shield's write to its cpuset.

use agent_engine::enforce::{FoundMask, OwnMasks, ThreadMask};
use agent_engine::ids::CgroupPath;
use agent_engine::text::Text;
use cli_common::input::InputError;

use crate::config::NodeFlags;
use crate::enforce::masks;
use crate::sources::cgroups::Cgroupfs;
use crate::sources::topology;

pub(super) struct HostThreads {
    cgroups: Cgroupfs,
    root: CgroupPath,
    own: OwnMasks,
    before: Vec<ThreadMask>,
}

impl HostThreads {
    /// Reads the affinity masks of a systemd unit's threads before its cpuset is written. `found` is their masks as
    /// stored at the last write.
    pub(super) fn read(node: &NodeFlags, unit: &Text, found: Vec<FoundMask>) -> Result<Self, InputError> {
        let (cgroups, root) = (Cgroupfs::open(&node.cgroup_root)?, format!("/{}", unit.raw()).into());
        let mut before = masks::read(&cgroups, &root)?;
        // The agent and its relay move their own threads.
        before.retain(|thread| !thread.cgroup.raw().contains("/pinwarden"));
        let mut own = OwnMasks { found, isolated: topology::isolated(&node.sys_root)? };
        own.update(&before);
        Ok(Self { cgroups, root, own, before })
    }

    /// The masks that the unit's threads had before the shield narrowed it.
    pub(super) fn found(&self) -> &[FoundMask] {
        &self.own.found
    }

    /// Gives each of the unit's threads what is left of its affinity mask, after the cpuset is written.
    pub(super) fn restore(&self) -> Result<(), InputError> {
        masks::restore(&self.cgroups, &self.root, &self.own, &self.before)
    }
}
