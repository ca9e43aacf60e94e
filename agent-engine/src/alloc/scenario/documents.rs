//! Reads a scenario's text, within limits, and gathers its documents into one set of settings and one list of steps.

use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::input::{SIZE_LIMIT, STEP_LIMIT, ScenarioError};
use crate::text::Text;

/// Keys and values that aliases may add in all.
const ALIAS_LIMIT: usize = 250_000;
/// Text after aliases are expanded.
const EXPANDED_LIMIT: usize = 4 * SIZE_LIMIT;
const DEPTH_LIMIT: usize = 64;
const NODE_LIMIT: usize = 1_000_000;

#[derive(Default)]
pub(super) struct Parts {
    pub settings: Map<String, Value>,
    /// Each with its place.
    pub steps: Vec<(String, Value)>,
}

pub(super) fn read(text: &str) -> Result<Parts, ScenarioError> {
    if text.len() > SIZE_LIMIT {
        return Err(ScenarioError::new(format_args!("larger than the limit of {} MiB", SIZE_LIMIT >> 20)));
    }
    // Files joined with `cat` each bring their byte-order mark.
    let documents = parse(&text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n"))?;
    let mut parts = Parts::default();
    let several = documents.len() > 1;
    for (number, document) in (1..).zip(documents) {
        parts.add(&if several { format!("document {number}: ") } else { String::new() }, document)?;
    }
    if parts.settings.is_empty() && parts.steps.is_empty() {
        return Err(ScenarioError::new("there is no scenario here: expected `steps`, or Pod manifests"));
    }
    Ok(parts)
}

fn parse(text: &str) -> Result<Vec<Value>, ScenarioError> {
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

impl Parts {
    fn add(&mut self, prefix: &str, document: Value) -> Result<(), ScenarioError> {
        let wrong = |problem: &str| Err(ScenarioError::new(format_args!("{prefix}{problem}")));
        let Value::Object(mut fields) = document else {
            return wrong("expected a mapping, with keys such as `topology` and `steps`");
        };
        let is_object = fields.contains_key("apiVersion") || fields.contains_key("metadata");
        match fields.get("kind").and_then(Value::as_str) {
            Some("Pod") => self.steps.push((format!("{prefix}Pod"), json!({"admit": fields}))),
            Some("KubeletConfiguration") => self.set(prefix, "kubelet".to_owned(), fields.into())?,
            Some("List" | "PodList") => {
                let Some(Value::Array(items)) = fields.remove("items") else { return wrong("items: expected a list") };
                for (index, item) in items.into_iter().enumerate() {
                    self.add(&format!("{prefix}items[{index}]: "), item)?;
                }
            }
            Some(kind) if is_object => {
                // A Service or the like takes no CPUs, but passing over a workload would give a wrong answer.
                let spec = fields.get("spec").unwrap_or(&Value::Null);
                if ["template", "jobTemplate", "containers"].iter().any(|key| spec.get(key).is_some()) {
                    return wrong(&format!(
                        "a {} cannot be simulated; write its pods as `kind: Pod`",
                        Text::excerpt(kind)
                    ));
                }
            }
            _ => {
                if let Some(steps) = fields.remove("steps") {
                    self.settings.insert("steps".to_owned(), Value::Null);
                    let steps = match steps {
                        Value::Array(steps) => steps,
                        Value::Null => Vec::new(),
                        _ => return wrong("steps: expected a list"),
                    };
                    let place = |(index, step)| (format!("{prefix}steps[{index}]"), step);
                    self.steps.extend(steps.into_iter().enumerate().map(place));
                }
                fields.into_iter().try_for_each(|(key, value)| self.set(prefix, key, value))?;
            }
        }
        Ok(())
    }

    fn set(&mut self, prefix: &str, key: String, value: Value) -> Result<(), ScenarioError> {
        if self.settings.get(&key).is_some_and(|earlier| *earlier != value) {
            return Err(ScenarioError::at(format_args!("{prefix}{key}"), "an earlier document gives this differently"));
        }
        self.settings.insert(key, value);
        Ok(())
    }
}
