//! Parses a file of configuration as kubelet does.

use std::path::Path;

use serde_json::Value;

use cli_common::input::InputError;

/// Parses YAML or JSON. As in kubelet, only the first document counts and the last of two equal keys wins.
pub(super) fn parse_document(text: &str, path: &Path) -> Result<Value, InputError> {
    if let Ok(document) = serde_json::from_str(text) {
        return Ok(document);
    }
    let options = serde_saphyr::options! {
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        // The lines around an error can hold a token.
        with_snippet: false,
    };
    let documents: Vec<Value> = serde_saphyr::from_str_multiple_with_options(text, options)
        .map_err(|error| InputError::invalid(path, error))?;
    Ok(documents.into_iter().next().unwrap_or_default())
}
