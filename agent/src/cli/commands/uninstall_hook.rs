//! `uninstall-hook`: what the chart's pods run after `helm uninstall` has deleted the agents.

use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use cli_common::moment::parse_span;
use tracing::level_filters::LevelFilter;

use super::release;
use crate::config::NodeFlags;
use crate::uninstall;

#[derive(clap::Subcommand)]
pub(crate) enum Step {
    /// Wait for this node's agent to exit, and then run `release`
    Release(release::Args),
    /// Do nothing until stopped, as a `DaemonSet`'s container must
    Idle,
    /// Wait until each pod of that `DaemonSet` has released its node, and name the nodes that have not
    Wait {
        daemonset: String,
        #[arg(long, value_parser = parse_span)]
        timeout: Duration,
        #[command(flatten)]
        node: NodeFlags,
    },
}

impl Step {
    /// Runs one step of the chart's uninstall hook.
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Release(args) => {
                uninstall::wait_for_agent_to_exit(args.state_dir())?;
                args.run()
            }
            Self::Idle => loop {
                thread::park();
            },
            Self::Wait { daemonset, timeout, node } => {
                crate::cli::process::block_on(
                    LevelFilter::INFO,
                    uninstall::wait_for_nodes(&node, &daemonset, timeout),
                )?;
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}
