//! Finds kubelet's settings in whatever an installer wraps them in.
//!
//! Each installer has its own layout, and new ones appear. So the whole document is searched for the settings' names
//! and kubelet's flags, including files and scripts embedded as strings.

use serde_json::{Map, Value, json};

use super::yaml;
use crate::kubelet::settings::{FLAG_NAMES, Flags, Settings};

/// Kubelet's CPU-related fields. Kubelet ignores a misspelt one, which would silently give a wrong answer.
pub(super) const KUBELET_FIELDS: [&str; 10] = [
    "cpuManagerPolicy",
    "cpuManagerPolicyOptions",
    GATES,
    "kubeReserved",
    "memoryManagerPolicy",
    "reservedSystemCPUs",
    "systemReserved",
    "topologyManagerPolicy",
    "topologyManagerPolicyOptions",
    "topologyManagerScope",
];
/// Many other programs have `featureGates` too, so this key alone does not identify kubelet's settings.
const GATES: &str = "featureGates";
/// Keys that never hold the settings of a worker node's kubelet.
const NON_WORKER_KEYS: [&str; 4] = ["metadata", "status", "masterKubelet", "controlPlaneKubelet"];
/// The most levels of files embedded in files.
const NESTING_LIMIT: usize = 3;

/// The kubelet field that `key` names, ignoring case, `_`, `-` and a trailing `s`.
pub(super) fn field_meant_by(key: &str) -> Option<&'static str> {
    let loosely = |name: &str| name.to_ascii_lowercase().replace(['_', '-'], "").trim_end_matches('s').to_owned();
    let key = loosely(key);
    KUBELET_FIELDS.into_iter().find(|field| loosely(field) == key)
}

/// The CPU-related kubelet settings found so far.
#[derive(Default)]
pub(super) struct KubeletFields(pub Map<String, Value>);

impl KubeletFields {
    /// Collects kubelet settings from an arbitrary document, and returns the names of those found.
    pub(super) fn search(&mut self, document: &Value) -> Result<Vec<String>, String> {
        let mut found = Self::default();
        found.walk(document, 0)?;
        if found.0.keys().all(|key| key == GATES) {
            return Ok(Vec::new());
        }
        self.add(&found.0)?;
        Ok(found.0.keys().cloned().collect())
    }

    /// Collects settings from a value that is known to be kubelet's configuration.
    pub(super) fn take(&mut self, settings: &Value) -> Result<(), String> {
        let Some(fields) = settings.as_object() else {
            return if settings.is_null() { Ok(()) } else { Err("expected a mapping of kubelet's settings".into()) };
        };
        self.add(fields)?;
        let mut rest = fields.iter().filter(|(key, _)| field_meant_by(key).is_none());
        rest.try_for_each(|(_, value)| self.walk(value, 0))
    }

    /// Merges in the CPU-related `fields`. Fails if one conflicts with an earlier value.
    fn add(&mut self, fields: &Map<String, Value>) -> Result<(), String> {
        for (key, value) in fields.iter().filter(|(key, value)| field_meant_by(key).is_some() && !value.is_null()) {
            let value = match value {
                Value::Object(amounts) if key.ends_with("Reserved") => match amounts.get("cpu") {
                    Some(cpu) => json!({"cpu": cpu}),
                    None => continue,
                },
                _ => value.clone(),
            };
            merge(key, self.0.entry(key).or_insert(Value::Null), value)?;
        }
        Ok(())
    }

