//! A scenario's limits, and the errors that say where it breaks them.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::text::Text;

/// The most bytes that a file of a scenario may have, unless it is a snapshot.
pub(crate) const SIZE_LIMIT: usize = 4 << 20;
pub(super) const STEP_LIMIT: usize = 10_000;
/// Pods on the node at one time; several times what any kubelet is set up to run.
pub(super) const POD_LIMIT: usize = 2_048;
pub(super) const CONTAINER_LIMIT: usize = 256;
/// As for a Kubernetes object.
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

/// Where something stands, such as `document 2: steps[0]`.
#[derive(Clone, Debug)]
pub(super) struct Location {
    pub file: Option<Text>,
    pub within: String,
}

impl Location {
    pub(super) fn of(file: &File) -> Self {
        Self { file: file.name.clone(), within: String::new() }
    }

    pub(super) fn then(&self, inner: impl Display) -> Self {
        let within = if self.within.is_empty() { inner.to_string() } else { format!("{}: {inner}", self.within) };
        Self { file: self.file.clone(), within }
    }

    pub(super) fn error(&self, problem: impl Display) -> ScenarioError {
        ScenarioError::new(self.then(problem).within).in_file(self.file.as_ref())
    }

    pub(super) fn telling(&self, remark: &str) -> Text {
        let parts = self.file.iter().map(|file| file.raw().to_owned()).chain([self.then(remark).within]);
        parts.collect::<Vec<_>>().join(": ").into()
    }
}

/// What is wrong with a scenario, after the place where it is, such as `steps[2].admit.containers[0].cpu`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{message}", file.as_ref().map(|file| format!("{file}: ")).unwrap_or_default())]
pub struct ScenarioError {
    pub(super) file: Option<Text>,
    message: Text,
    /// The top-level key that the error is about, by which its file is found.
    pub(super) setting: Option<String>,
}

impl ScenarioError {
    /// The file that it is about, if it is about one.
    pub fn file(&self) -> Option<&Text> {
        self.file.as_ref()
    }

    /// A manifest's own fields follow its name after a colon, and no dot.
    pub(super) fn at(place: impl Display, problem: impl Display) -> Self {
        let place = place.to_string().replace(": .", ": ");
        let setting = place.split(['.', '[']).next().map(str::to_owned);
        Self { setting, ..Self::new(format_args!("{}: {problem}", place.trim_end_matches([':', ' ']))) }
    }

    /// Parsers quote what they could not read, however long it is.
    pub(super) fn new(problem: impl Display) -> Self {
        let mut message = problem.to_string();
        if let Some((end, _)) = message.char_indices().nth(MESSAGE_LIMIT) {
            message.replace_range(end.., "…");
        }
        Self { file: None, message: message.into(), setting: None }
    }

    pub(super) fn in_file(self, file: Option<&Text>) -> Self {
        Self { file: self.file.or(file.cloned()), ..self }
    }
}

/// Reads `value`, which is at `place`, with an error that names the field at fault.
pub(super) fn typed<T: DeserializeOwned>(place: &str, value: &Value) -> Result<T, ScenarioError> {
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
