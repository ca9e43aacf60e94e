//! `check`: watches the node once, through the agent if one is running.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;
use std::time::Instant;

use agent_engine::status::{Finding, Severity, Status};
use agent_engine::time::{Duration, Timestamp, after};
use cli_common::commands::replay::conclude;
use cli_common::exit;
use tracing::level_filters::LevelFilter;

use crate::answers::pod::unanswered;
use crate::clock;
use crate::config::{JudgeFlags, NodeFlags, StallFlags, StateDir};
use crate::published::Published;
use crate::server::client::{self, ClientError};
use cli_common::moment::parse_span;
use cli_common::output::Output;

/// How long after the check a running agent may take to judge its last moment.
const JUDGEMENT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    watch: Watch,
    #[command(flatten)]
    state_dir: StateDir,
    #[command(flatten)]
    output: Output,
}

/// How to watch a node that has no agent.
#[derive(clap::Args)]
pub(super) struct Watch {
    /// How long to watch
    #[arg(long, env = "PINWARDEN_DURATION", value_name = "SPAN", value_parser = parse_span, default_value = "5s")]
    duration: Duration,
    #[command(flatten)]
    node: NodeFlags,
    #[command(flatten)]
    judge: JudgeFlags,
    #[command(flatten)]
    stalls: StallFlags,
}

impl Watch {
    /// Watches the node for `--duration`. Returns the last judgement and the findings that cleared meanwhile.
    pub(super) fn run(&self) -> anyhow::Result<(Published, Vec<Finding>)> {
        crate::cli::process::block_on(
            LevelFilter::WARN,
            crate::run::once(&self.node, self.stalls.added_to(self.judge.settings()), self.duration),
        )
    }
}

impl Args {
    /// Runs `pinwarden check`.
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        match client::first_status(&self.state_dir.path) {
            Err(error) if error.problem.finds_no_agent() => {
                let (published, cleared) = self.watch.run()?;
                let mut status = Status::clone(&published.status);
                add_cleared(&mut status, cleared);
                conclude(&status.shifted(clock::to_wall()), self.output)
            }
            first => {
                eprintln!("An agent is running, so this is its judgement, by its own settings.");
                let status =
                    follow(self.watch.duration, JUDGEMENT_TIMEOUT, first, || client::status(&self.state_dir.path));
                let code = conclude(&status, self.output)?;
                // An incident outlasts its findings, which can come and go between two polls.
                if status.incidents_opened.is_empty() || exit::code_for(&status) == exit::VIOLATED {
                    return Ok(code);
                }
                eprintln!("A promise was broken a moment ago; `pinwarden report` has the incident.");
                Ok(exit::VIOLATED.into())
            }
        }
    }
}

/// Polls a running agent until it has judged all of the next `duration`, since attaching more probes would interrupt
/// every CPU. Gives its last status, with the violations, incidents and blindness of the earlier ones.
fn follow(
    duration: Duration,
    timeout: Duration,
    mut answer: Result<Status, ClientError>,
    mut ask: impl FnMut() -> Result<Status, ClientError>,
) -> Status {
    let (end, deadline) = (after(Timestamp::now(), duration), Instant::now() + duration + timeout);
    let (mut cleared, mut incidents, mut blind) = (Vec::new(), BTreeMap::new(), BTreeSet::new());
    loop {
        let mut status = answer.unwrap_or_else(|error| unanswered(&error));
        incidents.append(&mut status.incidents_opened);
        blind.extend(status.blind.drain(..));
        if status.at >= end || Instant::now() >= deadline {
            blind.extend((status.at < end).then(|| "the agent has not judged the time of this check".into()));
            add_cleared(&mut status, cleared);
            return Status { incidents_opened: incidents, blind: blind.into_iter().collect(), ..status };
        }
        status.findings.retain(|finding| !cleared.iter().any(|seen| seen.is_same(finding)));
        cleared.append(&mut status.findings);
        std::thread::sleep(client::POLL_PERIOD);
        answer = ask();
    }
}

/// Adds the violations that cleared during the check to `status`, so that they still fail the check.
fn add_cleared(status: &mut Status, cleared: Vec<Finding>) {
    for finding in cleared.into_iter().rev().filter(|finding| finding.severity == Severity::Violation) {
        if !status.findings.iter().any(|listed| listed.is_same(&finding)) {
            let message = format!("{} (cleared during the check)", finding.message).into();
            status.findings.insert(0, Finding { message, ..finding });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::client::ClientProblem;

    #[test]
    fn an_agent_passes_the_check_only_if_it_judged_all_of_its_time() {
        let at = |at| Ok(Status { at, ..Status::default() });
        let (before, gone) = (Timestamp::now(), ClientError { state_dir: "/".into(), problem: ClientProblem::NoAgent });
        let before = before - Duration::from_secs(1);
        let code = |duration, timeout, first, later: &dyn Fn() -> Timestamp| {
            exit::code_for(&follow(duration, timeout, first, || at(later())))
        };
        let (none, second, long) = (Duration::ZERO, Duration::from_secs(1), Duration::from_hours(1));
        assert_eq!(code(none, long, at(before), &Timestamp::now), 0);
        assert_eq!(code(none, none, at(before), &|| before), exit::UNDECIDED);
        assert_eq!(code(second, long, Err(gone), &Timestamp::now), exit::UNDECIDED);
    }
}