    /// Searches `value` recursively for kubelet's fields and flags. `nesting` counts levels of embedded files.
    fn walk(&mut self, value: &Value, nesting: usize) -> Result<(), String> {
        match value {
            Value::Object(_) if value["kind"] == "PerformanceProfile" => self.take(&performance_profile(value)?),
            Value::Object(_) if is_encoded_kubelet_file(value) => {
                Err(format!("it has {} in encoded form; give that file in its place", plain(&value["path"])))
            }
            Value::Object(fields) => {
                self.add(&renamed(fields))?;
                let mut flags = Vec::new();
                flags.extend(fields.get("name").and_then(Value::as_str).zip(fields.get("value")));
                flags.extend(fields.iter().map(|(key, value)| (key.as_str(), value)));
                flags.retain(|(name, value)| FLAG_NAMES.contains(&name.trim_start_matches('-')) && !value.is_object());
                self.add_flags(
                    flags.iter().map(|(name, value)| format!("--{}={}", name.trim_start_matches('-'), plain(value))),
                )?;
                let is_flag = |key: &str| flags.iter().any(|(name, _)| *name == key);
                let (own, rest): (Map<_, _>, Map<_, _>) = fields
                    .clone()
                    .into_iter()
                    .filter(|(key, _)| !is_flag(key))
                    .partition(|(key, _)| field_meant_by(key).is_some());
                self.add(&own)?;
                let mut rest = rest.iter().filter(|(key, _)| !NON_WORKER_KEYS.contains(&key.as_str()));
                rest.try_for_each(|(_, value)| self.walk(value, nesting))
            }
            Value::Array(items) => {
                // A flag's value can be the next item.
                let is_word = |item: &&Value| item.as_str().is_some_and(|word| !word.contains(char::is_whitespace));
                self.add_words(&items.iter().filter(is_word).map(plain).collect::<Vec<_>>().join(" "))?;
                items.iter().filter(|item| !is_word(item)).try_for_each(|item| self.walk(item, nesting))
            }
            Value::String(text) => self.walk_text(text, nesting),
            _ => Ok(()),
        }
    }

    /// Searches a string, as embedded YAML or as a command line. Fails if it sets a field in a form that cannot be
    /// read.
    fn walk_text(&mut self, text: &str, nesting: usize) -> Result<(), String> {
        let text = &text.lines().filter(|line| !line.trim_start().starts_with('#')).collect::<Vec<_>>().join("\n");
        let is_in_toml = |name: &&str| text.contains(&format!("{name} =")) || text.contains(&format!("{name}\" ="));
        let field = KUBELET_FIELDS.into_iter().find(|field| *field != GATES && text.contains(field));
        let field = field.or_else(|| FLAG_NAMES.into_iter().find(is_in_toml));
        if field.is_none() && !FLAG_NAMES.iter().chain(&["PerformanceProfile"]).any(|name| text.contains(name)) {
            return Ok(());
        }
        let documents = yaml::parse(text)
            .ok()
            .filter(|documents| nesting < NESTING_LIMIT && documents.iter().all(Value::is_object));
        match (documents, field) {
            (Some(documents), _) => documents.iter().try_for_each(|document| self.walk(document, nesting + 1)),
            (None, Some(field)) => Err(format!(
                "it sets {field} in a script or a patch that cannot be read; give kubelet's own configuration in its place"
            )),
            (None, None) => self.add_words(text),
        }
    }

    /// Collects flags from a command line. A flag may lack its dashes, or be nested, as in `--kubelet-arg=NAME=VALUE`.
    fn add_words(&mut self, text: &str) -> Result<(), String> {
        let words: Vec<&str> = text
            .split(|letter: char| letter.is_whitespace() || "\"'\\".contains(letter))
            .filter(|word| !word.is_empty())
            .collect();
        let flag = |(index, word): (usize, &&str)| {
            FLAG_NAMES.iter().find_map(|name| match word.split_once(name)? {
                (before, _) if !matches!(before.trim_end_matches('-').chars().next_back(), None | Some('=')) => None,
                (before, "" | "=") if before.ends_with("--") => Some(format!("--{name}={}", words.get(index + 1)?)),
                (_, value) => value.starts_with('=').then(|| format!("--{name}{value}")),
            })
        };
        self.add_flags(words.iter().enumerate().filter_map(flag))
    }

