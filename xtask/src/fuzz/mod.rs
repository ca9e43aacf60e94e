//! Fuzzes the project's parsers.

#[derive(clap::Subcommand)]
pub enum Task {}

impl Task {
    pub fn run(self) -> anyhow::Result<()> {
        match self {}
    }
}
