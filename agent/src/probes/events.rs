//! The rare events that the probes send through the ring buffer, or through the queue that stands in for it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use agent_common::{Comm, EventHeader, EventTag, Signals};
use agent_engine::ids::{CgroupId, CgroupPath, Pid};
use agent_engine::text::Text;
use agent_engine::time::Timestamp;
use aya::maps::{MapData, RingBuf};
use rustix::io::Errno;

use super::load::{Logger, ProbeError, Programs};
use super::sys;
use crate::clock;

/// The most events in one read, so that a storm cannot hold the agent's thread or fill its heap.
const EVENTS_PER_READ: usize = 8192;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub at: Timestamp,
    pub kind: EventKind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// To `cpuset.*`, the CFS quota, `cgroup.subtree_control`, or a file that moves tasks. A value of more than
    /// 4 KiB is cut, and ends in `…`.
    Write {
        cgroup: CgroupId,
        file: Text,
        value: Text,
        result: Result<(), Errno>,
        writer: Actor,
    },
    /// The path is from the root of the hierarchy, whatever the cgroup namespace. It is empty on a kernel that does not
    /// let the probes send it.
    Created {
        cgroup: CgroupId,
        parent: CgroupId,
        path: CgroupPath,
    },
    Removed {
        cgroup: CgroupId,
    },
    Attached {
        cgroup: CgroupId,
        pid: Pid,
        /// The task's ID in the kernel's first PID namespace. On a nested node it differs from `pid`.
        scheduler_pid: Pid,
        moved: Moved,
        by: Actor,
    },
    /// The workload has started in a cgroup made since the probes were attached.
    Exec {
        cgroup: CgroupId,
        pid: Pid,
    },
    /// Some events since the previous read are missing.
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moved {
    Process,
    Thread,
}

/// Who did something, as the kernel saw them at that moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Actor {
    pub pid: Pid,
    pub comm: Text,
    pub cgroup: CgroupId,
}

pub(super) struct EventReader {
    records: RingBuf<MapData>,
    queue: MapData,
    uses_ring: bool,
    logger: Logger,
}

impl EventReader {
    /// Opens the probes' ring buffer of events, or their queue on a kernel that cannot use a ring.
    pub(super) fn new(programs: &mut Programs) -> Result<Self, ProbeError> {
        let (records, queue) = (programs.ring("EVENTS")?, programs.take_map("QUEUE")?);
        Ok(Self { records, queue, uses_ring: programs.support.uses_ring, logger: programs.logger()? })
    }

    /// Appends the pending events, up to a limit. After an error, one is missing.
    pub(super) fn read(&mut self, signals: &Signals, events: &mut Vec<Event>) -> io::Result<()> {
        self.logger.flush();
        for _ in 0..EVENTS_PER_READ {
            let decoded = if self.uses_ring {
                let Some(record) = self.records.next() else { return Ok(()) };
                sys::from_bytes(&record).and_then(|header| decode(&header, &record[size_of::<EventHeader>()..]))
            } else {
                // SAFETY: `QUEUE` holds headers.
                let Some(header) = unsafe { sys::pop_event(self.queue.fd().as_fd()) }? else { return Ok(()) };
                decode(&header, &[])
            };
            events.push(decoded.ok_or(io::ErrorKind::InvalidData)?);
        }
        // The kernel only wakes a reader that has caught up, so ask for the wake-up.
        signals.unannounced.set(self.uses_ring.into());
        Ok(())
    }
}

impl AsFd for EventReader {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.records.as_fd()
    }
}

/// Converts a task's command name from a probe to text.
pub(crate) fn comm_text(comm: Comm) -> Text {
    Text::from_c_bytes(comm.map(u64::to_ne_bytes).as_flattened())
}

/// Decodes one cgroup event from the probes; `None` if its kind is unknown.
fn decode(header: &EventHeader, room: &[u8]) -> Option<Event> {
    let text = || text(room, header.text_len);
    let local_tid = Pid(header.local_tid.try_into().ok()?);
    let cgroup = CgroupId(header.cgroup);
    let actor = || Actor {
        pid: Pid(header.actor_tgid),
        comm: comm_text(header.actor_comm),
        cgroup: CgroupId(header.actor_cgroup),
    };
    let attached =
        |moved| EventKind::Attached { cgroup, pid: local_tid, scheduler_pid: Pid(header.tid), moved, by: actor() };
    let kind = match EventTag::from_raw(header.tag)? {
        EventTag::Write => EventKind::Write {
            cgroup,
            file: Text::from_c_bytes(&header.file),
            // The kernel's parsers cut the value up in place, with NULs where there was white space.
            value: text().replace('\0', " ").trim().into(),
            result: match i32::try_from(header.result) {
                Ok(errno @ -4095..0) => Err(Errno::from_raw_os_error(-errno)),
                _ => Ok(()),
            },
            writer: actor(),
        },
        EventTag::Created => EventKind::Created { cgroup, parent: CgroupId(header.parent), path: text().into() },
        EventTag::Removed => EventKind::Removed { cgroup },
        EventTag::ProcessAttached => attached(Moved::Process),
        EventTag::ThreadAttached => attached(Moved::Thread),
        EventTag::Exec => EventKind::Exec { cgroup, pid: Pid(header.actor_tgid) },
    };
    Some(Event { at: clock::from_nanos(header.at), kind })
}

/// Decodes a record's text, ending it in `…` if it was truncated.
fn text(room: &[u8], whole_length: u64) -> String {
    match usize::try_from(whole_length).ok().and_then(|length| room.get(..length)) {
        Some(whole) => String::from_utf8_lossy(whole).into_owned(),
        None => format!("{}…", String::from_utf8_lossy(room)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_longer_than_its_record_is_marked_as_cut() {
        for (room, length, expected) in [("0-3\nstale", 4, "0-3\n"), ("0-3", 3, "0-3"), ("0-3", 4, "0-3…")] {
            assert_eq!(text(room.as_bytes(), length), expected);
        }
    }
}
