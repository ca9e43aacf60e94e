//! The count of records that an agent could not write before it stopped, kept in the node's `/run` for the next one.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use agent_engine::time::Timestamp;
use cli_common::input::{InputError, SizeLimit, read_text};
use serde::{Deserialize, Serialize};

use crate::sources::optional;

/// The node's own, which outlives the agent's container.
pub(super) const RUN_DIR: &str = "/proc/1/root/run";
const VERSION: u32 = 1;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Loss {
    version: u32,
    pub at: Timestamp,
    pub records: usize,
}

#[derive(Clone)]
pub(super) struct LossNote(PathBuf);

impl LossNote {
    /// The file in `/run` that counts records lost to a full or read-only state directory. It is named by that
    /// directory's inode, which is the same on the node and in a container.
    pub(super) fn of(run_dir: &Path, state_dir: &Path) -> Self {
        let inode = fs::metadata(state_dir).map_or(0, |dir| dir.ino());
        Self(run_dir.join(format!("pinwarden-lost-records-{inode}")))
    }

    /// Reads the count of lost records. `None` if there is none, or if the node's `/run` is out of reach, where none
    /// can be written either.
    pub(super) fn read(&self) -> Result<Option<Loss>, InputError> {
        let text = match optional(read_text(&self.0, SizeLimit::kib(1))) {
            Err(error) if error.is_permission_denied() => None,
            text => text?,
        };
        text.map(|text| serde_json::from_str(&text).map_err(|error| InputError::invalid(&self.0, error))).transpose()
    }

    /// Removes the file if it still has `loss`, which the journal itself now counts.
    pub(super) fn remove(&self, loss: &Loss) -> Result<(), InputError> {
        if self.read()?.as_ref() == Some(loss) { crate::store_file::remove(&self.0) } else { Ok(()) }
    }

    /// Stores how many journal records were lost, for a later reader.
    pub(super) fn write(&self, records: usize) -> io::Result<()> {
        fs::write(&self.0, serde_json::to_string(&Loss { version: VERSION, at: Timestamp::now(), records })?)
    }
}
