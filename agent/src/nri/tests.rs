//! Tests the link and the relay against a fake container runtime.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;

use agent_engine::enforce::{ContainerPlacement, CpuPlacement, OnNoRoom, Placements, Store};
use agent_engine::ids::ContainerKey;
use agent_engine::judge::Exemptions;
use agent_engine::view::{NodeView, Source, SourceState};
use prost::Message;
use serde_json::json;
use tokio::sync::watch;

use super::wire::{Channel, Direction, Packet, PacketReader};
use super::*;
use crate::sources::test_tree::Tree;

/// The agent's ends of the link's channels.
struct Agent {
    placements: watch::Sender<Option<Arc<Placements>>>,
    view: watch::Sender<Arc<NodeView>>,
    _files: watch::Sender<cpu_files::Written>,
    state: watch::Receiver<PluginState>,
}

struct Runtime {
    stream: UnixStream,
    reader: PacketReader,
    listener: UnixListener,
    node: Tree,
}

/// A node whose sources are up, with one pod, which may be in its grace period.
fn view(is_stopping: bool) -> Arc<NodeView> {
    let identity = json!({"named": {"namespace": "ns", "pod": "old", "container": "app", "pod_uid": "old"}});
    let pod = json!({"metadata": {"deletionTimestamp": is_stopping.then_some("2026-01-01T00:00:00Z")}});
    let view = json!({"containers": {"old": {"pod": "old", "identity": identity}}, "pods": {"old": pod}});
    let sources = [Source::Pods, Source::Cgroups].map(|source| (source, SourceState::Up)).into();
    Arc::new(NodeView { sources, ..serde_json::from_value(view).unwrap() })
}

impl Agent {
    fn start(node: &Tree, on_no_room: OnNoRoom, is_stopping: bool) -> Self {
        let ((placements, latest), (view, seen)) = (watch::channel(None), watch::channel(view(is_stopping)));
        let (files, written) = watch::channel([(key("du"), ("2-3".parse().unwrap(), "du/app".into()))].into());
        let path = |name| node.root().join(name);
        let (state_dir, exemptions) = (path("state"), Exemptions::default());
        let installation =
            Installation { state_dir, host_state_dir: "/state".into(), proc_root: path("proc"), exemptions };
        let (nri_socket, systemd_socket, state_dir, sys_root) =
            (path("nri.sock"), path("systemd"), path("state"), path("sys"));
        let launcher = Launcher { nri_socket, systemd_socket, state_dir, sys_root, client: None, view: seen };
        let state =
            start(LinkInputs { placements: latest, files: written, on_no_room, installation, launcher }).unwrap();
        placements.send_replace(Some(self::placements("0-7", None)));
        Self { placements, view, _files: files, state }
    }

    fn wait_for(&mut self, is_reached: impl FnMut(&PluginState) -> bool) {
        let tasks = tokio::runtime::Builder::new_current_thread().build().unwrap();
        tasks.block_on(self.state.wait_for(is_reached)).unwrap();
    }
}

fn node() -> (Tree, UnixListener) {
    let node = Tree::with(&[("sys/devices/system/cpu/possible", "0-7")]);
    let listener = UnixListener::bind(node.root().join("nri.sock")).unwrap();
    (node, listener)
}

/// The CPUs in the answer to a `CreateContainer`.
fn given(answer: &api::Response) -> Option<String> {
    let adjustment = api::Created::decode(&answer.payload[..]).unwrap().adjustment;
    adjustment.map(|adjustment| cpu(adjustment.linux.unwrap().resources).cpus)
}

fn key(pod: &str) -> ContainerKey {
    ContainerKey { pod: pod.into(), container: "app".into() }
}

/// Placements with this shared pool and, if `owner` is given, those CPUs exclusive to pod `du`.
fn placements(shared: &str, owner: Option<&str>) -> Arc<Placements> {
    let placed = |cpus: &str| ContainerPlacement {
        place: CpuPlacement::Exclusive(cpus.parse().unwrap()),
        ..ContainerPlacement::default()
    };
    let containers = owner.map(|cpus| (key("du"), placed(cpus))).into_iter().collect();
    Arc::new(Placements { shared: shared.parse().unwrap(), containers, ..Placements::default() })
}

/// A request for a 2-CPU container, with this cgroup parent and this `kubernetes.io/config.source`.
fn call(pod: &str, parent: &str, source: &str) -> api::ContainerCall {
    let cpu = api::Cpu { shares: Some(api::Number { value: 2048 }), ..api::Cpu::default() };
    let linux = Some(api::LinuxContainer { resources: Some(api::Resources { memory: None, cpu: Some(cpu) }) });
    let sandbox = api::Sandbox {
        uid: pod.into(),
        annotations: [("kubernetes.io/config.source".into(), source.into())].into(),
        linux: Some(api::LinuxSandbox { cgroup_parent: parent.into() }),
        ..api::Sandbox::default()
    };
    let container = api::Container { id: pod.into(), name: "app".into(), linux, ..api::Container::default() };
    api::ContainerCall { pod: Some(sandbox), container: Some(container), asked: None }
}

fn cpu(resources: Option<api::Resources>) -> api::Cpu {
    resources.unwrap().cpu.unwrap()
}