    /// Merges in kubelet flags written as `--name=value`.
    fn add_flags(&mut self, flags: impl Iterator<Item = String>) -> Result<(), String> {
        for flag in flags {
            let mut settings = Settings::default();
            settings.add_flags(&Flags(vec![flag]));
            settings.fields().into_iter().try_for_each(|fields| self.add(fields))?;
        }
        Ok(())
    }
}

/// Translates installers' own names for settings: Kubespray's `kubelet_cpu_manager_policy`, and GKE's
/// `topologyManager: {policy, scope}`.
fn renamed(fields: &Map<String, Value>) -> Map<String, Value> {
    let mut found = Map::new();
    for (key, value) in fields {
        let prefixed = key.strip_prefix("kubelet_").map(|rest| (rest.to_owned(), value));
        let parts = value.as_object().filter(|_| key.ends_with("Manager")).into_iter().flatten();
        for (name, value) in parts.map(|(part, value)| (format!("{key}{part}"), value)).chain(prefixed) {
            found.extend(
                field_meant_by(&name).filter(|field| *field != GATES).map(|field| (field.into(), value.clone())),
            );
        }
    }
    found
}

/// Whether `file` is an encoded kubelet file, as Ignition embeds one in a `MachineConfig`.
fn is_encoded_kubelet_file(file: &Value) -> bool {
    file["contents"]["source"].is_string() && file["path"].as_str().is_some_and(|path| path.contains("kubelet"))
}

/// A JSON value as text, with no quotes around a string.
fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

/// Merges `new` into `known`. Conflicting values are an error: they describe two kinds of node, and either may be
/// meant.
fn merge(name: &str, known: &mut Value, new: Value) -> Result<(), String> {
    match (known, new) {
        (known @ Value::Null, new) => *known = new,
        (Value::Object(known), Value::Object(new)) => {
            for (key, value) in new {
                merge(&format!("{name}.{key}"), known.entry(key).or_insert(Value::Null), value)?;
            }
        }
        (known, new) if plain(known) == plain(&new) => {}
        (known, new) => {
            return Err(format!(
                "{name} is given differently, as {known} and as {new}; give the settings of one kind of node"
            ));
        }
    }
    Ok(())
}

/// The kubelet settings that OpenShift's operator derives from a `PerformanceProfile`.
fn performance_profile(profile: &Value) -> Result<Value, String> {
    let spec = &profile["spec"];
    if let Some(offlined) = spec["cpu"]["offlined"].as_str().filter(|list| !list.is_empty()) {
        return Err(format!(
            "it takes CPUs {offlined} offline; give the topology of a node that has it applied, and remove spec.cpu.offlined"
        ));
    }
    let snippet = profile["metadata"]["annotations"]["kubeletconfig.experimental"].as_str().unwrap_or_default();
    let snippet = yaml::parse(snippet).map_err(|error| format!("kubeletconfig.experimental: {error}"))?;
    let mut settings = snippet.into_iter().find(Value::is_object).unwrap_or_else(|| json!({}));
    let shared = spec["cpu"].get("shared").filter(|_| spec["workloadHints"]["mixedCpus"] == true);
    let reserved: Vec<String> = spec["cpu"].get("reserved").into_iter().chain(shared).map(plain).collect();
    let policy = spec["numa"].get("topologyPolicy").cloned().unwrap_or("best-effort".into());
    if policy == "single-numa-node" {
        let mut options = settings["cpuManagerPolicyOptions"].as_object().cloned().unwrap_or_default();
        options.entry("full-pcpus-only").or_insert("true".into());
        settings["cpuManagerPolicyOptions"] = options.into();
    }
    if matches!(policy.as_str(), Some("single-numa-node" | "restricted")) && settings["memoryManagerPolicy"].is_null() {
        settings["memoryManagerPolicy"] = "Static".into();
    }
    (settings["cpuManagerPolicy"], settings["topologyManagerPolicy"]) = ("static".into(), policy);
    settings["reservedSystemCPUs"] = reserved.join(",").into();
    Ok(settings)
}
