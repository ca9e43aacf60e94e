//! The journal's files: `journal.jsonl`, its rotated predecessors, and the pulse (a one-line heartbeat file).

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use agent_engine::journal::{History, Line};

use cli_common::input::{InputError, SizeLimit, read_bytes};

const ROTATE_AT: SizeLimit = SizeLimit::mib(4);
const OLD_FILES: usize = 3;
pub(super) const FILES: usize = OLD_FILES + 1;
/// A file can pass [`ROTATE_AT`] by one batch of records.
const READ_LIMIT: SizeLimit = SizeLimit::mib(32);

const REREADS: usize = 2;

struct Contents {
    pulse: Option<Vec<u8>>,
    /// Oldest first.
    journals: Vec<Vec<u8>>,
    errors: Vec<InputError>,
}

#[derive(Debug)]
pub(super) struct Files {
    dir: PathBuf,
    rotate_at: SizeLimit,
}

impl Files {
    /// The journal's files in the state directory `dir`.
    pub(super) fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), rotate_at: ROTATE_AT }
    }

    /// The path of a journal file. Age 0 is the file being written, and higher ages are rotated files.
    fn journal(&self, age: usize) -> PathBuf {
        self.dir.join(if age == 0 { "journal.jsonl".to_owned() } else { format!("journal.{age}.jsonl") })
    }

    /// The path of the heartbeat file.
    fn pulse(&self) -> PathBuf {
        self.dir.join("journal.pulse")
    }

    /// Reads every file. Returns the history and an error for each unreadable file; having no journal is an error too.
    pub(super) fn read(&self) -> (History, Vec<InputError>) {
        self.read_newest(FILES)
    }

    /// Reads only the newest `count` journal files, with an error for each that is unreadable.
    pub(super) fn read_newest(&self, count: usize) -> (History, Vec<InputError>) {
        let Contents { pulse, journals, errors } = self.contents(count);
        let mut history = History::default();
        for bytes in journals {
            history.read(&bytes);
        }
        if let Some(line) = pulse {
            history.read_pulse(&line);
        }
        (history, errors)
    }

    /// The error of the first file that exists and cannot be read.
    pub(super) fn unreadable(&self) -> Option<InputError> {
        self.contents(FILES).errors.into_iter().find(|error| !error.is_gone())
    }

    /// Reads the heartbeat file and the newest `count` journal files, retrying if the read raced with a rotation or a
    /// rewrite of the heartbeat.
    fn contents(&self, count: usize) -> Contents {
        let inodes =
            || (0..=OLD_FILES).map(|age| Some(fs::metadata(self.journal(age)).ok()?.ino())).collect::<Vec<_>>();
        for _ in 0..REREADS {
            let (before, contents) = (inodes(), self.read_once(count));
            if before == inodes() && contents.pulse.as_ref().is_none_or(|line| Line::parse(line).is_ok()) {
                return contents;
            }
        }
        self.read_once(count)
    }

    /// Reads the heartbeat file and the newest `count` journal files, with no check for races.
    fn read_once(&self, count: usize) -> Contents {
        let mut errors = Vec::new();
        let mut read = |path: PathBuf| read_bytes(&path, READ_LIMIT).map_err(|error| errors.push(error)).ok();
        // Read the pulse first, so that the journal has every span the pulse names. Only its first line counts: the
        // tail of a longer, older pulse can follow.
        let pulse = read(self.pulse()).and_then(|bytes| Some(bytes.split(|&byte| byte == b'\n').next()?.to_vec()));
        let journals: Vec<_> = (0..count).rev().filter_map(|age| read(self.journal(age))).collect();
        if journals.is_empty() && errors.iter().all(InputError::is_gone) {
            errors.drain(..errors.len() - 1);
        } else {
            errors.retain(|error| !error.is_gone());
        }
        Contents { pulse: pulse.filter(|line| !line.is_empty()), journals, errors }
    }

    /// Whether the current file is missing or empty, as after someone deleted it to free space.
    pub(super) fn is_missing(&self) -> bool {
        fs::metadata(self.journal(0)).map_or(true, |file| file.len() == 0)
    }

    /// Appends `lines` to the journal, rotating first if needed. In a new file they are followed by the lines from
    /// `open`, which restate the open promises and incidents so that the file needs no older one.
    pub(super) fn append(&self, lines: &[String], open: impl FnOnce() -> Vec<String>) -> Result<(), InputError> {
        let path = self.journal(0);
        if fs::metadata(&path).is_ok_and(|file| file.len() >= self.rotate_at.0) {
            self.rotate().map_err(|error| InputError::io(&path, error))?;
        }
        append_synced(&path, lines, open)
    }

    /// Overwrites the heartbeat file. It is never synced, so the kernel's writeback merges many heartbeats into one
    /// disk write.
    pub(super) fn write_pulse(&self, line: &str) -> Result<(), InputError> {
        let path = self.pulse();
        let overwrite = || {
            let file = options().write(true).open(&path)?;
            file.write_all_at(line.as_bytes(), 0)?;
            file.set_len(line.len() as u64)
        };
        overwrite().map_err(|error| InputError::io(&path, error))
    }

    /// Renames each journal file to the next age, which drops the oldest.
    fn rotate(&self) -> io::Result<()> {
        (0..OLD_FILES).rev().try_for_each(|age| match fs::rename(self.journal(age), self.journal(age + 1)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        })
    }
}

