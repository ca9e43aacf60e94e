//! What the task that owns the state shows to readers, who can therefore never block it.

use std::sync::Arc;

use agent_engine::status::Status;
use agent_engine::view::NodeView;

#[derive(Clone, Debug, Default)]
pub struct Published {
    pub status: Arc<Status>,
    pub view: Arc<NodeView>,
}

/// Holds `None` until the first judgement.
pub type Latest = tokio::sync::watch::Receiver<Option<Published>>;
