//! Commands that work on the state directory, whether or not the agent runs.

mod release;
mod report;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show how long each promise was held, settling, broken and unknown, with the incidents
    Report(report::Args),
    /// Undo manage on this node: give back the CPUs that it took, and remove the annotations and the store
    Release(Box<release::Args>),
}

impl Command {
    pub fn run(self) -> anyhow::Result<std::process::ExitCode> {
        match self {
            Self::Report(args) => args.run(),
            Self::Release(args) => args.run(),
        }
    }
}
