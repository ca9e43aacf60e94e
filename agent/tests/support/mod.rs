//! An agent's HTTP server that serves a saved snapshot, for the tests that query an agent.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use agent_engine::judge::Snapshot;
use clap::Parser;
use pinwarden::config::NodeFlags;
use pinwarden::journal::UnwrittenStalls;
use pinwarden::metrics::Metrics;
use pinwarden::published::{Latest, Published};
use pinwarden::queries;
use pinwarden::server::{Server, Serving};
use serde_json::Value;
use tempfile::TempDir;

#[derive(Parser)]
struct DefaultFlags {
    #[command(flatten)]
    node: NodeFlags,
}

pub struct Agent {
    _serving: Serving,
    metrics_address: SocketAddr,
    query_address: SocketAddr,
    pub state_dir: TempDir,
}

impl Agent {
    /// Serves the snapshot as the latest judgement, with the clock frozen `age` after it.
    pub fn serve(snapshot: &str, age: Duration) -> Self {
        let state_dir = tempfile::tempdir().unwrap();
        let mut parts: Value = serde_json::from_str(snapshot).unwrap();
        let status = Arc::new(Snapshot::parse(snapshot).unwrap().replay());
        let now = status.at + age;
        let (publish, latest) = Latest::channel(move || now);
        publish.send_replace(Some(Published {
            status,
            view: serde_json::from_value(parts["view"].take()).unwrap(),
            judge: serde_json::from_value(parts["judge"].take()).unwrap(),
        }));

        let mut server = Server::bind((Ipv4Addr::LOCALHOST, 0).into(), state_dir.path()).unwrap();
        let flags = NodeFlags {
            sys_root: state_dir.path().into(),
            proc_root: state_dir.path().into(),
            ..DefaultFlags::parse_from(["test"]).node
        };
        let routes = queries::routes(&latest, &flags, state_dir.path().into(), UnwrittenStalls::default());
        let query_address = server.listen_for_queries(0, routes).unwrap();
        let metrics_address = server.address();
        let serving = server.serve(latest, Metrics::default(), UnwrittenStalls::default()).unwrap();
        Self { _serving: serving, metrics_address, query_address, state_dir }
    }

    /// The status code and body of a GET from the metrics port.
    pub fn public(&self, route: &str) -> (u16, String) {
        request(TcpStream::connect(self.metrics_address).unwrap(), route, None)
    }

    /// The status code and body of a GET from the query port, or of a POST if there is a `body`.
    pub fn query(&self, route: &str, body: Option<&str>) -> (u16, String) {
        request(TcpStream::connect(self.query_address).unwrap(), route, body)
    }

    /// The JSON of a successful GET from the Unix socket.
    pub fn private(&self, route: &str) -> Value {
        let (code, body) = request(UnixStream::connect(self.state_dir.path().join("agent.sock")).unwrap(), route, None);
        assert_eq!(code, 200, "{route}");
        serde_json::from_str(&body).unwrap()
    }
}

/// Sends one HTTP request over `stream`, and returns the status code and body.
fn request(mut stream: impl Read + Write, route: &str, body: Option<&str>) -> (u16, String) {
    let (method, body) = body.map_or(("GET", ""), |body| ("POST", body));
    let request = format!("{method} {route} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    stream.write_all(request.as_bytes()).unwrap();
    let answer = io::read_to_string(stream).unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
}
