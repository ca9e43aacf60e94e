//! The node's paths and settings that loading the probes needs.

use std::path::PathBuf;

use crate::config::{NodeFlags, WriteProbe};
use crate::sources::cgroups::CgroupVersion;

#[derive(Clone, Debug)]
pub struct ProbeSetup {
    pub sys_root: PathBuf,
    pub proc_root: PathBuf,
    pub hierarchy: CgroupVersion,
    pub write_probe: WriteProbe,
}

impl ProbeSetup {
    /// The settings for attaching the probes on this node, from the flags.
    pub(crate) fn for_node(flags: &NodeFlags, hierarchy: CgroupVersion) -> Self {
        let (sys_root, proc_root) = (flags.sys_root.clone(), flags.proc_root.clone());
        Self { sys_root, proc_root, hierarchy, write_probe: flags.write_probe }
    }
}
