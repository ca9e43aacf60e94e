//! Installs the tools that the build and the lab need and this machine lacks. It says what it will install first.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::process::{as_root, find, is_root, output, run};
use crate::progress::{Progress, side_by_side};
use crate::{apt, cache, cargo};

const BPF_LINKER: &str = "0.13.0";
/// The linker's LLVM must be no older than rustc's.
const LLVM: u32 = 22;

/// Each program, with the Debian package that has it.
const LAB_PROGRAMS: &[(&str, &str)] =
    &[("qemu-system-x86_64", "qemu-system-x86"), ("mke2fs", "e2fsprogs"), ("openssl", "openssl")];
const TEST_PROGRAMS: &[(&str, &str)] =
    &[("bpftool", "bpftool"), ("node", "nodejs"), ("npm", "npm"), ("chromium", "chromium")];

/// What the tools are installed for. Each purpose also needs the tools of the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// `cargo build`
    Build,
    /// `cargo xtask demo`
    Demo,
    /// Every test and scenario
    Test,
}

impl Purpose {
    pub const NAMES: [(&str, Self); 3] = [("build", Self::Build), ("demo", Self::Demo), ("test", Self::Test)];

    /// Parses the argument of `cargo xtask setup`.
    pub fn named(name: &str) -> Option<Self> {
        Self::NAMES.into_iter().find(|entry| entry.0 == name).map(|entry| entry.1)
    }

    /// The Debian packages that this purpose needs and the machine lacks.
    fn missing_packages(self) -> Vec<&'static str> {
        let lists = [(Self::Demo, LAB_PROGRAMS), (Self::Test, TEST_PROGRAMS)];
        lists.into_iter().filter(|list| self >= list.0).flat_map(|list| packages_of_missing(list.1)).collect()
    }
}

/// Makes `sudo` ask for its password now, if it will be needed, before progress lines can bury the prompt.
pub fn ask_for_root(purpose: Purpose) -> Result<()> {
    if is_root() || find("apt-get").is_none() {
        return Ok(());
    }
    let mut packages = missing_llvm_packages();
    packages.extend(purpose.missing_packages().into_iter().map(String::from));
    if packages.is_empty() {
        return Ok(());
    }
    let list = packages.join(" ");
    eprintln!("Root is needed to install with apt-get: {list}");
    as_root("true").and_then(|mut sudo| run(&mut sudo)).with_context(|| format!("cannot install {list}"))
}

/// Installs the missing tools for `purpose`, from Debian and conda-forge in parallel.
pub fn install(purpose: Purpose, progress: &Progress) -> Result<()> {
    ensure!(purpose == Purpose::Build || cfg!(target_arch = "x86_64"), "the lab needs an x86-64 machine");
    let from_conda = || {
        install_rust_source(progress)?;
        if purpose >= Purpose::Demo {
            let _job = progress.start("Kubernetes", "downloading");
            cache::kubernetes()?;
        }
        Ok(())
    };
    let from_debian = || {
        install_bpf_linker(progress)?;
        let _job = progress.start("Debian's packages", "installing");
        apt::install(&purpose.missing_packages())
    };
    side_by_side(from_debian, from_conda)
}

/// Installs the package of each program that is missing.
pub fn programs(programs: &[(&str, &str)]) -> Result<()> {
    apt::install(&packages_of_missing(programs))
}

/// The Debian packages of the programs that are not installed.
fn packages_of_missing<'a>(programs: &[(&str, &'a str)]) -> Vec<&'a str> {
    programs.iter().filter(|(name, _)| find(name).is_none()).map(|entry| entry.1).collect()
}

/// The value of the field `name` in `rustc -vV`.
fn rustc_detail(name: &str) -> Result<String> {
    let details = output(Command::new("rustc").arg("-vV"))?;
    let value = details.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    value.map(str::to_owned).with_context(|| format!("`rustc -vV` gives no {name}"))
}

/// Installs `rust-src` if it is missing, with rustup or else from conda-forge.
fn install_rust_source(progress: &Progress) -> Result<()> {
    let rustlib = PathBuf::from(output(Command::new("rustc").arg("--print=sysroot"))?.trim()).join("lib/rustlib");
    let present = || rustlib.join("src/rust/library/core").exists();
    if present() {
        return Ok(());
    }
    eprintln!("Installing rust-src into {}: the probes' `core` is built from source", rustlib.display());
    let _job = progress.start("rust-src", "downloading");
    match output(Command::new("rustup").args(["component", "add", "rust-src"])) {
        Ok(_) if present() => return Ok(()),
        Ok(_) => eprintln!("rustup does not manage this toolchain; trying conda-forge"),
        Err(_) => eprintln!("`rustup component add rust-src` did not work; trying conda-forge"),
    }
    let prefix = cache::conda("rust-src", &[&format!("rust-src={}", rustc_detail("release")?)])
        .context("rust-src is missing; `rustup component add rust-src` is the usual way to get it")?;
    let mut copy = if is_writable(&rustlib) { Command::new("cp") } else { as_root("cp")? };
    run(copy.arg("-R").arg(prefix.join("lib/rustlib/src")).arg(&rustlib))
}

fn is_writable(dir: &Path) -> bool {
    output(Command::new("test").arg("-w").arg(dir)).is_ok()
}

/// The missing packages that building `bpf-linker` needs; none if it is installed.
fn missing_llvm_packages() -> Vec<String> {
    if find("bpf-linker").is_some() {
        return Vec::new();
    }
    let needed = [format!("llvm-{LLVM}-dev"), format!("libpolly-{LLVM}-dev"), "libzstd-dev".into()];
    needed.into_iter().filter(|package| !apt::is_installed(package)).collect()
}

/// Builds and installs `bpf-linker` if it is missing.
fn install_bpf_linker(progress: &Progress) -> Result<()> {
    if find("bpf-linker").is_some() {
        return Ok(());
    }
    let rustc_llvm: u32 = rustc_detail("LLVM version")?.split('.').next().unwrap_or_default().parse()?;
    if rustc_llvm > LLVM {
        bail!("this rustc has LLVM {rustc_llvm}: use Rust 1.95, or put a bpf-linker for that LLVM on PATH");
    }
    let llvm_bin = PathBuf::from(format!("/usr/lib/llvm-{LLVM}/bin"));
    let job = progress.start("bpf-linker", "installing LLVM");
    apt::install(&missing_llvm_packages()).context("bpf-linker is missing, and building it needs LLVM")?;
    eprintln!("Installing bpf-linker {BPF_LINKER} with `cargo install`");
    let path = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths([llvm_bin].into_iter().chain(std::env::split_paths(&path)))?;
    let mut install = cargo::command_outside_run("cargo");
    install.env("PATH", path).args(["install", "bpf-linker", "--version", BPF_LINKER, "--locked"]);
    install.arg("--no-default-features").arg(format!("--features=llvm-{LLVM}"));
    // The linker's work is done in LLVM's library, so optimising the rest would only lengthen this build.
    install.args(["--debug", "--config=profile.dev.debug=false", "--config=profile.dev.debug-assertions=false"]);
    cargo::follow(&mut install, &job).context("cannot install bpf-linker")?;
    find("bpf-linker").map(drop).context("bpf-linker is installed; put cargo's bin directory on PATH")
}
