//! The NRI plugin of `manage`, on a dedicated thread that touches neither the disk nor the API server.
pub mod api;
mod plugin;
#[cfg(test)]
mod tests;
mod translate;
pub mod wire;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use agent_engine::text::Text;
use agent_engine::view::SourceState;
use anyhow::{Context, ensure};
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::watch;

use self::plugin::Plugin;
pub(crate) use self::plugin::{PluginInputs, PluginState};
use self::wire::{Channel, Direction, Packet, PacketReader};

/// A high index runs this plugin late, so that it sees the CPUs that another plugin chose, and leaves them alone.
const PLUGIN_INDEX: &str = "90";
/// Short, because containers created while disconnected are placed only after they have started.
const RECONNECT: Duration = Duration::from_millis(250);
pub(crate) const WITHOUT_NRI: &str = "containers start on every CPU and are moved afterwards, with no file of CPUs, no \
    memory nodes and no --on-no-room; NRI is on by default from containerd 2.0 and CRI-O 1.30";

/// Starts the plugin's thread, which exits when the returned receiver is dropped.
pub(crate) fn start(socket: PathBuf, inputs: PluginInputs) -> io::Result<watch::Receiver<PluginState>> {
    let source = SourceState::Down("not connected to the runtime yet".into());
    let (state, latest) = watch::channel(PluginState { source, names: BTreeMap::new() });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let serve = async move {
        tokio::select! {
            () = state.closed() => {}
            () = keep_connected(&socket, inputs, &state) => {}
        }
    };
    thread::Builder::new().name("nri".into()).spawn(move || runtime.block_on(serve))?;
    Ok(latest)
}

/// Connects to the runtime once there are placements, and reconnects after each failure.
async fn keep_connected(socket: &Path, mut inputs: PluginInputs, state: &watch::Sender<PluginState>) {
    while inputs.placements.wait_for(Option::is_some).await.is_ok() {
        let Err(error) = run_session(socket, Plugin::new(inputs.clone(), state)).await;
        let why = format!("{}: {error:#}; {WITHOUT_NRI}", socket.display());
        state.send_modify(|state| state.source = SourceState::Down(why.into()));
        tokio::time::sleep(RECONNECT).await;
    }
}

/// Connects, registers the plugin, and serves the runtime's requests until an error.
async fn run_session(socket: &Path, mut plugin: Plugin<'_>) -> anyhow::Result<Infallible> {
    let mut runtime = UnixStream::connect(socket).await?;
    let payload = api::Registration { name: "pinwarden".into(), index: PLUGIN_INDEX.into() }.encode_to_vec();
    let body =
        api::Request { service: api::RUNTIME_SERVICE.into(), method: "RegisterPlugin".into(), payload }.encode_to_vec();
    runtime
        .write_all(&Packet { channel: Channel::Runtime, stream: 1, direction: Direction::Request, body }.frames())
        .await?;

    let (mut reader, mut buffer) = (PacketReader::default(), vec![0; 1 << 16]);
    loop {
        let Some(packet) = reader.take()? else {
            let length = runtime.read(&mut buffer).await?;
            ensure!(length > 0, "the runtime closed the connection");
            reader.feed(&buffer[..length]);
            continue;
        };
        if packet.direction == Direction::Response {
            let status = api::Response::decode(&packet.body[..])?.status.unwrap_or_default();
            ensure!(status.code == 0, "the runtime refused the plugin: {}", Text::message(status.message));
            continue;
        }
        let request = api::Request::decode(&packet.body[..]).context("cannot read a request")?;
        let body = plugin.answer(&request).await.encode_to_vec();
        runtime.write_all(&Packet { direction: Direction::Response, body, ..packet }.frames()).await?;
    }
}
