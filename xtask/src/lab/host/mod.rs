//! What the lab needs on the host: tools, downloads, the guest's disks, QEMU and the control plane.

pub mod apt;
pub mod containerd;
pub mod control_plane;
pub mod disks;
pub mod guest;
pub mod image;
pub mod process;
pub mod realtime;
pub mod setup;
pub mod vm;

pub use ::setup::cache;
pub use ::setup::dirs::{target_dir, workspace};
