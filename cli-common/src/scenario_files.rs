//! Reads the files and directories of a scenario.

use std::fs;
use std::path::{Path, PathBuf};

use agent_engine::scenario::{File, Scenario};
use agent_engine::text::Text;

use crate::input::{self, InputError, SizeLimit};

/// The size of all files together. A snapshot can be this large; the engine has a lower limit for other files.
const TOTAL_LIMIT: SizeLimit = SizeLimit::mib(64);
const FILE_COUNT_LIMIT: usize = 2048;

/// Reads a scenario from files and directories. Also returns a note on each file or object that was left out.
pub fn read(paths: &[PathBuf]) -> anyhow::Result<(Scenario, Vec<Text>)> {
    let (mut chosen, mut left_out) = (Vec::new(), Vec::new());
    for path in paths {
        if !path.is_dir() {
            chosen.push((path.clone(), Wanted::Always));
            continue;
        }
        let mut entries = Vec::new();
        for entry in sorted_entries(path)? {
            let has_drop_ins = entry.is_dir() && entry.extension().is_some_and(|extension| extension == "d");
            entries.extend(if has_drop_ins { sorted_entries(&entry)? } else { vec![entry] });
        }
        for entry in entries {
            match wanted(&entry) {
                Ok(wanted) => chosen.push((entry, wanted)),
                Err(why) => left_out.push(note(&entry, why)),
            }
        }
    }
    let (mut files, mut size) = (Vec::new(), 0);
    for (path, wanted) in &chosen {
        let (name, text) = (input::argument_name(path), input::read_argument(path, TOTAL_LIMIT)?);
        let mentions = |word: &&str| text.to_lowercase().contains(word);
        if *wanted == Wanted::IfAboutKubelet
            && !["kubelet", "settings.kubernetes", "cpu-manager", "cpumanager", "reserved"].iter().any(mentions)
        {
            left_out.push(note(path, "does not mention kubelet"));
            continue;
        }
        size += text.len() as u64;
        if size > TOTAL_LIMIT.0 || files.len() == FILE_COUNT_LIMIT {
            let limits =
                format!("with it there are over {FILE_COUNT_LIMIT} files, or over {} MiB in all", TOTAL_LIMIT.0 >> 20);
            return Err(InputError::invalid(name, limits).into());
        }
        files.push(File::new(name.display().to_string().into(), text));
    }
    let all =
        || paths.iter().map(|path| input::argument_name(path).display().to_string()).collect::<Vec<_>>().join(", ");
    let scenario = Scenario::from_files(&files).map_err(|error| match error.file() {
        Some(_) => anyhow::Error::new(error),
        None => anyhow::Error::new(error).context(all()),
    })?;
    left_out.extend(scenario.left_out().iter().cloned());
    Ok((scenario, left_out))
}

/// The paths in a directory, sorted by name.
fn sorted_entries(dir: &Path) -> Result<Vec<PathBuf>, InputError> {
    let entries = fs::read_dir(dir).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.map_err(|error| InputError::io(dir, error))?;
    entries.sort();
    Ok(entries)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wanted {
    Always,
    /// Many other programs' files have such a name.
    IfAboutKubelet,
}

/// The note for a file in a directory that was not read, and why.
fn note(path: &Path, why: &str) -> Text {
    format!("{} {why}; name it to have it read", path.display()).into()
}

/// Whether a directory's entry is read, or why not.
fn wanted(entry: &Path) -> Result<Wanted, &'static str> {
    let name = entry.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_named = |ends: &[&str]| entry.is_file() && ends.iter().any(|end| name.ends_with(end));
    if entry.is_dir() {
        Err("is a directory within a directory")
    } else if name.starts_with('.') {
        Err("is hidden")
    } else if is_named(&[".yaml", ".yml", ".json", "cpu_manager_state"]) || (entry.is_file() && name.contains("lscpu"))
    {
        Ok(Wanted::Always)
    } else if is_named(&[".conf", ".toml", ".env", ".service", "kubelet"]) {
        Ok(Wanted::IfAboutKubelet)
    } else {
        Err("is not named as YAML, JSON, kubelet's settings, lscpu's output or a checkpoint")
    }
}
