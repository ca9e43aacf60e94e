//! Runs the shield on a thread of its own, since each of its writes can wait for systemd or the kernel.

mod host_threads;
mod knobs;
mod pass;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::{io, thread};

use agent_engine::cgroup_path;
use agent_engine::cpuset::CpuSet;
use agent_engine::enforce::ShieldPart;
use agent_engine::status::FindingKind;
use agent_engine::text::Text;
use agent_engine::time::Duration;
use agent_engine::view::{NodeView, Notice};
use tokio::sync::watch;

use self::knobs::{HOST_UNITS, Knobs};
use self::pass::{Goal, STORE, Shortfall, StoredShield};
use super::flags::EnforceFlags;
use crate::config::NodeFlags;
use cli_common::input::InputError;

/// How often the settings are read while the promises stay as they are.
const PERIOD: Duration = Duration::from_secs(10);
const NAMES_SHOWN: usize = 8;

pub(super) struct ShieldThread {
    goals: mpsc::Sender<Goal>,
    last: Option<Goal>,
    notices: watch::Receiver<Vec<Notice>>,
}

impl ShieldThread {
    /// Starts the shield's thread. Returns `None` if there is nothing to shield and nothing to restore.
    pub(super) fn start(flags: &EnforceFlags, node: &NodeFlags, state_dir: &Path) -> io::Result<Option<Self>> {
        if flags.shield.is_empty() && (flags.dry_run || !state_dir.join(STORE).try_exists()?) {
            return Ok(None);
        }
        let ((goals, wanted), (report, notices)) = (mpsc::channel(), watch::channel(Vec::new()));
        let (flags, node, dir) = (flags.clone(), node.clone(), state_dir.to_owned());
        thread::Builder::new().name("shield".into()).spawn(move || follow(&wanted, &report, &flags, &node, &dir))?;
        Ok(Some(Self { goals, last: None, notices }))
    }

    /// Tells the shield's thread which CPUs are promised and online, and which host units hold pods, if that has
    /// changed. While the promises are unknown, the thread keeps the last ones.
    pub(super) fn follow(&mut self, view: &NodeView) {
        let Some(assignments) = &view.assignments else { return };
        let top = view.containers.values().filter_map(|container| container.cgroup.raw().split('/').nth(1));
        let units_with_pods = top.filter(|unit| HOST_UNITS.contains(unit)).map(Text::from).collect();
        let has_crio = view.containers.values().any(|container| cgroup_path::is_crios(&container.cgroup));
        let goal = Goal { promised: assignments.assigned(), online: view.topology.online(), units_with_pods, has_crio };
        if self.last.as_ref() != Some(&goal) {
            // The send fails if the thread has exited after restoring every setting.
            let _ = self.goals.send(goal.clone());
            self.last = Some(goal);
        }
    }

    /// The findings that the shield reported in its last pass.
    pub(super) fn notices(&self) -> Vec<Notice> {
        self.notices.borrow().clone()
    }
}

/// The shield's thread: updates the host's settings whenever the promises change, and at least every `PERIOD`. With no
/// `--shield`, it ends once every setting is restored.
fn follow(
    goals: &mpsc::Receiver<Goal>,
    report: &watch::Sender<Vec<Notice>>,
    flags: &EnforceFlags,
    node: &NodeFlags,
    dir: &Path,
) {
    let Ok(mut goal) = goals.recv() else { return };
    let mut stored = flags.dry_run.then(|| StoredShield::dry_run(dir));
    loop {
        goal = goals.try_iter().last().unwrap_or(goal);
        let mut pass = || {
            let stored = match &mut stored {
                Some(stored) => stored,
                unopened => unopened.insert(StoredShield::open(dir)?),
            };
            stored.pass(&Knobs::find(node, &flags.systemd.systemd_socket)?, &flags.shield, &goal)
        };
        report.send_replace(notices(pass(), &goal.promised));
        if flags.shield.is_empty() && stored.as_ref().is_some_and(|stored| stored.shield.narrowed().next().is_none()) {
            return;
        }
        match goals.recv_timeout(PERIOD) {
            Ok(new) => goal = new,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

/// Turns the outcome of a pass into notices for the judge.
fn notices(outcome: Result<Shortfall, InputError>, promised: &CpuSet) -> Vec<Notice> {
    let notice = |kind, message: String| Notice {
        kind,
        container: None,
        cpus: promised.clone(),
        message: message.into(),
        cause: None,
        stage: None,
    };
    let listed = |kind, start: &str, names: &[String]| {
        let more = (names.len() > NAMES_SHOWN).then(|| format!("and {} more", names.len() - NAMES_SHOWN));
        let names: Vec<_> = names.iter().take(NAMES_SHOWN).cloned().chain(more).collect();
        (!names.is_empty()).then(|| notice(kind, format!("{start} {}", names.join("; "))))
    };
    match outcome {
        Err(error) => vec![notice(FindingKind::ShieldIncomplete, format!("the shield cannot act: {error}"))],
        Ok(Shortfall { contested, incomplete }) => {
            let contested: Vec<_> = contested.iter().map(ToString::to_string).collect();
            let contested = listed(
                FindingKind::ShieldContested,
                "the shield has stopped, since another writer keeps widening",
                &contested,
            );
            contested
                .into_iter()
                .chain(listed(FindingKind::ShieldIncomplete, "the shield cannot move", &incomplete))
                .collect()
        }
    }
}

/// Restores every setting that the shield narrowed. Returns the number restored, and a message for each failure.
pub(super) fn release(
    node: &NodeFlags,
    state_dir: &Path,
    systemd: &Path,
    online: CpuSet,
) -> Result<(usize, Vec<Text>), InputError> {
    if !state_dir.join(STORE).exists() {
        return Ok((0, Vec::new()));
    }
    let (mut stored, no_parts): (_, [ShieldPart; 0]) = (StoredShield::open(state_dir)?, []);
    let narrowed = stored.shield.narrowed().count();
    let shortfall = stored.pass(&Knobs::find(node, systemd)?, &no_parts, &Goal { online, ..Goal::default() })?;
    let left: Vec<_> =
        shortfall.incomplete.iter().map(|what| format!("the shield still narrows {what}").into()).collect();
    Ok((narrowed.saturating_sub(left.len()), left))
}
