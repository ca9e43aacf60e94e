//! What the lab needs on the host: tools, downloads, the guest's disks, QEMU and the control plane.

pub mod apt;
pub mod cache;
pub mod control_plane;
pub mod disks;
pub mod process;
pub mod setup;
pub mod vm;

use std::env;
use std::path::{Path, PathBuf};

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask)
}

pub fn target_dir() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}
