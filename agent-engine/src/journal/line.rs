//! A record as a line of the journal: with the clock that its times are on.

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
    pub fn sealed(&self) -> String {
        sealed::seal(VERSION, self)
    }
}

impl Line {
    /// Decodes a line. An intact record of a kind that this version lacks is `Newer`, and not damage.
    pub fn parse(bytes: &[u8]) -> Result<Self, SealError> {
        sealed::unseal(VERSION, bytes).map_err(|error| match error {
            SealError::Shape(_) if is_of_unknown_kind(bytes) => SealError::Newer(VERSION),
            _ => error,
        })
    }
}

fn is_of_unknown_kind(bytes: &[u8]) -> bool {
    sealed::unseal::<Map<String, Value>>(VERSION, bytes)
        .is_ok_and(|line| Record::VARIANTS.iter().all(|&kind| !line.contains_key(kind)))
}
