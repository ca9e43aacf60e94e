//! The relay: holds the connection to the runtime, and answers from the agent's briefings or else from the store.

use std::convert::Infallible;
use std::fs;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use agent_engine::cpuset::CpuSet;
use agent_engine::enforce::Placements;
use agent_engine::text::Text;
use anyhow::{Context, Result, ensure};
use cli_common::input::InputError;
use prost::Message;
use rustix::io::{FdFlags, fcntl_setfd};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Notify, watch};

use super::installation::{DIR, PROGRAM, SOCKET, Settings};
use super::messages::{Briefing, Connection, Report, ToRelay};
use super::plugin::{Plugin, Session};
use super::wire::{Channel, Direction, Packet, PacketReader};
use super::{api, cpu_files};
use crate::affinity::Affinity;
use crate::server::socket::{SocketDir, accept_owner};
use crate::sources::read_value;
use crate::store_file;

/// The variable in which the runtime gives a plugin that it starts the descriptor of its connection.
pub(crate) const CONNECTED_SOCKET: &str = "NRI_PLUGIN_SOCKET";
/// The variable in which a relay hands its [`Session`] to the program that replaces it.
const SESSION: &str = "PINWARDEN_RELAY_SESSION";
/// A high index runs this plugin late, so that it sees the CPUs that another plugin chose, and leaves them alone.
const PLUGIN_INDEX: &str = "90";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Host {
    OwnProcess,
    /// A thread of the agent, where no process can be started on the node.
    Agent,
}

pub(super) struct Relay {
    pub state_dir: PathBuf,
    pub sys_root: PathBuf,
    pub host: Host,
}

/// Runs the installed copy of the program as the relay, on the runtime's descriptor or else by connecting to `socket`.
pub(crate) async fn run_as_process(connected: Option<RawFd>, socket: &Path) -> Result<()> {
    let program = std::env::current_exe()?;
    let state_dir = program.parent().filter(|dir| dir.ends_with(DIR)).and_then(Path::parent);
    let state_dir = state_dir.context("only the copy that manage installs runs as the relay")?.to_owned();
    let runtime = match connected {
        // SAFETY: the descriptor was inherited for this use alone.
        Some(descriptor) => unsafe { std::os::unix::net::UnixStream::from_raw_fd(descriptor) },
        None => std::os::unix::net::UnixStream::connect(socket).with_context(|| socket.display().to_string())?,
    };
    let session = std::env::var(SESSION).ok().map(|json| serde_json::from_str(&json)).transpose()?;
    // A process that the runtime started has the link's name.
    rustix::thread::set_name(c"pinwarden-nri")?;
    Relay { state_dir, sys_root: "/sys".into(), host: Host::OwnProcess }.run(runtime, session).await
}

impl Relay {
    /// Serves until the agent stops the relay or the connection ends. With no `session`, it registers first.
    pub(super) async fn run(&self, runtime: std::os::unix::net::UnixStream, session: Option<Session>) -> Result<()> {
        let (_claim, agents) = SocketDir::claim(&self.state_dir.join(DIR), SOCKET)?;
        agents.set_nonblocking(true)?;
        runtime.set_nonblocking(true)?;
        let (agents, mut runtime) = (UnixListener::from_std(agents)?, UnixStream::from_std(runtime)?);
        if session.is_none() {
            register(&mut runtime).await?;
        }
        let (brief, briefings) = watch::channel(self.briefing_from_store());
        let (report, reports) = watch::channel(Report::default());
        let (plugin, new_agent) = (Plugin::new(briefings.clone(), report, session), Notify::new());
        tokio::select! {
            Err(error) = self.serve_runtime(runtime, plugin, &new_agent) => Err(error),
            stopped = self.serve_agents(&agents, &brief, reports, &new_agent) => stopped,
            never = keep_off_promises(briefings), if self.host == Host::OwnProcess => match never {},
        }
    }

    /// Answers the runtime's NRI requests, and hands the connection to a newer program if an agent has installed one.
    async fn serve_runtime(
        &self,
        mut runtime: UnixStream,
        mut plugin: Plugin,
        new_agent: &Notify,
    ) -> Result<Infallible> {
        let (mut reader, mut buffer) = (PacketReader::default(), vec![0; 1 << 16]);
        loop {
            let Some(packet) = reader.take()? else {
                let may_hand_over =
                    self.host == Host::OwnProcess && reader.is_empty() && plugin.session.is_synchronized;
                tokio::select! {
                    length = runtime.read(&mut buffer) => {
                        let bytes = &buffer[..length?];
                        ensure!(!bytes.is_empty(), "the runtime closed the connection");
                        reader.feed(bytes);
                    }
                    () = new_agent.notified(), if may_hand_over => {
                        if let Err(error) = self.execute_newer_program(&runtime, &plugin.session) {
                            plugin.warn(format!("the NRI relay cannot be upgraded: {error}"));
                        }
                    }
                }
                continue;
            };
            if packet.direction == Direction::Response {
                let status = api::Response::decode(&packet.body[..])?.status.unwrap_or_default();
                ensure!(status.code == 0, "the runtime refused the plugin: {}", Text::message(status.message));
                continue;
            }
            let request = api::Request::decode(&packet.body[..]).context("cannot read a request")?;
            let body = plugin.answer(&request).await.encode_to_vec();
            runtime.write_all(&Packet { direction: Direction::Response, body, ..packet }.frames()).await?;
        }
    }

