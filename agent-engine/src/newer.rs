//! Reads what a newer pinwarden wrote, since a fleet runs several versions at once.
//!
//! An enum that grows ends in the variant `Other`, which stands for every name that this version does not know.
//! Nothing here ever produces it, so `iter()` leaves it out and it never becomes a metric's label.

use serde::de::DeserializeOwned;
use serde::de::value::{Error, StrDeserializer};
use serde::{Deserialize, Deserializer};

use crate::text::Text;

/// Gives an enum its names as text. `strum`'s own derives panic on a variant that `iter()` leaves out.
macro_rules! named_with_other {
    ($kind:ty) => {
        impl From<$kind> for &'static str {
            fn from(value: $kind) -> Self {
                <$kind as strum::VariantNames>::VARIANTS[value as usize]
            }
        }

        impl From<&$kind> for &'static str {
            fn from(value: &$kind) -> Self {
                (*value).into()
            }
        }

        impl std::fmt::Display for $kind {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                out.pad(self.into())
            }
        }
    };
}
pub(crate) use named_with_other;

/// Deserializes the enum variant called `name`.
pub(crate) fn variant<T: DeserializeOwned>(name: &Text) -> Result<T, Error> {
    T::deserialize(StrDeserializer::new(name.raw()))
}

/// Deserializes an unknown variant as `None`, for a field in which `None` already means "not known".
pub(crate) fn or_none<'de, T: DeserializeOwned, D: Deserializer<'de>>(reader: D) -> Result<Option<T>, D::Error> {
    Ok(Option::<Text>::deserialize(reader)?.and_then(|name| variant(&name).ok()))
}
