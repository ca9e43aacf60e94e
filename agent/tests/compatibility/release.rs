//! Finds and reads the files that earlier releases wrote.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

/// The releases, named by commit since both have the version 0.1.0.
const RELEASES: [&str; 2] = ["9205618", "388e3fa"];

/// Resolves `path` against the root of the checkout.
pub fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// The fixture directory of each release.
pub fn folders() -> impl Iterator<Item = PathBuf> {
    RELEASES.into_iter().map(|name| Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/compatibility").join(name))
}

/// The files with this suffix in each release's `dir`. Panics if a release has none, so no test passes vacuously.
pub fn files(dir: &str, ending: &str) -> Vec<PathBuf> {
    let of_release = |folder: PathBuf| {
        let entries = fs::read_dir(folder.join(dir)).unwrap().map(|entry| entry.unwrap().path());
        let mut files: Vec<_> = entries.filter(|path| path.to_string_lossy().ends_with(ending)).collect();
        assert!(!files.is_empty(), "{} has no {dir}/*{ending}", folder.display());
        files.sort();
        files
    };
    folders().flat_map(of_release).collect()
}

/// Like `files`, for a format that only later releases have. Panics only if no release has such a file.
pub fn files_of_any(dir: &str, ending: &str) -> Vec<PathBuf> {
    let entries = folders().filter_map(|folder| fs::read_dir(folder.join(dir)).ok()).flatten();
    let paths = entries.map(|entry| entry.unwrap().path());
    let files: Vec<_> = paths.filter(|path| path.to_string_lossy().ends_with(ending)).collect();
    assert!(!files.is_empty(), "no release has {dir}/*{ending}");
    files
}

/// Reads a text file, or panics with its path.
pub fn text(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// Parses a JSON file, or panics with its path.
pub fn json(path: &Path) -> Value {
    serde_json::from_str(&text(path)).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// Parses a file with one JSON value on each line.
pub fn json_lines(path: &Path) -> Vec<Value> {
    text(path).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
