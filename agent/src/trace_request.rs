//! How `stalls --trace` asks the agent to time a pod's interrupts: by a locked file in the state directory. The request
//! ends with the lock, so a command that is killed leaves no probes attached.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::path::Path;

use agent_engine::ids::PodRef;
use tempfile::NamedTempFile;

use crate::sources::{optional, read_value};
use cli_common::input::InputError;

const NAME: &str = "trace.request";

/// The request lasts until this is dropped.
pub(crate) struct TraceRequest {
    _locked: File,
}

impl TraceRequest {
    /// Requests tracing of `pod` by creating the locked file. Fails if another request is active.
    pub(crate) fn make(state_dir: &Path, pod: &PodRef) -> Result<Self, InputError> {
        let path = state_dir.join(NAME);
        if let Some(traced) = Self::read(state_dir)? {
            return Err(InputError::invalid(&path, format!("{traced} is being traced; wait for that to end")));
        }
        let place = || {
            let mut draft = NamedTempFile::new_in(state_dir)?;
            write!(draft, "{}/{}", pod.namespace.raw(), pod.name.raw())?;
            draft.as_file().lock()?;
            Ok(draft.persist(&path)?)
        };
        place().map(|file| Self { _locked: file }).map_err(|error| InputError::io(&path, error))
    }

    /// The pod of the active request, or `None` if no process holds the lock.
    pub(crate) fn read(state_dir: &Path) -> Result<Option<PodRef>, InputError> {
        let path = state_dir.join(NAME);
        let Some(file) = optional(File::open(&path).map_err(|error| InputError::io(&path, error)))? else {
            return Ok(None);
        };
        match file.try_lock_shared() {
            Ok(()) => Ok(None),
            Err(TryLockError::WouldBlock) => Ok(read_value::<String>(&path)?
                .split_once('/')
                .map(|(namespace, name)| PodRef { namespace: namespace.into(), name: name.into() })),
            Err(TryLockError::Error(error)) => Err(InputError::io(&path, error)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_request_stands_at_a_time_and_only_while_it_is_held() {
        let (dir, pod) = (tempfile::tempdir().unwrap(), PodRef { namespace: "ran".into(), name: "du".into() });
        let request = TraceRequest::make(dir.path(), &pod).unwrap();
        assert_eq!(TraceRequest::read(dir.path()).unwrap().as_ref(), Some(&pod));
        assert!(TraceRequest::make(dir.path(), &pod).is_err());
        drop(request);
        assert_eq!(TraceRequest::read(dir.path()).unwrap(), None);
    }
}
