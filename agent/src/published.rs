//! What the task that owns the state shows to readers, who can therefore never block it.

use agent_engine::time::{Duration, Timestamp, between};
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

/// The agent judges about once a second. After this long without a judgement, the last one proves nothing.
pub(crate) const STALE_AFTER: Duration = Duration::from_secs(30);

pub(crate) fn is_stale(status: &Status, now: Timestamp) -> bool {
    between(status.at, now) > STALE_AFTER
}
