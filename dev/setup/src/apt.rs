//! Installs Debian's packages on the host.

use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};

use crate::process::{as_root, find, output, run};

/// Whether this process has updated the package lists. Held while apt runs, which refuses to run twice at once.
static UPDATED: Mutex<bool> = Mutex::new(false);

/// Whether a Debian package is installed.
pub fn is_installed(package: &str) -> bool {
    let state = output(Command::new("dpkg-query").args(["--show", "--showformat=${db:Status-Status}", package]));
    state.is_ok_and(|state| state == "installed")
}

/// Installs `packages` as root, updating the package lists first if this process has not.
pub fn install(packages: &[impl AsRef<str>]) -> Result<()> {
    let packages: Vec<_> = packages.iter().map(AsRef::as_ref).collect();
    if packages.is_empty() {
        return Ok(());
    }
    let list = packages.join(" ");
    ensure!(find("apt-get").is_some(), "this is not Debian; install its equivalent of: {list}");
    eprintln!("Installing with apt-get: {list}");
    let mut updated = UPDATED.lock().unwrap_or_else(PoisonError::into_inner);
    let mut install = || {
        if !*updated {
            update()?;
            *updated = true;
        }
        // With a pty of its own, dpkg would put our terminal in raw mode while other jobs print to it.
        let command =
            "DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends -o Dpkg::Use-Pty=0";
        output(as_root("env")?.args(command.split(' ')).args(&packages).stdin(Stdio::null())).map(drop)
    };
    install().with_context(|| format!("cannot install {list}"))
}

/// Runs `apt-get update` as root.
pub fn update() -> Result<()> {
    run(as_root("apt-get")?.args(["-qq", "update"]))
}
