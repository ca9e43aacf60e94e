//! The records of the ring buffer: a header, then text.

use crate::Comm;

/// The most text that a record carries.
pub const LONG_TEXT: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum EventTag {
    /// The text is the value written.
    Write,
    /// The text is the cgroup's path.
    Created,
    Removed,
    ProcessAttached,
    ThreadAttached,
    Exec,
}

impl EventTag {
    /// Decodes the tag of an event from a probe; `None` if it is unknown.
    pub fn from_raw(raw: u32) -> Option<Self> {
        [Self::Write, Self::Created, Self::Removed, Self::ProcessAttached, Self::ThreadAttached, Self::Exec]
            .into_iter()
            .find(|&tag| tag as u32 == raw)
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct EventHeader {
    /// Nanoseconds on the monotonic clock.
    pub at: u64,
    pub cgroup: u64,
    /// What a write returned.
    pub result: i64,
    /// The length of the whole text, of which the record may hold only the start.
    pub text_len: u64,
    pub actor_cgroup: u64,
    pub actor_comm: Comm,
    /// In the agent's PID namespace, and zero for a process outside it.
    pub actor_tgid: u32,
    /// The task that was attached, as the scheduler numbers it.
    pub tid: u32,
    /// An [`EventTag`].
    pub tag: u32,
    pub padding: u32,
    /// The name of the file that was written, padded with NULs.
    pub file: [u8; 32],
    /// The parent of a new cgroup, by which to find it where its path cannot be sent.
    pub parent: u64,
    /// The task that was attached, in the agent's PID namespace.
    pub local_tid: u64,
}
