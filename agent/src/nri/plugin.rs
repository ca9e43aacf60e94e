//! Handles the runtime's NRI calls on one connection. It only waits, up to a deadline, for the agent's next briefing.
//! It never calls the runtime, which deadlocks runtimes with NRI older than 0.12.1.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use agent_engine::cpuset::CpuSet;
use agent_engine::enforce::{Placements, RuntimeContainer};
use agent_engine::quantity::Quantity;
use agent_engine::text::Text;
use cli_common::input::InputError;
use prost::Message;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::messages::{Briefing, RecentContainer, Report};
use super::{api, translate};
use crate::sources::read_value;

/// The request timeout to assume if the runtime's `Configure` gives none.
const RUNTIME_TIMEOUT: Duration = Duration::from_secs(2);

/// What the runtime has said of itself on this connection.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Session {
    runtime: Text,
    timeout: Option<Duration>,
    pub is_synchronized: bool,
}

pub(super) struct Plugin {
    briefings: watch::Receiver<Arc<Briefing>>,
    report: watch::Sender<Report>,
    pub session: Session,
}

enum Failure {
    /// The runtime must fail the operation.
    Refused(Text),
    /// The request cannot be decoded. The operation goes ahead, since the container is not at fault.
    Unreadable(Text),
}

impl From<prost::DecodeError> for Failure {
    fn from(error: prost::DecodeError) -> Self {
        Self::Unreadable(Text::message(error))
    }
}

impl Plugin {
    /// Makes the NRI plugin, which answers the runtime from the agent's `briefings`. `session` is given when an
    /// upgraded relay takes over a connection that is already registered.
    pub(super) fn new(
        briefings: watch::Receiver<Arc<Briefing>>,
        report: watch::Sender<Report>,
        session: Option<Session>,
    ) -> Self {
        report.send_modify(|report| report.runtime = session.as_ref().map(|session| session.runtime.clone()));
        Self { briefings, report, session: session.unwrap_or_default() }
    }

    /// Dispatches one request from the runtime and builds the response.
    pub(super) async fn answer(&mut self, request: &api::Request) -> api::Response {
        // Use 75% of the runtime's timeout, leaving a busy node time to deliver the reply.
        let deadline = Instant::now() + self.session.timeout.unwrap_or(RUNTIME_TIMEOUT) * 3 / 4;
        let payload = request.payload.as_slice();
        let result = match request.method.as_str() {
            "Configure" => self.configure(payload),
            "Synchronize" => self.synchronize(payload),
            "CreateContainer" => self.create(payload, deadline).await,
            "UpdateContainer" => self.update(payload, deadline).await,
            "StartContainer" => self.start(api::ContainerCall::decode(payload), deadline).await,
            // Before NRI 0.12 a start comes as this, and it is the only such event that the plugin asks for.
            "StateChange" => self.start(api::StateChange::decode(payload).map(Into::into), deadline).await,
            _ => Ok(Vec::new()),
        };
        match result {
            Ok(payload) => api::Response { status: None, payload },
            Err(Failure::Refused(why)) => {
                let status = api::CallStatus { code: api::RESOURCE_EXHAUSTED, message: format!("pinwarden: {why}") };
                api::Response { status: Some(status), payload: Vec::new() }
            }
            Err(Failure::Unreadable(why)) => {
                self.warn(format!("cannot read the runtime's {}: {why}", Text::excerpt(&request.method)));
                api::Response::default()
            }
        }
    }

    /// Has the agent log a warning.
    pub(super) fn warn(&self, message: String) {
        self.report.send_modify(|report| report.warning = (report.warning.0 + 1, message.into()));
    }

    /// Handles `Configure`: records the runtime's timeout and subscribes to container events.
    fn configure(&mut self, payload: &[u8]) -> Result<Vec<u8>, Failure> {
        let api::Configure { runtime, version, timeout_millis } = Message::decode(payload)?;
        self.session.runtime = Text::excerpt(&format!("{runtime} {version}"));
        let given = u32::try_from(timeout_millis).ok().filter(|&millis| millis > 0);
        self.session.timeout = given.map(|millis| Duration::from_millis(millis.into()));
        let events = [api::CREATE_EVENT, api::START_EVENT, api::UPDATE_EVENT];
        Ok(api::Subscription { events: events.into_iter().map(|event| 1 << (event - 1)).sum() }.encode_to_vec())
    }

    /// Handles `Synchronize`, which may come in parts. It updates nothing: the agent writes running containers' cgroups.
    fn synchronize(&mut self, payload: &[u8]) -> Result<Vec<u8>, Failure> {
        let api::Synchronize { more } = Message::decode(payload)?;
        if !more {
            self.session.is_synchronized = true;
            self.report.send_modify(|report| report.runtime = Some(self.session.runtime.clone()));
        }
        Ok(api::Synchronized { more }.encode_to_vec())
    }

