//! One module for each command. Their order here is that of `--help` and of `docs/cli.md`.

mod check;
mod doctor;
mod explain;
mod plan;
mod relay;
mod release;
mod report;
mod run;
mod simulate;
mod snapshot;
mod stalls;
mod status;
mod uninstall_hook;

use std::process::ExitCode;

use cli_common::commands::{checkpoint, replay};

use cli_common::output;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Run the agent
    Run(Box<run::Args>),
    /// Watch this node once, with nothing installed, and print the status
    ///
    /// Beside a running agent it attaches no probe, and gives the agent's judgement, by the agent's settings; an open incident then
    /// counts as a violation.
    /// Exits 1 for any violation, else 3 if anything is unknown or still settling, else 0.
    Check(Box<check::Args>),
    /// Save the node view, with no secrets or environment values from pods
    Snapshot(Box<snapshot::Args>),
    /// Judge a saved node view; needs no privileges, and exits as `check` does
    Replay(replay::Args),
    /// Show the running agent's CPU map, verdicts and findings
    Status(status::Args),
    /// Tell one pod's story: promise, cause, effect, resizes and next step
    Explain(explain::Args),
    /// List the times that a pod's CPUs were taken from it, worst first, each with its culprit
    Stalls(stalls::Args),
    /// Show what can be verified on this node, and how to mend what cannot
    Doctor(doctor::Args),
    /// Decode and verify a copy of kubelet's `cpu_manager_state`
    Checkpoint(checkpoint::Args),
    /// Say whether a resize would succeed on this node, and which CPUs it would get
    Plan(plan::Args),
    /// Run a scenario of admissions and resizes through the allocation engine
    Simulate(simulate::Args),
    /// Show how long each promise was held, settling, broken and unknown, with the incidents
    Report(report::Args),
    /// Undo manage and the shield on this node: give back what they took, and remove the annotations and the stores
    Release(Box<release::Args>),
    /// Hold manage's NRI connection; the agent and the runtime start this
    #[command(hide = true)]
    Relay(relay::Args),
    /// The steps of the chart's hook for `helm uninstall`
    #[command(hide = true, subcommand)]
    UninstallHook(Box<uninstall_hook::Step>),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    /// Runs the subcommand. `describe` builds clap's definition of the whole CLI, for completions.
    pub(super) fn run(self, describe: fn() -> clap::Command) -> anyhow::Result<ExitCode> {
        match self {
            Self::Run(args) => args.run(),
            Self::Check(args) => args.run(),
            Self::Snapshot(args) => args.run(),
            Self::Replay(args) => args.run(),
            Self::Status(args) => args.run(),
            Self::Explain(args) => args.run(),
            Self::Stalls(args) => args.run(),
            Self::Doctor(args) => args.run(),
            Self::Checkpoint(args) => args.run(),
            Self::Plan(args) => args.run().map(|()| ExitCode::SUCCESS),
            Self::Simulate(args) => args.run().map(|()| ExitCode::SUCCESS),
            Self::Report(args) => args.run(),
            Self::Release(args) => args.run(),
            Self::Relay(args) => args.run(),
            Self::UninstallHook(step) => step.run(),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut describe(), "pinwarden", &mut script);
                output::print(&String::from_utf8_lossy(&script))?;
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}
