//! The part of set-up that needs the lab's code: the guest's disk, and Prometheus. The `setup` crate has the rest.

use std::fs;

use anyhow::Result;
use setup::progress::{self, Progress};
use setup::tools;
pub use setup::tools::{Purpose, programs};

use super::disks::Root;
use super::guest::Containerd;
use super::process::find;
use super::{apt, cache, containerd};

/// Installs and unpacks whatever `purpose` needs and this machine lacks.
pub fn set_up(purpose: Purpose) -> Result<()> {
    set_up_beside(purpose, |_| Ok(()))
}

/// Installs the tools, then runs `build` in parallel with the rest of set-up.
pub fn set_up_beside(purpose: Purpose, build: impl FnOnce(&Progress) -> Result<()>) -> Result<()> {
    // For most commands `cargo xtask` has installed the tools already, and then this takes no time.
    tools::ask_for_root(purpose)?;
    progress::show(|progress| {
        tools::install(purpose, progress)?;
        progress::side_by_side(|| build(progress), || unpack(purpose, progress))
    })
}

/// Unpacks the guest's disk, containerd 2 and Prometheus, as far as `purpose` needs them.
fn unpack(purpose: Purpose, progress: &Progress) -> Result<()> {
    if purpose >= Purpose::Demo {
        let _job = progress.start("the guest's disk", "unpacking packages");
        Root::get()?;
        containerd::programs(Containerd::V2)?;
    }
    if purpose >= Purpose::Test {
        let _job = progress.start("Prometheus", "unpacking");
        prometheus()?;
    }
    Ok(())
}

/// Unpacks Prometheus if it is missing. It is not installed, because Debian would start it as a service.
fn prometheus() -> Result<()> {
    const PROGRAMS: [&str; 2] = ["prometheus", "promtool"];
    if PROGRAMS.into_iter().all(|program| find(program).is_some()) {
        return Ok(());
    }
    let tools = cache::tools()?;
    eprintln!("Unpacking Prometheus into {}", tools.display());
    let scratch = tempfile::tempdir_in(cache::dir()?)?;
    apt::unpack(&["prometheus".into()], scratch.path())?;
    fs::create_dir_all(&tools)?;
    for program in PROGRAMS {
        fs::rename(scratch.path().join("usr/bin").join(program), tools.join(program))?;
    }
    Ok(())
}
