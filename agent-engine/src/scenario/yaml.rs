//! Reads YAML or JSON within limits.

use serde_json::Value;
use serde_json::value::RawValue;
use serde_saphyr::Error;

use super::input::{SIZE_LIMIT, STEP_LIMIT, ScenarioError};

/// The most keys and values that aliases may add in total.
const ALIAS_LIMIT: usize = 250_000;
/// The most bytes of text once aliases are expanded.
const EXPANDED_LIMIT: usize = 4 * SIZE_LIMIT;
const NO_BREAK_SPACES: [char; 3] = ['\u{a0}', '\u{2007}', '\u{202f}'];
const DEPTH_LIMIT: usize = 64;
const NODE_LIMIT: usize = 1_000_000;

/// Parses a stream of YAML or JSON documents, within limits on size, depth and aliases.
pub(super) fn parse(text: &str) -> Result<Vec<Value>, ScenarioError> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_documents: 2 * STEP_LIMIT,
            max_depth: DEPTH_LIMIT,
            max_nodes: NODE_LIMIT,
            max_events: 2 * NODE_LIMIT,
            max_total_scalar_bytes: EXPANDED_LIMIT,
            // One anchor used by every step is ordinary here; the expansion itself is limited.
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: ALIAS_LIMIT },
        // A pod may be called `y` or `no`.
        strict_booleans: true,
        with_snippet: false,
    };
    let as_yaml = json_as_yaml(text);
    serde_saphyr::from_str_multiple_with_options(as_yaml.as_deref().unwrap_or(text), options)
        .map_err(|error| explain_error(&error))
}

/// Puts `---` between the documents of a JSON stream, which is then YAML. `None` if the text is not JSON.
fn json_as_yaml(text: &str) -> Option<String> {
    let documents = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let documents: Vec<&str> = documents.map(|document| Some(document.ok()?.get())).collect::<Option<_>>()?;
    Some(documents.join("\n--- "))
}

/// The parser's error, with the limits spelled out if it hit one.
fn explain_error(error: &Error) -> ScenarioError {
    let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    let hit_limit = matches!(
        error.original_error(),
        Error::Budget { .. }
            | Error::AliasReplayLimitExceeded { .. }
            | Error::AliasExpansionLimitExceeded { .. }
            | Error::AliasReplayStackDepthExceeded { .. }
    );
    if !hit_limit {
        return ScenarioError::new(message);
    }
    ScenarioError::new(format_args!(
        "past a limit: {NODE_LIMIT} values, {ALIAS_LIMIT} of them from aliases, {} MiB of text once those are expanded, \
         and {DEPTH_LIMIT} levels of nesting ({message})",
        EXPANDED_LIMIT >> 20
    ))
}

/// Refuses a no-break space where YAML needs a space: in an indentation, or after a dash or a key. Text copied from a web
/// page has them, and YAML would silently read one as part of a key or a value.
pub(super) fn refuse_no_break_spaces(text: &str) -> Result<(), ScenarioError> {
    let is_misread = |line: &str| {
        let content = line.trim_start_matches([' ', '-']);
        let after_key =
            content.split_once(':').filter(|_| !content.starts_with('#')).map(|(_, rest)| rest.trim_start_matches(' '));
        after_key.is_some_and(|rest| content.starts_with(NO_BREAK_SPACES) || rest.starts_with(NO_BREAK_SPACES))
    };
    text.lines().position(is_misread).map_or(Ok(()), |index| {
        Err(ScenarioError::new(format_args!(
            "line {} has a no-break space, which YAML does not take for a space; replace it",
            index + 1
        )))
    })
}
