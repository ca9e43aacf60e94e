//! Checks the engine against a directory of test vectors.

mod allocation;
mod documents;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use self::allocation::Topologies;

#[derive(clap::Subcommand)]
pub enum Subcommand {
    /// Check the allocation engine and the checkpoint checksums against test vectors
    Vectors {
        /// The directory with topologies.json and the files of cases
        dir: PathBuf,
    },
}

impl Subcommand {
    /// Checks every case in the directory. Fails if any fails, or if there is none.
    pub fn run(self) -> Result<()> {
        let Self::Vectors { dir } = self;
        let topologies = Topologies::new(read(&dir, "topologies.json")?.unwrap_or_default());
        let mut tally = Tally::default();
        for file in ["take.json", "take_generated.json"] {
            tally.check(file, read(&dir, file)?, |case| topologies.take(&case));
        }
        tally.check("admit.json", read(&dir, "admit.json")?, |case| topologies.admit(&case));
        tally.check("merge.json", read(&dir, "merge.json")?, |case| documents::merge(&case));
        let resize: ResizeFile = read(&dir, "resize.json")?.unwrap_or_default();
        tally.check("resize.json take", resize.take, |case| topologies.retake(&case));
        tally.check("resize.json scenarios", resize.scenarios, |case| topologies.scenario(&case));
        tally.check("resize.json state_walk", resize.state_walk, |case| documents::state(&case));
        tally.check("checksum.json", read(&dir, "checksum.json")?, documents::checksum);
        ensure!(tally.total > 0, "{}: no test vectors here", dir.display());
        ensure!(tally.failed == 0, "{} of {} cases failed", tally.failed, tally.total);
        println!("all {} cases passed", tally.total);
        Ok(())
    }
}

#[derive(Default, Deserialize)]
struct ResizeFile {
    take: Option<Vec<Value>>,
    scenarios: Option<Vec<Value>>,
    state_walk: Option<Vec<Value>>,
}

#[derive(Default)]
struct Tally {
    total: usize,
    failed: usize,
}

impl Tally {
    /// Runs `check` on each case, prints the failures and the count, and adds them to the tally.
    fn check<C: DeserializeOwned>(&mut self, name: &str, cases: Option<Vec<Value>>, check: impl Fn(C) -> Result<()>) {
        let Some(cases) = cases else { return println!("{name:24} not present") };
        let mut passed = 0;
        for case in &cases {
            match C::deserialize(case).map_err(Into::into).and_then(&check) {
                Ok(()) => passed += 1,
                Err(error) => println!("FAILED {}: {error:#}", case["id"]),
            }
        }
        println!("{name:24} {passed} of {} passed", cases.len());
        self.total += cases.len();
        self.failed += cases.len() - passed;
    }
}

/// Parses the JSON file `name` in `dir`; `None` if there is no such file.
fn read<T: DeserializeOwned>(dir: &Path, name: &str) -> Result<Option<T>> {
    let path = dir.join(name);
    let parse = || Ok::<_, anyhow::Error>(serde_json::from_str(&std::fs::read_to_string(&path)?)?);
    path.exists().then(parse).transpose().with_context(|| path.display().to_string())
}
