use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use super::*;

/// An API server on loopback that the test answers for, one request at a time.
struct Server {
    listener: TcpListener,
    updates: mpsc::Receiver<PodUpdate>,
}

impl Server {
    async fn start(pace: Timing) -> Self {
        let (sender, updates) = mpsc::channel(QUEUE);
        Self { listener: Self::listen(pace, Listener::Queue(sender)).await, updates }
    }

    /// With a reader that wants only the latest.
    async fn followed() -> (Self, watch::Receiver<KnownPods>) {
        let (sender, known) = watch::channel(KnownPods::default());
        (Self { listener: Self::listen(PACE, Listener::Latest(sender)).await, updates: mpsc::channel(1).1 }, known)
    }

    async fn listen(pace: Timing, reader: Listener) -> TcpListener {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = kube::Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
        spawn(pace, config.try_into().unwrap(), &"node1".into(), reader);
        listener
    }

    /// The answer ends when the returned connection is dropped.
    async fn answer(&self, expected_query: &str, status: u16, lines: &[Value]) -> TcpStream {
        let mut connection = BufReader::new(self.listener.accept().await.unwrap().0);
        let mut request = String::new();
        while !request.ends_with("\r\n\r\n") {
            assert_ne!(connection.read_line(&mut request).await.unwrap(), 0);
        }
        assert!(request.contains("spec.nodeName%3Dnode1") && request.contains(expected_query), "{request}");
        let body = lines.iter().map(|line| line.to_string() + "\n").collect::<String>();
        connection
            .write_all(format!("HTTP/1.1 {status} -\r\nconnection: close\r\n\r\n{body}").as_bytes())
            .await
            .unwrap();
        connection.into_inner()
    }

    async fn sync(&mut self, pods: &[Value]) -> usize {
        self.answer("resourceVersion=0", 200, &[json!({"metadata": {"resourceVersion": "10"}, "items": pods})]).await;
        match self.next().await {
            PodUpdate::Synced(pods) => pods.len(),
            other => panic!("{other:?}"),
        }
    }

    async fn next(&mut self) -> PodUpdate {
        self.updates.recv().await.unwrap()
    }
}

fn pod(uid: &str, cpu: &str) -> Value {
    json!({"metadata": {"uid": uid, "resourceVersion": "11"},
           "spec": {"containers": [{"name": "c", "resources": {"requests": {"cpu": cpu}}}]}})
}

#[tokio::test]
async fn a_watch_that_ends_resumes_from_its_last_version_and_is_no_outage() {
    let mut server = Server::start(PACE).await;
    assert_eq!(server.sync(&[pod("a", "2"), pod("undecodable", "many")]).await, 1);
    let bookmark = json!({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "12"}}});
    server.answer("resourceVersion=10", 200, &[json!({"type": "MODIFIED", "object": pod("a", "4")}), bookmark]).await;
    assert!(matches!(server.next().await, PodUpdate::Changed(pod) if pod.kubelet_uid().raw() == "a"));

    let expired = json!({"type": "ERROR", "object": {"code": 410, "message": "too old"}});
    server.answer("resourceVersion=12", 200, &[json!({"type": "DELETED", "object": pod("a", "4")}), expired]).await;
    assert_eq!(server.next().await, PodUpdate::Deleted("a".into()));
    assert_eq!(server.sync(&[]).await, 0);
}

#[tokio::test]
async fn a_watch_that_hangs_is_down_until_the_next_list() {
    let mut server = Server::start(Timing { watch_seconds: 1, patience: Duration::from_secs(3), ..PACE }).await;
    server.sync(&[]).await;
    let _hanging = server.answer("watch=true", 200, &[]).await;
    assert_eq!(server.next().await, PodUpdate::Down(PodsError::Silent.to_string().into()));
    assert_eq!(server.sync(&[pod("a", "2")]).await, 1);
}

#[tokio::test]
async fn a_refusal_says_what_to_allow() {
    let mut server = Server::start(PACE).await;
    server.answer("", 403, &[json!({"status": "Failure", "code": 403, "message": "pods is forbidden"})]).await;
    assert!(matches!(server.next().await, PodUpdate::Down(reason) if reason.raw().contains("list and watch pods")));
}

#[tokio::test]
async fn an_endless_event_is_refused_at_the_limit() {
    let mut server = Server::start(PACE).await;
    server.sync(&[]).await;
    let mut connection = server.answer("watch=true", 200, &[]).await;
    while connection.write_all(&[b' '; 8192]).await.is_ok() {}
    assert!(matches!(server.next().await, PodUpdate::Down(reason) if reason.raw().contains("limit of 16 MiB")));
}

#[tokio::test]
async fn a_pod_that_stops_decoding_is_kept_in_doubt_until_it_is_deleted() {
    let (server, mut known) = Server::followed().await;
    server.answer("", 200, &[json!({"metadata": {"resourceVersion": "10"}, "items": [pod("a", "2")]})]).await;
    server.answer("watch=true", 200, &[json!({"type": "MODIFIED", "object": pod("a", "many")})]).await;
    assert!(known.wait_for(|known| known.undecodable.contains_key("a")).await.unwrap().pods.contains_key("a"));
    server.answer("watch=true", 200, &[json!({"type": "DELETED", "object": pod("a", "many")})]).await;
    assert!(known.wait_for(|known| known.undecodable.is_empty()).await.unwrap().pods.is_empty());
}

#[tokio::test]
async fn the_watch_goes_on_while_nobody_reads() {
    let (server, known) = Server::followed().await;
    server.answer("", 200, &[json!({"metadata": {"resourceVersion": "10"}, "items": []})]).await;
    let added = |number: usize| json!({"type": "ADDED", "object": pod(&number.to_string(), "1")});
    server.answer("watch=true", 200, &(0..2 * QUEUE).map(added).collect::<Vec<_>>()).await;
    server.answer("resourceVersion=11", 200, &[]).await;
    assert_eq!(known.borrow().pods.len(), 2 * QUEUE);
}