    /// Handles `CreateContainer`: waits for the placement and the file of CPUs, and then sets the container's CPUs.
    async fn create(&self, payload: &[u8], deadline: Instant) -> Result<Vec<u8>, Failure> {
        let (container, described) = described(api::ContainerCall::decode(payload)?)?;
        self.note_request(&container, container.resources.cpu_request);
        let key = container.subject.key();
        let is_ready = |briefing: &Briefing, placements: &Placements| {
            let has_file = briefing.files.get(&key).is_some_and(|(listed, _)| listed == placements.due(&key));
            container.is_decided(placements) && (has_file || !placements.containers.contains_key(&key))
        };
        let briefing = self.wait_for(deadline, is_ready).await;
        let Some(placements) = &briefing.placements else { return Ok(Vec::new()) };
        let adjustment = container.create(placements, briefing.on_no_room).map_err(|why| {
            self.warn(format!("refused to create {}: {why}", container.subject));
            Failure::Refused(format!("no exclusive CPUs: {}", why.raw()).into())
        })?;
        self.note(container, false);
        let dir = briefing.files.get(&key).map(|(_, dir)| briefing.files_dir.join(dir));
        let mount = dir.and_then(|dir| translate::mount(&dir, &described));
        let adjustment = adjustment.map(|adjustment| translate::adjust(&adjustment, mount));
        Ok(api::Created { adjustment }.encode_to_vec())
    }

    /// Handles `UpdateContainer`: waits for the resize to be decided, and replies with this container's update.
    async fn update(&self, payload: &[u8], deadline: Instant) -> Result<Vec<u8>, Failure> {
        let call = api::ContainerCall::decode(payload)?;
        let (asked, (container, described)) = (translate::resources(call.asked.as_ref()), described(call)?);
        self.note_request(&container, asked.cpu_request);
        let briefing = self.wait_for(deadline, |_, placements| container.is_resized(placements, &asked)).await;
        let Some(placements) = &briefing.placements else { return Ok(Vec::new()) };
        let mut placements = Arc::clone(placements);
        if briefing.agent_is_away {
            // The agent may have died between storing a growth and moving the neighbours.
            let mut has = container.resources.cpus.clone();
            match cpuset_of_process(described.pid) {
                Ok(cpus) => has |= &cpus,
                Err(error) => {
                    self.warn(format!("{} gets the cpuset that the runtime has on record: {error}", container.subject));
                }
            }
            Arc::make_mut(&mut placements).out_of_place.insert(container.id.clone(), has);
        }
        let adjustment = container.update(&asked, &placements).map_err(Failure::Refused)?;
        let updates = adjustment.iter().map(|adjustment| translate::update(&container.id, adjustment)).collect();
        Ok(api::Updated { updates }.encode_to_vec())
    }

    /// Handles a container's start: delays the reply until the container is placed, the agent goes or `deadline`
    /// passes, and tells the agent if it starts unplaced. Its cgroup exists by now, so a direct write of its cpuset is
    /// still in time.
    async fn start(
        &self,
        call: Result<api::ContainerCall, prost::DecodeError>,
        deadline: Instant,
    ) -> Result<Vec<u8>, Failure> {
        let container = described(call?)?.0;
        let briefing = self.wait_for(deadline, |_, placements| container.may_start(placements)).await;
        if briefing.placements.as_ref().is_some_and(|placements| container.would_start_unplaced(placements)) {
            self.note(container, true);
        }
        Ok(Vec::new())
    }

    /// Tells the agent of a container, whose name the runtime knows before anyone else.
    fn note(&self, RuntimeContainer { id, subject, .. }: RuntimeContainer, started_unplaced: bool) {
        self.report.send_modify(|report| report.note(RecentContainer { id, subject, started_unplaced }));
    }

    /// Tells the agent what kubelet asks for a Guaranteed pod's container. Call it before waiting: a growth waits for it.
    fn note_request(&self, container: &RuntimeContainer, cpus: Option<Quantity>) {
        if container.slice.is_none() {
            self.report.send_modify(|report| report.note_request(container.subject.key(), cpus));
        }
    }

    /// Waits until the agent's placements satisfy `is_enough`, the agent goes or the deadline passes. Returns the
    /// latest.
    async fn wait_for(&self, deadline: Instant, is_enough: impl Fn(&Briefing, &Placements) -> bool) -> Arc<Briefing> {
        let mut briefings = self.briefings.clone();
        let is_final = |latest: &Arc<Briefing>| {
            latest.agent_is_away || latest.placements.as_ref().is_none_or(|placements| is_enough(latest, placements))
        };
        // On timeout, the latest briefing is used as it is.
        let _ = timeout_at(deadline, briefings.wait_for(is_final)).await;
        Arc::clone(&self.briefings.borrow())
    }
}

/// The request's container, in the engine's form and in NRI's. Fails if the pod or the container is missing.
fn described(call: api::ContainerCall) -> Result<(RuntimeContainer, api::Container), Failure> {
    let (pod, container) =
        call.pod.zip(call.container).ok_or_else(|| Failure::Unreadable("it names no container".into()))?;
    Ok((translate::container(&pod, &container), container))
}

/// The effective cpuset of a process's cgroup.
fn cpuset_of_process(pid: u32) -> Result<CpuSet, InputError> {
    let cgroup: String = read_value(Path::new(&format!("/proc/{pid}/cpuset")))?;
    read_value(Path::new(&format!("/sys/fs/cgroup{}/cpuset.cpus.effective", cgroup.trim_end())))
}
