//! The checkout's files that a release is made from.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::host::process::output;
use crate::host::{cache, workspace};

pub const CHART: &str = "deploy/helm/pinwarden";
pub const UNIT: &str = "deploy/systemd/pinwarden.service";
pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Reads a file, with its path in any error.
pub(super) fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Reads a text file by its path in the checkout.
pub(super) fn read_source(file: &str) -> Result<String> {
    Ok(String::from_utf8(read(&workspace().join(file))?)?)
}

/// A `helm` command with no access to any cluster.
pub(super) fn helm() -> Result<Command> {
    let mut helm = Command::new(cache::kubernetes()?.join("bin/helm"));
    helm.current_dir(workspace()).env("KUBECONFIG", "/dev/null");
    Ok(helm)
}

/// Runs `helm template` on the chart with `flags`, and returns the YAML.
pub(super) fn render(flags: &str) -> Result<String> {
    output(helm()?.args(["template", "pinwarden", CHART, "--namespace=pinwarden"]).args(flags.split_whitespace()))
}
