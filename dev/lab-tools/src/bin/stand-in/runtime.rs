//! Enough of an NRI plugin to set cpusets as containers are created and stopped.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use agent_engine::cpuset::CpuSet;
use anyhow::{Result, ensure};
use pinwarden::nri::api;
use pinwarden::nri::wire::{Channel, Direction, Packet, PacketReader};
use prost::Message;

pub struct Creation {
    pub pod: api::Sandbox,
    pub container: api::Container,
    pub environment: Vec<String>,
}

pub trait Policy {
    /// Allocates for a new container. Returns its cpuset, or `None` for the shared pool.
    fn create(&mut self, creation: &Creation) -> Result<Option<CpuSet>>;
    /// Handles a container's stop. Returns whether the shared containers get its CPUs back at once.
    fn stop(&mut self, id: &str) -> Result<bool>;
    /// The CPUs of the shared pool.
    fn pool(&self) -> CpuSet;
}

#[derive(Message)]
struct CallWithEnvironment {
    #[prost(message, required, tag = "2")]
    container: Environment,
}

#[derive(Message)]
struct Environment {
    #[prost(string, repeated, tag = "8")]
    entries: Vec<String>,
}

/// Registers with the runtime as an NRI plugin, and applies `policy` until the connection closes.
pub fn serve(mut policy: impl Policy) -> Result<()> {
    let mut runtime = UnixStream::connect("/var/run/nri/nri.sock")?;
    let payload = api::Registration { name: "stand-in".into(), index: "10".into() }.encode_to_vec();
    let body = api::Request { service: api::RUNTIME_SERVICE.into(), method: "RegisterPlugin".into(), payload };
    let (channel, direction) = (Channel::Runtime, Direction::Request);
    runtime.write_all(&Packet { channel, stream: 1, direction, body: body.encode_to_vec() }.frames())?;

    let (mut reader, mut buffer, mut on_pool) = (PacketReader::default(), vec![0; 1 << 16], BTreeSet::new());
    loop {
        match reader.take()? {
            Some(packet) if packet.direction == Direction::Request => {
                let payload = answer(&api::Request::decode(&packet.body[..])?, &mut policy, &mut on_pool)?;
                let body = api::Response { status: None, payload }.encode_to_vec();
                runtime.write_all(&Packet { direction: Direction::Response, body, ..packet }.frames())?;
            }
            Some(_) => {}
            None => {
                let length = runtime.read(&mut buffer)?;
                ensure!(length > 0, "the runtime closed the connection");
                reader.feed(&buffer[..length]);
            }
        }
    }
}

const STOP_EVENT: i32 = 10;

/// The answer to `CreateContainer`, with the updates of other containers that the agent never sends.
#[derive(prost::Message)]
struct Created {
    #[prost(message, optional, tag = "1")]
    adjustment: Option<api::Adjust>,
    #[prost(message, repeated, tag = "2")]
    updates: Vec<api::Update>,
}

/// Handles one NRI request and returns the encoded response. `on_pool` tracks the IDs of the shared containers.
fn answer(request: &api::Request, policy: &mut impl Policy, on_pool: &mut BTreeSet<String>) -> Result<Vec<u8>> {
    let payload = &request.payload[..];
    Ok(match request.method.as_str() {
        "Configure" => {
            api::Subscription { events: 1 << (api::CREATE_EVENT - 1) | 1 << (STOP_EVENT - 1) }.encode_to_vec()
        }
        "Synchronize" => {
            println!("connected to the runtime");
            Vec::new()
        }
        "CreateContainer" => {
            let api::ContainerCall { pod, container, .. } = Message::decode(payload)?;
            let environment = CallWithEnvironment::decode(payload)?.container.entries;
            let creation =
                Creation { pod: pod.unwrap_or_default(), container: container.unwrap_or_default(), environment };
            let own = policy.create(&creation)?;
            let updates = if own.is_some() { updates(on_pool, &policy.pool()) } else { Vec::new() };
            on_pool.extend(own.is_none().then_some(creation.container.id));
            let linux = Some(api::LinuxAdjust { resources: Some(resources(&own.unwrap_or_else(|| policy.pool()))) });
            Created { adjustment: Some(api::Adjust { mounts: Vec::new(), linux }), updates }.encode_to_vec()
        }
        "StopContainer" => {
            let id = api::ContainerCall::decode(payload)?.container.unwrap_or_default().id;
            on_pool.remove(&id);
            let updates = if policy.stop(&id)? { updates(on_pool, &policy.pool()) } else { Vec::new() };
            api::Updated { updates }.encode_to_vec()
        }
        _ => Vec::new(),
    })
}

/// The NRI updates that set each container's cpuset to `pool`.
fn updates(containers: &BTreeSet<String>, pool: &CpuSet) -> Vec<api::Update> {
    let linux = Some(api::LinuxUpdate { resources: Some(resources(pool)) });
    containers
        .iter()
        .map(|id| api::Update { container: id.clone(), linux: linux.clone(), ignore_failure: true })
        .collect()
}

/// NRI resources that set only the cpuset.
fn resources(cpus: &CpuSet) -> api::Resources {
    api::Resources { memory: None, cpu: Some(api::Cpu { cpus: cpus.to_string(), ..api::Cpu::default() }) }
}