/// Appends and syncs all of `lines` or none. In a new file they are followed by the lines from `restate`, which repeat the
/// records that are still open.
pub(super) fn append_synced(
    path: &Path,
    lines: &[String],
    restate: impl FnOnce() -> Vec<String>,
) -> Result<(), InputError> {
    let append = || {
        let dir = path.parent().unwrap_or(path);
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        let mut file = options().read(true).append(true).open(path)?;
        let length = file.metadata()?.len();
        let mut restated = Vec::new();
        if length == 0 {
            // Sync the directory, or a power cut could lose the new file and its synced records.
            File::open(dir)?.sync_all()?;
            restated = restate();
        }
        let mut text = String::from(if ends_mid_line(&file, length)? { "\n" } else { "" });
        text.extend(lines.iter().chain(&restated).map(String::as_str));
        file.write_all(text.as_bytes()).and_then(|()| file.sync_data()).inspect_err(|_| {
            // If this fails too, the next append starts a new line.
            let _ = file.set_len(length);
        })
    };
    append().map_err(|error| InputError::io(path, error))
}

/// Options that create a file with mode 0600: records name processes, so only root may read them.
fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.create(true).mode(0o600);
    options
}

/// Whether the file's last line lacks its newline, as after an interrupted write.
fn ends_mid_line(file: &File, length: u64) -> io::Result<bool> {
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

    use agent_engine::journal::Record;

    use super::*;

    /// The journal line of an open incident.
    fn incident(id: u64) -> String {
        Record::Incident(Incident { id: IncidentId(id), opened: Timestamp::UNIX_EPOCH, closed: None, findings: vec![] })
            .line()
    }

    /// The IDs of the open incidents in the files.
    fn incidents(files: &Files) -> Vec<u64> {
        files.read().0.memory().open_incidents.iter().map(|incident| incident.id.0).collect()
    }

    #[test]
    fn an_append_does_not_join_a_torn_line() {
        let dir = tempfile::tempdir().unwrap();
        let files = Files::new(dir.path());
        fs::write(files.journal(0), incident(1) + &incident(2)[..20]).unwrap();
        files.append(&[incident(3)], Vec::new).unwrap();
        assert_eq!(incidents(&files), [1, 3]);
        assert_eq!(fs::read_to_string(files.journal(0)).unwrap().lines().count(), 3);
    }

    #[test]
    fn a_file_that_cannot_be_read_is_named_even_if_it_is_the_only_one() {
        for name in ["journal.1.jsonl", "journal.pulse"] {
            let dir = tempfile::tempdir().unwrap();
            fs::create_dir(dir.path().join(name)).unwrap();
            let errors = Files::new(dir.path()).read().1;
            assert_eq!(errors.iter().map(|error| &error.path).collect::<Vec<_>>(), [&dir.path().join(name)]);
        }
    }

    #[test]
    fn a_damaged_pulse_is_counted_and_one_with_a_stale_tail_is_read() {
        let dir = tempfile::tempdir().unwrap();
        let files = Files::new(dir.path());
        files.append(&[incident(1)], Vec::new).unwrap();
        for (pulse, expected) in
            [("{\"v\":1,\"ali".into(), (1, 1)), (incident(2) + "ail\n", (0, 2)), (String::new(), (0, 1))]
        {
            fs::write(files.pulse(), pulse).unwrap();
            let report = files.read().0.report(Timestamp::MIN, Timestamp::UNIX_EPOCH);
            assert_eq!((report.damaged_records, report.incidents.len()), expected);
        }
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
