//! One module for each command, or for a group of commands that query the agents in the same way.

mod complete;
mod fit;
mod of_nodes;
mod of_pods;
mod plan;
mod replies;
mod report;
mod resize;
mod scheduling;
mod status;

use std::process::ExitCode;

use anyhow::Result;
use cli_common::commands::{checkpoint, replay, simulate};
use cli_common::output::{self, Output};

use crate::cluster::{Cluster, ClusterFlags};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Show what needs a person; with --node, that node's CPU map
    ///
    /// Exits 1 for any violation, else 3 if a node or a promise is unknown or still settling, else 0.
    Status(status::Args),
    /// Say whether a pod's trouble was its CPUs, the cause, and what to do next
    Explain(of_pods::Explain),
    /// List the times that a pod's CPUs were taken from it, worst first, each with its culprit
    Stalls(of_pods::Stalls),
    /// Say whether a resize would succeed, and which CPUs it would get
    Plan(plan::Plan),
    /// Plan a resize, ask, make it, and follow it until the threads use the new CPUs
    ///
    /// A workload's replicas are resized one at a time, and a `StatefulSet`'s template follows.
    /// Exits 1 if it would not succeed or did not, and 3 if it was not seen to end in time.
    Resize(resize::Resize),
    /// Ask every node whether it would admit a pod, and on which CPUs
    ///
    /// Exits 3 if a node is unknown, else 1 if none would admit it, else 0.
    Fit(fit::Args),
    /// Say whether the promises were kept over a period, as text, a page or a spreadsheet
    Report(report::Args),
    /// Show what each agent can verify, and how its node is tuned
    Doctor(of_nodes::Doctor),
    /// Save a node's view, with no secrets or environment values from pods
    Snapshot(of_nodes::Snapshot),
    /// Run admissions and resizes from files through the allocation engine; needs no cluster
    Simulate {
        #[command(flatten)]
        scenario: simulate::Args,
        #[command(flatten)]
        output: Output,
    },
    /// Decode and verify a copy of kubelet's `cpu_manager_state`; needs no cluster
    Checkpoint(checkpoint::Args),
    /// Judge a saved node view; needs no cluster
    Replay(replay::Args),
    /// Print a shell's completion script for the command kubectl-pinwarden
    Completions { shell: clap_complete::Shell },
    #[command(name = "__complete", hide = true, disable_help_flag = true)]
    Complete(complete::Args),
}

impl Command {
    /// Runs the command. `describe` builds the definition of the whole command line, for completions.
    pub(crate) async fn run(self, flags: &ClusterFlags, describe: fn() -> clap::Command) -> Result<ExitCode> {
        let cluster = async || Cluster::connect(flags).await;
        match self {
            Self::Status(args) => args.run(&cluster().await?).await,
            Self::Explain(args) => args.run(&cluster().await?).await,
            Self::Stalls(args) => args.run(&cluster().await?).await,
            Self::Plan(args) => args.run(&cluster().await?).await,
            Self::Resize(args) => Box::pin(args.run(&cluster().await?)).await,
            Self::Fit(args) => args.run(flags).await,
            Self::Report(args) => args.run(&cluster().await?).await,
            Self::Doctor(args) => args.run(&cluster().await?).await,
            Self::Snapshot(args) => args.run(&cluster().await?).await,
            Self::Simulate { scenario, output } => {
                // Never fall back to the local topology: the plugin does not run on the node.
                let no_machine = || {
                    anyhow::bail!(
                        "no file gives the node's topology; add the output of `lscpu -p` there, or `kubectl pinwarden snapshot --node NAME`"
                    )
                };
                scenario.run(output, no_machine).map(|()| ExitCode::SUCCESS)
            }
            Self::Checkpoint(args) => args.run(),
            Self::Replay(args) => args.run(),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut describe(), "kubectl-pinwarden", &mut script);
                output::print(&String::from_utf8_lossy(&script))?;
                Ok(ExitCode::SUCCESS)
            }
            Self::Complete(args) => args.run(flags, describe()).await,
        }
    }
}
