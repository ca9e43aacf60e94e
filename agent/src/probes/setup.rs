//! What the probes must be told about the node.

use std::path::PathBuf;

use crate::config::{NodeFlags, WriteProbe};
use crate::sources::cgroups::Version;

#[derive(Clone, Debug)]
pub struct ProbeSetup {
    pub sys_root: PathBuf,
    pub proc_root: PathBuf,
    pub hierarchy: Hierarchy,
    pub write_probe: WriteProbe,
}

impl ProbeSetup {
    pub(crate) fn for_node(flags: &NodeFlags, hierarchy: Hierarchy) -> Self {
        let (sys_root, proc_root) = (flags.sys_root.clone(), flags.proc_root.clone());
        Self { sys_root, proc_root, hierarchy, write_probe: flags.write_probe }
    }
}

/// Which version of cgroups has the cpusets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hierarchy {
    V1,
    V2,
}

impl From<Version> for Hierarchy {
    fn from(version: Version) -> Self {
        match version {
            Version::V1 => Self::V1,
            Version::V2 => Self::V2,
        }
    }
}
