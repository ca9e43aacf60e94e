//! `release`: undoes `manage` and the shield.

use std::process::ExitCode;

use crate::config::{NodeFlags, StateDir};
use crate::enforce::{self, ReleaseFlags, Released, StoreAfterRelease, SystemdSocket};
use cli_common::output::Output;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    node: NodeFlags,
    #[command(flatten)]
    state_dir: StateDir,
    #[command(flatten)]
    systemd: SystemdSocket,
    #[command(flatten)]
    flags: ReleaseFlags,
    #[command(flatten)]
    output: Output,
}

impl Args {
    /// The state directory that `release` works on.
    pub(super) fn state_dir(&self) -> &std::path::Path {
        &self.state_dir.path
    }

    /// Runs `pinwarden release`.
    pub(crate) fn run(&self) -> anyhow::Result<ExitCode> {
        let released = enforce::release(&self.node, &self.state_dir.path, &self.systemd, &self.flags)?;
        self.output.show(&released, as_text)?;
        Ok(if released.failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

/// The text that `release` prints.
fn as_text(released: &Released) -> String {
    let mut lines = vec![
        match &released.cpus {
            Some(cpus) => format!(
                "Containers given CPUs {cpus}: {}\nContainers whose cpusets are not from manage, and stay: {}",
                released.containers, released.left_alone
            ),
            None => "No cpuset was changed: kubelet's policy is static, so they are kubelet's.".to_owned(),
        },
        format!("Pods whose annotations were removed: {}", released.pods),
        match released.store {
            StoreAfterRelease::Absent => {
                "There is no store: manage has not run with this state directory, or was undone."
            }
            StoreAfterRelease::Removed => "The store is removed.",
            StoreAfterRelease::Kept => "The store and the annotations are kept for the next attempt.",
        }
        .to_owned(),
    ];
    lines.extend(
        (released.unshielded > 0).then(|| format!("Settings that the shield gave back: {}", released.unshielded)),
    );
    lines.extend(released.failures.iter().map(|failure| format!("Not done: {failure}")));
    lines.join("\n")
}
