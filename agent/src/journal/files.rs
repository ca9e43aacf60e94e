//! The journal's files: `journal.jsonl`, its numbered predecessors, and the pulse.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use agent_engine::ledger::{History, Record};

use crate::input::{InputError, SizeLimit, read_bytes};

const ROTATE_AT: SizeLimit = SizeLimit::mib(4);
const OLD_FILES: usize = 3;
/// A file can pass [`ROTATE_AT`] by one batch of records.
const READ_LIMIT: SizeLimit = SizeLimit::mib(32);

#[derive(Debug)]
pub(super) struct Files {
    dir: PathBuf,
    rotate_at: SizeLimit,
}

impl Files {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), rotate_at: ROTATE_AT }
    }

    /// Age 0 is the file being written.
    fn journal(&self, age: usize) -> PathBuf {
        self.dir.join(if age == 0 { "journal.jsonl".to_owned() } else { format!("journal.{age}.jsonl") })
    }

    fn pulse(&self) -> PathBuf {
        self.dir.join("journal.pulse")
    }

    /// What could be read, and why the rest could not. It is an error if there is no journal at all.
    pub fn read(&self) -> (History, Vec<InputError>) {
        let mut history = History::default();
        // The pulse is rewritten in place, so a read can catch it halfway. It is read before the journal, which
        // therefore has every span that it names.
        let read_pulse = |_| read_bytes(&self.pulse(), READ_LIMIT).ok().filter(|line| Record::parse(line).is_ok());
        let pulse = (0..3).find_map(read_pulse);
        let mut errors = Vec::new();
        for age in (0..=OLD_FILES).rev() {
            match read_bytes(&self.journal(age), READ_LIMIT) {
                Ok(bytes) => history.read(&bytes),
                Err(error) => errors.push(error),
            }
        }
        history.read(&pulse.unwrap_or_default());
        if errors.len() > OLD_FILES {
            return (history, errors.split_off(OLD_FILES));
        }
        errors.retain(|error| !error.is_gone());
        (history, errors)
    }

    /// Whether the journal has to be started, as it has when someone deleted it to make room.
    pub fn is_missing(&self) -> bool {
        fs::metadata(self.journal(0)).map_or(true, |file| file.len() == 0)
    }

    /// Appends `records`. A new file also gets `open()`, so that it needs no older one.
    pub fn append(&self, records: &[Record], open: impl FnOnce() -> Vec<Record>) -> Result<(), InputError> {
        let path = self.journal(0);
        let append = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
            if fs::metadata(&path).is_ok_and(|file| file.len() >= self.rotate_at.0) {
                self.rotate()?;
            }
            let mut file = options().read(true).append(true).open(&path)?;
            let length = file.metadata()?.len();
            let restated = if length == 0 { open() } else { Vec::new() };
            let mut text = String::from(if ends_torn(&file, length)? { "\n" } else { "" });
            text.extend(records.iter().chain(&restated).map(Record::line));
            file.write_all(text.as_bytes()).and_then(|()| file.sync_data()).inspect_err(|_| {
                // If this fails too, the next append starts a new line.
                let _ = file.set_len(length);
            })
        };
        append().map_err(|error| InputError::io(&path, error))
    }

    /// Overwrites the pulse. It is never synced: the kernel's writeback turns many of these into one disk write.
    pub fn beat(&self, alive: &Record) -> Result<(), InputError> {
        let (path, line) = (self.pulse(), alive.line());
        let overwrite = || {
            let file = options().write(true).open(&path)?;
            file.write_all_at(line.as_bytes(), 0)?;
            file.set_len(line.len() as u64)
        };
        overwrite().map_err(|error| InputError::io(&path, error))
    }

    fn rotate(&self) -> io::Result<()> {
        (0..OLD_FILES).rev().try_for_each(|age| match fs::rename(self.journal(age), self.journal(age + 1)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        })
    }
}

/// Records name processes, so only root may read them.
fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.create(true).mode(0o600);
    options
}

fn ends_torn(file: &File, length: u64) -> io::Result<bool> {
    let mut last = [b'\n'];
    if let Some(offset) = length.checked_sub(1) {
        file.read_exact_at(&mut last, offset)?;
    }
    Ok(last != [b'\n'])
}

#[cfg(test)]
mod tests {
    use agent_engine::status::{Incident, IncidentId};
    use agent_engine::time::Timestamp;

    use super::*;

    fn incident(id: u64) -> Record {
        Record::Incident(Incident { id: IncidentId(id), opened: Timestamp::UNIX_EPOCH, closed: None, findings: vec![] })
    }

    fn incidents(files: &Files) -> Vec<u64> {
        files.read().0.memory().open_incidents.iter().map(|incident| incident.id.0).collect()
    }

    #[test]
    fn an_append_does_not_join_a_torn_line() {
        let dir = tempfile::tempdir().unwrap();
        let files = Files::new(dir.path());
        fs::write(files.journal(0), incident(1).line() + &incident(2).line()[..20]).unwrap();
        files.append(&[incident(3)], Vec::new).unwrap();
        assert_eq!(incidents(&files), [1, 3]);
        assert_eq!(fs::read_to_string(files.journal(0)).unwrap().lines().count(), 3);
    }

    #[test]
    fn rotation_bounds_the_size_and_keeps_what_is_open() {
        let dir = tempfile::tempdir().unwrap();
        let files = Files { dir: dir.path().to_owned(), rotate_at: SizeLimit(1) };
        (1..=9).for_each(|id| files.append(&[incident(id)], || vec![incident(1)]).unwrap());
        assert_eq!(incidents(&files), [1, 6, 7, 8, 9]);
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), OLD_FILES + 1);
    }
}
