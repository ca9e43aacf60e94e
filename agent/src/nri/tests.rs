//! Tests the plugin's thread against a fake container runtime.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;

use agent_engine::enforce::{ContainerPlacement, CpuPlacement, OnNoRoom, Placements};
use agent_engine::ids::ContainerKey;

use super::*;

struct Runtime {
    stream: UnixStream,
    reader: PacketReader,
    listener: UnixListener,
    placements: watch::Sender<Option<Arc<Placements>>>,
    _files: watch::Sender<BTreeMap<ContainerKey, (agent_engine::cpuset::CpuSet, PathBuf)>>,
    state: watch::Receiver<PluginState>,
    _dir: tempfile::TempDir,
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
    fn start(on_no_room: OnNoRoom, timeout_millis: i64) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("nri.sock");
        let listener = UnixListener::bind(&socket).unwrap();
        let (placements, latest) = watch::channel(Some(placements("0-7", None)));
        let (files, written) = watch::channel([(key("du"), ("2-3".parse().unwrap(), "du/app".into()))].into());
        let inputs = PluginInputs { placements: latest, files: written, files_dir: "/state".into(), on_no_room };
        let state = start(socket, inputs).unwrap();
        let (stream, reader) = (listener.accept().unwrap().0, PacketReader::default());
        let mut runtime = Self { stream, reader, listener, placements, _files: files, state, _dir: dir };
        assert_eq!(runtime.receive().channel, Channel::Runtime);
        runtime.ask("Configure", &api::Configure { timeout_millis, ..api::Configure::default() });
        runtime.ask("Synchronize", &api::Synchronize::default());
        runtime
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
fn an_owner_is_answered_once_it_is_stored_and_its_neighbour_moves_in_that_answer() {
    let mut runtime = Runtime::start(OnNoRoom::Unpinned, 600_000);
    runtime.ask("CreateContainer", &call("web", "/kubepods/burstable/pod1", "api"));
    runtime.send("CreateContainer", &call("du", "/kubepods/pod2", "api"));
    runtime.placements.send_replace(Some(placements("0-1,4-7", Some("2-3"))));
    let answer = api::Response::decode(&runtime.receive().body[..]).unwrap();
    let mut created = api::Created::decode(&answer.payload[..]).unwrap();

    let adjustment = created.adjustment.unwrap();
    let own = cpu(adjustment.linux.unwrap().resources);
    assert_eq!((own.cpus.as_str(), own.quota.unwrap().value), ("2-3", -1));
    assert_eq!(adjustment.mounts[0].source, "/state/du/app");
    let update = created.updates.remove(0);
    assert_eq!((update.container.as_str(), cpu(update.linux.unwrap().resources).cpus.as_str()), ("web", "0-1,4-7"));
    assert_eq!(runtime.state.borrow().names.len(), 2);
}

#[test]
fn what_is_never_stored_has_no_room_and_a_static_pod_still_starts() {
    for (on_no_room, source, starts) in
        [(OnNoRoom::Unpinned, "api", true), (OnNoRoom::Reject, "api", false), (OnNoRoom::Reject, "file", true)]
    {
        let answer = Runtime::start(on_no_room, 40).ask("CreateContainer", &call("du", "/kubepods/pod2", source));
        let created = api::Created::decode(&answer.payload[..]).unwrap();
        let cpus = created.adjustment.map(|adjustment| cpu(adjustment.linux.unwrap().resources).cpus);
        assert_eq!(cpus.as_deref(), starts.then_some("0-7"));
        assert_eq!(answer.status.is_some_and(|status| status.message.contains("stored in the time")), !starts);
    }
}

#[test]
fn a_call_that_cannot_be_read_fails_no_container_and_a_new_runtime_is_found() {
    let mut runtime = Runtime::start(OnNoRoom::Reject, 40);
    assert_eq!(runtime.ask("CreateContainer", &api::Number { value: 7 }), api::Response::default());
    assert_eq!(runtime.ask("StartContainer", &()).status.unwrap().code, api::UNIMPLEMENTED);
    assert_eq!(runtime.state.borrow().source, SourceState::Up);

    runtime.stream.shutdown(std::net::Shutdown::Both).unwrap();
    runtime.stream = runtime.listener.accept().unwrap().0;
    assert_eq!(runtime.receive().channel, Channel::Runtime);
    assert!(matches!(&runtime.state.borrow().source, SourceState::Down(why) if why.raw().contains("nri.sock")));
}
