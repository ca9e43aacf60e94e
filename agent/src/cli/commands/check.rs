//! `check`: watches the node once, with no agent.

use std::process::ExitCode;

use agent_engine::status::{Finding, Severity, Status};
use agent_engine::time::Duration;
use cli_common::commands::replay::conclude;
use tracing::level_filters::LevelFilter;

use crate::clock;
use crate::config::{JudgeFlags, NodeFlags, StallFlags};
use crate::published::Published;
use cli_common::moment::parse_span;
use cli_common::output::Output;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    watch: Watch,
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
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let (published, cleared) = self.watch.run()?;
        let mut status = Status::clone(&published.status);
        add_cleared(&mut status, cleared);
        conclude(&status.shifted(clock::to_wall()), self.output)
    }
}

/// Adds the violations that cleared during the check to `status`, so that they still fail the check.
fn add_cleared(status: &mut Status, cleared: Vec<Finding>) {
    for finding in cleared.into_iter().rev().filter(|finding| finding.severity == Severity::Violation) {
        if !status.findings.iter().any(|listed| (listed.kind, &listed.subject) == (finding.kind, &finding.subject)) {
            let message = format!("{} (cleared during the check)", finding.message).into();
            status.findings.insert(0, Finding { message, ..finding });
        }
    }
}
