//! The rare events that the probes send through the ring buffer.

use std::os::fd::{AsFd, BorrowedFd};

use agent_common::{EventHeader, EventTag, Signals};
use agent_engine::ids::{CgroupId, CgroupPath, Pid};
use agent_engine::text::Text;
use agent_engine::time::{Duration, Timestamp};
use aya::maps::{MapData, RingBuf};
use rustix::io::Errno;

use super::load::{ProbeError, Programs};
use super::{comm_text, sys};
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
    /// The path is from the root of the hierarchy, whatever the cgroup namespace.
    Created {
        cgroup: CgroupId,
        path: CgroupPath,
    },
    Removed {
        cgroup: CgroupId,
    },
    Attached {
        cgroup: CgroupId,
        pid: Pid,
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

pub type Logger = aya_log::EbpfLogger<&'static dyn tracing::log::Log>;

pub struct Ring {
    records: RingBuf<MapData>,
    logger: Logger,
}

impl Ring {
    pub fn new(programs: &mut Programs) -> Result<Self, ProbeError> {
        Ok(Self { records: programs.ring("EVENTS")?, logger: programs.logger()? })
    }

    pub fn read(&mut self, signals: &Signals) -> Vec<Event> {
        self.logger.flush();
        let mut events = Vec::new();
        for _ in 0..EVENTS_PER_READ {
            let Some(record) = self.records.next() else { return events };
            events.extend(decode(&record));
        }
        // The kernel only wakes a reader that has caught up, so ask for the wake-up.
        signals.unannounced.set(1);
        events
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.records.as_fd()
    }
}

fn decode(record: &[u8]) -> Option<Event> {
    let header: EventHeader = sys::from_bytes(record)?;
    let text = || text(&record[size_of::<EventHeader>()..], header.text_len);
    let cgroup = CgroupId(header.cgroup);
    let actor = || Actor {
        pid: Pid(header.actor_tgid),
        comm: comm_text(header.actor_comm),
        cgroup: CgroupId(header.actor_cgroup),
    };
    let attached = |moved| EventKind::Attached { cgroup, pid: Pid(header.tid), moved, by: actor() };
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
        EventTag::Created => EventKind::Created { cgroup, path: text().into() },
        EventTag::Removed => EventKind::Removed { cgroup },
        EventTag::ProcessAttached => attached(Moved::Process),
        EventTag::ThreadAttached => attached(Moved::Thread),
        EventTag::Exec => EventKind::Exec { cgroup, pid: Pid(header.actor_tgid) },
    };
    Some(Event { at: clock::from_monotonic(Duration::from_nanos(header.at)), kind })
}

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
