//! Fuzzes the project's parsers, with the targets in `dev/fuzz/`.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::host::process::{output, run};
use crate::host::{cache, workspace};

const FUZZ_DIR: &str = "dev/fuzz";
const CARGO_FUZZ: &str = "cargo-fuzz@0.13.2";
/// The parsers have no `unsafe` for a sanitizer to check, and without one the stable compiler will do.
const BUILD_FLAGS: [&str; 4] = ["--sanitizer=none", "--release", "--debug-assertions", "--codegen-units=16"];
/// The timeout in seconds for one input, past which it counts as a hang.
const HANG: u32 = 10;

#[derive(clap::Subcommand)]
pub enum Subcommand {
    /// Fuzzes each parser in turn; needs a C++ compiler
    Fuzz {
        /// The targets to run [default: all]
        targets: Vec<String>,
        /// How long to run each; with 0 they are only built and tried on what is in the corpus
        #[arg(long, default_value_t = 300)]
        seconds: u32,
    },
}

impl Subcommand {
    /// Builds and runs each chosen fuzz target, and fails if any finds a bad input.
    pub fn run(self) -> Result<()> {
        let Self::Fuzz { mut targets, seconds } = self;
        let tool = cache::entry("cargo-fuzz", CARGO_FUZZ, |root| {
            run(Command::new("cargo").args(["install", "--locked", "--debug", CARGO_FUZZ, "--root"]).arg(root))
        })?;
        let cargo_fuzz = |subcommand: &str| {
            let mut command = Command::new(tool.join("bin/cargo-fuzz"));
            command.current_dir(workspace()).args([subcommand, "--fuzz-dir", FUZZ_DIR]);
            command
        };
        let known: Vec<String> = output(&mut cargo_fuzz("list"))?.lines().map(String::from).collect();
        ensure!(targets.iter().all(|target| known.contains(target)), "the targets are {}", known.join(", "));
        if targets.is_empty() {
            targets = known;
        }

        let length = if seconds == 0 { "-runs=0".into() } else { format!("-max_total_time={seconds}") };
        let mut failed = Vec::new();
        for target in targets {
            run(cargo_fuzz("build").args(BUILD_FLAGS).arg(&target))?;
            // New inputs go to the first directory, so the seeds stay as they are.
            let dirs = ["corpus", "seeds"].map(|kind| workspace().join(FUZZ_DIR).join(kind).join(&target));
            fs::create_dir_all(&dirs[0])?;
            let mut fuzz = cargo_fuzz("run");
            fuzz.args(BUILD_FLAGS).arg(&target).args(dirs).args(["--", &length, &format!("-timeout={HANG}")]);
            if run(fuzz.args(["-verbosity=0", "-print_final_stats=1"])).is_err() {
                failed.push(target);
            }
        }
        ensure!(failed.is_empty(), "failed: {}; the inputs are in {FUZZ_DIR}/artifacts", failed.join(", "));
        Ok(())
    }
}
