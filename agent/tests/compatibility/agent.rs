//! Today's servers, with a release's snapshot and journal behind them.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use agent_engine::judge::Snapshot;
use pinwarden::metrics::Metrics;
use pinwarden::published::Published;
use pinwarden::server::{Server, Serving};
use serde_json::Value;
use tempfile::TempDir;
use tokio::sync::watch;

use crate::compare::{Keep, assert_kept};
use crate::release;

pub struct Agent {
    _serving: Serving,
    address: SocketAddr,
    pub state_dir: TempDir,
}

impl Agent {
    /// `journal` is a directory that the release used as its state directory.
    pub fn serve(snapshot: &Path, journal: Option<&Path>) -> Self {
        let state_dir = tempfile::tempdir().unwrap();
        if let Some(dir) = journal {
            for file in ["journal.jsonl", "journal.pulse"] {
                fs::copy(dir.join(file), state_dir.path().join(file)).unwrap();
            }
        }
        let mut parts = release::json(snapshot);
        let published = Published {
            status: Arc::new(Snapshot::parse(&release::text(snapshot)).unwrap().replay()),
            view: serde_json::from_value(parts["view"].take()).unwrap(),
            judge: serde_json::from_value(parts["judge"].take()).unwrap(),
        };
        let server = Server::bind((Ipv4Addr::LOCALHOST, 0).into(), state_dir.path()).unwrap();
        let address = server.address();
        let serving = server.serve(watch::channel(Some(published)).1, Metrics::default()).unwrap();
        Self { _serving: serving, address, state_dir }
    }

    fn public(&self, route: &str) -> (u16, String) {
        get(TcpStream::connect(self.address).unwrap(), route)
    }

    fn private(&self, route: &str) -> Value {
        let (code, body) = get(UnixStream::connect(self.state_dir.path().join("agent.sock")).unwrap(), route);
        assert_eq!(code, 200, "{route}");
        serde_json::from_str(&body).unwrap()
    }
}

fn get(mut stream: impl Read + Write, route: &str) -> (u16, String) {
    stream.write_all(format!("GET {route} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
    let answer = io::read_to_string(stream).unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
}

#[test]
fn the_routes_answer_as_before() {
    for file in release::files("snapshots", ".json") {
        let (agent, released) = (Agent::serve(&file, None), release::json(&file));
        assert_kept(Keep::Everything, &released, &agent.private("/v1/snapshot"), &file);
        assert_kept(Keep::Everything, &released["view"], &agent.private("/v1/view"), &file);
        assert_eq!(agent.private("/v1/status")["at"], released["at"]);

        assert_eq!(agent.public("/readyz").0, 200);
        assert!(agent.public("/metrics").1.contains("\npinwarden_blind "));
        // Which of the two depends on the snapshot's age by this machine's clock.
        assert!([200, 503].contains(&agent.public("/healthz").0));
        assert_eq!(agent.public("/v1/status").0, 404);
    }
}
