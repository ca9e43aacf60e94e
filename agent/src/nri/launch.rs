//! Starts the relay where the runtime has not, at a moment when its registration cannot freeze the runtime.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use agent_engine::enforce::{KillingEvent, stopping_pod};
use agent_engine::time::Timestamp;
use agent_engine::view::{NodeView, Source};
use anyhow::{Context, Result, bail, ensure};
use cli_common::network_error::describe;
use k8s_openapi::api::core::v1::Event;
use kube::api::{Api, ListParams};
use tokio::sync::watch;

use super::relay::{Host, Relay};
use crate::systemd::{Systemd, SystemdReply};

const UNIT: &str = "pinwarden-nri.service";
const LIST_TIMEOUT: Duration = Duration::from_secs(15);
const EVENTS_PER_PAGE: u32 = 500;

pub(crate) struct Launcher {
    pub nri_socket: PathBuf,
    pub systemd_socket: PathBuf,
    pub state_dir: PathBuf,
    pub sys_root: PathBuf,
    /// `None` skips the search for kubelet's Events.
    pub client: Option<kube::Client>,
    pub view: watch::Receiver<Arc<NodeView>>,
}

impl Launcher {
    /// Checks that the relay may be launched: the runtime has NRI, and no container is known to be stopping. This asks
    /// nothing of the API server.
    pub(super) fn check_locally(&self) -> Result<()> {
        std::fs::metadata(&self.nri_socket).with_context(|| self.nri_socket.display().to_string())?;
        self.check_nothing_stops(&[])
    }

    /// Starts the relay, as a unit that runs `program` or else on a thread, and says which. It registers at once.
    pub(super) async fn launch(&self, program: Option<&Path>) -> Result<Host> {
        self.check_nothing_stops(&self.killing_events().await?)?;
        let runtime = UnixStream::connect(&self.nri_socket).with_context(|| self.nri_socket.display().to_string())?;
        match program.map(|program| self.start_unit(program)) {
            Some(Ok(())) => return Ok(Host::OwnProcess),
            Some(Err(error)) => tracing::warn!("the NRI relay runs inside the agent, and stops with it: {error:#}"),
            None => {}
        }
        let relay = Relay { state_dir: self.state_dir.clone(), sys_root: self.sys_root.clone(), host: Host::Agent };
        let serve = move || {
            let tasks = tokio::runtime::Builder::new_current_thread().enable_all().build();
            if let Err(error) = tasks.map_err(Into::into).and_then(|tasks| tasks.block_on(relay.run(runtime, None))) {
                tracing::warn!("the NRI relay has stopped: {error:#}");
            }
        };
        thread::Builder::new().name("nri-relay".into()).spawn(serve)?;
        Ok(Host::Agent)
    }

    /// Has systemd start the NRI relay as a transient service.
    fn start_unit(&self, program: &Path) -> Result<()> {
        let command = [&program.display().to_string(), "relay", "--nri-socket", &self.nri_socket.display().to_string()];
        let reply = Systemd::connect(&self.systemd_socket)
            .and_then(|mut systemd| systemd.start_service(UNIT, "pinwarden's NRI relay", &command));
        match reply.with_context(|| self.systemd_socket.display().to_string())? {
            SystemdReply::Done => Ok(()),
            SystemdReply::NoSuchUnit => bail!("systemd did not make {UNIT}"),
            SystemdReply::Refused(why) => bail!("systemd refuses {UNIT}: {why}"),
        }
    }

    /// Fails if a container may be stopping, since registering an NRI plugin then freezes the runtime.
    fn check_nothing_stops(&self, events: &[KillingEvent]) -> Result<()> {
        let view = self.view.borrow();
        let is_known = view.is_up(Source::Pods) && view.is_up(Source::Cgroups);
        ensure!(
            is_known,
            "the plugin registers once the pods are known, since one that is stopping would freeze the runtime"
        );
        match stopping_pod(&view, events, Timestamp::now()) {
            Some(pod) => {
                bail!("the plugin registers once pod {pod} has stopped, since the runtime would freeze until then")
            }
            None => Ok(()),
        }
    }

    /// Lists this node's `Killing` Events from kubelet. It pages through those of the whole cluster, since they cannot
    /// be selected by node. The list is empty if the agent has no client, or may not list Events.
    async fn killing_events(&self) -> Result<Vec<KillingEvent>> {
        let Some(client) = &self.client else { return Ok(Vec::new()) };
        let (api, node) = (Api::<Event>::all(client.clone()), self.view.borrow().node.clone());
        let (mut page, mut found) = (ListParams::default().fields("reason=Killing").limit(EVENTS_PER_PAGE), Vec::new());
        loop {
            let listed = tokio::time::timeout(LIST_TIMEOUT, api.list(&page))
                .await
                .context("the API server did not list Events")?;
            let list = match listed {
                Ok(list) => list,
                Err(kube::Error::Api(status)) if status.code == 403 => {
                    tracing::warn!(
                        "allow the agent to list Events, or it cannot see a container that a probe is stopping"
                    );
                    return Ok(found);
                }
                Err(error) => bail!("cannot list Events, to see whether a container is stopping: {}", describe(&error)),
            };
            let is_of_node =
                |event: &Event| event.source.as_ref().and_then(|source| source.host.as_deref()) == Some(node.raw());
            found.extend(list.items.into_iter().filter(is_of_node).filter_map(killing_event));
            page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
            if page.continue_token.is_none() {
                return Ok(found);
            }
        }
    }
}

/// Extracts the pod, container and time from one of kubelet's `Killing` Events.
fn killing_event(event: Event) -> Option<KillingEvent> {
    // Such as `spec.containers{app}`.
    let path = event.involved_object.field_path?;
    let container = path.split_once('{')?.1.strip_suffix('}')?.into();
    Some(KillingEvent {
        pod: event.involved_object.uid?.into(),
        container,
        at: Timestamp::from_second(event.last_timestamp?.0.as_second()).ok()?,
    })
}
