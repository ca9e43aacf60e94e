//! Builds and checks what a release ships.

mod checks;
pub mod dashboards;
mod generated;
pub mod image;
mod platforms;
mod plugin;
pub mod sources;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub use self::checks::check;
use self::sources::{UNIT, read};
use crate::host::cross;
use crate::host::process::{output, run};
use crate::host::setup::{Purpose, set_up};
use crate::host::{cache, target_dir, workspace};

const ARM64_BINARY: &str = "pinwarden-arm64";

#[derive(clap::Subcommand)]
pub enum Subcommand {
    /// Builds static binaries and an OCI image for x86-64 and arm64, shell completions, a systemd unit and the kubectl plugin into target/dist
    Dist {
        /// Packs the build in target/debug as it is, for this machine alone and with the libraries that it needs
        #[arg(long)]
        debug: bool,
        /// Where the files will be published, for krew's manifest
        #[arg(long, default_value = "https://example.org/pinwarden")]
        url: String,
    },
    /// Rewrites the dashboards, the chart's files and the plain manifests from their sources
    Generate {
        /// Changes nothing, and checks them together with the chart and the alerts
        #[arg(long)]
        check: bool,
    },
}

impl Subcommand {
    /// Runs a packaging command of `xtask`.
    pub fn run(self) -> Result<()> {
        match self {
            Self::Dist { debug, url } => {
                let binary = if debug { debug_binary() } else { build_static()? };
                let plugin =
                    if debug { binary.with_file_name(plugin::PROGRAM) } else { build_program(plugin::PROGRAM)? };
                let arm64 = (!debug && cfg!(target_arch = "x86_64")).then(build_for_arm64).transpose()?;
                print!(
                    "{}",
                    pack(&binary, arm64.as_deref(), &plugin::files(&plugin, &url)?, &target_dir().join("dist"))?
                );
                Ok(())
            }
            Self::Generate { check: true } => check(),
            Self::Generate { check: false } => generated::each(|path, text| Ok(fs::write(path, text)?)),
        }
    }
}

/// The path of the agent's development build.
pub fn debug_binary() -> PathBuf {
    target_dir().join("debug/pinwarden")
}

/// Installs the build's tools, builds the agent as a static release binary, and returns its path.
pub fn build_static() -> Result<PathBuf> {
    set_up(Purpose::Build)?;
    build_program("pinwarden")
}

/// Builds the agent as a static arm64 binary, and returns its path.
fn build_for_arm64() -> Result<PathBuf> {
    cross::cargo("rustc", &static_build("pinwarden"))?;
    Ok(cross::output_dir("release").join("pinwarden"))
}

/// The `cargo rustc` arguments for a static build. `crt-static` goes to the final crate alone: procedural macros cannot
/// be built with it, and the dependencies stay those of a plain release build.
fn static_build(name: &str) -> String {
    format!("--locked --release --package {name} --bin {name} -- -C target-feature=+crt-static")
}

/// Builds a static release binary, checks that it needs no shared library, and returns its path.
fn build_program(name: &str) -> Result<PathBuf> {
    run(Command::new("cargo").arg("rustc").args(static_build(name).split(' ')).current_dir(workspace()))?;
    let binary = target_dir().join("release").join(name);
    let libraries = image::libraries(&binary)?;
    ensure!(libraries.is_empty(), "{} is not static: it needs {libraries:?}", binary.display());
    Ok(binary)
}

/// Writes the release's files and their checksums into `dir`, and returns a listing of them.
fn pack(binary: &Path, arm64: Option<&Path>, plugin: &[(String, Vec<u8>)], dir: &Path) -> Result<String> {
    let mut files = vec![
        ("pinwarden", read(binary)?),
        ("pinwarden-image.tar", image::archive(binary, arm64)?),
        ("pinwarden.service", read(&workspace().join(UNIT))?),
    ];
    for (shell, name) in [
        ("bash", "completions/pinwarden.bash"),
        ("zsh", "completions/_pinwarden"),
        ("fish", "completions/pinwarden.fish"),
    ] {
        files.push((name, output(Command::new(binary).args(["completions", shell]))?.into()));
    }
    files.extend(arm64.map(read).transpose()?.map(|bytes| (ARM64_BINARY, bytes)));
    files.extend(plugin.iter().map(|(name, bytes)| (name.as_str(), bytes.clone())));
    let sums: Vec<_> = files.iter().map(|(name, bytes)| format!("{}  {name}\n", cache::sha256(bytes))).collect();
    files.push(("SHA256SUMS", sums.concat().into()));

    fs::create_dir_all(dir.join("completions"))?;
    let mut listing = Vec::new();
    for (name, bytes) in files {
        let path = dir.join(name);
        fs::write(&path, &bytes).with_context(|| format!("cannot write {}", path.display()))?;
        listing.push(format!("{:>8} KiB  {}\n", bytes.len().div_ceil(1024), path.display()));
    }
    for name in ["pinwarden"].into_iter().chain(arm64.and(Some(ARM64_BINARY))) {
        fs::set_permissions(dir.join(name), binary.metadata()?.permissions())?;
    }
    Ok(listing.concat())
}
