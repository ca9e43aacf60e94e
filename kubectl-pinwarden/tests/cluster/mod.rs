//! A simulated cluster on loopback: an API server that lists nodes and agents, and forwards ports to agents of its own.

#![allow(clippy::unwrap_used, reason = "a failure here is a failure of the test")]

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::{Command, Output};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use tungstenite::protocol::Role;
use tungstenite::{Message, WebSocket};

/// Small, so that the larger tests need several pages.
const PAGE_SIZE: usize = 100;

/// How a node's mock agent behaves.
#[derive(Clone)]
pub enum Agent {
    /// Has a query port, and returns this status after this delay.
    Answering(String, Duration),
    /// Has no query port, and serves only these metrics.
    Older(String),
    Silent,
    Forbidden,
    Absent,
}

/// How the API server is reached.
#[derive(Clone, Copy)]
pub enum Route {
    Direct,
    /// It takes only connections that begin as to a SOCKS5 proxy.
    Socks,
}

impl Route {
    fn accept(self, mut stream: TcpStream) -> Option<TcpStream> {
        if matches!(self, Self::Socks) {
            // The greeting with one method, and a request to connect to an IPv4 address.
            for (length, answer) in [(3, &[5, 0][..]), (10, &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])] {
                stream.read_exact(&mut vec![0; length]).and_then(|()| stream.write_all(answer)).ok()?;
            }
        }
        Some(stream)
    }
}

pub struct Cluster(tempfile::NamedTempFile);

impl Cluster {
    /// Starts a mock API server with one node for each agent. The nodes are `n0`, `n1` and so on.
    pub fn start(agents: Vec<Agent>) -> Self {
        Self::start_on(Route::Direct, agents)
    }

    pub fn start_on(route: Route, agents: Vec<Agent>) -> Self {
        let (listener, agents) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap(), Arc::new(agents));
        let address = listener.local_addr().unwrap();
        let cluster = match route {
            Route::Direct => json!({"server": format!("http://{address}")}),
            Route::Socks => json!({"server": format!("http://{address}"), "proxy-url": format!("socks5://{address}")}),
        };
        let config = json!({
            "current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "clusters": [{"name": "c", "cluster": cluster}],
        });
        thread::spawn(move || {
            for stream in listener.incoming() {
                let agents = Arc::clone(&agents);
                thread::spawn(move || serve(route.accept(stream.ok()?)?, &agents));
            }
        });
        let mut file = tempfile::NamedTempFile::new().unwrap();
        write!(file, "{config}").unwrap();
        Self(file)
    }

    /// Runs the plugin against this cluster.
    pub fn run(&self, arguments: &str) -> Output {
        let mut plugin = Command::new(env!("CARGO_BIN_EXE_kubectl-pinwarden"));
        plugin.env_clear().env("KUBECONFIG", self.0.path()).args(arguments.split(' ')).output().unwrap()
    }
}

/// The JSON status of a node with `promises` containers, all with `verdict`.
pub fn status(promises: usize, verdict: &str) -> String {
    let container = |nth: usize| json!({"namespace": "ran", "pod": format!("du-{nth}\x1b[2J"), "container": "l1", "verdict": verdict, "promise": "2-3", "effective": "2-3"});
    let finding = json!({"kind": "cpuset_drift", "severity": "violation", "namespace": "ran", "pod": "du-0\x1b[2J", "container": "l1", "cpus": "", "since": "2026-01-05T03:02:11Z", "message": "", "next_step": ""});
    let findings = Vec::from_iter((verdict == "broken").then_some(finding));
    json!({"mode": "observe", "containers": (0..promises).map(container).collect::<Value>(), "findings": findings})
        .to_string()
}

/// Serves one connection: a node, a list of nodes or pods, or a port-forward to a mock agent.
fn serve(mut stream: TcpStream, agents: &[Agent]) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let head: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let path = head.first()?.split([' ', '?']).nth(1)?;
    if let Some(name) = path.strip_prefix("/api/v1/nodes/") {
        return stream.write_all(reply("200 OK", &json!({"metadata": {"name": name}}).to_string()).as_bytes()).ok();
    }
    let Some(index) = path.strip_suffix("/portforward") else {
        let items = agents.iter().enumerate().filter_map(|(index, agent)| {
            if path.ends_with("/nodes") {
                Some(json!({"metadata": {"name": format!("n{index}")}}))
            } else {
                pod(index, agent)
            }
        });
        let number = |name: &str| head[0].split([' ', '?', '&']).find_map(|pair| pair.strip_prefix(name)?.parse().ok());
        let (start, limit): (usize, _) = (number("continue=").unwrap_or(0), number("limit=")?);
        // A server may return fewer than the limit.
        let (items, end) = (items.collect::<Vec<_>>(), start + limit.min(PAGE_SIZE));
        let metadata = json!({"continue": if end < items.len() { end.to_string() } else { String::new() }});
        let page = json!({"metadata": metadata, "items": items[start..end.min(items.len())]});
        return stream.write_all(reply("200 OK", &page.to_string()).as_bytes()).ok();
    };
    let (answer, delay, port): (_, _, u16) = match &agents[index.rsplit('-').next()?.parse::<usize>().ok()?] {
        Agent::Answering(status, delay) => (status.as_str(), *delay, 9758),
        Agent::Older(metrics) => (metrics.as_str(), Duration::ZERO, 9757),
        Agent::Silent | Agent::Absent => ("", Duration::from_hours(1), 9758),
        Agent::Forbidden => {
            let refusal = json!({"kind": "Status", "status": "Failure", "code": 403, "details": {"kind": "pods"},  "message": "forbidden: cannot get pods/portforward"});
            return stream.write_all(reply("403 Forbidden", &refusal.to_string()).as_bytes()).ok();
        }
    };
    let key = head.iter().find_map(|line| line.strip_prefix("sec-websocket-key: "))?;
    let accept = tungstenite::handshake::derive_accept_key(key.as_bytes());
    let upgrade = format!(
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: {accept}\r\nSec-WebSocket-Protocol: v4.channel.k8s.io\r\n\r\n"
    );
    stream.write_all(upgrade.as_bytes()).ok()?;
    // Each message begins with its channel: 0 for data and 1 for errors. The first on each names the port.
    let mut socket = WebSocket::from_raw_socket(stream, Role::Server, None);
    for channel in [0, 1] {
        socket.send(Message::binary([&[channel][..], &port.to_le_bytes()].concat())).ok()?;
    }
    socket.read().ok()?;
    thread::sleep(delay);
    socket.send(Message::binary([&[0], reply("200 OK", answer).as_bytes()].concat())).ok()?;
    socket.read().ok().map(drop)
}

/// The agent's pod on the node `index`; `None` for `Agent::Absent`.
fn pod(index: usize, agent: &Agent) -> Option<Value> {
    let port = match agent {
        Agent::Absent => return None,
        Agent::Older(_) => json!({"name": "metrics", "containerPort": 9757}),
        _ => json!({"name": "queries", "containerPort": 9758}),
    };
    let spec = json!({"nodeName": format!("n{index}"), "containers": [{"name": "agent", "ports": [port]}]});
    Some(json!({"metadata": {"name": format!("agent-{index}")}, "spec": spec, "status": {"phase": "Running"}}))
}

/// Formats an HTTP response.
fn reply(code: &str, body: &str) -> String {
    format!("HTTP/1.1 {code}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}", body.len())
}
