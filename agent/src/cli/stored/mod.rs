//! Commands that work on the state directory, whether or not the agent runs.

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self) -> anyhow::Result<std::process::ExitCode> {
        match self {}
    }
}
