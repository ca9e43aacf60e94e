//! What the lab needs on the host: tools, downloads, the guest's disks, QEMU and the control plane.

pub mod apt;
pub mod arm64;
pub mod containerd;
pub mod control_plane;
pub mod cross;
pub mod disks;
pub mod guest;
pub mod image;
pub mod kernel;
pub mod pollers;
pub mod ports;
pub mod process;
pub mod setup;
pub mod suite;
mod tsc;
pub mod tuned;
pub mod vm;
pub mod wait;

pub use ::setup::cache;
pub use ::setup::dirs::{target_dir, workspace};
