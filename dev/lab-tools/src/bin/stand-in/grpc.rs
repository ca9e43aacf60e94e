//! Enough gRPC to serve kubelet, one connection at a time.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use anyhow::{Context, Result};
use http::{HeaderMap, HeaderValue, Response};

/// The size of a gRPC message's prefix: the compression flag and the length.
const PREFIX: usize = 5;

/// Binds a Unix socket, creating its directory.
pub fn listen(socket: &str) -> Result<UnixListener> {
    fs::create_dir_all(Path::new(socket).parent().context("no directory")?)?;
    Ok(UnixListener::bind(socket)?)
}

/// Serves unary gRPC calls forever. `answer` maps a method's path and a request to the response.
pub fn serve(listener: &UnixListener, answer: impl Fn(&str, &[u8]) -> Result<Vec<u8>> + Clone + Send + 'static) {
    for stream in listener.incoming().flatten() {
        let run_session = async {
            stream.set_nonblocking(true)?;
            let mut connection = h2::server::handshake(tokio::net::UnixStream::from_std(stream)?).await?;
            while let Some((mut request, mut respond)) = connection.accept().await.transpose()? {
                let answer = answer.clone();
                tokio::spawn(async move {
                    let mut message = Vec::new();
                    while let Some(part) = request.body_mut().data().await {
                        message.extend(part?);
                    }
                    let reply = answer(request.uri().path(), message.get(PREFIX..).unwrap_or_default())?;
                    let head = Response::builder().header("content-type", "application/grpc").body(())?;
                    let mut body = respond.send_response(head, false)?;
                    body.send_data(prefixed(&reply)?.into(), false)?;
                    anyhow::Ok(
                        body.send_trailers(HeaderMap::from_iter([("grpc-status".parse()?, HeaderValue::from(0))]))?,
                    )
                });
            }
            anyhow::Ok(())
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build();
        if let Err(error) = runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(run_session)) {
            eprintln!("a connection from kubelet ended: {error}");
        }
    }
}

/// Gives every call the same reply, without `h2`: it refuses kubelet's registration, whose `:authority` is a path.
pub fn repeat(listener: &UnixListener, reply: &[u8]) {
    for stream in listener.incoming().flatten() {
        let Err(error) = repeat_to(stream, reply);
        eprintln!("a registration ended: {error}");
    }
}

/// Speaks minimal HTTP/2 on one connection, answering each call with `reply`, until the connection fails.
fn repeat_to(mut kubelet: UnixStream, reply: &[u8]) -> Result<std::convert::Infallible> {
    const DATA: u8 = 0;
    const HEADERS: u8 = 1;
    const SETTINGS: u8 = 4;
    const PING: u8 = 6;
    /// The flag `END_STREAM`, or `ACK` on `SETTINGS` and `PING`.
    const LAST: u8 = 1;
    const END_OF_HEADERS: u8 = 4;
    let frame = |kind: u8, flags: u8, stream: &[u8], body: &[u8]| {
        [&body.len().to_be_bytes()[size_of::<usize>() - 3..], &[kind, flags], stream, body].concat()
    };
    kubelet.read_exact(&mut [0; 24])?;
    kubelet.write_all(&frame(SETTINGS, 0, &[0; 4], &[]))?;
    loop {
        let mut header = [0; 9];
        kubelet.read_exact(&mut header)?;
        let [high, middle, low, kind, flags, ref stream @ ..] = header;
        let mut body = vec![0; u32::from_be_bytes([0, high, middle, low]) as usize];
        kubelet.read_exact(&mut body)?;
        let frames = match (kind, flags & LAST) {
            (SETTINGS, 0) => vec![frame(SETTINGS, LAST, stream, &[])],
            (PING, 0) => vec![frame(PING, LAST, stream, &body)],
            (DATA, LAST) => vec![
                frame(HEADERS, END_OF_HEADERS, stream, b"\x88\x0f\x10\x10application/grpc"),
                frame(DATA, 0, stream, &prefixed(reply)?),
                frame(HEADERS, END_OF_HEADERS | LAST, stream, b"\x00\x0bgrpc-status\x010"),
            ],
            _ => Vec::new(),
        };
        kubelet.write_all(&frames.concat())?;
    }
}

/// Prepends gRPC's compression flag and length to `message`.
fn prefixed(message: &[u8]) -> Result<Vec<u8>> {
    Ok([&[0][..], &u32::try_from(message.len())?.to_be_bytes(), message].concat())
}
