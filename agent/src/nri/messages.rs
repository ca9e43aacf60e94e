//! What the agent and the relay say to each other: a line of JSON for each message, over `relay.sock`.
//!
//! Both are the same program, since the relay executes a new one as soon as an agent has installed it.

use std::collections::VecDeque;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use agent_engine::enforce::{OnNoRoom, Placements};
use agent_engine::ids::{ContainerId, ContainerKey};
use agent_engine::quantity::Quantity;
use agent_engine::status::Subject;
use agent_engine::text::Text;
use futures_util::{SinkExt, StreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use tokio_util::codec::{Framed, LinesCodec};

use super::cpu_files::Written;

const LINE_LIMIT: usize = 16 << 20;
/// How many containers the relay reports. The agent needs each only until the API server names it.
const RECENT_LIMIT: usize = 128;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum ToRelay {
    Brief(Arc<Briefing>),
    Stop,
}

/// The data from which the relay builds its answers.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Briefing {
    /// `None` while nothing may be written.
    pub placements: Option<Arc<Placements>>,
    pub files: Written,
    /// The root of the `cpus.json` directories, as the runtime sees it.
    pub files_dir: PathBuf,
    pub on_no_room: OnNoRoom,
    /// The relay made it from the store, so nothing newer is worth waiting for.
    #[serde(skip)]
    pub agent_is_away: bool,
}

/// What the relay tells the agent.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Report {
    /// The runtime's name and version, once it has synchronized the plugin.
    pub runtime: Option<Text>,
    pub recent: VecDeque<RecentContainer>,
    pub requests: CpuRequests,
    /// The number of warnings so far, and the last. The runtime discards the log of a plugin that it started.
    pub warning: (u64, Text),
}

/// The containers that kubelet has lately had the runtime create or update, each with its last CPU request.
pub(crate) type CpuRequests = VecDeque<(ContainerKey, Quantity)>;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RecentContainer {
    pub id: ContainerId,
    pub subject: Subject,
    pub started_unplaced: bool,
}

impl Report {
    /// Adds a container to the relay's list of those that the runtime has lately created.
    pub(super) fn note(&mut self, container: RecentContainer) {
        self.recent.retain(|known| known.id != container.id);
        self.recent.push_front(container);
        self.recent.truncate(RECENT_LIMIT);
    }

    /// Records that the runtime is creating or updating a container with this CPU request.
    pub(super) fn note_request(&mut self, key: ContainerKey, cpus: Option<Quantity>) {
        self.requests.retain(|(known, _)| *known != key);
        if let Some(cpus) = cpus {
            self.requests.push_front((key, cpus));
            self.requests.truncate(RECENT_LIMIT);
        }
    }
}

/// One end of a connection between the agent and the relay.
pub(super) struct Connection(Framed<UnixStream, LinesCodec>);

impl Connection {
    pub(super) fn new(stream: UnixStream) -> Self {
        Self(Framed::new(stream, LinesCodec::new_with_max_length(LINE_LIMIT)))
    }

    /// Sends one message between the agent and the NRI relay.
    pub(super) async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.0.send(serde_json::to_string(message)?).await.map_err(io::Error::other)
    }

    /// Receives one message between the agent and the NRI relay. Cancel-safe.
    pub(super) async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let line = self.0.next().await.ok_or(io::ErrorKind::UnexpectedEof)?.map_err(io::Error::other)?;
        Ok(serde_json::from_str(&line)?)
    }
}
