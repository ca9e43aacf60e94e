//! Publishes `manage`'s decisions to everything but the cgroups: the runtime, the workloads and the API server.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use agent_engine::enforce::{Manage, Placements};
use agent_engine::ids::ContainerId;
use agent_engine::status::Subject;
use agent_engine::view::{NodeView, SourceState};
use tokio::sync::watch;

use super::cpu_files::{self, CpusFiles};
use super::flags::EnforceFlags;
use super::publish::{self, PendingPatches, PodPatch};
use crate::nri::{self, PluginInputs, PluginState};

pub(super) struct Outlets {
    placements: watch::Sender<Option<Arc<Placements>>>,
    files: watch::Sender<CpusFiles>,
    pods: watch::Sender<PendingPatches>,
    plugin: watch::Receiver<PluginState>,
}

impl Outlets {
    /// Starts the `cpus.json` writer, the pod patcher and the NRI plugin.
    pub(super) fn start(flags: &EnforceFlags, state_dir: &Path, client: kube::Client) -> io::Result<Self> {
        let (placements, latest) = watch::channel(None);
        let (files, written) = cpu_files::start(state_dir.join(cpu_files::DIR))?;
        let files_dir = std::path::absolute(flags.host_state_dir.as_deref().unwrap_or(state_dir))?.join(cpu_files::DIR);
        let inputs = PluginInputs { placements: latest, files: written, files_dir, on_no_room: flags.on_no_room };
        Ok(Self {
            placements,
            files,
            pods: publish::start(client),
            plugin: nri::start(flags.nri.nri_socket.clone(), inputs)?,
        })
    }

    /// Sends the current placements to the `cpus.json` writer and the NRI plugin.
    pub(super) fn publish_placements(&self, manage: &Manage, view: &NodeView) {
        let placements = manage.placements(view);
        if let Some(files) = placements.as_ref().map(|placements| CpusFiles::new(placements, view)) {
            replace_if_different(&self.files, files);
        }
        replace_if_different(&self.placements, placements.map(Arc::new));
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

    pub(super) fn nri_state(&self) -> SourceState {
        self.plugin.borrow().source.clone()
    }

    /// The container's namespace, pod and name, as the runtime reported them over NRI.
    pub(super) fn name_of(&self, id: &ContainerId) -> Option<Subject> {
        self.plugin.borrow().names.get(id).cloned()
    }
}

fn replace_if_different<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    if *sender.borrow() != value {
        sender.send_replace(value);
    }
}
