//! The command line. Nothing else in this crate imports it.

mod commands;
mod process;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use self::commands::Command;
/// Proves that Kubernetes containers run on the exclusive CPUs they were promised.
#[derive(Parser)]
#[command(name = "pinwarden", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

pub fn main() -> ExitCode {
    cli_common::exit::run(|cli: Cli| cli.command.run(Cli::command))
}
