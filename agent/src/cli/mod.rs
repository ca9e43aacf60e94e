//! The command line: one module for each command.

pub mod flags;
mod inspect;
pub mod output;
mod predict;
mod stored;
mod table;
mod watch;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

const BAD_INPUT: u8 = 2;

/// Proves that Kubernetes containers run on the exclusive CPUs they were promised.
#[derive(Parser)]
#[command(name = "pinwarden", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Watch(watch::Command),
    #[command(flatten)]
    Inspect(inspect::Command),
    #[command(flatten)]
    Predict(predict::Command),
    #[command(flatten)]
    Stored(stored::Command),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Watch(command) => command.run(),
            Self::Inspect(command) => command.run(),
            Self::Predict(command) => command.run(),
            Self::Stored(command) => command.run(),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "pinwarden", &mut script);
                output::print(&String::from_utf8_lossy(&script))?;
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}

pub fn main() -> ExitCode {
    Cli::parse().command.run().unwrap_or_else(|error| {
        // Nowhere is left to report a failure to write this.
        let _ = writeln!(io::stderr(), "pinwarden: {error:#}");
        ExitCode::from(BAD_INPUT)
    })
}
