//! Commands that ask the allocation engine.

mod plan;
mod simulate;
mod text;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Say whether a resize would succeed on this node, and which CPUs it would get
    Plan(plan::Plan),
    /// Run a scenario of admissions and resizes through the allocation engine
    Simulate(simulate::Simulate),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Plan(command) => command.run(),
            Self::Simulate(command) => command.run(),
        }?;
        Ok(ExitCode::SUCCESS)
    }
}
