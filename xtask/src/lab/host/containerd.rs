//! containerd 2, for its NRI. Debian 12 has only 1.6, but the programs of Debian's `sid` run on it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::process::{output, tool};
use super::{apt, cache};

pub const PROGRAMS: [&str; 3] = ["containerd", "containerd-shim-runc-v2", "ctr"];
const SUITE: &str = "sid";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The directory that has [`PROGRAMS`].
pub fn with_nri() -> Result<PathBuf> {
    cache::entry("containerd", SUITE, fetch)
}

/// With package lists of its own, so that the host's stay as they are.
fn fetch(entry: &Path) -> Result<()> {
    let scratch = tempfile::tempdir_in(entry)?;
    let dir = scratch.path();
    let mirrors = output(tool("apt-get")?.args(["indextargets", "--format", "$(REPO_URI)", "Release: bookworm"]))?;
    let mirror = mirrors.lines().next().context("apt has no mirror of Debian 12")?;
    fs::write(dir.join("sources.list"), format!("deb [signed-by={KEYRING}] {mirror} {SUITE} main\n"))?;
    fs::create_dir_all(dir.join("lists/partial"))?;
    let settings = format!(
        "Dir::Etc::SourceList \"{0}/sources.list\"; Dir::Etc::SourceParts \"-\"; Dir::State::Lists \"{0}/lists\";\n\
         Dir::State::Status \"/dev/null\"; Dir::Cache \"{0}\"; Acquire::Languages \"none\";\n\
         #clear APT::Update::Post-Invoke-Success;\n#clear Acquire::IndexTargets::deb::DEP-11;\n",
        dir.display()
    );
    fs::write(dir.join("apt.conf"), settings)?;
    for command in [&["update"][..], &["download", "containerd"]] {
        output(tool("apt-get")?.current_dir(dir).args(["-qq", "-c", "apt.conf"]).args(command))?;
    }
    let mut files = fs::read_dir(dir)?.flatten().map(|file| file.path());
    let deb = files.find(|file| file.extension().is_some_and(|kind| kind == "deb")).context("no package came")?;
    apt::extract(&deb, dir)?;
    PROGRAMS.into_iter().try_for_each(|name| Ok(fs::rename(dir.join("usr/bin").join(name), entry.join(name))?))
}
