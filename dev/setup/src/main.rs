//! What `cargo xtask` starts. It takes the first step of the command, and hands over to `xtask` for the rest.

use std::env;
use std::os::unix::process::CommandExt;

use anyhow::{Context, Result};
use setup::steps::{Plan, Step};
use setup::tools::{self, Purpose};
use setup::{cargo, progress};

/// Installs the tools that the command needs, and then builds and starts `xtask`.
fn main() -> Result<()> {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let words: Vec<_> = arguments.iter().map(|argument| argument.to_str().unwrap_or_default()).collect();
    let build_xtask = |progress: &_| cargo::build("xtask", &["xtask"], progress);
    match Plan::of(&words) {
        Some(Plan::Setup(Purpose::Build)) => {
            Plan::Setup(Purpose::Build).announce(Step::Toolchain);
            progress::show(|progress| tools::install(Purpose::Build, progress))?;
            println!("Everything is in place.");
            return Ok(());
        }
        Some(plan) => {
            plan.announce(Step::Tools);
            tools::ask_for_root(plan.purpose())?;
            progress::show(|progress| {
                progress::side_by_side(|| build_xtask(progress), || tools::install(plan.purpose(), progress))
            })?;
        }
        None => progress::show(build_xtask)?,
    }
    let xtask = env::current_exe()?.with_file_name("xtask");
    Err(cargo::command_outside_run(&xtask).args(arguments).exec())
        .with_context(|| format!("cannot run {}", xtask.display()))
}
