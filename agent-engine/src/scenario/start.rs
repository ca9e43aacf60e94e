//! A checkpoint or a snapshot as a scenario's starting state.

use std::sync::Arc;

use serde_json::Value;

use crate::judge::Snapshot;
use crate::kubelet::checkpoint::{self, Checksum};
use crate::kubelet::config::CpuPolicy;
use crate::status::Status;
use crate::text::Text;
use crate::view::NodeView;

#[derive(Clone, Debug)]
pub(super) struct Start {
    pub view: NodeView,
    /// The status, for the baselines that kubelet does not store.
    pub status: Status,
    /// The policy that a checkpoint was written under; `None` for a snapshot.
    pub checkpoint_policy: Option<CpuPolicy>,
}

impl Start {
    /// Reads a snapshot or a kubelet checkpoint; `None` if the document is neither.
    pub(super) fn read(document: &Value) -> Option<Result<Self, String>> {
        if is_snapshot(document) {
            let snapshot = Snapshot::parse(&document.to_string()).map_err(|error| error.to_string());
            return Some(snapshot.map(|snapshot| Self {
                view: snapshot.view().clone(),
                status: snapshot.replay(),
                checkpoint_policy: None,
            }));
        }
        (document.get("policyName").is_some() || document.get("dataChecksum").is_some()).then(|| {
            let decoded = checkpoint::decode(&document.to_string()).map_err(|error| error.to_string())?;
            if decoded.checksum == Checksum::Invalid {
                return Err(
                    "the checkpoint's checksum is wrong; to start from other CPUs, list them under `assigned`".into()
                );
            }
            if !decoded.by_container_id.is_empty() {
                return Err("a checkpoint of format v1 names no pods; list its CPUs under `assigned`".into());
            }
            let unknown = |_| format!("kubelet has no CPU policy \"{}\"", Text::excerpt(decoded.policy.raw()).raw());
            Ok(Self {
                checkpoint_policy: Some(decoded.policy.raw().parse().map_err(unknown)?),
                view: NodeView { assignments: Some(decoded.assignments), ..NodeView::default() },
                status: Status::default(),
            })
        })
    }

    /// Attaches a manifest to its pod in the starting state, since a checkpoint has only UIDs. True if the pod is
    /// there.
    pub(super) fn adopt(&mut self, manifest: &Value) -> bool {
        let Ok(pod) = serde_json::from_value::<crate::pod::Pod>(manifest.clone()) else { return false };
        let uid = pod.kubelet_uid();
        let is_assigned = self
            .view
            .assignments
            .as_ref()
            .is_some_and(|all| all.containers.contains_key(&uid) || all.pod_sets.contains_key(&uid));
        if is_assigned {
            self.view.pods.entry(uid.clone()).or_insert_with(|| Arc::new(pod));
        }
        self.view.pods.contains_key(&uid)
    }
}

/// Whether the document is the output of `pinwarden snapshot`.
pub(super) fn is_snapshot(document: &Value) -> bool {
    document.get("version").is_some() && document["view"].is_object()
}
