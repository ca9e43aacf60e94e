//! Reads files as another process sees them, so that the agent needs no mount of the host's `/etc` or `/run`.

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};

use crate::sources::{list, optional};
use cli_common::input::{self, InputError, SizeLimit};

pub(crate) const CONFIG_LIMIT: SizeLimit = SizeLimit::mib(1);

#[derive(Clone, Copy)]
pub(crate) struct Files<'a> {
    task_dir: &'a Path,
}

impl<'a> Files<'a> {
    /// The filesystem as seen by the process whose procfs directory is `task_dir`.
    pub(crate) fn of(task_dir: &'a Path) -> Self {
        Self { task_dir }
    }

    /// Reads a text file as that process would see it.
    pub(crate) fn read(self, path: &Path) -> Result<String, InputError> {
        self.open(path, |reachable| input::read_text(reachable, CONFIG_LIMIT))
    }

    /// Whether the file exists, as that process would see it.
    pub(crate) fn exists(self, path: &Path) -> Result<bool, InputError> {
        // A process that has gone, or whose root is hidden, must not pass for one that lacks the file.
        self.open(Path::new("/"), |_| Ok(()))?;
        Ok(optional(self.open(path, |_| Ok(())))?.is_some())
    }

    /// The files in `dir` and below it that have this extension, in the order of Go's `WalkDir`.
    pub(crate) fn walk(self, dir: &Path, extension: &str) -> Result<Vec<PathBuf>, InputError> {
        let mut entries = self.open(dir, list)?;
        entries.sort_by_key(std::fs::DirEntry::file_name);
        let mut files = Vec::new();
        for entry in entries {
            let path = dir.join(entry.file_name());
            if entry.file_type().map_err(|error| InputError::io(&path, error))?.is_dir() {
                files.extend(self.walk(&path, extension)?);
            } else if path.extension().is_some_and(|found| found == extension) {
                files.push(path);
            }
        }
        Ok(files)
    }

    /// Resolves `path` in the process's root or working directory, and calls `read` with a path the agent can open.
    pub(crate) fn open<T>(
        self,
        path: &Path,
        read: impl FnOnce(&Path) -> Result<T, InputError>,
    ) -> Result<T, InputError> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let opened = if path.is_absolute() {
            // A plain open would look up an absolute symbolic link in the agent's root, not in the process's.
            rustix::fs::open(self.task_dir.join("root"), flags, Mode::empty())
                .and_then(|root| rustix::fs::openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT))
        } else {
            rustix::fs::open(self.task_dir.join("cwd").join(path), flags, Mode::empty())
        };
        let handle = opened.map_err(|error| InputError::io(path, error.into()))?;
        let reachable = PathBuf::from(format!("/proc/self/fd/{}", handle.as_raw_fd()));
        read(&reachable).map_err(|error| InputError { path: path.to_owned(), ..error })
    }
}
