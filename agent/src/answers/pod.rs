//! Gathers what the agent and its journals know of one pod.

use std::collections::BTreeSet;
use std::path::Path;

use agent_engine::explain::{Explanation, When, explain_when};
use agent_engine::ids::{Namespace, PodName};
use agent_engine::stalls::{Acquittal, Period, StallReport, WatchRecords};
use agent_engine::status::Status;
use agent_engine::text::Text;
use agent_engine::time::Timestamp;
use agent_engine::view::NodeView;
use anyhow::bail;

use crate::input::InputError;
use crate::journal;
use crate::server::client::{self, ClientError, Problem};

pub(crate) type Pod = (Namespace, PodName);

/// A pod as the user named it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PodArgument(Option<Namespace>, PodName);

pub(crate) fn parse_pod(text: &str) -> Result<PodArgument, &'static str> {
    let (namespace, name) = text.split_once('/').map_or((None, text), |(namespace, name)| (Some(namespace), name));
    let is_sound = namespace != Some("") && !name.is_empty() && !name.contains('/');
    is_sound
        .then(|| PodArgument(namespace.map(Into::into), name.into()))
        .ok_or("write the pod's name, after its namespace and a slash if need be")
}

impl PodArgument {
    /// With no namespace, it is the one pod of that name that the agent or else the journal knows.
    pub(crate) fn find(self, state_dir: &Path) -> anyhow::Result<Pod> {
        let Self(None, name) = self else { return Ok((self.0.unwrap_or_default(), self.1)) };
        let (mut found, view) = (BTreeSet::new(), view(state_dir));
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
            [namespace] => Ok((namespace.clone(), name)),
            several => bail!(
                "several pods are called {name}; write one of {}",
                several.iter().map(|namespace| format!("{namespace}/{name}")).collect::<Vec<_>>().join(", ")
            ),
        }
    }

    pub(crate) fn in_default(&self) -> Pod {
        (self.0.clone().unwrap_or_else(|| "default".into()), self.1.clone())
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

/// What is known when the agent does not answer.
pub(crate) fn unanswered(error: &ClientError) -> Status {
    Status { at: Timestamp::now(), blind: vec![error.to_string().into()], ..Status::default() }
}

/// `when` is given the present.
pub(crate) fn explain(
    state_dir: &Path,
    pod: Pod,
    when: impl FnOnce(Timestamp) -> anyhow::Result<When>,
) -> anyhow::Result<Explanation> {
    let answer = client::status(state_dir).and_then(|status| Ok((status, view(state_dir)?)));
    let now = answer.as_ref().map_or_else(|_| Timestamp::now(), |(status, _)| status.at);
    let when = when(now)?;
    let history = journal::read_since(state_dir, when.period(now).from).map_err(|error| Text::from(error.to_string()));
    let (status, view) = match answer {
        Ok(answer) => answer,
        Err(error) if history.is_err() => return Err(error.into()),
        // The journal outlives the agent.
        Err(error) => (Status { at: now, ..unanswered(&error) }, NodeView::default()),
    };
    let (history, watches) = match watches(state_dir, Some(&pod), when.period(now)) {
        Ok(watches) => (history, watches),
        Err(error) => (Err(error.to_string().into()), WatchRecords::default()),
    };
    Ok(explain_when(pod, status, &view, (history, &watches), when)?)
}

/// Whatever an agent that does not answer still holds is time that was not watched.
pub(crate) fn watches(state_dir: &Path, pod: Option<&Pod>, period: Period) -> Result<WatchRecords, InputError> {
    journal::stalls::read(state_dir, pod, period, client::unwritten_stalls(state_dir).unwrap_or_default())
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
    use super::*;

    #[test]
    fn a_pod_is_a_name_that_may_follow_a_namespace() {
        assert_eq!(parse_pod("ran/du-7"), Ok(PodArgument(Some("ran".into()), "du-7".into())));
        assert_eq!(parse_pod("du-7"), Ok(PodArgument(None, "du-7".into())));
        assert!(["", "/du-7", "ran/du-7/l1"].map(parse_pod).iter().all(Result::is_err));
    }
}
