//! Commands that watch the node or judge a saved view of it.

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self) -> anyhow::Result<std::process::ExitCode> {
        match self {}
    }
}