    /// If an agent has installed another program, becomes that one and keeps the connection.
    fn execute_newer_program(&self, runtime: &UnixStream, session: &Session) -> Result<()> {
        let program = self.state_dir.join(DIR).join(PROGRAM);
        if fs::metadata("/proc/self/exe")?.ino() == fs::metadata(&program)?.ino() {
            return Ok(());
        }
        fcntl_setfd(runtime, FdFlags::empty())?;
        let variables =
            [(CONNECTED_SOCKET, runtime.as_raw_fd().to_string()), (SESSION, serde_json::to_string(session)?)];
        Err(Command::new(program).envs(variables).exec().into())
    }

    /// Takes placements from one agent after another and reports back, until one says to stop.
    async fn serve_agents(
        &self,
        agents: &UnixListener,
        brief: &watch::Sender<Arc<Briefing>>,
        mut reports: watch::Receiver<Report>,
        new_agent: &Notify,
    ) -> Result<()> {
        loop {
            let Some(mut agent) = accept_owner(agents).await?.map(Connection::new) else { continue };
            reports.mark_changed();
            let mut is_new = true;
            loop {
                tokio::select! {
                    biased;
                    message = agent.receive() => match message {
                        Ok(ToRelay::Stop) => return Ok(()),
                        Ok(ToRelay::Brief(briefing)) => drop(brief.send_replace(briefing)),
                        Err(_) => break new_agent.notify_one(),
                    },
                    Ok(()) = reports.changed() => {
                        let report = reports.borrow_and_update().clone();
                        // An agent that has gone shows as the end of its messages.
                        let _ = agent.send(&report).await;
                        continue;
                    }
                }
                if std::mem::take(&mut is_new) {
                    new_agent.notify_one();
                }
            }
            brief.send_replace(self.briefing_from_store());
        }
    }

    /// The placements to use while the agent is down. If the store cannot be used, containers are left as they are.
    fn briefing_from_store(&self) -> Arc<Briefing> {
        let briefing = self.read_store().unwrap_or_else(|error| {
            tracing::info!("until the agent says otherwise, the NRI relay places nothing: {error}");
            Briefing::default()
        });
        Arc::new(Briefing { agent_is_away: true, ..briefing })
    }

    /// Reads the placements from `manage`'s store, and checks that this machine has their CPUs.
    fn read_store(&self) -> Result<Briefing, InputError> {
        let Settings { exemptions, files_dir, .. } = Settings::read(&self.state_dir)?;
        let placements = Placements::stored(&store_file::peek(&self.state_dir)?, exemptions);
        // After a change of hardware the runtime would fail each container, the agent's too.
        let list = self.sys_root.join("devices/system/cpu/possible");
        if !(&placements.shared | &placements.promised).is_subset(&read_value::<CpuSet>(&list)?) {
            return Err(InputError::invalid(&list, "the store has CPUs that this machine does not"));
        }
        let file = |key: &_| {
            let dir = cpu_files::dir_of(key).filter(|dir| self.state_dir.join(cpu_files::DIR).join(dir).is_dir())?;
            Some((Clone::clone(key), (placements.due(key).clone(), dir)))
        };
        let files = placements.containers.keys().filter_map(file).collect();
        // Nothing is rejected, since the node must boot with no agent.
        let on_no_room = agent_engine::enforce::OnNoRoom::Unpinned;
        Ok(Briefing { placements: Some(placements.into()), files, files_dir, on_no_room, agent_is_away: true })
    }
}

/// Sends the runtime NRI's `RegisterPlugin` request.
async fn register(runtime: &mut UnixStream) -> std::io::Result<()> {
    let payload = api::Registration { name: "pinwarden".into(), index: PLUGIN_INDEX.into() }.encode_to_vec();
    let body =
        api::Request { service: api::RUNTIME_SERVICE.into(), method: "RegisterPlugin".into(), payload }.encode_to_vec();
    runtime
        .write_all(&Packet { channel: Channel::Runtime, stream: 1, direction: Direction::Request, body }.frames())
        .await
}

/// Keeps the relay's own threads off the promised CPUs, as those change.
async fn keep_off_promises(mut briefings: watch::Receiver<Arc<Briefing>>) -> Infallible {
    let mut affinity = Affinity::new();
    loop {
        if let Some(placements) = &briefings.borrow_and_update().placements {
            affinity.avoid(&placements.promised, &placements.shared);
        }
        if briefings.changed().await.is_err() {
            return std::future::pending().await;
        }
    }
}
