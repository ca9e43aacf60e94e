//! Builds for arm64 on x86-64.

use std::path::PathBuf;

use anyhow::Result;
use setup::apt;
use setup::cargo::command_outside_run;

use crate::host::process::run;
use crate::host::{target_dir, workspace};

const TARGET: &str = "aarch64-unknown-linux-gnu";
const PACKAGES: [&str; 2] = ["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"];

/// Where a profile's arm64 programs go. In a shared directory, build scripts that watch `RUSTC_BOOTSTRAP` would rerun.
pub fn output_dir(profile: &str) -> PathBuf {
    target_dir().join("arm64").join(TARGET).join(profile)
}

/// Runs Cargo for arm64. The standard library is built from source, as for the probes, so no other toolchain is needed.
pub fn cargo(subcommand: &str, arguments: &str) -> Result<()> {
    apt::install(&PACKAGES.into_iter().filter(|package| !apt::is_installed(package)).collect::<Vec<_>>())?;
    let mut cargo = command_outside_run("cargo");
    cargo.current_dir(workspace()).env("RUSTC_BOOTSTRAP", "1").env("CARGO_TARGET_DIR", target_dir().join("arm64"));
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc");
    run(cargo
        .args([subcommand, "-Zbuild-std=std,panic_abort,panic_unwind", "--target", TARGET])
        .args(arguments.split(' ')))
}
