//! Tells whether a file or a directory has changed, without reading it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use agent_engine::time::Timestamp;

use cli_common::input::InputError;

/// The metadata that changes when a file does.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Stamp {
    inode: u64,
    size: u64,
    changed: (i64, i64),
    /// The mtime, on the wall clock.
    pub modified: Timestamp,
}

impl Stamp {
    /// Reads a file's identity, size and modification time, by which a change is noticed.
    pub(crate) fn of(path: &Path) -> Result<Self, InputError> {
        let failed = |error| InputError::io(path, error);
        let file = path.metadata().map_err(failed)?;
        let modified = Timestamp::try_from(file.modified().map_err(failed)?).unwrap_or_default();
        Ok(Self { inode: file.ino(), size: file.size(), changed: (file.ctime(), file.ctime_nsec()), modified })
    }
}
