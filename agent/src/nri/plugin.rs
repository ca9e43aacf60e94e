//! Handles the runtime's NRI calls on one connection. It only waits, up to a deadline, for what other threads publish.
//! It never calls the runtime, which deadlocks runtimes with NRI older than 0.12.1.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use agent_engine::cpuset::CpuSet;
use agent_engine::enforce::{OnNoRoom, Placements, RuntimeContainer, RuntimeRecords};
use agent_engine::ids::{ContainerId, ContainerKey};
use agent_engine::status::Subject;
use agent_engine::text::Text;
use agent_engine::view::SourceState;
use prost::Message;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::{api, translate};

/// The request timeout to assume if the runtime's `Configure` gives none.
const RUNTIME_TIMEOUT: Duration = Duration::from_secs(2);
/// The most containers accepted in a `Synchronize`: several times what any kubelet runs.
const CONTAINER_LIMIT: usize = 16_384;

/// The data from which the plugin builds its replies.
#[derive(Clone)]
pub(crate) struct PluginInputs {
    /// `None` while nothing may be written.
    pub placements: watch::Receiver<Option<Arc<Placements>>>,
    /// The CPUs in each container's `cpus.json`, and that file's directory under `files_dir`.
    pub files: watch::Receiver<BTreeMap<ContainerKey, (CpuSet, PathBuf)>>,
    /// The root of the `cpus.json` directories, as the runtime sees it.
    pub files_dir: PathBuf,
    pub on_no_room: OnNoRoom,
}

/// What the plugin reports to the rest of the agent.
pub(crate) struct PluginState {
    pub source: SourceState,
    /// The runtime knows a container's name before it has a cgroup.
    pub names: BTreeMap<ContainerId, Subject>,
}

pub(super) struct Plugin<'a> {
    inputs: PluginInputs,
    state: &'a watch::Sender<PluginState>,
    records: RuntimeRecords,
    /// The parts of a `Synchronize` so far.
    synchronizing: api::Synchronize,
    timeout: Duration,
}

enum Failure {
    /// The runtime must fail the operation.
    Refused(Text),
    /// The request cannot be decoded. The operation goes ahead, since the container is not at fault.
    Unreadable(Text),
    Unimplemented,
}

impl From<prost::DecodeError> for Failure {
    fn from(error: prost::DecodeError) -> Self {
        Self::Unreadable(Text::message(error))
    }
}

impl<'a> Plugin<'a> {
    pub(super) fn new(inputs: PluginInputs, state: &'a watch::Sender<PluginState>) -> Self {
        Self {
            inputs,
            state,
            records: RuntimeRecords::default(),
            synchronizing: api::Synchronize::default(),
            timeout: RUNTIME_TIMEOUT,
        }
    }

    /// Dispatches one request from the runtime and builds the response.
    pub(super) async fn answer(&mut self, request: &api::Request) -> api::Response {
        // Use 75% of the runtime's timeout, leaving a busy node time to deliver the reply.
        let (deadline, payload) = (Instant::now() + self.timeout * 3 / 4, request.payload.as_slice());
        let result = match request.method.as_str() {
            "Configure" => self.configure(payload),
            "Synchronize" => self.synchronize(payload),
            "CreateContainer" => self.create(payload, deadline).await,
            "UpdateContainer" => self.update(payload, deadline).await,
            "StopContainer" => self.stop(payload),
            "StateChange" => self.change_state(payload, deadline).await,
            // A newer runtime then sends the event as a `StateChange`.
            _ => Err(Failure::Unimplemented),
        };
        let refusal =
            |code, message| api::Response { status: Some(api::CallStatus { code, message }), payload: Vec::new() };
        match result {
            Ok(payload) => api::Response { status: None, payload },
            Err(Failure::Refused(why)) => refusal(api::RESOURCE_EXHAUSTED, format!("pinwarden: {why}")),
            Err(Failure::Unimplemented) => refusal(api::UNIMPLEMENTED, String::new()),
            Err(Failure::Unreadable(why)) => {
                tracing::warn!("cannot read the runtime's {}: {why}", Text::excerpt(&request.method));
                api::Response::default()
            }
        }
    }

