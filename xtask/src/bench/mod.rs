//! Measures the agent beside its peers.

#[derive(clap::Subcommand)]
pub enum Task {}

impl Task {
    pub fn run(self) -> anyhow::Result<()> {
        match self {}
    }
}
