//! Where the checkout, its builds and the downloads are.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.ancestors().nth(2).unwrap_or(package)
}

/// Cargo's target directory.
pub fn target_dir() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// The lab's cache directory, created if missing: `PINWARDEN_LAB_CACHE`, or `pinwarden-lab` in the user's cache.
pub fn cache() -> Result<PathBuf> {
    let var = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user_cache = || var("XDG_CACHE_HOME").or_else(|| Some(var("HOME")?.join(".cache")));
    let dir = var("PINWARDEN_LAB_CACHE").or_else(|| Some(user_cache()?.join("pinwarden-lab")));
    let dir = std::path::absolute(dir.context("set PINWARDEN_LAB_CACHE to a directory for the lab's downloads")?)?;
    fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
    Ok(dir)
}

/// The directory of the programs that set-up has unpacked.
pub fn tools() -> Result<PathBuf> {
    Ok(cache()?.join("tools"))
}
