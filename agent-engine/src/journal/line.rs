//! One line of the journal: a record, and the clock that its timestamps are on.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use strum::VariantNames;

use super::clock::ClockSetting;
use super::record::{Record, VERSION};
use crate::sealed::{self, SealError};

#[derive(Serialize, Deserialize)]
pub struct Line<R = Record> {
    #[serde(flatten)]
    pub(super) record: R,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) clock: Option<ClockSetting>,
}

impl<R: Serialize> Line<R> {
    /// Encodes the line with its version and checksum.
    pub fn sealed(&self) -> String {
        sealed::seal(VERSION, self)
    }
}

impl Line {
    /// Decodes a line. An intact record of a kind unknown to this version gives `Newer`, not a damage error.
    pub fn parse(bytes: &[u8]) -> Result<Self, SealError> {
        sealed::unseal(VERSION, bytes).map_err(|error| match error {
            SealError::Shape(_) if is_of_unknown_kind(bytes) => SealError::Newer(VERSION),
            _ => error,
        })
    }
}

/// Whether an intact journal line holds a kind of record that this version does not know.
fn is_of_unknown_kind(bytes: &[u8]) -> bool {
    sealed::unseal::<Map<String, Value>>(VERSION, bytes)
        .is_ok_and(|line| Record::VARIANTS.iter().all(|&kind| !line.contains_key(kind)))
}
