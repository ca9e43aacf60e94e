//! Keeps the probes attached: retries those that failed, and reports which are up.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use agent_engine::text::Text;
use agent_engine::time::{Duration, Timestamp, after};
use agent_engine::view::{Source, SourceState};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::probes::{ProbeSetup, Probes, SOURCES};

/// Retries are rare because loading takes a good part of a second, and most failures are permanent.
const FIRST_RETRY: Duration = Duration::from_secs(30);
const MAX_RETRY: Duration = Duration::from_hours(1);

pub(super) struct Attachment {
    setup: ProbeSetup,
    /// The mount point of the cpuset cgroup hierarchy.
    hierarchy: PathBuf,
    attached: Result<Attached, Text>,
    retry: Retry,
}

struct Attached {
    events_ready: AsyncFd<OwnedFd>,
    probes: Probes,
}

struct Retry {
    at: Timestamp,
    wait: Duration,
}

impl Retry {
    /// Schedules the first retry of the probes that failed to attach.
    fn starting(now: Timestamp) -> Self {
        Self { at: after(now, FIRST_RETRY), wait: FIRST_RETRY }
    }

    /// Whether a retry is due. If so, schedules the next one with exponential backoff.
    fn is_due(&mut self, now: Timestamp) -> bool {
        let is_due = self.at <= now;
        if is_due {
            self.wait = (self.wait * 2).min(MAX_RETRY);
            self.at = after(now, self.wait);
        }
        is_due
    }
}

impl Attachment {
    /// Attaches the probes, and keeps any failure for a later retry.
    pub(super) fn new(setup: ProbeSetup, hierarchy: PathBuf, now: Timestamp) -> Self {
        let mut attachment = Self { setup, hierarchy, attached: Err(Text::default()), retry: Retry::starting(now) };
        attachment.attach();
        attachment
    }

    /// The probes, unless none could be loaded.
    pub(super) fn probes(&mut self) -> Option<&mut Probes> {
        self.attached.as_mut().ok().map(|attached| &mut attached.probes)
    }

    /// The health of each probe source.
    pub(super) fn sources(&self) -> Vec<(Source, SourceState)> {
        match &self.attached {
            Ok(attached) => attached.probes.sources().into_iter().collect(),
            Err(why) => SOURCES.map(|source| (source, SourceState::Down(why.clone()))).into(),
        }
    }

    /// Gives up the fexit write probe if real-time tuning has made it unsafe, and retries failed probes; call it about
    /// once a second. Returns whether any probe may have been attached or detached.
    pub(super) fn maintain(&mut self, now: Timestamp) -> bool {
        let is_retuned = self.probes().is_some_and(Probes::follow_tuning);
        if is_retuned {
            self.log_write_method();
        }
        let is_retried = self.probes().is_some_and(|probes| probes.has_late_outcome())
            || (self.probes().is_none_or(|probes| probes.has_failures()) && self.retry.is_due(now));
        if is_retried {
            self.attach();
        }
        is_retuned || is_retried
    }

    /// Waits until the probes have an event or a write. Cancel-safe.
    pub(super) async fn changed(&self) {
        let Ok(Attached { events_ready, probes }) = &self.attached else { return std::future::pending().await };
        tokio::select! {
            Ok(mut ready) = events_ready.readable() => ready.clear_ready(),
            () = probes.write_noticed() => {}
        }
    }

    /// Attaches the missing probes, or all of them if none is loaded.
    fn attach(&mut self) {
        match self.probes() {
            Some(probes) => probes.attach_missing(),
            None => self.attached = self.attach_all(),
        }
        self.log_write_method();
    }

    /// Loads and attaches all the probes, and starts to wait for their events.
    fn attach_all(&self) -> Result<Attached, Text> {
        let mut probes = Probes::attach(&self.setup).map_err(|error| error.to_string())?;
        probes.watch_writes(&self.hierarchy);
        let events_ready = register(&probes).map_err(|error| format!("cannot wait for the probes' events: {error}"))?;
        Ok(Attached { events_ready, probes })
    }

    /// Logs how cgroup writers are identified: by fexit or by fanotify.
    fn log_write_method(&mut self) {
        if let Some(way) = self.probes().and_then(|probes| probes.describe_writes()) {
            tracing::info!("{way}");
        }
    }
}

/// Registers the probes' event descriptor with Tokio.
fn register(probes: &Probes) -> io::Result<AsyncFd<OwnedFd>> {
    let descriptor = probes.as_fd().try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` stays open and the same for as long as the `AsyncFd` owns it.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probes::{CgroupVersion, WriteProbe};
    use crate::sources::test_tree::Tree;

    #[test]
    fn a_failed_attach_is_tried_again_ever_more_seldom() {
        let (empty, start) = (Tree::with(&[]), Timestamp::UNIX_EPOCH);
        let root = || empty.root().to_owned();
        let setup = ProbeSetup {
            sys_root: root(),
            proc_root: root(),
            hierarchy: CgroupVersion::V2,
            write_probe: WriteProbe::Auto,
        };
        let mut attachment = Attachment::new(setup, root(), start);
        let tries: Vec<_> =
            (0..12_000).filter(|&second| attachment.maintain(after(start, Duration::from_secs(second)))).collect();
        assert_eq!(tries, [30, 90, 210, 450, 930, 1890, 3810, 7410, 11_010]);
        assert!(attachment.sources().iter().all(|(_, state)| *state != SourceState::Up));
    }
}
