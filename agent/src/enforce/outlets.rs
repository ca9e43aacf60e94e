//! Publishes `manage`'s decisions to everything but the cgroups: the runtime, the workloads and the API server.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use agent_engine::enforce::{Manage, Placements};
use agent_engine::ids::ContainerId;
use agent_engine::judge::Settings;
use agent_engine::status::Subject;
use agent_engine::view::{NodeView, SourceState};
use tokio::sync::watch;

use super::flags::EnforceFlags;
use super::publish::{self, PendingPatches, PodPatch};
use crate::config::NodeFlags;
use crate::nri::cpu_files::{self, CpusFiles};
use crate::nri::{self, CpuRequests, Installation, Launcher, LinkInputs, PluginState};

pub(super) struct Outlets {
    placements: watch::Sender<Option<Arc<Placements>>>,
    files: watch::Sender<CpusFiles>,
    pods: watch::Sender<PendingPatches>,
    plugin: watch::Receiver<PluginState>,
    view: watch::Sender<Arc<NodeView>>,
    has_published: Cell<bool>,
    /// As `manage` was last given them.
    requests: CpuRequests,
}

impl Outlets {
    /// Starts the `cpus.json` writer, the pod patcher and the NRI plugin.
    pub(super) fn start(
        flags: &EnforceFlags,
        node: &NodeFlags,
        state_dir: &Path,
        settings: &Settings,
        client: kube::Client,
    ) -> io::Result<Self> {
        let ((placements, latest), (view, latest_view)) = (watch::channel(None), watch::channel(Arc::default()));
        let (files, written) = cpu_files::start(state_dir.join(cpu_files::DIR))?;
        let installation = Installation {
            state_dir: state_dir.to_owned(),
            host_state_dir: std::path::absolute(flags.host_state_dir.as_deref().unwrap_or(state_dir))?,
            proc_root: node.proc_root.clone(),
            exemptions: settings.exemptions.clone(),
        };
        let launcher = Launcher {
            nri_socket: flags.nri.nri_socket.clone(),
            systemd_socket: flags.systemd.systemd_socket.clone(),
            state_dir: state_dir.to_owned(),
            sys_root: node.sys_root.clone(),
            client: Some(client.clone()),
            view: latest_view,
        };
        let inputs =
            LinkInputs { placements: latest, files: written, on_no_room: flags.on_no_room, installation, launcher };
        let (pods, plugin) = (publish::start(client), nri::start(inputs)?);
        Ok(Self { placements, files, pods, plugin, view, has_published: Cell::default(), requests: CpuRequests::new() })
    }

    /// Gives the latest view to the NRI relay's launcher, which must know whether a container is stopping.
    pub(super) fn publish_view(&self, view: &Arc<NodeView>) {
        self.view.send_replace(Arc::clone(view));
    }

    /// The containers that the relay saw start without their CPUs.
    pub(super) fn unplaced_starts(&self) -> Vec<ContainerId> {
        self.plugin.borrow().unplaced_starts().collect()
    }

    /// Tells `manage` which CPU requests kubelet has lately asked the runtime to apply.
    pub(super) fn pass_requests(&mut self, manage: &mut Manage) {
        self.requests.clone_from(self.plugin.borrow().requests());
        manage.set_runtime_requests(self.requests.iter().cloned());
    }

    /// Waits for a request to the runtime that `manage` has not been given. Cancel-safe.
    pub(super) async fn requested(&mut self) {
        if self.plugin.wait_for(|state| *state.requests() != self.requests).await.is_err() {
            // The link's thread has ended, so no request will come.
            std::future::pending::<()>().await;
        }
    }

    /// Sends the current placements to the `cpus.json` writer and the NRI plugin.
    pub(super) fn publish_placements(&self, manage: &Manage, view: &NodeView) {
        let placements = manage.placements(view);
        if let Some(files) = placements.as_ref().map(|placements| CpusFiles::new(placements, view)) {
            replace_if_different(&self.files, files);
        }
        replace_if_different(&self.placements, placements.map(Arc::new));
        // The relay must also learn that there are no placements, as under kubelet's static policy.
        if !self.has_published.replace(true) {
            self.placements.send_modify(|_| ());
        }
    }

    /// Queues patches for the pods whose annotations or condition are out of date.
    pub(super) fn publish_pod_patches(&self, manage: &Manage, view: &NodeView) {
        let annotations =
            manage.annotations(view).into_iter().map(|(uid, values)| (uid, PodPatch::Annotations(values)));
        // Conditions follow annotations, so that a client waiting for the condition finds the annotations current.
        let conditions =
            manage.conditions(view).into_iter().map(|(uid, condition)| (uid, PodPatch::Condition(condition)));
        let with_pod = |(uid, patch)| Some((BTreeMap::get(&view.pods, &uid)?.clone(), patch));
        self.pods.send_replace(annotations.chain(conditions).filter_map(with_pod).collect());
    }

    /// Whether the NRI plugin is connected to the runtime.
    pub(super) fn nri_state(&self) -> SourceState {
        self.plugin.borrow().source.clone()
    }

    /// The container's namespace, pod and name, as the runtime reported them over NRI.
    pub(super) fn name_of(&self, id: &ContainerId) -> Option<Subject> {
        self.plugin.borrow().name_of(id).cloned()
    }
}

/// Sends `value` on a watch channel, unless that has it already.
pub(super) fn replace_if_different<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    if *sender.borrow() != value {
        sender.send_replace(value);
    }
}
