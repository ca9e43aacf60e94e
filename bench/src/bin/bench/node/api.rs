//! Just enough of an API server, on the loopback address: it lists pods, holds watches open for a while, and accepts Events.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

pub struct Server {
    address: SocketAddr,
    watches: Arc<Mutex<Vec<TcpStream>>>,
}

impl Server {
    /// It serves until this process ends.
    pub fn start(pods: &[Value]) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let server = Self { address: listener.local_addr()?, watches: Arc::default() };
        let list = json!({"kind": "PodList", "metadata": {"resourceVersion": "1"}, "items": pods}).to_string();
        let watches = Arc::clone(&server.watches);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                if let Ok(Some(watch)) = answer(stream, &list) {
                    watches.lock().unwrap_or_else(PoisonError::into_inner).push(watch);
                }
            }
        });
        Ok(server)
    }

    pub fn kubeconfig(&self) -> Value {
        json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "bench",
            "clusters": [{"name": "bench", "cluster": {"server": format!("http://{}", self.address)}}],
            "contexts": [{"name": "bench", "context": {"cluster": "bench", "user": "bench"}}],
            "users": [{"name": "bench", "user": {}}],
        })
    }

    pub fn announce(&self, kind: &str, pod: &Value) {
        let event = format!("{}\n", json!({"type": kind, "object": pod}));
        let mut watches = self.watches.lock().unwrap_or_else(PoisonError::into_inner);
        watches.retain_mut(|watch| watch.write_all(event.as_bytes()).is_ok());
    }
}

/// Returns the stream if it is a watch.
fn answer(mut stream: TcpStream, list: &str) -> io::Result<Option<TcpStream>> {
    let mut reader = BufReader::new(&stream);
    let head: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let body = io::read_to_string(reader.take(length.unwrap_or(0)))?;
    stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n")?;
    match head.first() {
        Some(request) if request.contains("watch=") => {
            end_in_time(stream.try_clone()?, request);
            return Ok(Some(stream));
        }
        Some(request) if request.starts_with("GET") => stream.write_all(list.as_bytes())?,
        _ => stream.write_all(body.as_bytes())?,
    }
    Ok(None)
}

/// The agent takes a watch that outlasts its timeout for a dead connection.
fn end_in_time(watch: TcpStream, request: &str) {
    let seconds = request.split(['?', '&', ' ']).find_map(|part| part.strip_prefix("timeoutSeconds=")?.parse().ok());
    thread::spawn(move || {
        thread::sleep(seconds.map_or(Duration::MAX, Duration::from_secs));
        watch.shutdown(Shutdown::Both)
    });
}
