//! One line of JSON that carries its version and a checksum: `{"v":1,…,"sum":"0a1b2c3d"}`.
//!
//! The sum is the 32-bit FNV-1a of the bytes before `,"sum"`, so checking it does not depend on how JSON is re-encoded.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::text::{Text, escape_json};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SealError {
    #[error("version {0} is from a newer pinwarden")]
    Newer(u32),
    #[error("the checksum is missing or wrong")]
    Checksum,
    #[error("{0}")]
    Shape(Text),
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    v: u32,
    #[serde(flatten)]
    body: &'a T,
}

const TRAILER_BYTES: usize = r#","sum":"0a1b2c3d"}"#.len();

/// The 32-bit FNV-1a hash of `content`.
pub(crate) fn checksum(content: &[u8]) -> u32 {
    content.iter().fold(0x811c_9dc5_u32, |sum, &byte| (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// The `sum` field and the closing brace that follow `content`.
fn trailer(content: &[u8]) -> String {
    format!(r#","sum":"{:08x}"}}"#, checksum(content))
}

/// Encodes `body`, which must serialise as an object, as a line with a version, a checksum and a newline.
pub(crate) fn seal<T: Serialize>(version: u32, body: &T) -> String {
    let mut line =
        escape_json(serde_json::to_string(&Versioned { v: version, body }).expect("plain data with text keys"));
    line.pop();
    format!("{line}{}\n", trailer(line.as_bytes()))
}

/// Verifies and decodes a line from [`seal`]. Fails if its version is newer than `version`.
pub(crate) fn unseal<T: DeserializeOwned>(version: u32, line: &[u8]) -> Result<T, SealError> {
    let line = line.trim_ascii();

    let (content, end) = line.split_at(line.len().saturating_sub(TRAILER_BYTES));
    if end != trailer(content).as_bytes() {
        return Err(SealError::Checksum);
    }
    // The version comes first, so the rest is parsed only once.
    let digits = line.strip_prefix(br#"{"v":"#).and_then(|rest| rest.split(|byte| !byte.is_ascii_digit()).next());
    match digits.and_then(|digits| serde_json::from_slice(digits).ok()) {
        None => Err(SealError::Shape("it does not begin with its version".into())),
        Some(found) if found > version => Err(SealError::Newer(found)),
        Some(_) => serde_json::from_slice(line).map_err(|error| SealError::Shape(Text::excerpt(&error.to_string()))),
    }
}