    /// Handles `Configure`: records the runtime's timeout and subscribes to container events.
    fn configure(&mut self, payload: &[u8]) -> Result<Vec<u8>, Failure> {
        let api::Configure { runtime, version, timeout_millis } = Message::decode(payload)?;
        tracing::info!("placing containers through NRI, with {} {}", Text::excerpt(&runtime), Text::excerpt(&version));
        let given = u32::try_from(timeout_millis).ok().filter(|&millis| millis > 0);
        self.timeout = given.map_or(RUNTIME_TIMEOUT, |millis| Duration::from_millis(millis.into()));
        let events = [api::CREATE_EVENT, api::START_EVENT, api::UPDATE_EVENT, api::STOP_EVENT, api::REMOVE_EVENT];
        Ok(api::Subscription { events: events.into_iter().map(|event| 1 << (event - 1)).sum() }.encode_to_vec())
    }

    /// Handles `Synchronize`, which may come in parts: records the existing containers and corrects their resources.
    fn synchronize(&mut self, payload: &[u8]) -> Result<Vec<u8>, Failure> {
        let part = api::Synchronize::decode(payload)?;
        self.synchronizing.pods.extend(part.pods);
        self.synchronizing.containers.extend(part.containers);
        if self.synchronizing.pods.len().max(self.synchronizing.containers.len()) > CONTAINER_LIMIT {
            self.synchronizing = api::Synchronize::default();
            return Err(Failure::Refused(format!("there are more than {CONTAINER_LIMIT} containers").into()));
        }
        if part.more {
            return Ok(api::Synchronized { updates: Vec::new(), more: true }.encode_to_vec());
        }
        let api::Synchronize { pods, containers, .. } = std::mem::take(&mut self.synchronizing);
        let pods: BTreeMap<_, _> = pods.iter().map(|pod| (&pod.id, pod)).collect();
        let mut names = BTreeMap::new();
        for container in containers.iter().filter(|container| container.state != api::STOPPED_STATE) {
            let Some(pod) = pods.get(&container.sandbox) else { continue };
            let container = translate::container(pod, container);
            names.insert(container.id.clone(), container.subject.clone());
            self.records.add(container);
        }
        self.state.send_replace(PluginState { source: SourceState::Up, names });
        Ok(api::Synchronized { updates: self.corrections(), more: false }.encode_to_vec())
    }

    /// Handles `CreateContainer`: waits for the placement, then sets the container's CPUs and moves its neighbours.
    async fn create(&mut self, payload: &[u8], deadline: Instant) -> Result<Vec<u8>, Failure> {
        let call = api::ContainerCall::decode(payload)?;
        let (container, described) = described(call.pod, call.container)?;
        let (id, subject) = (container.id.clone(), container.subject.clone());
        let key = subject.key();
        let Some(decided) = self.wait_for_placements(deadline, |placements| container.is_decided(placements)).await
        else {
            self.records.add(container);
            return Ok(Vec::new());
        };
        let dir = if decided.containers.contains_key(&key) {
            self.wait_for_cpus_file(&key, decided.due(&key), deadline).await
        } else {
            None
        };
        // Reread the placements, since more CPUs may have been promised during the wait for the file.
        let placements = self.latest().unwrap_or(decided);
        let adjustment = self.records.create(container, &placements, self.inputs.on_no_room).map_err(|why| {
            tracing::warn!("refused to create {subject}: {why}");
            Failure::Refused(format!("no exclusive CPUs: {}", why.raw()).into())
        })?;
        self.state.send_modify(|state| drop(state.names.insert(id.clone(), subject)));
        let mount = dir.and_then(|dir| translate::mount(&self.inputs.files_dir.join(dir), &described));
        let adjustment = adjustment.map(|adjustment| translate::adjust(&adjustment, mount));
        let mut updates = self.records.corrections(&placements);
        // An update to the container that is being created would fail its creation.
        updates.retain(|update| update.container != id);
        Ok(api::Created { adjustment, updates: updates.iter().map(translate::update).collect() }.encode_to_vec())
    }

