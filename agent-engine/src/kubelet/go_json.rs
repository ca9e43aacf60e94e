//! Reads the JSON objects in kubelet's state files as Go does: field names in any case, and `null` for "left out".

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::text::Text;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StateError {
    /// The file is corrupt: no kubelet could read it.
    #[error("damaged: {0}")]
    Damaged(Text),
    /// The file may be of another kind, or from a newer kubelet.
    #[error("not in a format that this pinwarden knows: {0}")]
    UnknownFormat(Text),
}

impl StateError {
    /// The error for a kubelet state file that is corrupt.
    pub(super) fn damaged(cause: impl Into<Text>) -> Self {
        Self::Damaged(cause.into())
    }

    /// The error for a kubelet state file in a format that is not known.
    pub(super) fn unknown(cause: impl Into<Text>) -> Self {
        Self::UnknownFormat(cause.into())
    }
}

/// A JSON object's unread fields, by lower-case name. Values stay raw text, which is far smaller than parsed JSON.
pub(super) struct Fields<'a>(BTreeMap<String, &'a RawValue>);

impl<'a> Fields<'a> {
    /// Parses a JSON object into fields that can be taken by name, as Go matches them.
    pub(super) fn parse(text: &'a str) -> Result<Self, StateError> {
        if text.trim().is_empty() {
            return Err(StateError::damaged("it is empty"));
        }
        Self::of(serde_json::from_str(text).map_err(|error| StateError::damaged(format!("bad JSON: {error}")))?)
    }

    /// Splits a JSON object into fields, dropping nulls and rejecting names that differ only in case.
    pub(super) fn of(value: &'a RawValue) -> Result<Self, StateError> {
        let object: BTreeMap<String, &RawValue> =
            serde_json::from_str(value.get()).map_err(|_| StateError::unknown("expected a JSON object"))?;
        let mut fields = BTreeMap::new();
        for (name, value) in object.into_iter().filter(|(_, value)| value.get() != "null") {
            if fields.insert(name.to_lowercase(), value).is_some() {
                return Err(StateError::unknown(format!("the field {} appears twice", Text::excerpt(&name))));
            }
        }
        Ok(Self(fields))
    }

    /// Removes and decodes the field `name`, if it is present.
    pub(super) fn take<T: Deserialize<'a>>(&mut self, name: &str) -> Result<Option<T>, StateError> {
        let value = self.0.remove(&name.to_lowercase()).map(|value| serde_json::from_str(value.get())).transpose();
        value.map_err(|error| {
            // Drop the line and column, which count from the start of the field and not of the file.
            let (message, place) = (error.to_string(), format!(" at line {} column {}", error.line(), error.column()));
            StateError::unknown(format!("{name}: {}", Text::excerpt(message.trim_end_matches(&place))))
        })
    }

    /// Removes and decodes the field `name`, which must be present.
    pub(super) fn require<T: Deserialize<'a>>(&mut self, name: &str) -> Result<T, StateError> {
        self.take(name)?.ok_or_else(|| StateError::unknown(format!("it has no {name}")))
    }

    /// The fields not yet taken, each with its raw JSON.
    pub(super) fn remaining(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.get()))
    }
}
