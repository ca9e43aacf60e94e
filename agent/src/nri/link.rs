//! The agent's thread for the relay: installs it, has it started, sends it each briefing and takes its reports.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use agent_engine::enforce::{OnNoRoom, Placements};
use agent_engine::ids::ContainerId;
use agent_engine::status::Subject;
use agent_engine::view::SourceState;
use anyhow::{Context, Result};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::WITHOUT_NRI;
use super::cpu_files::Written;
use super::installation::{DIR, Installation, SOCKET};
use super::launch::Launcher;
use super::messages::{Briefing, Connection, CpuRequests, Report, ToRelay};
use super::relay::Host;
use crate::server::socket::SocketDir;

/// Short, because a Guaranteed pod that is created meanwhile starts unplaced.
const RECONNECT: Duration = Duration::from_millis(100);
/// How long a relay that has gone gets to come back by itself, as when it executes a new program.
const RETURN_TIME: Duration = Duration::from_secs(2);
const START_TIMEOUT: Duration = Duration::from_secs(20);
/// The wait after a launch that failed. Each one lists the cluster's Events.
const RELAUNCH: Duration = Duration::from_secs(5);

pub(crate) struct LinkInputs {
    /// `None` while nothing may be written. The relay goes by the store until this first changes.
    pub placements: watch::Receiver<Option<Arc<Placements>>>,
    pub files: watch::Receiver<Written>,
    pub on_no_room: OnNoRoom,
    pub installation: Installation,
    pub launcher: Launcher,
}

/// What the plugin reports to the rest of the agent.
pub(crate) struct PluginState {
    pub source: SourceState,
    report: Report,
}

impl PluginState {
    /// A new container's name, which the runtime knows before it has a cgroup.
    pub(crate) fn name_of(&self, id: &ContainerId) -> Option<&Subject> {
        self.report.recent.iter().find(|container| container.id == *id).map(|container| &container.subject)
    }

    /// The CPU requests that kubelet has lately asked the runtime to apply.
    pub(crate) fn requests(&self) -> &CpuRequests {
        &self.report.requests
    }

    /// The recent containers that have or may get exclusive CPUs, and that the runtime started before they were on
    /// them.
    pub(crate) fn unplaced_starts(&self) -> impl Iterator<Item = ContainerId> {
        self.report.recent.iter().filter(|container| container.started_unplaced).map(|container| container.id.clone())
    }
}

/// Starts the thread that keeps the NRI relay running and informed. It exits when the returned receiver is dropped.
pub(crate) fn start(inputs: LinkInputs) -> io::Result<watch::Receiver<PluginState>> {
    let source = SourceState::Down("not connected to the runtime yet".into());
    let (state, latest) = watch::channel(PluginState { source, report: Report::default() });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let serve = async move {
        let link = Link { inputs, state: &state, program: Program::NotInstalled, next_launch: Instant::now() };
        tokio::select! {
            () = state.closed() => {}
            () = link.stay_connected() => {}
        }
    };
    thread::Builder::new().name("nri".into()).spawn(move || runtime.block_on(serve))?;
    Ok(latest)
}

/// The relay's program on the node.
enum Program {
    NotInstalled,
    At(PathBuf),
    /// It cannot be installed or run, so the relay is a thread of the agent.
    Unusable,
}

struct Link<'a> {
    inputs: LinkInputs,
    state: &'a watch::Sender<PluginState>,
    program: Program,
    next_launch: Instant,
}

