//! A mock of kubelet's pod-resources API on a Unix socket, with two fixed responses.

use std::os::unix::net::UnixListener;
use std::path::Path;
use std::thread;

use agent_engine::cpuset::CpuSet;
use anyhow::Result;
use http::{HeaderMap, HeaderValue, Response};
use prost::Message;
use prost::bytes::Bytes;

use super::pod::Pod;

#[derive(Message)]
struct List {
    #[prost(message, repeated, tag = "1")]
    pods: Vec<ListedPod>,
}

#[derive(Message)]
struct ListedPod {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    namespace: String,
    #[prost(message, repeated, tag = "3")]
    containers: Vec<ListedContainer>,
}

#[derive(Message)]
struct ListedContainer {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(uint32, repeated, tag = "3")]
    cpus: Vec<u32>,
}

#[derive(Message)]
struct Allocatable {
    #[prost(uint32, repeated, tag = "2")]
    cpus: Vec<u32>,
}

struct Answers {
    list: Bytes,
    allocatable: Bytes,
}

/// Serves the pod-resources API on `socket` from a new thread, until this process exits.
pub fn serve(socket: &Path, pods: &[Pod], allocatable: &CpuSet) -> Result<()> {
    let listed = |pod: &Pod| ListedPod {
        name: pod.name(),
        namespace: super::pod::NAMESPACE.into(),
        containers: vec![ListedContainer { name: super::pod::APP.into(), cpus: numbers(&pod.promise) }],
    };
    let answers = Answers {
        list: framed(&List { pods: pods.iter().map(listed).collect() })?,
        allocatable: framed(&Allocatable { cpus: numbers(allocatable) })?,
    };
    let listener = UnixListener::bind(socket)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            // An agent that is killed disconnects in mid-call, which is no error.
            let _ = runtime.block_on(async {
                stream.set_nonblocking(true)?;
                answer(tokio::net::UnixStream::from_std(stream)?, &answers).await
            });
        }
    });
    Ok(())
}

/// Serves every gRPC call on one connection.
async fn answer(stream: tokio::net::UnixStream, answers: &Answers) -> Result<()> {
    let mut connection = h2::server::handshake(stream).await?;
    // Dropping a request before its body has come would reset the stream.
    let mut requests = Vec::new();
    while let Some((request, mut respond)) = connection.accept().await.transpose()? {
        let message = if request.uri().path().ends_with("/List") { &answers.list } else { &answers.allocatable };
        let head = Response::builder().header("content-type", "application/grpc").body(())?;
        let mut body = respond.send_response(head, false)?;
        body.send_data(message.clone(), false)?;
        body.send_trailers(HeaderMap::from_iter([("grpc-status".parse()?, HeaderValue::from(0))]))?;
        requests.push(request);
    }
    Ok(())
}

/// Encodes a gRPC frame: the compression flag, the length and the message.
fn framed(message: &impl Message) -> Result<Bytes> {
    let message = message.encode_to_vec();
    Ok([&[0][..], &u32::try_from(message.len())?.to_be_bytes(), &message].concat().into())
}

/// A CPU set as the list of IDs that the pod-resources API gives.
fn numbers(cpus: &CpuSet) -> Vec<u32> {
    cpus.iter().map(agent_engine::cpuset::Cpu::number).collect()
}
