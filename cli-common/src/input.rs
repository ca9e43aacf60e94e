//! Reads files with a size limit, and with errors that name the file.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use agent_engine::text::Text;

/// The most that a file may hold, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct SizeLimit(pub u64);

impl SizeLimit {
    pub const fn kib(count: u64) -> Self {
        Self(count << 10)
    }

    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }
}

impl std::fmt::Display for SizeLimit {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.0 >> 20 {
            0 => write!(formatter, "{} KiB", self.0 >> 10),
            mib => write!(formatter, "{mib} MiB"),
        }
    }
}

/// Kubelet's state files take under 1 KiB for each pod.
pub const STATE_FILE_LIMIT: SizeLimit = SizeLimit::mib(16);

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", Text::from(&*path.to_string_lossy()))]
pub struct InputError {
    pub path: PathBuf,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("{0}")]
    Io(io::Error),
    #[error("larger than the limit of {0}")]
    TooLarge(SizeLimit),
    #[error("{0}")]
    Invalid(Text),
}

impl InputError {
    /// An error for a file that could not be read or written.
    pub fn io(path: &Path, error: io::Error) -> Self {
        Self { path: path.to_owned(), problem: Problem::Io(error) }
    }

    /// An error about `path` that has only a message, such as for invalid contents, a lock that is held, or a failure
    /// with advice added.
    pub fn invalid(path: &Path, cause: impl std::fmt::Display) -> Self {
        Self { path: path.to_owned(), problem: Problem::Invalid(Text::message(cause)) }
    }

    /// Whether the file does not exist, or vanished with its cgroup or process while it was being read.
    pub fn is_gone(&self) -> bool {
        matches!(&self.problem, Problem::Io(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV | libc::ESRCH)))
    }

    /// Whether permission to read the file was denied.
    pub fn is_permission_denied(&self) -> bool {
        matches!(&self.problem, Problem::Io(error) if error.kind() == io::ErrorKind::PermissionDenied)
    }
}

/// Reads a file, and fails if it is larger than `limit`.
pub fn read_bytes(path: &Path, limit: SizeLimit) -> Result<Vec<u8>, InputError> {
    read_from(File::open(path).map_err(|error| InputError::io(path, error))?, path, limit)
}

/// Reads a file as text, and fails if it is larger than `limit`.
pub fn read_text(path: &Path, limit: SizeLimit) -> Result<String, InputError> {
    decode(&read_bytes(path, limit)?, path)
}

/// The name of a file argument in messages: its path, or `standard input` for `-`.
pub(crate) fn argument_name(path: &Path) -> &Path {
    if path == Path::new("-") { Path::new("standard input") } else { path }
}

/// Reads a file named on the command line, where `-` is standard input.
pub(crate) fn read_argument(path: &Path, limit: SizeLimit) -> Result<String, InputError> {
    if path == Path::new("-") {
        let name = argument_name(path);
        return decode(&read_from(io::stdin().lock(), name, limit)?, name);
    }
    read_text(path, limit).map_err(|error| {
        let advice = match &error.problem {
            Problem::Io(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
                "try again with sudo, or on a copy"
            }
            Problem::Io(_) if path.is_dir() => "name a file in it",
            _ => return error,
        };
        InputError::invalid(path, format_args!("{}; {advice}", error.problem))
    })
}

/// Reads `reader` to its end, and fails past `limit`. `path` names it in errors.
fn read_from(reader: impl Read, path: &Path, limit: SizeLimit) -> Result<Vec<u8>, InputError> {
    // Room for most files in /proc and /sys, whose size is not known beforehand.
    let mut bytes = Vec::with_capacity(1024);
    reader.take(limit.0 + 1).read_to_end(&mut bytes).map_err(|error| InputError::io(path, error))?;
    if bytes.len() as u64 > limit.0 {
        return Err(InputError { path: path.to_owned(), problem: Problem::TooLarge(limit) });
    }
    Ok(bytes)
}

/// Decodes UTF-8, or the UTF-16 that PowerShell redirects to, and drops a byte-order mark.
fn decode(bytes: &[u8], path: &Path) -> Result<String, InputError> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed { Err(InputError::invalid(path, "not UTF-8 text")) } else { Ok(text.into_owned()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn byte_order_marks_are_dropped() {
        for bytes in [&b"ok"[..], b"\xef\xbb\xbfok", b"\xff\xfeo\0k\0", b"\xfe\xff\0o\0k"] {
            assert_eq!(decode(bytes, Path::new("file")).unwrap(), "ok");
        }
    }

    #[test]
    fn an_endless_file_is_refused_by_name() {
        let error = read_text(Path::new("/dev/zero"), SizeLimit::kib(4)).unwrap_err();
        assert_eq!(error.to_string(), "/dev/zero: larger than the limit of 4 KiB");
    }
}