    /// Handles `UpdateContainer`: waits for the resize to be decided, then replies with the resulting updates.
    async fn update(&mut self, payload: &[u8], deadline: Instant) -> Result<Vec<u8>, Failure> {
        let call = api::ContainerCall::decode(payload)?;
        let (asked, container) = (translate::resources(call.asked.as_ref()), described(call.pod, call.container)?.0);
        let Some(placements) = self.wait_for_placements(deadline, |latest| container.is_resized(latest, &asked)).await
        else {
            return Ok(Vec::new());
        };
        let own = self.records.update(container, &asked, &placements).map_err(Failure::Refused)?;
        let updates = self.records.corrections(&placements).iter().chain(&own).map(translate::update).collect();
        Ok(api::Updated { updates }.encode_to_vec())
    }

    /// Handles `StopContainer`: forgets the container and corrects the others.
    fn stop(&mut self, payload: &[u8]) -> Result<Vec<u8>, Failure> {
        let call = api::ContainerCall::decode(payload)?;
        self.records.remove(&described(call.pod, call.container)?.0.id);
        Ok(api::Updated { updates: self.corrections() }.encode_to_vec())
    }

    /// Handles `StateChange`: delays a start until the container is placed, and forgets a removed container.
    async fn change_state(&mut self, payload: &[u8], deadline: Instant) -> Result<Vec<u8>, Failure> {
        let change = api::StateChange::decode(payload)?;
        let container = described(change.pod, change.container)?.0;
        if change.event == api::START_EVENT {
            // The cgroup exists and the program has not begun, so a direct cpuset write is still in time.
            self.wait_for_placements(deadline, |placements| self.records.may_start(&container, placements)).await;
        } else if change.event == api::REMOVE_EVENT {
            self.records.remove(&container.id);
            self.state.send_modify(|state| drop(state.names.remove(&container.id)));
        }
        Ok(Vec::new())
    }

    fn latest(&self) -> Option<Arc<Placements>> {
        self.inputs.placements.borrow().clone()
    }

    /// Updates for the containers whose resources in the runtime differ from the latest placements.
    fn corrections(&mut self) -> Vec<api::Update> {
        let corrections = self.latest().map(|placements| self.records.corrections(&placements));
        corrections.iter().flatten().map(translate::update).collect()
    }

    /// Waits until the placements satisfy `is_enough` or the deadline passes, and returns the latest.
    async fn wait_for_placements(
        &self,
        deadline: Instant,
        is_enough: impl Fn(&Placements) -> bool,
    ) -> Option<Arc<Placements>> {
        let mut placements = self.inputs.placements.clone();
        // On timeout, the latest placements are used as they are.
        let _ = timeout_at(deadline, placements.wait_for(|latest| latest.as_deref().is_none_or(&is_enough))).await;
        self.latest()
    }

    /// Waits until the container's `cpus.json` lists `cpus` or the deadline passes, and returns the file's directory.
    async fn wait_for_cpus_file(&self, key: &ContainerKey, cpus: &CpuSet, deadline: Instant) -> Option<PathBuf> {
        let mut files = self.inputs.files.clone();
        let _ = timeout_at(deadline, files.wait_for(|files| files.get(key).is_some_and(|(listed, _)| listed == cpus)))
            .await;
        files.borrow().get(key).map(|(_, dir)| dir.clone())
    }
}

/// The request's container, in the engine's form and in NRI's. Fails if the pod or the container is missing.
fn described(
    pod: Option<api::Sandbox>,
    container: Option<api::Container>,
) -> Result<(RuntimeContainer, api::Container), Failure> {
    let (pod, container) = pod.zip(container).ok_or_else(|| Failure::Unreadable("it names no container".into()))?;
    Ok((translate::container(&pod, &container), container))
}
