//! Reads the counters and masks of owners' threads, and the events that the probes queued about them.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;

use agent_common::threads::{EventGroup, EventQuota, EventQuotas, THREAD_EVENTS, ThreadEvent, ThreadEventKind};
use agent_engine::cpuset::{CPU_LIMIT, CpuSet};
use agent_engine::ids::CgroupId;
use agent_engine::view::{Source, SourceState};
use aya::maps::MapData;
use rustix::io::Errno;

use super::load::{ProbeError, Programs};
use super::owners::Owners;
use super::programs::OWNER_THREADS;
use super::sys::{self, Mapped};

#[derive(Debug, Default)]
pub(crate) struct ThreadReadings {
    /// By the owner's own cgroup.
    pub owners: BTreeMap<CgroupId, OwnerThreads>,
    /// The kworkers that are waiting for a promised CPU.
    pub waiting_workers: Vec<ThreadEvent>,
}

#[derive(Debug, Default)]
pub(crate) struct OwnerThreads {
    /// Each living thread, with its mask unless it has exited meanwhile.
    pub living: Vec<(ThreadEvent, Option<CpuSet>)>,
    /// Since the previous reading, oldest first.
    pub events: Vec<(ThreadEventKind, ThreadEvent)>,
    /// By [`EventGroup`].
    dropped: [u64; 4],
}

impl OwnerThreads {
    /// How many of the owner's thread events in `group` the rate limit has dropped since the previous reading.
    pub(crate) fn dropped(&self, group: EventGroup) -> u64 {
        self.dropped[group as usize]
    }
}

pub(super) struct ThreadReader {
    queue: MapData,
    quotas: Mapped<EventQuotas>,
    /// Each row's counts of dropped events at the previous reading.
    dropped: BTreeMap<u32, [u64; 4]>,
}

impl ThreadReader {
    /// Opens the queue and the rate limits of the probes' thread events.
    pub(super) fn new(programs: &mut Programs) -> Result<Self, ProbeError> {
        let (queue, quotas) = (programs.take_map("THREAD_QUEUE")?, programs.mapped("EVENT_QUOTAS")?);
        Ok(Self { queue, quotas, dropped: BTreeMap::new() })
    }

    /// Reads each owner's threads, with their masks and events. The events are taken last, so that they explain every
    /// mask and every missing thread.
    pub(super) fn read(&mut self, programs: &Programs, owners: &Owners) -> io::Result<ThreadReadings> {
        let mut readings = ThreadReadings::default();
        let mut rows: BTreeMap<_, _> =
            owners.rows().map(|(owner, row)| (row, (owner, OwnerThreads::default()))).collect();
        let is_wanted = !rows.is_empty() && programs.state(Source::ThreadProbes) == SourceState::Up;
        if let Some(iterator) = programs.descriptor(OWNER_THREADS).filter(|_| is_wanted) {
            // Under lockdown, a nested node's probes cannot translate thread IDs.
            let has_local_ids = programs.support.nested_in.is_none() || programs.support.may_read_kernel;
            for thread in sys::iterate_tasks::<ThreadEvent>(iterator, None)? {
                if thread.kind == ThreadEventKind::WaitingWorker as u32 {
                    readings.waiting_workers.push(thread);
                } else if let Some((_, owner)) = rows.get_mut(&thread.row) {
                    owner.living.push((thread, if has_local_ids { affinity(thread.thread.tid)? } else { None }));
                }
            }
        }
        for _ in 0..THREAD_EVENTS {
            // SAFETY: `THREAD_QUEUE` holds thread events.
            let Some(event) = unsafe { sys::pop_event::<ThreadEvent>(self.queue.fd().as_fd()) }? else { break };
            if let Some(((_, owner), kind)) = rows.get_mut(&event.row).zip(ThreadEventKind::from_raw(event.kind)) {
                owner.events.push((kind, event));
            }
        }
        for (row, (cgroup, mut owner)) in rows {
            let dropped = self.quotas[row as usize].each_ref().map(refill);
            let before = self.dropped.insert(row, dropped).unwrap_or_default();
            owner.dropped = std::array::from_fn(|group| dropped[group].wrapping_sub(before[group]));
            readings.owners.insert(cgroup, owner);
        }
        Ok(readings)
    }
}

/// Renews a rate limit, and returns how many events it has ever dropped.
fn refill(quota: &EventQuota) -> u64 {
    quota.sampled.set(quota.seen.get());
    quota.dropped.get()
}

/// A thread's mask, or `None` if it has exited.
fn affinity(tid: u32) -> io::Result<Option<CpuSet>> {
    let mut words = [0_u64; CPU_LIMIT as usize / 64];
    // SAFETY: the size is that of the buffer. The C library's own mask ends at 1,024 CPUs.
    if unsafe { libc::sched_getaffinity(tid.cast_signed(), size_of_val(&words), words.as_mut_ptr().cast()) } != 0 {
        let error = io::Error::last_os_error();
        return if Errno::from_io_error(&error) == Some(Errno::SRCH) { Ok(None) } else { Err(error) };
    }
    Ok(Some(CpuSet::from_words(&words)))
}
