//! The cache of the node's pods, and the events that the watch applies to it.

use std::collections::BTreeMap;
use std::sync::Arc;

use agent_engine::ids::PodUid;
use agent_engine::pod::Pod;
use agent_engine::text::Text;
use agent_engine::view::SourceState;

/// The node's pods, by kubelet's UID.
#[derive(Debug, Default)]
pub(crate) struct PodCache {
    /// `None` until the server has answered, or failed to.
    pub state: Option<SourceState>,
    /// The last decodable version of each pod.
    pub pods: BTreeMap<PodUid, Arc<Pod>>,
    /// The pods whose current version cannot be decoded, and why.
    pub undecodable: BTreeMap<PodUid, Text>,
}

pub(super) struct Undecodable {
    pub uid: PodUid,
    pub why: Text,
}

pub(super) type Decoded = Result<Arc<Pod>, Undecodable>;

pub(super) enum PodUpdate {
    Listed(Vec<Decoded>),
    Changed(Decoded),
    Deleted(PodUid),
    Down(Text),
}

impl PodCache {
    /// Applies one event of the watch.
    pub(super) fn apply(&mut self, update: PodUpdate) {
        match update {
            PodUpdate::Listed(all) => {
                let mut before = std::mem::replace(self, Self { state: Some(SourceState::Up), ..Self::default() }).pods;
                for pod in all {
                    self.apply(PodUpdate::Changed(pod));
                }
                self.pods.extend(self.undecodable.keys().filter_map(|uid| before.remove_entry(uid)));
            }
            PodUpdate::Changed(Ok(pod)) => {
                self.undecodable.remove(&pod.kubelet_uid());
                self.pods.insert(pod.kubelet_uid(), pod);
            }
            PodUpdate::Changed(Err(Undecodable { uid, why })) => {
                self.undecodable.insert(uid, format!("its pod cannot be decoded: {}", why.raw()).into());
            }
            PodUpdate::Deleted(uid) => {
                self.undecodable.remove(&uid);
                self.pods.remove(&uid);
            }
            PodUpdate::Down(why) => self.state = Some(SourceState::Down(why)),
        }
    }
}
