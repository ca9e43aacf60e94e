//! Builds the probes for the BPF target, so that the agent can embed them.
//!
//! The nested build sets all of its own options, because `cargo install` reads no `.cargo/config.toml`.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

const TARGET: &str = "bpfel-unknown-none";
const SET_UP: &str = "run `cargo xtask setup` in a clone of pinwarden";

/// Builds the eBPF probes, for the agent to embed.
fn main() -> ExitCode {
    for source in ["../agent-ebpf", "../agent-common"] {
        println!("cargo::rerun-if-changed={source}");
    }
    match check_toolchain().and_then(|()| build()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(problem) => {
            println!("cargo::error={problem}");
            ExitCode::FAILURE
        }
    }
}

/// Reads an environment variable, naming it in the error.
fn env_var(name: &str) -> Result<String, String> {
    env::var(name).map_err(|error| format!("{name}: {error}"))
}

/// Runs `program` and returns its trimmed stdout, or `None` if it fails.
fn output_of(program: &str, argument: &str) -> Option<String> {
    let output = Command::new(program).arg(argument).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// Checks for what the BPF build needs: a little-endian target, `rust-src` and `bpf-linker`.
fn check_toolchain() -> Result<(), String> {
    if env_var("CARGO_CFG_TARGET_ENDIAN")? != "little" {
        return Err("the probes need a little-endian machine".into());
    }
    let sysroot = output_of(&env_var("RUSTC")?, "--print=sysroot").ok_or("rustc does not name its sysroot")?;
    if !Path::new(&sysroot).join("lib/rustlib/src/rust/library/core").exists() {
        return Err(format!("the probes need the rust-src component: {SET_UP}"));
    }
    output_of("bpf-linker", "--version").map(drop).ok_or_else(|| format!("the probes need bpf-linker: {SET_UP}"))
}

/// The nested build's target directory, shared by every profile and clippy so that `core` is built once.
/// It cannot be the outer build's directory, which cargo has locked.
fn target_dir(out_dir: &Path) -> PathBuf {
    let outer = out_dir.ancestors().take(5).find(|dir| dir.join("CACHEDIR.TAG").exists());
    outer.unwrap_or(out_dir).join("probes")
}

/// Builds the probes and copies the object to `$OUT_DIR/probes.o`.
fn build() -> Result<(), String> {
    let out_dir = PathBuf::from(env_var("OUT_DIR")?);
    let target_dir = target_dir(&out_dir);
    let arch = format!("--cfg=bpf_target_arch=\"{}\"", env_var("CARGO_CFG_TARGET_ARCH")?);

    let mut cargo = Command::new(env_var("CARGO")?);
    cargo.args(["build", "--manifest-path=../agent-ebpf/Cargo.toml", "-Zbuild-std=core", "--profile=probes"]);
    cargo.args(["--target", TARGET, "--target-dir"]).arg(&target_dir);
    for setting in ["inherits='release'", "opt-level=3", "debug=2", "strip=false", "codegen-units=1", "lto=true"] {
        cargo.arg(format!("--config=profile.probes.{setting}"));
    }
    // Lets the stable compiler build `core` for a target that ships without it.
    cargo.env("RUSTC_BOOTSTRAP", "1");
    // These replace the outer build's flags, such as `+crt-static`.
    cargo.env("CARGO_ENCODED_RUSTFLAGS", [&arch, "-Ctarget-cpu=v3", "-Clink-arg=--btf"].join("\x1f"));
    for outer in ["RUSTC_WORKSPACE_WRAPPER", "CARGO_BUILD_BUILD_DIR"] {
        cargo.env_remove(outer);
    }

    let status = cargo.status().map_err(|error| format!("cannot run cargo: {error}"))?;
    if !status.success() {
        return Err(format!("the probes did not build; if the linker is at fault, {SET_UP}"));
    }
    let object = target_dir.join(TARGET).join("probes/probes");
    fs::copy(&object, out_dir.join("probes.o")).map(drop).map_err(|error| format!("{}: {error}", object.display()))
}
