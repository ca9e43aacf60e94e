use agent_engine::view::SourceState;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use super::*;

/// A fake API server on loopback, whose replies the test scripts one request at a time.
struct Server {
    listener: TcpListener,
    cache: watch::Receiver<PodCache>,
}

impl Server {
    async fn start(timing: Timing) -> Self {
        let (sender, cache) = watch::channel(PodCache::default());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = kube::Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
        spawn(timing, config.try_into().unwrap(), &"node1".into(), sender);
        Self { listener, cache }
    }

    /// Replies to the next request, which must contain `expected_query`. Dropping the result ends the response.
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

    /// Replies to a list request with `pods`, and returns how many reached the cache.
    async fn sync(&mut self, pods: &[Value]) -> usize {
        self.answer("resourceVersion=0", 200, &[json!({"metadata": {"resourceVersion": "10"}, "items": pods})]).await;
        self.cache.wait_for(|cache| cache.state == Some(SourceState::Up)).await.unwrap().pods.len()
    }

    async fn wait_until_down(&mut self) -> Text {
        let cache = self.cache.wait_for(|cache| matches!(cache.state, Some(SourceState::Down(_)))).await.unwrap();
        let Some(SourceState::Down(reason)) = &cache.state else { unreachable!() };
        reason.clone()
    }
}

/// A pod's JSON, with one container that requests `cpu`.
fn pod(uid: &str, cpu: &str) -> Value {
    json!({"metadata": {"uid": uid, "resourceVersion": "11"},
           "spec": {"containers": [{"name": "c", "resources": {"requests": {"cpu": cpu}}}]}})
}

#[tokio::test]
async fn a_watch_that_ends_resumes_from_its_last_version_and_is_no_outage() {
    let mut server = Server::start(TIMING).await;
    assert_eq!(server.sync(&[pod("a", "2"), pod("undecodable", "many")]).await, 1);
    let bookmark = json!({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "12"}}});
    server.answer("resourceVersion=10", 200, &[json!({"type": "MODIFIED", "object": pod("a", "4")}), bookmark]).await;
    server.cache.wait_for(|cache| *cache.pods["a"] == serde_json::from_value(pod("a", "4")).unwrap()).await.unwrap();

    let expired = json!({"type": "ERROR", "object": {"code": 410, "message": "too old"}});
    server.answer("resourceVersion=12", 200, &[json!({"type": "DELETED", "object": pod("a", "4")}), expired]).await;
    assert_eq!(server.cache.wait_for(|cache| cache.pods.is_empty()).await.unwrap().state, Some(SourceState::Up));
    assert_eq!(server.sync(&[]).await, 0);
}

#[tokio::test]
async fn a_watch_that_hangs_is_down_until_the_next_list() {
    let mut server = Server::start(Timing { watch_seconds: 1, timeout: Duration::from_secs(3), ..TIMING }).await;
    server.sync(&[]).await;
    let _hanging = server.answer("watch=true", 200, &[]).await;
    assert_eq!(server.wait_until_down().await.raw(), PodsError::Timeout.to_string());
    assert_eq!(server.sync(&[pod("a", "2")]).await, 1);
}

#[tokio::test]
async fn a_refusal_says_what_to_allow() {
    let mut server = Server::start(TIMING).await;
    server.answer("", 403, &[json!({"status": "Failure", "code": 403, "message": "pods is forbidden"})]).await;
    assert!(server.wait_until_down().await.raw().contains("list and watch pods"));
}

#[tokio::test]
async fn an_endless_event_is_refused_at_the_limit() {
    let mut server = Server::start(TIMING).await;
    server.sync(&[]).await;
    let mut connection = server.answer("watch=true", 200, &[]).await;
    while connection.write_all(&[b' '; 8192]).await.is_ok() {}
    assert!(server.wait_until_down().await.raw().contains("limit of 16 MiB"));
}

#[tokio::test]
async fn a_pod_that_stops_decoding_is_kept_in_doubt_until_it_is_deleted() {
    let server = Server::start(TIMING).await;
    let mut known = server.cache.clone();
    server.answer("", 200, &[json!({"metadata": {"resourceVersion": "10"}, "items": [pod("a", "2")]})]).await;
    server.answer("watch=true", 200, &[json!({"type": "MODIFIED", "object": pod("a", "many")})]).await;
    assert!(known.wait_for(|known| known.undecodable.contains_key("a")).await.unwrap().pods.contains_key("a"));
    server.answer("watch=true", 200, &[json!({"type": "DELETED", "object": pod("a", "many")})]).await;
    assert!(known.wait_for(|known| known.undecodable.is_empty()).await.unwrap().pods.is_empty());
}

#[tokio::test]
async fn the_watch_goes_on_while_nobody_reads() {
    let server = Server::start(TIMING).await;
    let known = server.cache.clone();
    server.answer("", 200, &[json!({"metadata": {"resourceVersion": "10"}, "items": []})]).await;
    let added = |number: usize| json!({"type": "ADDED", "object": pod(&number.to_string(), "1")});
    server.answer("watch=true", 200, &(0..512).map(added).collect::<Vec<_>>()).await;
    server.answer("resourceVersion=11", 200, &[]).await;
    assert_eq!(known.borrow().pods.len(), 512);
}

#[tokio::test]
async fn a_watch_asks_for_bookmarks_and_lasts_five_to_ten_minutes() {
    let mut server = Server::start(TIMING).await;
    server.sync(&[]).await;
    let mut request = String::new();
    BufReader::new(server.listener.accept().await.unwrap().0).read_line(&mut request).await.unwrap();
    let seconds: u32 = request.split("timeoutSeconds=").nth(1).unwrap()[..3].parse().unwrap();
    assert!((300..600).contains(&seconds) && request.contains("allowWatchBookmarks=true"), "{request}");
}
