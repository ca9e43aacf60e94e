//! Chooses how the writers of cgroup files are named: by fexit where that is safe, and otherwise by fanotify.

mod fanotify;
mod fanotify_sys;
mod fexit;
mod hazard;

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use agent_engine::text::Text;
use agent_engine::view::{Source, SourceState};

use self::fanotify::Fanotify;
pub(crate) use self::fanotify::{NoticedWrite, NoticedWrites};
use self::fexit::FexitLink;
use super::link::STILL_ATTACHING;
use super::load::{Programs, refusal};
use super::programs::{EXIT, WRITE, unseen_without};
use super::setup::ProbeSetup;
use crate::config::WriteProbe;

/// Reading the fair servers takes a file for each CPU.
const STARVATION_CHECK_PERIOD: Duration = Duration::from_secs(3);

pub(super) struct Writes {
    setup: ProbeSetup,
    /// Where the cgroups are mounted, which fanotify needs.
    hierarchy: Option<PathBuf>,
    method: Method,
    /// When the fair servers were last read.
    starvation_checked: Instant,
}

/// How writers are identified. `is_kept` means that fexit became unsafe to detach, and was pinned.
enum Method {
    Attaching { link: FexitLink },
    Fexit { link: FexitLink, is_kept: bool },
    Fanotify { watch: Fanotify, why_not_fexit: Text },
    Unnamed { why: Text },
}

impl Method {
    /// How writers are named, given how far the attach of fexit has got.
    fn of(link: FexitLink) -> Self {
        match link.link.outcome() {
            None => Self::Attaching { link },
            Some(Ok(_)) => Self::Fexit { link, is_kept: false },
            Some(Err(error)) => Self::Unnamed { why: refusal(WRITE, error) },
        }
    }
}

impl Writes {
    /// Attaches fexit if it is allowed and safe. Otherwise writers are unidentified until `fall_back_on` is called.
    pub(super) fn attach(setup: &ProbeSetup, programs: &mut Programs) -> Self {
        fexit::remove_pins(setup, programs.tasks().as_deref());
        let method = match setup.write_probe {
            WriteProbe::Off => Method::Unnamed { why: "turned off with --write-probe".into() },
            _ => match attach_fexit(setup, programs) {
                Ok(link) => Method::of(link),
                Err(why) => Method::Unnamed { why },
            },
        };
        Self { setup: setup.clone(), hierarchy: None, method, starvation_checked: Instant::now() }
    }

    /// Falls back to fanotify on `hierarchy` whenever fexit is not in use.
    pub(super) fn fall_back_on(&mut self, hierarchy: &Path, programs: &mut Programs) {
        self.hierarchy = Some(hierarchy.to_owned());
        let Method::Unnamed { why } = &self.method else { return };
        if self.setup.write_probe != WriteProbe::Off {
            self.method = match start_fanotify(hierarchy, programs) {
                Ok(watch) => Method::Fanotify { watch, why_not_fexit: why.clone() },
                Err(cause) => Method::Unnamed { why: format!("{why}, and fanotify {cause}").into() },
            };
        }
    }

    /// Whether writers cannot be identified although `--write-probe` is not off.
    pub(super) fn is_missing(&self) -> bool {
        matches!(self.method, Method::Unnamed { .. }) && self.setup.write_probe != WriteProbe::Off
    }

    /// Chooses between fexit and fanotify again.
    pub(super) fn choose_again(&mut self, programs: &mut Programs) {
        let hierarchy = self.hierarchy.take();
        *self = Self::attach(&self.setup, programs);
        if let Some(hierarchy) = hierarchy {
            self.fall_back_on(&hierarchy, programs);
        }
    }

    /// Under `--write-probe auto`, gives up fexit if real-time throttling or a fair server was turned off since it
    /// attached. If detaching could hang, pins fexit instead. Returns whether the method has changed, as it also does
    /// when a late attach returns.
    pub(super) fn follow_tuning(&mut self, programs: &mut Programs) -> bool {
        if matches!(&self.method, Method::Attaching { link } if link.link.outcome().is_some()) {
            if let Method::Attaching { link } =
                std::mem::replace(&mut self.method, Method::Unnamed { why: Text::default() })
            {
                self.method = Method::of(link);
            }
            self.hierarchy.clone().inspect(|hierarchy| self.fall_back_on(hierarchy, programs));
            return true;
        }
        let Method::Fexit { link, is_kept: is_kept @ false } = &mut self.method else { return false };
        if self.setup.write_probe != WriteProbe::Auto {
            return false;
        }
        let checked = if self.starvation_checked.elapsed() >= STARVATION_CHECK_PERIOD {
            self.starvation_checked = Instant::now();
            hazard::check_starvation(&self.setup)
        } else {
            hazard::check_throttling(&self.setup.proc_root)
        };
        if checked.is_ok() {
            return false;
        }
        if !link.can_detach() {
            link.pin();
            *is_kept = true;
            return false;
        }
        self.method = Method::Unnamed { why: Text::default() };
        self.choose_again(programs);
        true
    }

    /// Whether cgroup writers can be named, or why not.
    pub(super) fn state(&self) -> SourceState {
        match &self.method {
            Method::Unnamed { why } => {
                SourceState::Down(format!("{why}; {}", unseen_without(Source::WriteProbes)).into())
            }
            Method::Attaching { .. } => {
                SourceState::Down(format!("{STILL_ATTACHING}; {}", unseen_without(Source::WriteProbes)).into())
            }
            _ => SourceState::Up,
        }
    }

    /// The method in use, and what it misses.
    pub(super) fn description(&self) -> Option<String> {
        match &self.method {
            Method::Fexit { .. } => Some("fexit gives each write's writer, value and result".into()),
            Method::Fanotify { why_not_fexit, .. } => Some(format!(
                "fanotify names each writer, but misses the value written, failed writes, and a change that is undone \
                 at once; {why_not_fexit}"
            )),
            Method::Attaching { .. } | Method::Unnamed { .. } => None,
        }
    }

    /// Waits until fanotify has seen a write. Cancel-safe.
    pub(super) async fn changed(&self) {
        let Method::Fanotify { watch, .. } = &self.method else { return std::future::pending().await };
        watch.changed().await;
    }

    /// Takes the writes that fanotify has seen. Empty under fexit, whose writes come as probe events.
    pub(super) fn take(&self) -> NoticedWrites {
        if let Method::Fanotify { watch, .. } = &self.method { watch.take() } else { NoticedWrites::default() }
    }
}

/// Attaches the fexit probe, or says why it is ruled out.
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
    FexitLink::attach(programs, setup, tasks)
}

/// Starts fanotify and its exit probe. An error message is worded to follow "fanotify ".
fn start_fanotify(hierarchy: &Path, programs: &mut Programs) -> Result<Fanotify, String> {
    let tasks = programs.tasks().ok_or("needs the scheduler probes")?;
    let exits = programs.mapped("EXITS").map_err(|error| format!("needs its probe: {error}"))?;
    let explain = |error: io::Error| match error.kind() {
        io::ErrorKind::PermissionDenied => "needs CAP_SYS_ADMIN and CAP_DAC_READ_SEARCH".to_owned(),
        _ => format!("cannot watch {}: {error}", hierarchy.display()),
    };
    // Check first, so that no probe is attached and no group closed for nothing.
    let mount = Fanotify::open_mount(hierarchy).map_err(explain)?;
    programs.attach(EXIT).map_err(|error| format!("needs its probe: {error}"))?;
    Fanotify::start(mount, tasks, exits).map_err(explain)
}
