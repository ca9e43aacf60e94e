//! The ways to install without Helm. Those that build the agent again are not part of `cargo xtask test`.

use std::process::Command;

use anyhow::Result;

use super::release::{catches_a_drift, import_image, wait_for_agent};
use crate::dist;
use crate::host::process::run;
use crate::host::{target_dir, workspace};
use crate::lab::{Lab, Pod};

/// Proves that the static image, installed from the least-privilege manifest, catches a drift.
pub fn static_image_from_plain_manifests(lab: &Lab) -> Result<()> {
    import_image(lab, &dist::build_static()?)?;
    let owner = lab.run(&Pod::exclusive("owner", 2, ""))?;
    let manifests = workspace().join("deploy/manifests/pinwarden-least-privilege.yaml");
    let manifests = format!("--filename={}", manifests.display());
    lab.kubectl(&["apply", &manifests])?;
    let outcome = wait_for_agent(lab).and_then(|()| catches_a_drift(lab, &owner));
    lab.kubectl(&["delete", &manifests, "--timeout=120s"])?;
    outcome
}

/// Proves that `cargo install --git` builds a working agent. It runs outside the checkout, to avoid its Cargo config.
pub fn installed_from_git_under_systemd(lab: &Lab) -> Result<()> {
    // Use a fresh target directory: Cargo assumes that git sources never change, and would link stale crates.
    let scratch = tempfile::tempdir_in(target_dir())?;
    let root = scratch.path().join("installed");
    let mut cargo = Command::new("cargo");
    cargo.current_dir("/").args(["install", "--locked", "pinwarden", "--git"]);
    cargo.arg(format!("file://{}", workspace().display()));
    run(cargo.arg("--root").arg(&root).arg("--target-dir").arg(scratch.path().join("target")))?;

    lab.put(&root.join("bin/pinwarden"), "/usr/local/bin/installed")?;
    catches_a_drift_under_the_unit(lab, "")
}

/// Proves that the shipped systemd unit lets the agent name writers with fanotify.
pub fn unit_allows_fanotify(lab: &Lab) -> Result<()> {
    lab.sh("ln -sf pinwarden /usr/local/bin/installed")?;
    catches_a_drift_under_the_unit(lab, "PINWARDEN_WRITE_PROBE=fanotify")
}

/// Checks that the agent catches a drift under the shipped unit, with `setting` in its environment file. The unit and
/// the binary are renamed, since the lab's own are called `pinwarden`.
fn catches_a_drift_under_the_unit(lab: &Lab, setting: &str) -> Result<()> {
    let unit = std::fs::read_to_string(workspace().join(dist::sources::UNIT))?;
    lab.undo_later("rm /etc/systemd/system/lab-installed.service /etc/default/pinwarden; systemctl daemon-reload");
    lab.write("/etc/systemd/system/lab-installed.service", unit.replace("bin/pinwarden", "bin/installed"))?;
    lab.sh("mkdir -p /etc/default")?;
    lab.write("/etc/default/pinwarden", format!("PINWARDEN_KUBECONFIG=/etc/kubernetes/admin.kubeconfig\n{setting}\n"))?;
    lab.sh("systemctl daemon-reload; systemctl start lab-installed")?;
    catches_a_drift(lab, &lab.run(&Pod::exclusive("owner", 2, ""))?)
}
