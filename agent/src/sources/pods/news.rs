//! What the watch learns, and the two ways in which it is handed on.

use std::collections::BTreeMap;
use std::sync::Arc;

use agent_engine::ids::PodUid;
use agent_engine::pod::Pod;
use agent_engine::text::Text;
use agent_engine::view::SourceState;
use tokio::sync::{mpsc, watch};

#[derive(Clone, Debug, PartialEq)]
pub enum PodUpdate {
    /// Every pod on the node. The source is up from here on.
    Synced(Vec<Arc<Pod>>),
    Changed(Arc<Pod>),
    /// Kubelet's UID.
    Deleted(PodUid),
    /// What is known is stale until the next `Synced`.
    Down(Text),
}

/// The node's pods, by kubelet's UID.
#[derive(Debug, Default)]
pub(crate) struct KnownPods {
    /// `None` until the server has answered, or failed to.
    pub state: Option<SourceState>,
    /// Each as it was last decoded.
    pub pods: BTreeMap<PodUid, Arc<Pod>>,
    /// Those whose present form cannot be decoded, and why.
    pub undecodable: BTreeMap<PodUid, Text>,
}

pub(super) struct Undecodable {
    pub uid: PodUid,
    pub why: Text,
}

pub(super) type Decoded = Result<Arc<Pod>, Undecodable>;

pub(super) enum News {
    Listed(Vec<Decoded>),
    Changed(Decoded),
    Deleted(PodUid),
    Down(Text),
}

pub(super) enum Listener {
    Queue(mpsc::Sender<PodUpdate>),
    Latest(watch::Sender<KnownPods>),
}

impl Listener {
    pub(super) async fn closed(&self) {
        match self {
            Self::Queue(updates) => updates.closed().await,
            Self::Latest(known) => known.closed().await,
        }
    }

    pub(super) async fn tell(&self, news: News) {
        let updates = match self {
            Self::Latest(known) => return known.send_modify(|known| known.take_in(news)),
            Self::Queue(updates) => updates,
        };
        let update = match news {
            News::Listed(pods) => PodUpdate::Synced(pods.into_iter().flatten().collect()),
            News::Changed(Ok(pod)) => PodUpdate::Changed(pod),
            News::Changed(Err(_)) => return,
            News::Deleted(uid) => PodUpdate::Deleted(uid),
            News::Down(why) => PodUpdate::Down(why),
        };
        // A closed channel ends the task where it was spawned.
        let _ = updates.send(update).await;
    }
}

impl KnownPods {
    fn take_in(&mut self, news: News) {
        match news {
            News::Listed(all) => {
                let mut before = std::mem::replace(self, Self { state: Some(SourceState::Up), ..Self::default() }).pods;
                for pod in all {
                    self.take_in(News::Changed(pod));
                }
                self.pods.extend(self.undecodable.keys().filter_map(|uid| before.remove_entry(uid)));
            }
            News::Changed(Ok(pod)) => {
                self.undecodable.remove(&pod.kubelet_uid());
                self.pods.insert(pod.kubelet_uid(), pod);
            }
            News::Changed(Err(Undecodable { uid, why })) => {
                self.undecodable.insert(uid, format!("its pod cannot be decoded: {}", why.raw()).into());
            }
            News::Deleted(uid) => {
                self.undecodable.remove(&uid);
                self.pods.remove(&uid);
            }
            News::Down(why) => self.state = Some(SourceState::Down(why)),
        }
    }
}
