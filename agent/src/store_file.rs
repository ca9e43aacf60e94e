//! The file in which `manage` keeps its assignments.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use agent_engine::enforce::{Store, StoreError, Stored};

use cli_common::input::{InputError, Problem, SizeLimit, read_text};

const STORE: &str = "assignments.json";
const TEMP_FILE: &str = "assignments.json.new";
const DAMAGED: &str = "assignments.json.damaged";
const LOCK: &str = "assignments.lock";
const LIMIT: SizeLimit = SizeLimit::mib(16);

/// The locked assignments file. One process holds it at a time: an agent in `manage`, or `release`.
#[derive(Debug)]
pub(crate) struct StoreFile {
    dir: PathBuf,
    _lock: File,
}

impl StoreFile {
    /// Locks `manage`'s store in `dir`, so that only one process uses it.
    pub(crate) fn lock(dir: &Path) -> Result<Self, InputError> {
        let holder = "held by `pinwarden release` or by an agent in manage; stop that agent, or restart it in observe";
        let lock = lock_file(&dir.join(LOCK), holder)?;
        Ok(Self { dir: dir.to_owned(), _lock: lock })
    }

    /// Loads the store. A damaged file is also linked aside, and stays in place until the rebuilt store replaces it, so
    /// that an agent restarted in between still reports the damage.
    pub(crate) fn load(&self) -> Result<Stored, InputError> {
        let (path, aside) = (self.dir.join(STORE), self.dir.join(DAMAGED));
        let damage = match read_text(&path, LIMIT).map(|text| Store::decode(text.as_bytes())) {
            Ok(Ok(store)) => return Ok(Stored::Sound(store)),
            Ok(Err(newer @ StoreError::Newer(_))) => return Err(InputError::invalid(&path, newer)),
            Ok(Err(damage)) => InputError::invalid(&path, damage),
            Err(error) if error.is_gone() => return Ok(Stored::Absent),
            Err(error @ InputError { problem: Problem::TooLarge(_) | Problem::Invalid(_), .. }) => error,
            Err(error) => return Err(error),
        };
        // A hard link works on a full disk.
        remove(&aside)?;
        fs::hard_link(&path, &aside).map_err(|error| InputError::io(&aside, error))?;
        Ok(Stored::Damaged(format!("{damage}; it is kept as {DAMAGED}").into()))
    }

    /// Replaces `manage`'s store atomically, and syncs it.
    pub(crate) fn save(&self, store: &Store) -> Result<(), InputError> {
        replace(&self.dir.join(STORE), &store.encode())
    }

    /// Deletes the store with its temporary, damaged and lock files.
    pub(crate) fn remove(self) -> Result<(), InputError> {
        [STORE, TEMP_FILE, DAMAGED, LOCK].iter().try_for_each(|name| remove(&self.dir.join(name)))
    }
}

/// Reads the store in `dir` without its lock, which is safe because it is only ever replaced whole.
pub(crate) fn peek(dir: &Path) -> Result<Store, InputError> {
    let path = dir.join(STORE);
    Store::decode(read_text(&path, LIMIT)?.as_bytes()).map_err(|error| InputError::invalid(&path, error))
}

/// Takes an exclusive lock on `path`. `holder` is the error message if another process holds the lock.
pub(crate) fn lock_file(path: &Path, holder: &str) -> Result<File, InputError> {
    let lock = create(path).map_err(|error| InputError::io(path, error))?;
    lock.try_lock().map_err(|error| match error {
        TryLockError::Error(error) => InputError::io(path, error),
        TryLockError::WouldBlock => InputError::invalid(path, holder),
    })?;
    Ok(lock)
}

/// Replaces the file atomically: after a crash or a power cut it holds either the old content or the new.
pub(crate) fn replace(path: &Path, content: &str) -> Result<(), InputError> {
    let temp_path = path.with_added_extension("new");
    let replace = || {
        let mut file = create(&temp_path)?;
        file.write_all(content.as_bytes())?;
        file.sync_all()?;
        fs::rename(&temp_path, path)?;
        File::open(path.parent().unwrap_or(path))?.sync_all()
    };
    replace().map_err(|error| InputError::io(path, error))
}

/// Creates or truncates a file that only its owner can access.
fn create(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)
}

/// Removes the file, if it exists.
pub(crate) fn remove(path: &Path) -> Result<(), InputError> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(InputError::io(path, error)),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_store_is_kept_aside_through_the_next_save() {
        let dir = tempfile::tempdir().unwrap();
        let file = StoreFile::lock(dir.path()).unwrap();
        assert!(matches!(file.load(), Ok(Stored::Absent)));
        fs::write(dir.path().join(STORE), "{torn").unwrap();
        assert!(
            matches!(file.load(), Ok(Stored::Damaged(why)) if why.raw().contains("assignments.json: the checksum"))
        );

        let store = serde_json::from_str(r#"{"shared": "0-3", "exclusive": {}, "fractional": []}"#).unwrap();
        file.save(&store).unwrap();
        assert!(matches!(file.load(), Ok(Stored::Sound(loaded)) if loaded == store));
        assert_eq!(fs::read_to_string(dir.path().join(DAMAGED)).unwrap(), "{torn");
        file.remove().unwrap();
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
    }

    #[test]
    fn only_one_holder_has_the_store() {
        let dir = tempfile::tempdir().unwrap();
        let _held = StoreFile::lock(dir.path()).unwrap();
        assert!(StoreFile::lock(dir.path()).unwrap_err().to_string().contains("an agent in manage"));
    }
}
