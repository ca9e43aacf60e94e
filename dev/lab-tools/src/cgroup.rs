//! Cgroups in the hierarchy that has the cpusets.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use agent_engine::ids::CgroupId;
use anyhow::{Context, Result};
use pinwarden::probes::{CgroupVersion, ProbeSetup, WriteProbe};

pub const MOUNT: &str = "/sys/fs/cgroup";

/// Whether this machine uses cgroup v1 or v2.
pub fn hierarchy() -> CgroupVersion {
    if Path::new(MOUNT).join("cgroup.controllers").exists() { CgroupVersion::V2 } else { CgroupVersion::V1 }
}

/// The settings for attaching every probe on this machine.
pub fn probe_setup() -> ProbeSetup {
    ProbeSetup {
        sys_root: "/sys".into(),
        proc_root: "/proc".into(),
        hierarchy: hierarchy(),
        write_probe: WriteProbe::On,
    }
}

/// A cgroup that this process made. Dropping it removes it, so drop its tasks and its children first.
pub struct Cgroup {
    pub dir: PathBuf,
    pub id: CgroupId,
}

impl Cgroup {
    /// Creates a cgroup at the root of the cpuset hierarchy.
    pub fn at_root(name: &str) -> Result<Self> {
        Self::make(&Path::new(MOUNT).join(if hierarchy() == CgroupVersion::V1 { "cpuset" } else { "" }), name)
    }

    /// Creates a child cgroup.
    pub fn child(&self, name: &str) -> Result<Self> {
        Self::make(&self.dir, name)
    }

    /// Creates a cgroup under `parent`, with a usable cpuset.
    fn make(parent: &Path, name: &str) -> Result<Self> {
        let dir = parent.join(name);
        fs::create_dir(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
        let cgroup = Self { id: CgroupId(fs::metadata(&dir)?.ino()), dir };
        if hierarchy() == CgroupVersion::V1 {
            // A new cpuset is empty, and takes no tasks until it is filled.
            for file in ["cpuset.cpus", "cpuset.mems"] {
                cgroup.write(file, fs::read_to_string(parent.join(file))?)?;
            }
        } else if !cgroup.dir.join("cpuset.cpus").exists() {
            fs::write(parent.join("cgroup.subtree_control"), "+cpuset").context("cannot enable cpusets")?;
        }
        Ok(cgroup)
    }

    /// Writes `value` to one of the cgroup's files.
    pub fn write(&self, file: &str, value: impl std::fmt::Display) -> Result<()> {
        let path = self.dir.join(file);
        fs::write(&path, value.to_string()).with_context(|| format!("cannot write {}", path.display()))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir(&self.dir) {
            eprintln!("cannot remove {}: {error}", self.dir.display());
        }
    }
}
