//! `explain`: asks the agent and the journal about one pod.

use std::process::ExitCode;

use agent_engine::explain::explain;
use agent_engine::ids::{Namespace, PodName};
use agent_engine::text::Text;
use agent_engine::time::Duration;
use agent_engine::view::NodeView;

use super::status::unanswered;
use crate::cli::output::Output;
use crate::config::{StateDir, parse_span};
use crate::journal;
use crate::server::client;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The pod
    #[arg(value_name = "NS/POD", value_parser = parse_pod)]
    pod: (Namespace, PodName),
    /// How far back to look for incidents that are over
    #[arg(long, env = "PINWARDEN_SINCE", value_name = "SPAN", default_value = "24h", value_parser = parse_span)]
    since: Duration,
    #[command(flatten)]
    state_dir: StateDir,
    #[command(flatten)]
    output: Output,
}

fn parse_pod(text: &str) -> Result<(Namespace, PodName), &'static str> {
    let parts =
        text.split_once('/').filter(|(space, name)| !space.is_empty() && !name.is_empty() && !name.contains('/'));
    parts.map(|(space, name)| (space.into(), name.into())).ok_or("write the namespace, a slash and the pod's name")
}

impl Args {
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let dir = &self.state_dir.path;
        let history = journal::read(dir).map_err(|error| Text::from(error.to_string()));
        let (status, view) = match client::status(dir).and_then(|status| Ok((status, view(dir)?))) {
            Ok(answer) => answer,
            Err(error) if history.is_err() => return Err(error.into()),
            // The journal outlives the agent.
            Err(error) => (unanswered(&error), NodeView::default()),
        };
        self.output.show(&explain(self.pod, status, &view, history, self.since)?, agent_text::explanation_text)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// The view only tells a pod with no promise from one that is gone, so a newer agent's is no reason to give up.
fn view(state_dir: &std::path::Path) -> Result<NodeView, client::ClientError> {
    match client::view(state_dir) {
        Err(error) if matches!(error.problem, client::Problem::Unreadable(_)) => Ok(NodeView::default()),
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
