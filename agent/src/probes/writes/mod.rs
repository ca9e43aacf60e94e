//! Chooses how the writers of cgroup files are named: by fexit where that is safe, and otherwise by fanotify.

mod fanotify;
mod fanotify_sys;
mod fexit;
mod hazard;

use std::io;
use std::path::{Path, PathBuf};

use agent_engine::text::Text;
use agent_engine::view::{Source, SourceState};

use self::fanotify::Fanotify;
pub(crate) use self::fanotify::{NoticedWrite, NoticedWrites};
use self::fexit::FexitLink;
use super::load::Programs;
use super::programs::{EXIT, WRITE, unseen_without};
use super::setup::ProbeSetup;
use crate::config::WriteProbe;

pub(super) struct Writes {
    setup: ProbeSetup,
    /// Where the cgroups are mounted, which fanotify needs.
    hierarchy: Option<PathBuf>,
    way: Way,
}

enum Way {
    Fexit { link: FexitLink, is_kept: bool },
    Fanotify { watch: Fanotify, why_not_fexit: Text },
    Unnamed { why: Text },
}

impl Writes {
    pub(super) fn attach(setup: &ProbeSetup, programs: &mut Programs) -> Self {
        fexit::remove_pins(setup, programs.tasks().as_deref());
        let way = match setup.write_probe {
            WriteProbe::Off => Way::Unnamed { why: "turned off with --write-probe".into() },
            _ => match attach_fexit(setup, programs) {
                Ok(link) => Way::Fexit { link, is_kept: false },
                Err(why) => Way::Unnamed { why },
            },
        };
        Self { setup: setup.clone(), hierarchy: None, way }
    }

    /// Uses fanotify on these cgroups whenever fexit is not in use.
    pub(super) fn fall_back_on(&mut self, hierarchy: &Path, programs: &mut Programs) {
        self.hierarchy = Some(hierarchy.to_owned());
        let Way::Unnamed { why } = &self.way else { return };
        if self.setup.write_probe != WriteProbe::Off {
            self.way = match start_fanotify(hierarchy, programs) {
                Ok(watch) => Way::Fanotify { watch, why_not_fexit: why.clone() },
                Err(cause) => Way::Unnamed { why: format!("{why}, and fanotify {cause}").into() },
            };
        }
    }

    pub(super) fn is_missing(&self) -> bool {
        matches!(self.way, Way::Unnamed { .. }) && self.setup.write_probe != WriteProbe::Off
    }

    /// Chooses afresh.
    pub(super) fn choose_again(&mut self, programs: &mut Programs) {
        let hierarchy = self.hierarchy.take();
        *self = Self::attach(&self.setup, programs);
        if let Some(hierarchy) = hierarchy {
            self.fall_back_on(&hierarchy, programs);
        }
    }

    /// Gives fexit up if the node has been tuned for pollers since it attached. Returns whether it did.
    pub(super) fn follow_tuning(&mut self, programs: &mut Programs) -> bool {
        let Way::Fexit { link, is_kept: is_kept @ false } = &mut self.way else { return false };
        if self.setup.write_probe != WriteProbe::Auto || hazard::check_throttling(&self.setup.proc_root).is_ok() {
            return false;
        }
        if !link.can_detach() {
            link.pin();
            *is_kept = true;
            return false;
        }
        self.way = Way::Unnamed { why: Text::default() };
        self.choose_again(programs);
        true
    }

    pub(super) fn state(&self) -> SourceState {
        match &self.way {
            Way::Unnamed { why } => SourceState::Down(format!("{why}; {}", unseen_without(Source::WriteProbes)).into()),
            _ => SourceState::Up,
        }
    }

    /// The way in use, and what it misses.
    pub(super) fn description(&self) -> Option<String> {
        match &self.way {
            Way::Fexit { .. } => Some("fexit gives each write's writer, value and result".into()),
            Way::Fanotify { why_not_fexit, .. } => Some(format!(
                "fanotify names each writer, but misses the value written, failed writes, and a change that is undone \
                 at once; {why_not_fexit}"
            )),
            Way::Unnamed { .. } => None,
        }
    }

    /// Returns when fanotify has noticed a write. Safe to cancel.
    pub(super) async fn changed(&self) {
        let Way::Fanotify { watch, .. } = &self.way else { return std::future::pending().await };
        watch.changed().await;
    }

    pub(super) fn take(&self) -> NoticedWrites {
        if let Way::Fanotify { watch, .. } = &self.way { watch.take() } else { NoticedWrites::default() }
    }
}

fn attach_fexit(setup: &ProbeSetup, programs: &mut Programs) -> Result<FexitLink, Text> {
    let (support, tasks) = (programs.support, programs.tasks());
    if setup.write_probe == WriteProbe::Fanotify {
        return Err("--write-probe rules out fexit".into());
    }
    if !support.may_read_kernel {
        return Err("the kernel's lockdown rules out fexit".into());
    }
    if !support.uses_ring {
        return Err("fexit needs the ring buffer, whose lock can sleep on this real-time kernel".into());
    }
    if setup.write_probe == WriteProbe::Auto {
        let running = tasks.as_ref().map_or_else(|| Err(io::ErrorKind::Unsupported.into()), |tasks| tasks.running());
        let running = running.map_err(|error| format!("fexit is not used, as tasks cannot be listed: {error}"))?;
        hazard::check_node(setup, support.is_realtime, &running)
            .map_err(|hazard| format!("fexit could wait for a promised CPU, because {hazard}"))?;
    }
    FexitLink::attach(programs.loaded(WRITE)?, setup, tasks)
        .map_err(|error| format!("cannot attach to {}: {error}", WRITE.hook).into())
}

/// The error goes on from "fanotify".
fn start_fanotify(hierarchy: &Path, programs: &mut Programs) -> Result<Fanotify, String> {
    let tasks = programs.tasks().ok_or("needs the scheduler probes")?;
    let exits = programs.mapped("EXITS").map_err(|error| format!("needs its probe: {error}"))?;
    let watch = Fanotify::start(hierarchy, tasks, exits).map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => "needs CAP_SYS_ADMIN and CAP_DAC_READ_SEARCH".to_owned(),
        _ => format!("cannot watch {}: {error}", hierarchy.display()),
    })?;
    programs.attach(EXIT).map_err(|error| format!("needs its probe: {error}"))?;
    Ok(watch)
}
