//! The command line: one module for each command.

pub mod flags;
mod inspect;
pub mod output;
mod predict;
mod process;
mod stored;
mod table;
mod watch;

use std::io::{self, Write};
use std::process::ExitCode;

use agent_engine::text::{Text, cut};
use clap::{CommandFactory, Parser, Subcommand};

const BAD_INPUT: u8 = 2;
const ERROR_CHARS: usize = 1500;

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
    match Cli::try_parse() {
        Ok(cli) => cli.command.run().unwrap_or_else(|error| refuse(&format!("pinwarden: {error:#}"))),
        Err(error) if error.use_stderr() && !is_fit_to_show(&error.to_string()) => refuse(&error.to_string()),
        Err(error) => error.exit(),
    }
}

fn is_fit_to_show(message: &str) -> bool {
    message.lines().all(|line| Text::from(line).to_string() == line)
}

/// An error can quote an argument or a path, so it is escaped and cut as any other outside text is.
fn refuse(message: &str) -> ExitCode {
    let lines: Vec<_> = cut(message, ERROR_CHARS).lines().map(|line| Text::from(line).to_string()).collect();
    // Nowhere is left to report a failure to write this.
    let _ = writeln!(io::stderr(), "{}", lines.join("\n"));
    ExitCode::from(BAD_INPUT)
}
