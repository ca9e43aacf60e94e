//! The command line's client for the running agent's Unix socket.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use agent_engine::judge::Snapshot;
use agent_engine::stalls::WatchRecord;
use agent_engine::status::Status;
use agent_engine::text::Text;
use agent_engine::view::NodeView;
use serde::de::DeserializeOwned;

use super::socket::SocketDir;
use super::{PRIVATE, routes};

const ANSWER_MIB: u64 = 256;
const START_TIMEOUT: Duration = Duration::from_secs(30);
pub(crate) const POLL_PERIOD: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", state_dir.display())]
pub struct ClientError {
    pub state_dir: PathBuf,
    pub problem: ClientProblem,
}

#[derive(Debug, thiserror::Error)]
pub enum ClientProblem {
    #[error(
        "no agent is running with this state directory; start one with `pinwarden run`, name its directory with \
         --state-dir, or use `pinwarden check`, which needs none"
    )]
    NoAgent,
    #[error("only root may ask the agent; try again with sudo")]
    Forbidden,
    #[error("the agent has not judged the node yet; try again in a moment")]
    Starting,
    #[error("the agent did not answer within {} s; see its log", PRIVATE.lifetime.as_secs())]
    Silent,
    #[error("the agent's answer is larger than the limit of {ANSWER_MIB} MiB")]
    TooLarge,
    #[error("cannot read the agent's answer ({0}); use the same version of pinwarden as the agent")]
    Unreadable(Text),
    #[error("cannot ask the agent: {0}")]
    Io(io::Error),
}

impl ClientProblem {
    /// Whether no agent can be shown to be running, so that a command has to attach probes of its own.
    pub(crate) fn finds_no_agent(&self) -> bool {
        matches!(self, Self::NoAgent | Self::Forbidden)
    }
}

impl From<io::Error> for ClientProblem {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => Self::NoAgent,
            ErrorKind::PermissionDenied => Self::Forbidden,
            ErrorKind::WouldBlock | ErrorKind::TimedOut => Self::Silent,
            _ => Self::Io(error),
        }
    }
}

/// Fetches the running agent's status from its socket.
pub fn status(state_dir: &Path) -> Result<Status, ClientError> {
    get(state_dir, routes::STATUS)
}

/// Fetches the agent's status as [`status`] does, but waits for an agent that is starting.
pub(crate) fn first_status(state_dir: &Path) -> Result<Status, ClientError> {
    let deadline = Instant::now() + START_TIMEOUT;
    loop {
        match status(state_dir) {
            Err(ClientError { problem: ClientProblem::Starting, .. }) if Instant::now() < deadline => {
                sleep(POLL_PERIOD);
            }
            answer => return answer,
        }
    }
}

/// Fetches the running agent's view of the node from its socket.
pub fn view(state_dir: &Path) -> Result<NodeView, ClientError> {
    get(state_dir, routes::VIEW)
}

/// Fetches a snapshot from the running agent's socket.
pub fn snapshot(state_dir: &Path) -> Result<Snapshot, ClientError> {
    get(state_dir, routes::SNAPSHOT)
}

/// Fetches the snapshot as raw JSON, so that a newer agent's unknown fields are kept.
pub(crate) fn snapshot_json(state_dir: &Path) -> Result<serde_json::Value, ClientError> {
    get(state_dir, routes::SNAPSHOT)
}

/// Fetches the stall records that the agent has not flushed to disk yet.
pub(crate) fn unwritten_stalls(state_dir: &Path) -> Result<Vec<WatchRecord>, ClientError> {
    get(state_dir, routes::STALLS)
}

/// Fetches `route` from the agent and decodes its JSON.
fn get<T: DeserializeOwned>(state_dir: &Path, route: &str) -> Result<T, ClientError> {
    let answer = http_get(state_dir, route).and_then(|answer| decode(&answer));
    answer.map_err(|problem| ClientError { state_dir: state_dir.to_owned(), problem })
}

/// Sends a GET request over the socket and returns the raw HTTP response.
fn http_get(state_dir: &Path, route: &str) -> Result<String, ClientProblem> {
    let mut stream = UnixStream::connect(SocketDir::open(state_dir, super::socket::AGENT_SOCKET)?.socket())?;
    stream.set_read_timeout(Some(PRIVATE.lifetime))?;
    // In HTTP/1.0 the body is never chunked, and ends with the connection.
    stream.write_all(format!("GET {route} HTTP/1.0\r\n\r\n").as_bytes())?;
    let mut limited = stream.take(ANSWER_MIB << 20);
    let mut answer = String::new();
    limited.read_to_string(&mut answer)?;
    if limited.limit() == 0 { Err(ClientProblem::TooLarge) } else { Ok(answer) }
}

/// Checks an HTTP response's status and decodes its JSON body.
fn decode<T: DeserializeOwned>(answer: &str) -> Result<T, ClientProblem> {
    let (head, body) =
        answer.split_once("\r\n\r\n").ok_or_else(|| ClientProblem::Io(ErrorKind::UnexpectedEof.into()))?;
    match head.split(' ').nth(1) {
        Some("200") => serde_json::from_str(body).map_err(|error| ClientProblem::Unreadable(Text::message(error))),
        Some("503") => Err(ClientProblem::Starting),
        _ => Err(ClientProblem::Unreadable(Text::excerpt(head.lines().next().unwrap_or_default()))),
    }
}
