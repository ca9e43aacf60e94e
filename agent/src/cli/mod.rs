//! The command line. Nothing else in this crate imports it.

mod commands;
mod process;

use std::process::ExitCode;

pub use agent_cli::output;
use clap::{CommandFactory, Parser};

use self::commands::Command;
// Its path in 0.1.0.
#[doc(hidden)]
pub use crate::config as flags;

/// Proves that Kubernetes containers run on the exclusive CPUs they were promised.
#[derive(Parser)]
#[command(name = "pinwarden", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

pub fn main() -> ExitCode {
    agent_cli::exit::run(|cli: Cli| cli.command.run(Cli::command))
}
