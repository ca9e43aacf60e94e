use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use agent_engine::status::Status;
use agent_engine::time::Timestamp;
use tempfile::TempDir;
use tokio::sync::watch;

use super::client::ClientProblem;
use super::*;
use crate::clock;
use crate::published::Published;

const ANY_PORT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 0);
const LONG_LIFETIME: Limits = Limits { lifetime: Duration::from_hours(1), ..PUBLIC };

struct Agent {
    address: SocketAddr,
    publish: watch::Sender<Option<Published>>,
    _serving: Serving,
}

impl Agent {
    fn start(state_dir: &Path, limits: Limits) -> Self {
        let server = Server::bind(ANY_PORT, state_dir).unwrap();
        let (publish, latest) = Latest::channel(clock::now);
        Self {
            address: server.address(),
            publish,
            _serving: server.spawn(latest, Metrics::default(), UnwrittenStalls::default(), limits).unwrap(),
        }
    }

    /// Publishes a judgement made at `at`.
    fn judge(&self, at: Timestamp) {
        let status = Status { node: "node1".into(), at, blind: vec!["no checkpoint".into()], ..Status::default() };
        self.publish.send_replace(Some(Published { status: Arc::new(status), ..Published::default() }));
    }

    /// Opens a connection and sends `request` as it is.
    fn send(&self, request: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_mins(1))).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    fn get(&self, path: &str, headers: &str) -> String {
        read_until_closed(self.send(&format!("GET {path} HTTP/1.1\r\nHost: node\r\n{headers}\r\n")))
    }

    /// The HTTP status code of a GET of `path`.
    fn code(&self, path: &str) -> u16 {
        self.get(path, "")[9..12].parse().unwrap()
    }
}

fn read_until_closed(mut stream: TcpStream) -> String {
    let mut answer = String::new();
    if let Err(error) = stream.read_to_string(&mut answer) {
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    }
    answer
}

#[test]
fn health_follows_the_judge_and_readiness_only_its_first_judgement() {
    let dir = TempDir::new().unwrap();
    let agent = Agent::start(dir.path(), LONG_LIFETIME);
    let codes = || ["/healthz", "/readyz", "/metrics"].map(|path| agent.code(path));
    assert_eq!(codes(), [200, 503, 200]);
    agent.judge(clock::now());
    assert_eq!(codes(), [200, 200, 200]);
    agent.judge(clock::now() - Status::STALE_AFTER * 2);
    assert_eq!(codes(), [503, 200, 200]);
}

#[test]
fn the_format_follows_the_accept_header() {
    let dir = TempDir::new().unwrap();
    let agent = Agent::start(dir.path(), LONG_LIFETIME);
    assert!(agent.get("/metrics", "").contains("content-type: text/plain; version=0.0.4"));
    let asked = agent.get("/metrics", "Accept: application/openmetrics-text\r\n");
    assert!(asked.contains("content-type: application/openmetrics-text") && asked.ends_with("# EOF\n"));
}

#[test]
fn details_go_only_over_the_private_socket() {
    let dir = TempDir::new().unwrap();
    let state_dir = dir.path().join("longer-than-a-socket-address-".repeat(5));
    let problem = || client::status(&state_dir).unwrap_err().problem;
    assert!(matches!(problem(), ClientProblem::NoAgent));

    let agent = Agent::start(&state_dir, LONG_LIFETIME);
    assert!(matches!(problem(), ClientProblem::Starting));
    agent.judge(clock::now());
    assert_eq!(client::status(&state_dir).unwrap().node.raw(), "node1");
    assert!(client::view(&state_dir).is_ok() && client::snapshot(&state_dir).is_ok());
    assert_eq!([routes::STATUS, routes::VIEW, routes::SNAPSHOT].map(|path| agent.code(path)), [404; 3]);
    assert_eq!(state_dir.join("agent.sock").metadata().unwrap().permissions().mode() & 0o777, 0o600);

    drop(agent);
    assert!(matches!(problem(), ClientProblem::NoAgent));
}

#[test]
fn a_second_agent_is_refused_and_leaves_the_first_alone() {
    let (dir, other_dir) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let agent = Agent::start(dir.path(), LONG_LIFETIME);
    agent.judge(clock::now());
    assert!(matches!(Server::bind(ANY_PORT, dir.path()), Err(ServerError::StateDirInUse(_))));
    assert!(matches!(Server::bind(agent.address, other_dir.path()), Err(ServerError::AddressInUse(_))));
    assert!(client::status(dir.path()).is_ok());
}

#[test]
fn a_killed_agents_socket_is_no_obstacle() {
    let dir = TempDir::new().unwrap();
    drop(UnixListener::bind(dir.path().join("agent.sock")).unwrap());
    let agent = Agent::start(dir.path(), LONG_LIFETIME);
    agent.judge(clock::now());
    assert!(client::status(dir.path()).is_ok());
}

#[test]
fn stalled_clients_are_displaced_by_a_health_check() {
    let dir = TempDir::new().unwrap();
    let agent = Agent::start(dir.path(), LONG_LIFETIME);
    let mut stalled: Vec<_> = (0..LONG_LIFETIME.connections * 2).map(|_| agent.send("GET /met")).collect();
    assert_eq!(agent.code("/healthz"), 200);
    assert_eq!(read_until_closed(stalled.remove(0)), "");
}

#[test]
fn a_stalled_client_is_cut_off() {
    let dir = TempDir::new().unwrap();
    let agent = Agent::start(dir.path(), Limits { lifetime: Duration::from_millis(50), ..PUBLIC });
    assert_eq!(read_until_closed(agent.send("GET /met")), "");
}

#[test]
fn an_oversized_request_is_refused() {
    let dir = TempDir::new().unwrap();
    let agent = Agent::start(dir.path(), LONG_LIFETIME);
    for (kib, code) in [(8, "200"), (20, "431")] {
        let answer = agent.get("/healthz", &format!("Padding: {}\r\n", "x".repeat(kib << 10)));
        assert_eq!(&answer[9..12], code);
    }
}

#[test]
fn under_a_flood_each_query_is_answered_or_refused() {
    let node = TempDir::new().unwrap();
    let mut server = Server::bind(ANY_PORT, node.path()).unwrap();
    let (publish, latest) = Latest::channel(clock::now);
    publish.send_replace(Some(Published::default()));
    let flags = <crate::config::NodeFlags as clap::FromArgMatches>::from_arg_matches(
        &<crate::config::NodeFlags as clap::Args>::augment_args(clap::Command::new("test")).get_matches_from(["test"]),
    );
    let routes = crate::queries::routes(&latest, &flags.unwrap(), node.path().into(), UnwrittenStalls::default());
    let address = server.listen_for_queries(0, routes).unwrap();
    let _serving = server.serve(latest, Metrics::default(), UnwrittenStalls::default()).unwrap();
    let mut clients: Vec<_> = (0..100).map(|_| TcpStream::connect(address).unwrap()).collect();
    for client in &mut clients {
        client.write_all(b"GET /v1/snapshot HTTP/1.0\r\n\r\n").unwrap();
    }
    let codes: Vec<_> = clients.into_iter().map(|client| read_until_closed(client)[9..12].to_owned()).collect();
    assert!(codes.iter().all(|code| code == "200" || code == "503"), "{codes:?}");
    assert!(codes.iter().filter(|&code| code == "200").count() >= 16);
}
