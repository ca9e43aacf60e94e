//! Reads the JSON objects in kubelet's state files as Go does: field names in any case, and `null` for "left out".

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::text::Text;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StateError {
    /// No kubelet could read it.
    #[error("damaged: {0}")]
    Damaged(Text),
    /// It may be another file, or a newer kubelet's.
    #[error("not in a format that this pinwarden knows: {0}")]
    UnknownFormat(Text),
}

impl StateError {
    pub(super) fn damaged(cause: impl Into<Text>) -> Self {
        Self::Damaged(cause.into())
    }

    pub(super) fn unknown(cause: impl Into<Text>) -> Self {
        Self::UnknownFormat(cause.into())
    }
}

/// The fields that have not been taken yet, by their names in lower case. They are still text, which is far smaller.
pub(super) struct Fields<'a>(BTreeMap<String, &'a RawValue>);

impl<'a> Fields<'a> {
    pub(super) fn parse(text: &'a str) -> Result<Self, StateError> {
        if text.trim().is_empty() {
            return Err(StateError::damaged("it is empty"));
        }
        Self::of(serde_json::from_str(text).map_err(|error| StateError::damaged(format!("bad JSON: {error}")))?)
    }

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

    pub(super) fn take<T: Deserialize<'a>>(&mut self, name: &str) -> Result<Option<T>, StateError> {
        let value = self.0.remove(&name.to_lowercase()).map(|value| serde_json::from_str(value.get())).transpose();
        value.map_err(|error| {
            // The place would be counted from the start of the field.
            let (message, place) = (error.to_string(), format!(" at line {} column {}", error.line(), error.column()));
            StateError::unknown(format!("{name}: {}", Text::excerpt(message.trim_end_matches(&place))))
        })
    }

    pub(super) fn require<T: Deserialize<'a>>(&mut self, name: &str) -> Result<T, StateError> {
        self.take(name)?.ok_or_else(|| StateError::unknown(format!("it has no {name}")))
    }

    /// Each with its value as JSON.
    pub(super) fn remaining(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.get()))
    }
}
