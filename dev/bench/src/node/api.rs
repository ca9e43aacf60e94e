//! Just enough of an API server, on the loopback address: it lists pods, holds watches open for a while, and accepts
//! Events and `manage`'s patches.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

pub struct Server {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

struct State {
    pods: Vec<Value>,
    watches: Vec<TcpStream>,
}

impl Server {
    /// Starts a server that lists `pods`. It runs until this process exits.
    pub fn start(pods: &[Value]) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let state = Arc::new(Mutex::new(State { pods: pods.to_vec(), watches: Vec::new() }));
        let server = Self { address: listener.local_addr()?, state: Arc::clone(&state) };
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                // An agent that is stopped aborts its request, which is no error.
                let _ = answer(stream, &state);
            }
        });
        Ok(server)
    }

    /// A kubeconfig that points at this mock API server.
    pub fn kubeconfig(&self) -> Value {
        json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "bench",
            "clusters": [{"name": "bench", "cluster": {"server": format!("http://{}", self.address)}}],
            "contexts": [{"name": "bench", "context": {"cluster": "bench", "user": "bench"}}],
            "users": [{"name": "bench", "user": {}}],
        })
    }

    /// Sends a watch event of type `kind`, such as `ADDED`, to every open watch.
    pub fn announce(&self, kind: &str, pod: &Value) {
        self.state.lock().unwrap_or_else(PoisonError::into_inner).announce(kind, pod);
    }
}

impl State {
    /// Sends a watch event to every open watch, and drops the watches that have closed.
    fn announce(&mut self, kind: &str, pod: &Value) {
        let event = format!("{}\n", json!({"type": kind, "object": pod}));
        self.watches.retain_mut(|watch| watch.write_all(event.as_bytes()).is_ok());
    }

    /// Applies a patch to a pod and sends its watch event. `manage` repeats a patch until it sees that event, so
    /// without it the agent would never be idle.
    fn patch(&mut self, patch: &Value) {
        let Some(pod) = self.pods.iter_mut().find(|pod| pod["metadata"]["uid"] == patch["metadata"]["uid"]) else {
            return;
        };
        for (part, field) in [("metadata", "annotations"), ("status", "conditions")] {
            if !patch[part][field].is_null() {
                pod[part][field] = patch[part][field].clone();
            }
        }
        let patched = pod.clone();
        self.announce("MODIFIED", &patched);
    }
}

/// Serves one HTTP request: a watch, a pod list, an empty list of Events or a patch. The body of any other request is
/// echoed.
fn answer(mut stream: TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let mut reader = BufReader::new(&stream);
    let head: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let body = io::read_to_string(reader.take(length.unwrap_or(0)))?;
    stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n")?;
    let mut state = state.lock().unwrap_or_else(PoisonError::into_inner);
    match head.first() {
        Some(request) if request.contains("watch=") => {
            close_at_timeout(stream.try_clone()?, request);
            state.watches.push(stream);
            Ok(())
        }
        Some(request) if request.starts_with("GET /api/v1/events") => {
            stream.write_all(br#"{"metadata": {}, "items": []}"#)
        }
        Some(request) if request.starts_with("GET") => {
            let list = json!({"kind": "PodList", "metadata": {"resourceVersion": "1"}, "items": state.pods});
            stream.write_all(list.to_string().as_bytes())
        }
        Some(request) if request.starts_with("PATCH") => {
            state.patch(&serde_json::from_str(&body)?);
            stream.write_all(body.as_bytes())
        }
        _ => stream.write_all(body.as_bytes()),
    }
}

/// Closes a watch at its `timeoutSeconds`. The agent treats a watch that lasts longer as a dead connection.
fn close_at_timeout(watch: TcpStream, request: &str) {
    let seconds = request.split(['?', '&', ' ']).find_map(|part| part.strip_prefix("timeoutSeconds=")?.parse().ok());
    thread::spawn(move || {
        thread::sleep(seconds.map_or(Duration::MAX, Duration::from_secs));
        watch.shutdown(Shutdown::Both)
    });
}
