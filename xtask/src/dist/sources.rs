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

pub(super) fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

pub(super) fn read_source(file: &str) -> Result<String> {
    Ok(String::from_utf8(read(&workspace().join(file))?)?)
}

/// `helm`, with no cluster.
pub(super) fn helm() -> Result<Command> {
    let mut helm = Command::new(cache::kubernetes()?.join("bin/helm"));
    helm.current_dir(workspace()).env("KUBECONFIG", "/dev/null");
    Ok(helm)
}

/// The chart as YAML, given `helm template`'s flags.
pub(super) fn render(flags: &str) -> Result<String> {
    output(helm()?.args(["template", "pinwarden", CHART, "--namespace=pinwarden"]).args(flags.split_whitespace()))
}
