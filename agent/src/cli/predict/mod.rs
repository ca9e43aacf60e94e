//! Commands that ask the allocation engine.

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self) -> anyhow::Result<std::process::ExitCode> {
        match self {}
    }
}
