//! Commands that show how things stand.

mod checkpoint;
mod doctor;
#[cfg(test)]
mod examples;
mod explain;
mod status;
mod story;

pub(super) use self::status::status_text;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the running agent's CPU map, verdicts and findings
    Status(status::Args),
    /// Tell one pod's story: promise, cause, effect, resizes and next step
    Explain(explain::Args),
    /// Show what can be verified on this node, and how to mend what cannot
    Doctor(doctor::Args),
    /// Decode and verify a copy of kubelet's `cpu_manager_state`
    Checkpoint(checkpoint::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<std::process::ExitCode> {
        match self {
            Self::Status(args) => args.run(),
            Self::Explain(args) => args.run(),
            Self::Doctor(args) => args.run(),
            Self::Checkpoint(args) => args.run(),
        }
    }
}
