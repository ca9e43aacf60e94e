//! Reads kubelet's `cpu_manager_state`.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use agent_engine::kubelet::StateError;
use agent_engine::kubelet::checkpoint::{self, Checksum, Format};
use agent_engine::kubelet::config::CpuPolicy;
use agent_engine::time::Timestamp;
use agent_engine::view::Assignments;

use super::{SET_KUBELET_DIR, STATE_FILE_LIMIT, advise};
use crate::clock;
use cli_common::input::{self, InputError, Problem};

pub(crate) const FILE_NAME: &str = "cpu_manager_state";

/// A checkpoint that can be trusted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Checkpoint {
    pub format: Format,
    pub policy: CpuPolicy,
    pub assignments: Assignments,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum CheckpointError {
    /// Corrupt or with a wrong checksum: kubelet would refuse to start with it.
    #[error(transparent)]
    Refused(InputError),
    /// Missing, inaccessible or of an unknown format, which says nothing about kubelet.
    #[error(transparent)]
    Unreadable(InputError),
}

/// Reads, decodes and verifies the checkpoint in `kubelet_dir`.
pub(crate) fn read(kubelet_dir: &Path) -> Result<Checkpoint, CheckpointError> {
    let path = kubelet_dir.join(FILE_NAME);
    let refused = |cause: &str| CheckpointError::Refused(InputError::invalid(&path, cause));
    let unreadable = |cause: &str| CheckpointError::Unreadable(InputError::invalid(&path, cause));

    let text = input::read_text(&path, STATE_FILE_LIMIT).map_err(with_advice)?;
    // Taken after the content, so that a write in between can only make the settle window start later.
    let modified = modified(&path).map_err(with_advice)?;
    let decoded = checkpoint::decode(&text).map_err(|error| match error {
        StateError::Damaged(_) => refused(&error.to_string()),
        StateError::UnknownFormat(_) => unreadable(&error.to_string()),
    })?;
    if decoded.checksum == Checksum::Invalid {
        return Err(match decoded.unknown_field {
            Some(field) => unreadable(&format!("its checksum fits no known format, and it has the field \"{field}\"")),
            None => refused("its checksum is wrong"),
        });
    }
    if !decoded.by_container_id.is_empty() {
        return Err(unreadable("format v1 names no pods; kubelet 1.18 or later converts it when it starts"));
    }
    let policy = decoded.policy.raw().parse();
    let policy = policy.map_err(|_| unreadable(&format!("the CPU policy \"{}\" is not known", decoded.policy)))?;
    Ok(Checkpoint { format: decoded.format, policy, assignments: Assignments { modified, ..decoded.assignments } })
}

/// The checkpoint's modification time on the agent's clock, which ignores steps of the wall clock.
fn modified(path: &Path) -> Result<Timestamp, InputError> {
    let written = fs::metadata(path).and_then(|file| file.modified()).map_err(|error| InputError::io(path, error))?;
    Ok(clock::from_file_time(Timestamp::try_from(written).unwrap_or_default()))
}

/// Classifies a read error, and adds advice on fixing an I/O error.
fn with_advice(error: InputError) -> CheckpointError {
    match &error.problem {
        Problem::Io(cause) if cause.kind() == ErrorKind::PermissionDenied => {
            CheckpointError::Unreadable(advise(&error, "run as root"))
        }
        Problem::Io(_) => CheckpointError::Unreadable(advise(&error, &format!("start kubelet, or {SET_KUBELET_DIR}"))),
        Problem::TooLarge(_) => CheckpointError::Unreadable(error),
        Problem::Invalid(_) => CheckpointError::Refused(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::test_tree::Tree;

    const SOUND: &str = r#"{"policyName":"none","defaultCpuSet":"","checksum":1353318690}"#;

    #[test]
    fn a_sound_file_is_read_with_its_time_whatever_saved_it() {
        let tree = Tree::with(&[(FILE_NAME, &format!("\u{feff}{SOUND}\r\n"))]);
        let checkpoint = read(tree.root()).unwrap();
        assert_eq!(checkpoint.policy, CpuPolicy::None);
        assert!(checkpoint.assignments.modified > Timestamp::UNIX_EPOCH);
    }

    #[test]
    fn errors_tell_what_kubelet_would_refuse_from_what_cannot_be_read() {
        for (content, is_permission_denied) in [
            (SOUND[..30].to_owned(), true),
            (SOUND.replace("690", "691"), true),
            (
                r#"{"policyName":"static","defaultCpuSet":"0","entries":{"p":{"c":"1"}},"checksum":1,"x":1}"#.into(),
                false,
            ),
            (r#"{"policyName":"static","defaultCpuSet":"0","entries":{"f00d":"1"}}"#.into(), false),
            (r#"{"policyName":"elastic","defaultCpuSet":"0"}"#.into(), false),
            ("{}".into(), false),
        ] {
            let error = read(Tree::with(&[(FILE_NAME, &content)]).root()).unwrap_err();
            assert_eq!(matches!(error, CheckpointError::Refused(_)), is_permission_denied, "{error}");
        }
    }

    #[test]
    fn a_wrong_directory_names_the_flag_and_the_chart_value() {
        let error = read(Tree::with(&[]).root()).unwrap_err().to_string();
        assert!(error.contains("--kubelet-dir") && error.contains("kubeletDir"), "{error}");
    }
}
