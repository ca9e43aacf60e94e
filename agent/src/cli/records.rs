//! Gathers what the agent and its journals know, for the commands that look back.

use std::path::Path;

use agent_engine::explain::{Explanation, When, explain_when};
use agent_engine::ids::{Namespace, PodName};
use agent_engine::stalls::WatchRecords;
use agent_engine::status::Status;
use agent_engine::text::Text;
use agent_engine::time::Timestamp;
use agent_engine::view::NodeView;

use crate::input::InputError;
use crate::journal;
use crate::server::client::{self, ClientError, Problem};

pub(super) type Pod = (Namespace, PodName);

pub(super) fn parse_pod(text: &str) -> Result<Pod, &'static str> {
    let parts =
        text.split_once('/').filter(|(space, name)| !space.is_empty() && !name.is_empty() && !name.contains('/'));
    parts.map(|(space, name)| (space.into(), name.into())).ok_or("write the namespace, a slash and the pod's name")
}

/// What is known when the agent does not answer.
pub(super) fn unanswered(error: &ClientError) -> Status {
    Status { at: Timestamp::now(), blind: vec![error.to_string().into()], ..Status::default() }
}

/// `when` is given the present.
pub(super) fn explain(
    state_dir: &Path,
    pod: Pod,
    when: impl FnOnce(Timestamp) -> anyhow::Result<When>,
) -> anyhow::Result<Explanation> {
    let history = journal::read(state_dir).map_err(|error| Text::from(error.to_string()));
    let (status, view) = match client::status(state_dir).and_then(|status| Ok((status, view(state_dir)?))) {
        Ok(answer) => answer,
        Err(error) if history.is_err() => return Err(error.into()),
        // The journal outlives the agent.
        Err(error) => (unanswered(&error), NodeView::default()),
    };
    let when = when(status.at)?;
    let (history, watches) = match watches(state_dir, Some(&pod), when.period(status.at).from) {
        Ok(watches) => (history, watches),
        Err(error) => (Err(error.to_string().into()), WatchRecords::default()),
    };
    Ok(explain_when(pod, status, &view, (history, &watches), when)?)
}

/// Whatever an agent that does not answer still holds is time that was not watched.
pub(super) fn watches(state_dir: &Path, pod: Option<&Pod>, since: Timestamp) -> Result<WatchRecords, InputError> {
    journal::stalls::read(state_dir, pod, since, client::unwritten_stalls(state_dir).unwrap_or_default())
}

/// The view only tells a pod with no promise from one that is gone, so a newer agent's is no reason to give up.
fn view(state_dir: &Path) -> Result<NodeView, ClientError> {
    match client::view(state_dir) {
        Err(error) if matches!(error.problem, Problem::Unreadable(_)) => Ok(NodeView::default()),
        answer => answer,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_pod_is_a_namespace_and_a_name() {
        assert_eq!(super::parse_pod("ran/du-7"), Ok(("ran".into(), "du-7".into())));
        assert!(["du-7", "/du-7", "ran/du-7/l1"].map(super::parse_pod).iter().all(Result::is_err));
    }
}
