//! Sets up and builds what a command of the lab needs.

use anyhow::Result;
use setup::steps::{Plan, Step};

use crate::host::arm64;
use crate::host::cross;
use crate::host::setup::{Purpose, set_up_beside};

#[derive(clap::Args)]
pub struct Build {
    /// Uses the programs in target/debug as they are, with no set-up or build
    #[arg(long)]
    no_build: bool,
}

impl Build {
    /// Sets up and builds for `plan`, unless `--no-build` was given.
    pub(super) fn run(&self, plan: Plan) -> Result<()> {
        if self.no_build { Ok(()) } else { build(plan) }
    }

    /// Cross-compiles the arm64 guest's programs, unless `--no-build` was given.
    pub(super) fn run_for_arm64(&self) -> Result<()> {
        let programs = arm64::PROGRAMS.map(|program| format!("--bin={program}")).join(" ");
        if self.no_build { Ok(()) } else { cross::cargo("build", &programs) }
    }
}

/// Builds the programs that `plan` needs, in parallel with set-up.
pub(super) fn build(plan: Plan) -> Result<()> {
    plan.announce(Step::AgentAndGuest);
    // Scenarios also run the other programs, such as `probe-check`.
    let programs: &[&str] = if plan.purpose() == Purpose::Demo {
        &["pinwarden", "kubectl-pinwarden", "lab-guest", "follow-cpus"]
    } else {
        &[]
    };
    set_up_beside(plan.purpose(), |progress| setup::cargo::build("the agent", programs, progress))
}
