//! Names the writers of cgroup files with fanotify, which patches no function and waits for no CPU.
//!
//! An event has only a PID and a file descriptor. A dedicated thread reads events, so that it can identify the process
//! and read the file before either changes.

use std::fs::{self, File};
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

use agent_common::{EXIT_PLACES, Exit, LONG_TEXT};
use agent_engine::ids::{CgroupId, Pid};
use agent_engine::text::Text;
use agent_engine::time::Timestamp;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::thread::{CapabilitySet, capabilities};
use tokio::sync::Notify;

use super::fanotify_sys::{self, Notification};
use crate::clock;
use crate::probes::events::{Actor, comm_text};
use crate::probes::sys::Mapped;
use crate::probes::tasks::TaskQueries;

/// How many writes may be queued for the state task.
const BACKLOG: usize = 8192;
const EVENTS_PER_BATCH: usize = 256;
/// In a write storm the thread sleeps this many times as long as it worked, while the kernel merges identical events.
const REST_FACTOR: u32 = 9;
const LONGEST_REST: Duration = Duration::from_millis(100);
/// The files besides `cpuset.*` that are reported, as by the fexit probe.
const OTHER_FILES: [&str; 6] =
    ["cpu.max", "cpu.cfs_quota_us", "cgroup.subtree_control", "cgroup.procs", "cgroup.threads", "tasks"];

/// A write that succeeded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct NoticedWrite {
    pub at: Timestamp,
    pub cgroup: CgroupId,
    pub file: Text,
    pub writer: Actor,
    /// The content of a cpuset-related file just after the write, unless a later writer may have produced it.
    pub read_back: Option<Text>,
}

#[derive(Debug, Default)]
pub(crate) struct NoticedWrites {
    pub writes: Vec<NoticedWrite>,
    pub some_lost: bool,
}

pub(super) struct Fanotify {
    inbox: Arc<Inbox>,
    /// Closing this pipe stops the reader thread.
    _running: PipeWriter,
}

#[derive(Default)]
struct Inbox {
    noticed: Mutex<NoticedWrites>,
    arrived: Notify,
}

impl Inbox {
    /// Locks the queue of writes that fanotify has seen.
    fn lock(&self) -> MutexGuard<'_, NoticedWrites> {
        self.noticed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Fanotify {
    /// Opens the cgroup hierarchy's mount, if the agent may use fanotify and open files by handle.
    pub(super) fn open_mount(hierarchy: &Path) -> io::Result<File> {
        if !capabilities(None)?.effective.contains(CapabilitySet::SYS_ADMIN) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let mount = File::open(hierarchy)?;
        fanotify_sys::reopen_under(&mount, mount.as_fd())?;
        Ok(mount)
    }

    /// Starts watching the cpuset cgroup hierarchy.
    pub(super) fn start(mount: File, tasks: Arc<TaskQueries>, exits: Mapped<Exit>) -> io::Result<Self> {
        let group = fanotify_sys::watch_filesystem(&mount)?;
        let (inbox, (stopped, running)) = (Arc::<Inbox>::default(), io::pipe()?);
        let reader = Reader { group, mount, tasks, exits, inbox: Arc::clone(&inbox) };
        thread::Builder::new().name("fanotify".into()).spawn(move || reader.run(&stopped))?;
        Ok(Self { inbox, _running: running })
    }

    /// Waits until there are writes to take. Cancel-safe.
    pub(super) async fn changed(&self) {
        self.inbox.arrived.notified().await;
    }

    /// Takes the cgroup writes that fanotify has seen since the last call.
    pub(super) fn take(&self) -> NoticedWrites {
        mem::take(&mut self.inbox.lock())
    }
}

struct Reader {
    group: OwnedFd,
    mount: File,
    tasks: Arc<TaskQueries>,
    exits: Mapped<Exit>,
    inbox: Arc<Inbox>,
}

impl Reader {
    /// Reads and delivers batches of events until the `stopped` pipe closes.
    fn run(&self, stopped: &PipeReader) {
        loop {
            let mut waits = [PollFd::new(&self.group, PollFlags::IN), PollFd::new(stopped, PollFlags::IN)];
            if poll(&mut waits, None).is_ok() && !waits[1].revents().is_empty() {
                return;
            }
            let began = Instant::now();
            self.deliver(self.read_batch());
            thread::sleep((began.elapsed() * REST_FACTOR).min(LONGEST_REST));
        }
    }

    /// Reads the pending fanotify events, up to a limit, as cgroup writes.
    fn read_batch(&self) -> NoticedWrites {
        let mut batch = NoticedWrites::default();
        for _ in 0..EVENTS_PER_BATCH {
            let described = match fanotify_sys::next(self.group.as_fd()) {
                Ok(Notification::Written { file, by }) => self.describe(&file, by),
                Ok(Notification::None) => break,
                Ok(Notification::Overflow) => Err(io::Error::other("its queue overflowed")),
                Err(error) => Err(error),
            };
            match described {
                Ok(write) => write.into_iter().for_each(|write| add(&mut batch.writes, write)),
                // The cgroup has gone, or the file is one that nobody can read, such as `cgroup.kill`.
                Err(error) if is_harmless(&error) => {}
                Err(error) => {
                    tracing::debug!("fanotify lost a write: {error}");
                    batch.some_lost = true;
                }
            }
        }
        batch
    }

