//! What the probes must be told about the node.

use std::path::PathBuf;

use crate::sources::cgroups::Version;

#[derive(Clone, Debug)]
pub struct ProbeSetup {
    pub sys_root: PathBuf,
    pub proc_root: PathBuf,
    pub hierarchy: Hierarchy,
    pub write_probe: WriteProbe,
}

/// How to learn who writes cgroups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum WriteProbe {
    // By fexit, even where attaching or detaching it can wait for a promised CPU.
    On,
    Off,
    // By fexit where it cannot, and otherwise by fanotify.
    Auto,
    Fanotify,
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
