//! One of Debian's suites, with package lists of its own, so that the host's stay as they are.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::process::{output, tool};
use super::{apt, cache};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub struct Suite(TempDir);

impl Suite {
    /// Downloads the package lists of the suite `name`, from the mirror that the host uses.
    pub fn open(name: &str, architecture: &str) -> Result<Self> {
        let suite = Self(tempfile::tempdir_in(cache::dir()?)?);
        let dir = suite.0.path();
        let known = if name.ends_with("-security") { "Release: bookworm-security" } else { "Release: bookworm" };
        let mirrors = output(tool("apt-get")?.args(["indextargets", "--format", "$(REPO_URI)", known]))?;
        let mirror = mirrors.lines().next().with_context(|| format!("apt has no mirror with `{known}`"))?;
        fs::write(dir.join("sources.list"), format!("deb [signed-by={KEYRING}] {mirror} {name} main\n"))?;
        fs::create_dir_all(dir.join("lists/partial"))?;
        let settings = format!(
            "Dir::Etc::SourceList \"{0}/sources.list\"; Dir::Etc::SourceParts \"-\"; Dir::State::Lists \"{0}/lists\";\n\
             Dir::State::Status \"/dev/null\"; Dir::Cache \"{0}\"; Acquire::Languages \"none\";\n\
             APT::Architecture \"{architecture}\"; APT::Architectures \"{architecture}\";\n\
             #clear APT::Update::Post-Invoke-Success;\n#clear Acquire::IndexTargets::deb::DEP-11;\n",
            dir.display()
        );
        fs::write(dir.join("apt.conf"), settings)?;
        output(suite.tool("apt-get")?.args(["-qq", "update"]))?;
        Ok(suite)
    }

    /// An `apt-get` or `apt-cache` command that uses this suite's package lists.
    pub fn tool(&self, program: &str) -> Result<Command> {
        let mut command = tool(program)?;
        command.arg("-c").arg(self.0.path().join("apt.conf"));
        Ok(command)
    }

    /// Downloads packages from this suite and extracts them under `tree`, like [`apt::unpack`].
    pub fn unpack(&self, packages: &[String], tree: &Path) -> Result<()> {
        let debs = tempfile::tempdir_in(&self.0)?;
        output(self.tool("apt-get")?.current_dir(&debs).args(["-qq", "download"]).args(packages))?;
        fs::read_dir(&debs)?.try_for_each(|deb| apt::extract(&deb?.path(), tree))
    }
}
