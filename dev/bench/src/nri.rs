//! Measures how long the runtime waits for `manage` to place a new owner. The node is simulated and this module
//! mocks its runtime, so the agent writes only plain files.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use agent_engine::view::{Source, SourceState};
use anyhow::{Context, Result, ensure};
use lab_tools::workload::wait_for;
use pinwarden::nri::api;
use pinwarden::nri::wire::{Channel, Direction, Packet, PacketReader};
use prost::Message;

use crate::agent::Agent;
use crate::node::SimulatedNode;
use crate::report::Report;

const PODS: u32 = 250;
const CPUS: u32 = 104;
const ROUNDS: u32 = 100;

struct Runtime {
    plugin: UnixStream,
    reader: PacketReader,
}

/// Times `CreateContainer` in the worst case: the agent learns of the pod only as its container is created, so the
/// time includes choosing CPUs and syncing the store.
pub fn answers(binary: &Path, report: &mut Report) -> Result<()> {
    let mut node = SimulatedNode::new(binary, PODS, CPUS)?;
    let listener = UnixListener::bind(node.hand_to_manage()?)?;
    let agent = Agent::start(&node.node)?;
    let mut runtime = Runtime { plugin: listener.accept()?.0, reader: PacketReader::default() };
    runtime.plugin.set_read_timeout(Some(Duration::from_secs(10)))?;
    runtime.receive()?;
    runtime.ask("Synchronize", &api::Synchronize::default())?;
    // Until the agent has reached it, the relay answers from the store alone.
    wait_for("the agent to reach the relay", || {
        Ok((agent.status()?.sources.get(&Source::Nri) == Some(&SourceState::Up)).then_some(()))
    })?;
    let cpus_given = |runtime: &mut Runtime, call: &api::ContainerCall| {
        let created = api::Created::decode(&runtime.ask("CreateContainer", call)?[..])?;
        anyhow::Ok(created.adjustment.and_then(|adjustment| Some(adjustment.linux?.resources?.cpu?.cpus)))
    };
    let (pod, container) = node.neighbour();
    let neighbour = api::ContainerCall { pod: Some(pod), container: Some(container), asked: None };
    let pool = wait_for("the shared pool", || cpus_given(&mut runtime, &neighbour))?;

    // The agent moves the running neighbours itself, and stores no new owner until it has.
    let has_pool = |runtime: &mut Runtime| {
        wait_for("the neighbours to have the whole pool", || {
            let is_offered = cpus_given(runtime, &neighbour)?.is_some_and(|cpus| cpus == pool);
            Ok((is_offered && node.neighbours_have(&pool)?).then_some(()))
        })
    };
    let (mut millis, mut sync_millis) = (Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        has_pool(&mut runtime)?;
        thread::sleep(Duration::from_millis(100));
        let (pod, container) = node.schedule_owner(PODS + round);
        let call = api::ContainerCall { pod: Some(pod), container: Some(container), asked: None };
        let start = Instant::now();
        let cpus = cpus_given(&mut runtime, &call)?.context("no adjustment")?;
        millis.push(start.elapsed().as_secs_f64() * 1e3);
        ensure!(cpus.parse::<u32>().is_ok(), "the new owner was given {cpus}");
        thread::sleep(Duration::from_millis(100));
        // Here, as before a creation, the filesystem has just taken the agent's writes to the neighbours' cpusets.
        sync_millis.push(store_sync_millis(&agent.state_dir())?);
        node.delete_owner(PODS + round);
    }
    report.add("nri_answer_ms", &millis);
    report.add_p99("nri_answer_p99_ms", &millis);
    report.add("nri_floor_ms", &sync_millis);
    report.add_p99("nri_floor_p99_ms", &sync_millis);
    Ok(())
}

/// Times the floor of an answer: durably replacing a copy of the store on the same filesystem, with no agent involved.
fn store_sync_millis(state_dir: &Path) -> Result<f64> {
    let store = fs::read(state_dir.join("assignments.json"))?;
    let (new, copy) = (state_dir.with_file_name("floor.new"), state_dir.with_file_name("floor"));
    let start = Instant::now();
    let mut file = File::create(&new)?;
    file.write_all(&store)?;
    file.sync_all()?;
    fs::rename(&new, &copy)?;
    File::open(copy.parent().context("the state directory has no parent")?)?.sync_all()?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

impl Runtime {
    /// Calls an NRI method of the agent, and returns the response's payload.
    fn ask(&mut self, method: &str, payload: &impl Message) -> Result<Vec<u8>> {
        let body = api::Request { service: String::new(), method: method.into(), payload: payload.encode_to_vec() }
            .encode_to_vec();
        self.plugin
            .write_all(&Packet { channel: Channel::Plugin, stream: 1, direction: Direction::Request, body }.frames())?;
        let answer = api::Response::decode(&self.receive()?.body[..])?;
        ensure!(answer.status.is_none(), "{method}: {:?}", answer.status);
        Ok(answer.payload)
    }

    /// Blocks until the agent sends a whole packet.
    fn receive(&mut self) -> Result<Packet> {
        let mut buffer = [0; 4096];
        loop {
            if let Some(packet) = self.reader.take()? {
                return Ok(packet);
            }
            let length = self.plugin.read(&mut buffer)?;
            ensure!(length > 0, "the agent closed the connection");
            self.reader.feed(&buffer[..length]);
        }
    }
}
