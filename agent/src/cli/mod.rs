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

/// Parses the command line of `pinwarden`, and runs the command.
pub fn main() -> ExitCode {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    // The runtime starts its plugins with no arguments.
    if arguments.len() == 1 && std::env::var_os(crate::nri::CONNECTED_SOCKET).is_some() {
        arguments.push("relay".into());
    }
    cli_common::exit::run(arguments, |cli: Cli| cli.command.run(Cli::command))
}