impl Runtime {
    /// Starts the plugin and takes it through registration, `Configure` and `Synchronize`.
    fn start(on_no_room: OnNoRoom, timeout_millis: i64) -> (Self, Agent) {
        let (node, listener) = node();
        let mut agent = Agent::start(&node, on_no_room, false);
        let (stream, reader) = (listener.accept().unwrap().0, PacketReader::default());
        let mut runtime = Self { stream, reader, listener, node };
        assert_eq!(runtime.receive().channel, Channel::Runtime);
        runtime.ask("Configure", &api::Configure { timeout_millis, ..api::Configure::default() });
        runtime.ask("Synchronize", &api::Synchronize::default());
        agent.wait_for(|state| state.source == SourceState::Up);
        // The relay has the first briefing once a new container gets the shared pool.
        while given(&runtime.ask("CreateContainer", &call("web", "/kubepods/burstable/pod1", "api"))).is_none() {}
        (runtime, agent)
    }

    fn receive(&mut self) -> Packet {
        loop {
            if let Some(packet) = self.reader.take().unwrap() {
                return packet;
            }
            let mut buffer = [0; 4096];
            let length = self.stream.read(&mut buffer).unwrap();
            assert!(length > 0);
            self.reader.feed(&buffer[..length]);
        }
    }

    fn send(&mut self, method: &str, payload: &impl Message) {
        let body = api::Request { method: method.into(), payload: payload.encode_to_vec(), service: String::new() }
            .encode_to_vec();
        let packet = Packet { channel: Channel::Plugin, stream: 3, direction: Direction::Request, body };
        self.stream.write_all(&packet.frames()).unwrap();
    }

    /// Sends a request to the plugin and waits for the response.
    fn ask(&mut self, method: &str, payload: &impl Message) -> api::Response {
        self.send(method, payload);
        Message::decode(&self.receive().body[..]).unwrap()
    }
}

#[test]
fn an_owner_is_answered_once_it_is_stored_and_no_other_container_is_updated() {
    let (mut runtime, mut agent) = Runtime::start(OnNoRoom::Unpinned, 600_000);
    runtime.send("CreateContainer", &call("du", "/kubepods/pod2", "api"));
    agent.placements.send_replace(Some(placements("0-1,4-7", Some("2-3"))));
    let answer = api::Response::decode(&runtime.receive().body[..]).unwrap();
    let created = api::Created::decode(&answer.payload[..]).unwrap();
    assert_eq!(created.encode_to_vec(), answer.payload, "it has more than an adjustment");

    let adjustment = created.adjustment.unwrap();
    let own = cpu(adjustment.linux.unwrap().resources);
    assert_eq!((own.cpus.as_str(), own.quota.unwrap().value), ("2-3", -1));
    assert_eq!(adjustment.mounts[0].source, "/state/cpus/du/app");
    agent.wait_for(|state| state.name_of(&"du".into()).is_some());
}

#[test]
fn what_is_never_stored_has_no_room_and_a_static_pod_still_starts() {
    for (on_no_room, source, starts) in
        [(OnNoRoom::Unpinned, "api", true), (OnNoRoom::Reject, "api", false), (OnNoRoom::Reject, "file", true)]
    {
        let (mut runtime, _agent) = Runtime::start(on_no_room, 40);
        let answer = runtime.ask("CreateContainer", &call("du", "/kubepods/pod2", source));
        assert_eq!(given(&answer).as_deref(), starts.then_some("0-7"));
        assert_eq!(answer.status.is_some_and(|status| status.message.contains("stored in the time")), !starts);
    }
}

#[test]
fn no_other_call_fails_a_container_and_a_new_runtime_is_found() {
    let (mut runtime, mut agent) = Runtime::start(OnNoRoom::Reject, 40);
    assert_eq!(runtime.ask("CreateContainer", &api::Number { value: 7 }), api::Response::default());
    for method in ["StartContainer", "PostStartContainer"] {
        assert_eq!(runtime.ask(method, &call("du", "/kubepods/pod2", "api")), api::Response::default());
    }
    agent.wait_for(|state| state.unplaced_starts().eq(["du".into()]));

    runtime.stream.shutdown(std::net::Shutdown::Both).unwrap();
    agent.wait_for(|state| state.source != SourceState::Up);
    runtime.stream = runtime.listener.accept().unwrap().0;
    assert_eq!(runtime.receive().channel, Channel::Runtime);
}

#[test]
fn while_the_agent_is_away_the_store_answers_at_once_and_the_next_agent_does_not_register() {
    let (mut runtime, agent) = Runtime::start(OnNoRoom::Reject, 600_000);
    let store =
        json!({"shared": "0-1,4-7", "exclusive": {"du/app": {"cpus": "2-3", "baseline": "2-3"}}, "fractional": []});
    runtime.node.write("state/assignments.json", &serde_json::from_value::<Store>(store).unwrap().encode());
    drop(agent);
    for (pod, cpus) in [("new", "0-1,4-7"), ("du", "2-3")] {
        assert_eq!(given(&runtime.ask("CreateContainer", &call(pod, "/kubepods/pod2", "api"))).unwrap(), cpus);
    }

    Agent::start(&runtime.node, OnNoRoom::Reject, false).wait_for(|state| state.source == SourceState::Up);
    runtime.listener.set_nonblocking(true).unwrap();
    assert!(runtime.listener.accept().is_err());
    uninstall(&runtime.node.root().join("state"), &runtime.node.root().join("proc")).unwrap();
    assert_eq!(runtime.stream.read(&mut [0]).unwrap(), 0);
    assert!(!runtime.node.root().join("state/nri").exists());
}

#[test]
fn the_plugin_does_not_register_beside_a_pod_in_its_grace_period() {
    let (node, listener) = node();
    let mut agent = Agent::start(&node, OnNoRoom::Unpinned, true);
    agent
        .wait_for(|state| matches!(&state.source, SourceState::Down(why) if why.raw().contains("pod old has stopped")));
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
    listener.set_nonblocking(false).unwrap();
    agent.view.send_replace(view(false));
    listener.accept().unwrap();
}
