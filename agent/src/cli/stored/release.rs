//! `release`: undoes `manage`.

use std::process::ExitCode;

use crate::cli::flags::{NodeFlags, StateDir};
use crate::cli::output::Output;
use crate::enforce::{self, Released, SystemdSocket};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    node: NodeFlags,
    #[command(flatten)]
    state_dir: StateDir,
    #[command(flatten)]
    systemd: SystemdSocket,
    #[command(flatten)]
    output: Output,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let released = enforce::release(&self.node, &self.state_dir.path, &self.systemd)?;
        self.output.show(&released, as_text)?;
        Ok(if released.failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn as_text(released: &Released) -> String {
    let mut lines = vec![
        match &released.cpus {
            Some(cpus) => format!("Containers given CPUs {cpus}: {}", released.containers),
            None => "No cpuset was changed: kubelet's policy is static, so they are kubelet's.".to_owned(),
        },
        format!("Pods whose annotations were removed: {}", released.pods),
        "The store is removed.".to_owned(),
    ];
    lines.extend(released.failures.iter().map(|failure| format!("Not done: {failure}")));
    lines.join("\n")
}
