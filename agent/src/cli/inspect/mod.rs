//! Commands that show how things stand.

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self) -> anyhow::Result<std::process::ExitCode> {
        match self {}
    }
}
