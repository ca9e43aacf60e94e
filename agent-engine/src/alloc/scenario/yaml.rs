//! Reads YAML or JSON within limits.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::input::{SIZE_LIMIT, STEP_LIMIT, ScenarioError};

/// Keys and values that aliases may add in all.
const ALIAS_LIMIT: usize = 250_000;
/// Text after aliases are expanded.
const EXPANDED_LIMIT: usize = 4 * SIZE_LIMIT;
const NO_BREAK_SPACES: [char; 3] = ['\u{a0}', '\u{2007}', '\u{202f}'];
const DEPTH_LIMIT: usize = 64;
const NODE_LIMIT: usize = 1_000_000;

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
        .map_err(|error| explained(&error))
}

/// JSON is YAML already, but for `//` comments and for documents with no `---` between them. `None` if the text is
/// not JSON.
fn json_as_yaml(text: &str) -> Option<String> {
    let plain = text.lines().map(without_comment).collect::<Vec<_>>().join("\n");
    let mut stream = serde_json::Deserializer::from_str(&plain).into_iter::<IgnoredAny>();
    let (mut documents, mut start) = (Vec::new(), 0);
    while stream.next().transpose().ok()?.is_some() {
        documents.push(&plain[start..stream.byte_offset()]);
        start = stream.byte_offset();
    }
    Some(documents.join("\n--- "))
}

fn without_comment(line: &str) -> &str {
    let (mut quoted, mut escaped) = (false, false);
    let comment = line.bytes().enumerate().position(|(index, byte)| {
        quoted ^= byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        !quoted && line.as_bytes()[index..].starts_with(b"//")
    });
    &line[..comment.unwrap_or(line.len())]
}

/// The parser tells of its limits in its own terms.
fn explained(error: &serde_saphyr::Error) -> ScenarioError {
    let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    if !["too complex", "budget", "limit exceeded"].iter().any(|sign| message.contains(sign)) {
        return ScenarioError::new(message);
    }
    ScenarioError::new(format_args!(
        "past a limit: {NODE_LIMIT} values, {ALIAS_LIMIT} of them from aliases, {} MiB of text once those are expanded, \
         and {DEPTH_LIMIT} levels of nesting ({message})",
        EXPANDED_LIMIT >> 20
    ))
}

/// Text that is copied from a web page has these. YAML takes one for a letter, so in an indentation it makes another key,
/// which a manifest would ignore.
pub(super) fn check_indentation(text: &str) -> Result<(), ScenarioError> {
    let is_indented_by_one = |line: &str| line.trim_start_matches([' ', '-']).starts_with(NO_BREAK_SPACES);
    no_break_hint(text, |line| is_indented_by_one(line) && line.contains(':'))
        .map_or(Ok(()), |hint| Err(ScenarioError::new(hint)))
}

/// About the first line that has one and is `suspect`.
pub(super) fn no_break_hint(text: &str, suspect: impl Fn(&str) -> bool) -> Option<String> {
    let index = text.lines().position(|line| line.contains(NO_BREAK_SPACES) && suspect(line))?;
    Some(format!("line {} has a no-break space, which YAML does not take for a space; replace it", index + 1))
}
