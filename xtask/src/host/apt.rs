//! Debian's packages, unpacked and not installed.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use setup::apt::update;

use super::cache;
use super::process::{find, output, tool};

/// Runs `task`, and on failure retries once after `apt-get update`. Only the update needs root.
pub fn with_current_lists<T>(mut task: impl FnMut() -> Result<T>) -> Result<T> {
    ensure!(find("apt-get").is_some(), "the lab's guest is made of Debian 12's packages, so it needs such a host");
    task().or_else(|error| {
        eprintln!("Running `apt-get update`, because {error:#}");
        update()?;
        task()
    })
}

/// Lists `packages` and all their transitive dependencies.
pub fn closure(packages: &str) -> Result<Vec<String>> {
    closure_by(tool("apt-get")?, packages)
}

/// Lists `packages` and all their transitive dependencies, as resolved by the command `apt_get`.
pub fn closure_by(mut apt_get: Command, packages: &str) -> Result<Vec<String>> {
    // With no package counted as installed, the plan lists them all.
    let plan = output(
        apt_get
            .args(["--simulate", "--no-install-recommends", "-o", "Dir::State::status=/dev/null", "install"])
            .args(packages.split_whitespace()),
    )?;
    Ok(plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next()).map(str::to_owned).collect())
}

/// The package of the newest kernel in a series such as `6.1`, of a flavour such as `cloud-amd64`.
pub fn newest_kernel(mut apt_cache: Command, series: &str, flavour: &str) -> Result<String> {
    let (prefix, suffix) = (format!("linux-image-{series}."), format!("-{flavour}"));
    let names = output(apt_cache.args(["pkgnames", &prefix]))?;
    let numbers = |name: &&str| -> Vec<u32> {
        name.split(|letter: char| !letter.is_ascii_digit()).filter_map(|number| number.parse().ok()).collect()
    };
    let newest = names.lines().filter(|name| name.ends_with(&suffix)).max_by_key(numbers);
    let missing = || format!("apt has no {prefix}*{suffix}; the lab needs Debian 12 with its security updates");
    newest.map(str::to_owned).with_context(missing)
}

/// Makes an empty tree in which `/bin` and the like are links into `/usr`, as Debian's are.
pub fn new_tree(tree: &Path) -> Result<()> {
    for dir in ["bin", "sbin", "lib", "lib64"] {
        fs::create_dir_all(tree.join("usr").join(dir))?;
        symlink(format!("usr/{dir}"), tree.join(dir))?;
    }
    Ok(())
}

/// Downloads packages and puts their files under `tree`. Their install scripts do not run.
pub fn unpack(packages: &[String], tree: &Path) -> Result<()> {
    let debs = tempfile::tempdir_in(cache::dir()?)?;
    with_current_lists(|| output(tool("apt-get")?.current_dir(&debs).args(["-qq", "download"]).args(packages)))?;
    for deb in fs::read_dir(&debs)? {
        extract(&deb?.path(), tree)?;
    }
    Ok(())
}

/// Extracts a `.deb` into `tree`, without its documentation and locales.
pub fn extract(deb: &Path, tree: &Path) -> Result<()> {
    let mut contents = tool("dpkg-deb")?.arg("--fsys-tarfile").arg(deb).stdout(Stdio::piped()).spawn()?;
    // Without root the files are the user's, so set-user-ID bits would take root's rights away in the guest.
    output(
        tool("tar")?
            .args(["--extract", "--keep-directory-symlink", "--no-same-permissions", "--no-same-owner"])
            .args(["doc", "man", "locale"].map(|dir| format!("--exclude=./usr/share/{dir}")))
            .args(["--exclude=./var/run", "--directory"])
            .arg(tree)
            .stdin(contents.stdout.take().context("dpkg-deb has no output")?),
    )?;
    ensure!(contents.wait()?.success(), "cannot unpack {}", deb.display());
    Ok(())
}
