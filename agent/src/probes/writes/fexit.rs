//! The link that keeps the fexit probe attached. Closing its last descriptor detaches the probe, and must never hang.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, io};

use agent_engine::text::Text;

use super::hazard;
use crate::probes::link::Link;
use crate::probes::load::Programs;
use crate::probes::programs::WRITE;
use crate::probes::setup::ProbeSetup;
use crate::probes::sys;
use crate::probes::tasks::TaskQueries;

/// The node's own bpffs, which outlives the agent's container.
const PINS: &str = "1/root/sys/fs/bpf";
const PIN_PREFIX: &str = "pinwarden-write-probe-";

pub(super) struct FexitLink {
    pub link: Link,
    setup: ProbeSetup,
    tasks: Option<Arc<TaskQueries>>,
}

impl FexitLink {
    /// Loads the fexit probe that names cgroup writers, and starts to attach it.
    pub(super) fn attach(
        programs: &mut Programs,
        setup: &ProbeSetup,
        tasks: Option<Arc<TaskQueries>>,
    ) -> Result<Self, Text> {
        let link = programs.open_link(WRITE, |program| sys::attach_tracing(program.as_fd()))?;
        Ok(Self { link, setup: setup.clone(), tasks })
    }

    /// Whether the fexit probe can be detached now without hanging.
    pub(super) fn can_detach(&self) -> bool {
        can_detach(&self.setup, self.tasks.as_deref())
    }

    /// Pins the link in bpffs so that no exit of the agent detaches it, on a node tuned for real time after attaching.
    pub(super) fn pin(&self) {
        let path = self.setup.proc_root.join(PINS).join(format!("{PIN_PREFIX}{}", std::process::id()));
        let Some(Ok(link)) = self.link.outcome() else { return };
        match sys::pin(link.as_fd(), &path) {
            Ok(()) => tracing::warn!(
                "detaching the write probe would wait for a real-time task, so it stays pinned at {}",
                path.display()
            ),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => tracing::error!(
                "cannot pin the write probe at {}: {error}; stopping the agent will hang until the real-time tasks \
                 yield. On this node, use --write-probe fanotify",
                path.display()
            ),
        }
    }
}

impl Drop for FexitLink {
    fn drop(&mut self) {
        if self.can_detach() { remove_pins(&self.setup, self.tasks.as_deref()) } else { self.pin() }
    }
}

/// Whether detaching fexit cannot hang: real-time tasks are throttled, or none is running.
fn can_detach(setup: &ProbeSetup, tasks: Option<&TaskQueries>) -> bool {
    let is_free = |tasks: &TaskQueries| tasks.running().is_ok_and(|running| hazard::check_tasks(&running).is_ok());
    hazard::check_starvation(setup).is_ok() || tasks.is_some_and(is_free)
}

/// Unpins the probes that this or an earlier agent had to leave attached, if detaching is safe now.
pub(super) fn remove_pins(setup: &ProbeSetup, tasks: Option<&TaskQueries>) {
    // Where the directory cannot be listed, nothing could be pinned either.
    let entries = fs::read_dir(setup.proc_root.join(PINS)).into_iter().flatten().flatten();
    let ours = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(PIN_PREFIX.as_bytes()));
    let pins: Vec<PathBuf> = ours.map(|entry| entry.path()).collect();
    if pins.is_empty() || !can_detach(setup, tasks) {
        return;
    }
    // Removing the last reference detaches the probe.
    crate::background::run(move || {
        for pin in pins {
            if let Err(error) = fs::remove_file(&pin) {
                tracing::warn!("cannot remove {}: {error}", pin.display());
            }
        }
    });
}
