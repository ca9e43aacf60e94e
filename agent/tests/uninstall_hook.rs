//! `pinwarden uninstall-hook wait` against a simulated API server. The lab runs the whole hook under Helm.

#![allow(clippy::unwrap_used, reason = "a failure here is a failure of the test")]

use std::io::Write;
use std::net::Ipv4Addr;
use std::process::Command;

use axum::Router;
use axum::routing::get;
use serde_json::{Value, json};
use tokio::net::TcpListener;

/// The hook's log, when its `DaemonSet` is meant for `nodes` nodes and has made one pod, which has released its node.
async fn log_of_wait(nodes: u32) -> String {
    let daemonset = json!({
        "metadata": {"name": "release"},
        "spec": {"selector": {"matchLabels": {"app": "release"}}, "template": {}},
        "status": {"observedGeneration": 1, "desiredNumberScheduled": nodes},
    });
    let pod = json!({
        "metadata": {"name": "release-0"}, "spec": {"nodeName": "n0", "containers": []},
        "status": {"initContainerStatuses": [{"name": "release", "state": {"terminated": {"exitCode": 0}}}]},
    });
    let node = json!({"metadata": {"name": "n0"}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    let answer = |body: Value| get(async move || body.to_string());
    let routes = Router::new()
        .route("/apis/apps/v1/namespaces/default/daemonsets/release", answer(daemonset))
        .route("/api/v1/namespaces/default/pods", answer(json!({"metadata": {}, "items": [pod]})))
        .route("/api/v1/nodes", answer(json!({"metadata": {}, "items": [node]})));
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let config = json!({
        "current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
    });
    tokio::spawn(axum::serve(listener, routes).into_future());

    let mut kubeconfig = tempfile::NamedTempFile::new().unwrap();
    write!(kubeconfig, "{config}").unwrap();
    let mut hook = Command::new(env!("CARGO_BIN_EXE_pinwarden"));
    hook.env_clear().args(["uninstall-hook", "wait", "release", "--timeout=5s", "--kubeconfig"]).arg(kubeconfig.path());
    let output = tokio::task::spawn_blocking(move || hook.output()).await.unwrap().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    // A failure would fail `helm uninstall`.
    assert!(output.status.success(), "{log}");
    log
}

#[tokio::test]
async fn every_node_is_released_once_each_has_a_pod_that_succeeded() {
    let log = log_of_wait(1).await;
    assert!(log.contains("every node is released") && !log.contains("not released"), "{log}");
}

#[tokio::test]
async fn a_node_that_got_no_pod_is_not_called_released() {
    let log = log_of_wait(2).await;
    assert!(log.contains("has not made a pod for every node") && !log.contains("every node is released"), "{log}");
}
