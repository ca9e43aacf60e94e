//! What the task that owns the state shows to readers, who can therefore never block it.

use std::sync::Arc;

use agent_engine::judge::{Judge, Snapshot};
use agent_engine::status::Status;
use agent_engine::view::NodeView;

#[derive(Clone, Debug, Default)]
pub struct Published {
    pub status: Arc<Status>,
    pub view: Arc<NodeView>,
    /// The judge before it saw this view.
    pub judge: Arc<Judge>,
}

impl Published {
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::new(self.judge.clone(), self.view.clone(), self.status.at).shifted(crate::clock::to_wall())
    }
}

/// Holds `None` until the first judgement.
pub type Latest = tokio::sync::watch::Receiver<Option<Published>>;