    /// Queues a batch for the state task and wakes it. Writes beyond `BACKLOG` are marked as lost.
    fn deliver(&self, batch: NoticedWrites) {
        if batch.writes.is_empty() && !batch.some_lost {
            return;
        }
        let mut noticed = self.inbox.lock();
        let room = BACKLOG.saturating_sub(noticed.writes.len());
        noticed.some_lost |= batch.some_lost || batch.writes.len() > room;
        noticed.writes.extend(batch.writes.into_iter().take(room));
        self.inbox.arrived.notify_one();
    }

    /// Resolves an event to its cgroup, writer and value. `None` for a file that does not affect CPUs.
    fn describe(&self, file: &File, by: Pid) -> io::Result<Option<NoticedWrite>> {
        let as_opened = path_of(file)?;
        let name = as_opened.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        if !name.starts_with("cpuset.") && !OTHER_FILES.contains(&name) {
            return Ok(None);
        }
        let decides_cpusets = name.starts_with("cpuset.") || name == "cgroup.subtree_control";
        let read_back = decides_cpusets.then(|| contents(file)).transpose()?;
        let writer = self.identify(by)?;
        // The writer may have gone through a mount of its own.
        let ours = path_of(&fanotify_sys::reopen_under(&self.mount, file.as_fd())?)?;
        // On a node that is a container, the other nodes' cgroups have no path.
        let Some(dir) = ours.parent().filter(|_| ours.ends_with(name)) else { return Ok(None) };
        let cgroup = CgroupId(fs::metadata(dir)?.ino());
        Ok(Some(NoticedWrite { at: clock::now(), cgroup, file: name.into(), writer, read_back }))
    }

    /// Looks up the writer's name and cgroup, among live tasks and then among recent exits.
    fn identify(&self, pid: Pid) -> io::Result<Actor> {
        let mut known = None;
        // Zero is a process outside the agent's PID namespace.
        if pid != Pid(0) {
            let alive = self.tasks.find(pid)?.map(|alive| (alive.task.cgroup, alive.comm));
            known = alive.or_else(|| self.exits.get((pid.0 % EXIT_PLACES) as usize)?.of(pid.0));
        }
        let (cgroup, comm) = known.map_or_else(|| (0, "(unknown)".into()), |(cgroup, comm)| (cgroup, comm_text(comm)));
        Ok(Actor { pid, comm, cgroup: CgroupId(cgroup) })
    }
}

/// Appends `write`, and clears the same value from earlier writes to that file: two writes in quick succession both
/// read back as the later one, so only the later writer is known to have written it.
fn add(writes: &mut Vec<NoticedWrite>, write: NoticedWrite) {
    for earlier in writes.iter_mut().filter(|earlier| (earlier.cgroup, &earlier.file) == (write.cgroup, &write.file)) {
        earlier.read_back.take_if(|value| Some(&*value) == write.read_back.as_ref());
    }
    writes.push(write);
}

/// Whether `error` hides no relevant write: the file is gone or unreadable, or the read was interrupted.
fn is_harmless(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV | libc::ESTALE | libc::EACCES | libc::EINTR))
}

/// The path of an open file.
fn path_of(file: &impl AsRawFd) -> io::Result<PathBuf> {
    fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

/// Reads the first `LONG_TEXT` bytes of the file, trimmed.
fn contents(file: &File) -> io::Result<Text> {
    let mut bytes = [0; LONG_TEXT];
    let length = file.read_at(&mut bytes, 0)?;
    Ok(String::from_utf8_lossy(&bytes[..length]).trim().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_never_laid_on_a_writer_who_came_before_the_one_who_wrote_it() {
        let mut writes = Vec::new();
        for (pid, cgroup, value) in [(1, 7, "2-3"), (2, 7, "0-7"), (3, 8, "0-7"), (4, 7, "0-7")] {
            let actor = Actor { pid: Pid(pid), comm: "sh".into(), cgroup: CgroupId(1) };
            let (at, cgroup, file) = (Timestamp::UNIX_EPOCH, CgroupId(cgroup), "cpuset.cpus".into());
            add(&mut writes, NoticedWrite { at, cgroup, file, writer: actor, read_back: Some(value.into()) });
        }
        let values: Vec<_> = writes.iter().map(|write| write.read_back.as_ref().map(Text::raw)).collect();
        assert_eq!(values, [Some("2-3"), None, Some("0-7"), Some("0-7")]);
    }
}
