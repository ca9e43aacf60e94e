//! What a running agent knows and its journals do not, whether it is read in the agent or over its socket.

use std::path::Path;

use agent_engine::stalls::WatchRecord;
use agent_engine::status::Status;
use agent_engine::view::NodeView;
use std::sync::Arc;

use crate::journal::UnwrittenStalls;
use crate::published::Published;
use crate::server::client::{self, ClientError, ClientProblem};

pub(crate) struct AgentState {
    /// The latest status, with its times on the wall clock.
    pub status: Status,
    pub view: Arc<NodeView>,
    /// The stall journal's records that are not in its files yet.
    pub unwritten: Vec<WatchRecord>,
}

impl AgentState {
    /// Takes the state from within the agent, to answer a query.
    pub(crate) fn of(published: &Published, unwritten: &UnwrittenStalls) -> Self {
        Self { status: published.dated_status(), view: Arc::clone(&published.view), unwritten: unwritten.records() }
    }

    /// Queries the agent that runs with this state directory, for a command.
    pub(crate) fn query(state_dir: &Path) -> Result<Self, ClientError> {
        let status = client::status(state_dir)?;
        Ok(Self { status, view: query_view(state_dir)?.into(), unwritten: client::unwritten_stalls(state_dir)? })
    }
}

/// The agent's view, or an empty one if it is a newer agent's and cannot be decoded. The view only tells a pod with no
/// promise from one that is gone, so that is no reason to give up.
pub(super) fn query_view(state_dir: &Path) -> Result<NodeView, ClientError> {
    match client::view(state_dir) {
        Err(error) if matches!(error.problem, ClientProblem::Unreadable(_)) => Ok(NodeView::default()),
        answer => answer,
    }
}
