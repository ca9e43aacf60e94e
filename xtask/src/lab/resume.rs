//! Remembers which scenarios have passed, so that `--resume` can go on with an interrupted run.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use setup::cache::sha256;

/// The programs under test. A pass says nothing about another build of them.
const PROGRAMS: [&str; 2] = ["pinwarden", "kubectl-pinwarden"];

/// A file with the build's fingerprint on its first line, and then a line for each scenario that has passed.
pub struct Passes {
    file: File,
    names: BTreeSet<String>,
}

impl Passes {
    /// Begins a new run at `path`, discarding the record of the last run.
    pub fn start(path: &Path, build: &str) -> Result<Self> {
        fs::write(path, format!("{build}\n")).with_context(|| format!("cannot write {}", path.display()))?;
        Self::resume(path, build)
    }

    /// Continues the run that is recorded at `path`. Fails if that was of another build.
    pub fn resume(path: &Path, build: &str) -> Result<Self> {
        let text =
            fs::read_to_string(path).with_context(|| format!("there is no run to resume in {}", path.display()))?;
        let mut lines = text.lines();
        ensure!(
            lines.next() == Some(build),
            "the programs have changed since that run; start it again without --resume"
        );
        Ok(Self { file: File::options().append(true).open(path)?, names: lines.map(String::from).collect() })
    }

    /// Whether the scenario has passed in this run.
    pub fn contains(&self, scenario: &str) -> bool {
        self.names.contains(scenario)
    }

    /// Appends a scenario that has passed to the file.
    pub fn record(&mut self, scenario: &str) -> Result<()> {
        Ok(writeln!(self.file, "{scenario}")?)
    }
}

/// A hash of the programs under test in `dir`.
pub fn fingerprint(dir: &Path) -> Result<String> {
    let hash = |path: &Path| {
        fs::read(path)
            .map(|bytes| sha256(&bytes))
            .with_context(|| format!("cannot read {}; run `cargo build`", path.display()))
    };
    PROGRAMS.iter().map(|program| hash(&dir.join(program))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passes_count_only_for_the_same_run_and_build() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("passed");
        assert!(Passes::resume(&path, "one").is_err());
        Passes::start(&path, "one").unwrap().record("drift-a").unwrap();
        let resumed = Passes::resume(&path, "one").unwrap();
        assert!(resumed.contains("drift-a") && !resumed.contains("drift-b"));
        assert!(Passes::resume(&path, "another").is_err());
        assert!(!Passes::start(&path, "one").unwrap().contains("drift-a"));
    }
}
