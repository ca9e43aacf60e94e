//! A scenario's limits, and the errors that say where it breaks them.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::text::Text;

/// The most bytes that a file of a scenario may have, unless it is a snapshot.
pub(crate) const SIZE_LIMIT: usize = 4 << 20;
pub(super) const STEP_LIMIT: usize = 10_000;
/// The most pods on the node at once; several times any real kubelet's limit.
pub(super) const POD_LIMIT: usize = 2_048;
pub(super) const CONTAINER_LIMIT: usize = 256;
/// The longest name in bytes, as for a Kubernetes object.
const NAME_LIMIT: usize = 253;
const MESSAGE_LIMIT: usize = 400;

/// One of a scenario's files.
#[derive(Clone, Debug)]
pub struct File {
    pub(super) name: Option<Text>,
    pub(super) text: String,
}

impl File {
    pub fn new(name: Text, text: String) -> Self {
        Self { name: Some(name), text }
    }
}

/// A position in a scenario's files, such as `document 2: steps[0]`.
#[derive(Clone, Debug)]
pub(super) struct Location {
    pub file: Option<Text>,
    pub within: String,
}

impl Location {
    /// The location of a whole file.
    pub(super) fn of(file: &File) -> Self {
        Self { file: file.name.clone(), within: String::new() }
    }

    /// This location with one more component appended.
    pub(super) fn then(&self, inner: impl Display) -> Self {
        let within = if self.within.is_empty() { inner.to_string() } else { format!("{}: {inner}", self.within) };
        Self { file: self.file.clone(), within }
    }

    /// An error at this location.
    pub(super) fn error(&self, problem: impl Display) -> ScenarioError {
        ScenarioError::new(self.then(problem).within).in_file(self.file.as_ref())
    }

    /// Formats `remark` as a note, prefixed with the file and the location.
    pub(super) fn format_note(&self, remark: &str) -> Text {
        let parts = self.file.iter().map(|file| file.raw().to_owned()).chain([self.then(remark).within]);
        parts.collect::<Vec<_>>().join(": ").into()
    }
}

/// An error in a scenario, prefixed with its path, such as `steps[2].admit.containers[0].cpu`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{message}", file.as_ref().map(|file| format!("{file}: ")).unwrap_or_default())]
pub struct ScenarioError {
    pub(super) file: Option<Text>,
    message: Text,
    /// The top-level key that the error is about, by which its file is found.
    pub(super) setting: Option<String>,
}

impl ScenarioError {
    /// The file that the error is in, if it concerns a single file.
    pub fn file(&self) -> Option<&Text> {
        self.file.as_ref()
    }

    /// An error at the path `place`. A manifest's fields follow its name after a colon, not a dot.
    pub(super) fn at(place: impl Display, problem: impl Display) -> Self {
        let place = place.to_string().replace(": .", ": ");
        let setting = place.split(['.', '[']).next().map(str::to_owned);
        Self { setting, ..Self::new(format_args!("{}: {problem}", place.trim_end_matches([':', ' ']))) }
    }

    /// An error with no location. The message is truncated, since parsers quote bad input of any length.
    pub(super) fn new(problem: impl Display) -> Self {
        let mut message = problem.to_string();
        if let Some((end, _)) = message.char_indices().nth(MESSAGE_LIMIT) {
            message.replace_range(end.., "…");
        }
        Self { file: None, message: message.into(), setting: None }
    }

    /// Attributes the error to `file`, unless it already has one.
    pub(super) fn in_file(self, file: Option<&Text>) -> Self {
        Self { file: self.file.or(file.cloned()), ..self }
    }
}

/// Deserializes `value`, which is at `place`, with an error that gives the path of the field at fault.
pub(super) fn deserialize_at<T: DeserializeOwned>(place: &str, value: &Value) -> Result<T, ScenarioError> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = format!("{place}.{}", error.path());
        ScenarioError::at(path.trim_matches('.'), error.inner())
    })
}

/// A name, which YAML may have read as a number.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Name(pub Text);

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match Value::deserialize(deserializer)? {
            Value::String(text) => text,
            Value::Number(number) => number.to_string(),
            _ => String::new(),
        };
        if (1..=NAME_LIMIT).contains(&text.len()) {
            Ok(Self(text.into()))
        } else {
            Err(serde::de::Error::custom(format_args!("expected a name of 1 to {NAME_LIMIT} bytes")))
        }
    }
}
