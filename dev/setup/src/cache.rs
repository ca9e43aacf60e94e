//! Downloads, and what is built from them, kept outside the checkout so that all checkouts share them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

pub use crate::dirs::{cache as dir, tools};
use crate::process::{find, run};

const KUBERNETES: &[&str] = &[
    "kubernetes-node=1.34.3",
    "kubernetes-server=1.34.3",
    "kubernetes-client=1.34.3",
    "kubernetes-helm",
    "etcd",
    "runc=1.4.1",
];

/// Returns a cached directory, which `fill` builds. It is rebuilt if `recipe` changes or `fill` was interrupted.
pub fn entry(name: &str, recipe: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let entry = dir()?.join(format!("{name}-{}", &sha256(recipe.as_bytes())[..8]));
    let lock = File::create(entry.with_extension("lock"))?;
    lock.lock()?;
    let complete = entry.join(".complete");
    if !complete.exists() {
        if entry.exists() {
            fs::remove_dir_all(&entry)?;
        }
        fs::create_dir(&entry)?;
        fill(&entry)?;
        fs::write(complete, recipe)?;
    }
    Ok(entry)
}

/// The SHA-256 of `bytes`, in hexadecimal.
pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().concat()
}

/// Installs `packages` from conda-forge unless they are cached, and returns their prefix.
pub fn conda(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let recipe = packages.join(" ");
    let entry = entry(name, &recipe, |entry| {
        let client = ["micromamba", "mamba", "conda"].into_iter().find_map(find).with_context(|| {
            format!("{recipe} must come from conda-forge: install micromamba (one file, no root), mamba or conda")
        })?;
        eprintln!("Downloading {recipe} from conda-forge into {}", entry.display());
        run(std::process::Command::new(client)
            .env("MAMBA_ROOT_PREFIX", dir()?.join("mamba"))
            .args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"])
            .arg(entry.join("prefix"))
            .args(packages))
    })?;
    Ok(entry.join("prefix"))
}

/// The prefix whose `bin` has Kubernetes, etcd, helm and runc.
pub fn kubernetes() -> Result<PathBuf> {
    conda("kubernetes", KUBERNETES)
}
