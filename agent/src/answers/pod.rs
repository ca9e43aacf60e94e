//! Gathers what the agent and its journals know of one pod.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use agent_engine::explain::{self, Explanation, When};
use agent_engine::ids::{Namespace, PodName, PodRef};
use agent_engine::stalls::{Acquittal, StallReport, WatchRecords};
use agent_engine::status::Status;
use agent_engine::text::Text;
use agent_engine::time::Timestamp;

use anyhow::bail;

use super::agent_state::{AgentState, query_view};
use crate::journal;
use crate::server::client::ClientError;

/// A pod as the user named it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PodArgument(Option<Namespace>, PodName);

/// Parses the argument `NAME` or `NAMESPACE/NAME`.
pub(crate) fn parse_pod(text: &str) -> Result<PodArgument, &'static str> {
    let (namespace, name) = text.split_once('/').map_or((None, text), |(namespace, name)| (Some(namespace), name));
    let is_sound = namespace != Some("") && !name.is_empty() && !name.contains('/');
    is_sound
        .then(|| PodArgument(namespace.map(Into::into), name.into()))
        .ok_or("write the pod's name, after its namespace and a slash if need be")
}

impl PodArgument {
    /// Resolves the pod's name. With no namespace, the agent or else the journal must know exactly one such pod.
    pub(crate) fn find(self, state_dir: &Path) -> anyhow::Result<PodRef> {
        let Self(None, name) = self else { return Ok(self.in_default()) };
        let (mut found, view) = (BTreeSet::new(), query_view(state_dir));
        if let Ok(view) = &view {
            let from_api = view.pods.values().map(|pod| (&pod.metadata.namespace, &pod.metadata.name));
            let running =
                view.containers.values().filter_map(|one| one.subject()).map(|one| (&one.namespace, &one.pod));
            found.extend(
                from_api.chain(running).filter(|(_, pod)| **pod == name).map(|(namespace, _)| namespace.clone()),
            );
        }
        if found.is_empty() {
            let promises = match (journal::read(state_dir), view) {
                (Err(_), Err(error)) => return Err(error.into()),
                (history, _) => history.unwrap_or_default().report(Timestamp::UNIX_EPOCH, Timestamp::now()).promises,
            };
            found.extend(promises.into_iter().filter(|one| one.subject.pod == name).map(|one| one.subject.namespace));
        }
        match Vec::from_iter(found).as_slice() {
            [] => bail!("this node knows no pod called {name}; `pinwarden status` lists those with exclusive CPUs"),
            [namespace] => Ok(PodRef { namespace: namespace.clone(), name }),
            several => bail!(
                "several pods are called {name}; write one of {}",
                several.iter().map(|namespace| format!("{namespace}/{name}")).collect::<Vec<_>>().join(", ")
            ),
        }
    }

    /// The pod, in namespace `default` if the user named none.
    pub(crate) fn in_default(&self) -> PodRef {
        PodRef { namespace: self.0.clone().unwrap_or_else(|| "default".into()), name: self.1.clone() }
    }
}

/// What `stalls` prints as JSON.
#[derive(serde::Serialize)]
pub(crate) struct Stalls<'a> {
    namespace: &'a Namespace,
    pod: &'a PodName,
    #[serde(flatten)]
    report: &'a StallReport,
    #[serde(skip_serializing_if = "Option::is_none")]
    acquittal: Option<&'a Acquittal>,
    #[serde(skip_serializing_if = "Option::is_none")]
    journal_error: Option<&'a Text>,
}

impl<'a> From<&'a Explanation> for Stalls<'a> {
    fn from(Explanation { namespace, pod, stalls, acquittal, journal_error, .. }: &'a Explanation) -> Self {
        Self { namespace, pod, report: stalls, acquittal: acquittal.as_ref(), journal_error: journal_error.as_ref() }
    }
}

/// The status to use when the agent does not answer, in which nothing can be verified.
pub(crate) fn unanswered(error: &ClientError) -> Status {
    Status { at: Timestamp::now(), blind: vec![error.to_string().into()], ..Status::default() }
}

/// Explains a pod from the agent's state and its journals. `when` turns the present into the time asked about.
pub(crate) fn explain(
    state_dir: &Path,
    agent: Result<AgentState, ClientError>,
    pod: PodRef,
    when: impl FnOnce(Timestamp) -> anyhow::Result<When>,
) -> anyhow::Result<Explanation> {
    let now =
        agent.as_ref().ok().filter(|agent| !agent.status.stale).map_or_else(Timestamp::now, |agent| agent.status.at);
    let when = when(now)?;
    let history = journal::read_since(state_dir, when.period(now).from).map_err(|error| Text::from(error.to_string()));
    let AgentState { status, view, unwritten } = match agent {
        Ok(agent) => agent,
        Err(error) if history.is_err() => return Err(error.into()),
        // The journal outlives the agent.
        Err(error) => AgentState { status: unanswered(&error), view: Arc::default(), unwritten: Vec::new() },
    };
    let (history, watches) = match journal::stalls::read(state_dir, Some(&pod), when.period(now), unwritten) {
        Ok(watches) => (history, watches),
        Err(error) => (Err(error.to_string().into()), WatchRecords::default()),
    };
    let judged = status.at;
    Ok(Explanation { judged, ..explain::explain(pod, Status { at: now, ..status }, &view, history, &watches, when)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_a_name_that_may_follow_a_namespace() {
        assert_eq!(parse_pod("ran/du-7"), Ok(PodArgument(Some("ran".into()), "du-7".into())));
        assert_eq!(parse_pod("du-7"), Ok(PodArgument(None, "du-7".into())));
        assert!(["", "/du-7", "ran/du-7/l1"].map(parse_pod).iter().all(Result::is_err));
    }
}
