//! Who sends IPIs and work to promised CPUs.

use crate::Comm;

/// The most combinations of sender, function and CPU between two collections.
pub const MAX_SENDERS: u32 = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendKind {
    Ipi,
    Work,
}

/// Who sent which function to which CPU. The sender is all zeros where the running task may be unrelated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct SendKey {
    pub cpu: u32,
    /// A [`SendKind`].
    pub kind: u32,
    pub function: u64,
    pub cgroup: u64,
    pub comm: Comm,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct SendTotal {
    pub count: u64,
    pub first_at: u64,
    pub last_at: u64,
    /// The last sender's process ID, in the agent's PID namespace.
    pub tgid: u64,
}
