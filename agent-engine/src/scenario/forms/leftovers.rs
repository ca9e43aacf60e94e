//! Notices settings in what no reader took. Nothing here reads a value.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use crate::text::Text;

pub(in crate::scenario) const FETCH: &str =
    "fetch what kubelet runs with: kubectl get --raw /api/v1/nodes/NODE/proxy/configz > kubelet.json";
/// How the settings' names end, in lower case and without punctuation.
const ENDINGS: [&str; 15] = [
    "cpumanagerpolicy",
    "cpumanagerpolicyoptions",
    "cpumanagerpolicyoption",
    "topologymanager",
    "topologymanagerpolicy",
    "topologymanagerpolicyoptions",
    "topologymanagerscope",
    "memorymanagerpolicy",
    "reservedcpus",
    "reservedsystemcpus",
    "kubereserved",
    "systemreserved",
    "systemreservedcpu",
    "kubereservedcpu",
    "cpureserved",
];
/// Keys that only describe or select.
const DESCRIPTIVE_KEYS: [&str; 12] = [
    "metadata",
    "status",
    "description",
    "labels",
    "matchLabels",
    "matchExpressions",
    "requirements",
    "nodeSelector",
    "nodeLabels",
    "node-label",
    "node-labels",
    "tags",
];
/// The kernel's arguments that can change which CPUs there are, or where.
const KERNEL_ARGUMENTS: [&str; 7] =
    ["nosmt", "maxcpus=", "nr_cpus=", "possible_cpus=", "smt-enabled=", "numa=", "l1tf=full"];

/// Fails if `rest` names one of kubelet's settings as if to set it.
pub(in crate::scenario) fn refuse_settings_in(rest: &Value) -> Result<(), String> {
    find(rest, &setting_in).map_or(Ok(()), |name| {
        Err(format!("it seems to set {} in a form that is not known; {FETCH}", Text::excerpt(&name).raw()))
    })
}

/// Describes the first kernel argument in the unread part of a document that changes which CPUs there are.
pub(super) fn kernel_arguments_in(rest: &Value) -> Option<String> {
    find(rest, &|text| uncommented(text).flat_map(str::split_whitespace).find_map(kernel_argument_in))
}

/// Describes `word`, if it is a kernel argument that changes which CPUs there are.
pub(super) fn kernel_argument_in(word: &str) -> Option<String> {
    let has = |name: &&str| word.match_indices(name).any(|(at, _)| !word[..at].ends_with(is_in_name));
    KERNEL_ARGUMENTS.iter().any(has).then(|| format!("the kernel argument {}", Text::excerpt(word).raw()))
}

/// The first setting's name in `text` that is a flag, is given a value, or ends the text.
pub(super) fn setting_in(text: &str) -> Option<String> {
    let last = text.lines().count().saturating_sub(1);
    text.lines().enumerate().filter(|(_, line)| !line.trim_start().starts_with('#')).find_map(|(number, mut rest)| {
        while let Some(start) = rest.find(is_in_name) {
            let (name, after) =
                rest[start..].split_at(rest[start..].find(|letter| !is_in_name(letter)).unwrap_or(rest.len() - start));
            let next = after.trim_start_matches([' ', '"', '\'', '\\', ']']);
            let is_set =
                name.starts_with("--") || next.starts_with(['=', ':', '|']) || (after.is_empty() && number == last);
            let loosely = || name.to_ascii_lowercase().replace(['_', '-'], "");
            if is_set && ENDINGS.iter().any(|ending| loosely().ends_with(ending)) {
                return Some(name.to_owned());
            }
            rest = after;
        }
        None
    })
}

/// Whether the character can be part of a setting's name.
fn is_in_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "_-".contains(letter)
}

/// The lines of `text`, with comments left out.
fn uncommented(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter(|line| !line.trim_start().starts_with('#'))
}

/// Searches a JSON value's keys and strings, and returns the first thing that `look` finds.
fn find(value: &Value, look: &dyn Fn(&str) -> Option<String>) -> Option<String> {
    match value {
        Value::String(text) => look(text),
        Value::Array(items) => items.iter().find_map(|item| find(item, look)),
        Value::Object(fields) => {
            let mut fields =
                fields.iter().filter(|(key, value)| !DESCRIPTIVE_KEYS.contains(&key.as_str()) && !value.is_null());
            fields.find_map(|(key, value)| {
                // A launch template and a Secret have their user data in base64.
                let encoded = value.as_str().filter(|_| key.eq_ignore_ascii_case("userdata"));
                let decoded = || look(&String::from_utf8_lossy(&STANDARD.decode(encoded?).ok()?));
                look(key).or_else(|| find(value, look)).or_else(decoded)
            })
        }
        _ => None,
    }
}