impl Link<'_> {
    /// Keeps a connection to the NRI relay, reconnecting whenever it fails.
    async fn stay_connected(mut self) {
        if self.inputs.placements.changed().await.is_err() {
            return;
        }
        loop {
            let Err(error) = self.connect_and_brief().await;
            let why = SourceState::Down(format!("{error:#}; {WITHOUT_NRI}").into());
            self.state.send_modify(|state| state.source = why);
            sleep(RECONNECT).await;
        }
    }

    /// Connects to the NRI relay, installing and launching it if needed, and sends it placements until the connection
    /// fails.
    async fn connect_and_brief(&mut self) -> Result<Infallible> {
        // A node with no NRI gets no files.
        if matches!(self.program, Program::NotInstalled) && self.inputs.launcher.nri_socket.exists() {
            self.install()?;
        }
        let mut relay = match self.connect().await {
            Ok(relay) => relay,
            Err(_) => self.launch().await?,
        };
        let Err(error) = self.brief(&mut relay).await;
        self.next_launch = Instant::now() + RETURN_TIME;
        Err(error).context("the relay has lost its connection to the runtime")
    }

    /// Installs the NRI relay's settings and program in the state directory.
    fn install(&mut self) -> Result<()> {
        let installation = &self.inputs.installation;
        installation.write_settings()?;
        self.program = match installation.copy_program() {
            Ok(program) => {
                if let Err(error) = installation.link_plugin(&program) {
                    tracing::warn!(
                        "after a restart of the runtime, containers start unplaced until the agent runs: {error}"
                    );
                }
                Program::At(program)
            }
            Err(error) => {
                tracing::warn!("the NRI relay runs inside the agent, and stops with it: {error}");
                Program::Unusable
            }
        };
        Ok(())
    }

    /// Connects to the NRI relay's socket.
    async fn connect(&self) -> io::Result<Connection> {
        let dir = SocketDir::open(&self.inputs.installation.state_dir.join(DIR), SOCKET)?;
        UnixStream::connect(dir.socket()).await.map(Connection::new)
    }

    /// Tries to connect to the NRI relay until `deadline`.
    async fn connect_by(&self, deadline: Instant) -> io::Result<Connection> {
        loop {
            match self.connect().await {
                Err(_) if Instant::now() < deadline => sleep(RECONNECT).await,
                outcome => return outcome,
            }
        }
    }

    /// Starts a relay, unless the runtime starts one first, and connects to it.
    async fn launch(&mut self) -> Result<Connection> {
        if let Ok(relay) = self.connect_by(self.next_launch).await {
            return Ok(relay);
        }
        self.inputs.launcher.check_locally()?;
        anyhow::ensure!(self.inputs.placements.borrow().is_some(), "manage has nothing to tell the runtime");
        self.next_launch = Instant::now() + RELAUNCH;
        let program = if let Program::At(program) = &self.program { Some(program.as_path()) } else { None };
        let host = self.inputs.launcher.launch(program).await?;
        let connected = self.connect_by(Instant::now() + START_TIMEOUT).await;
        if connected.is_err() && host == Host::OwnProcess {
            tracing::warn!("the NRI relay's unit did not start, as on a noexec mount, so it will run inside the agent");
            self.program = Program::Unusable;
        }
        connected.context("the relay did not start")
    }

    /// Sends the NRI relay each change of the placements, and takes its reports, until the connection fails.
    async fn brief(&mut self, relay: &mut Connection) -> Result<Infallible> {
        let LinkInputs { placements, files, on_no_room, installation, .. } = &mut self.inputs;
        placements.mark_changed();
        loop {
            tokio::select! {
                changed = placements.changed() => changed?,
                changed = files.changed() => changed?,
                report = relay.receive() => {
                    let report = report?;
                    self.state.send_modify(|state| take_report(state, report));
                    continue;
                }
            }
            let briefing = Briefing {
                placements: placements.borrow_and_update().clone(),
                files: files.borrow_and_update().clone(),
                files_dir: installation.files_dir(),
                on_no_room: *on_no_room,
                agent_is_away: false,
            };
            relay.send(&ToRelay::Brief(briefing.into())).await?;
        }
    }
}

/// Stores a report from the NRI relay, and logs its first connection and any new warning.
fn take_report(state: &mut PluginState, report: Report) {
    if let Some(runtime) = report.runtime.as_ref().filter(|_| state.source != SourceState::Up) {
        tracing::info!("placing containers through NRI, with {runtime}");
        state.source = SourceState::Up;
    }
    if report.warning != state.report.warning && report.warning.0 > 0 {
        tracing::warn!("{}", report.warning.1);
    }
    state.report = report;
}
