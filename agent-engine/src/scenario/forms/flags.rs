//! Kubelet's flags, on a command line or as an installer lists them.

use serde_json::Value;

use super::layers::{Layer, Precedence};
use super::{Installer, Reading, plain};
use crate::kubelet::settings::FLAG_NAMES;

/// Flags whose value is more of kubelet's flags: k3s's, and that of EKS's `bootstrap.sh`.
const WRAPPERS: [&str; 2] = ["kubelet-arg", "kubelet-extra-args"];
/// Flags whose values can look like settings.
const LOOKALIKES: [&str; 4] = ["node-labels", "node-label", "register-with-taints", "enforce-node-allocatable"];
const SWITCH: &str = "cpu-cfs-quota";

/// Splits a command line as a shell does.
pub(super) fn words(line: &str) -> Result<Vec<String>, String> {
    shlex::split(line).ok_or_else(|| "a quotation mark is not closed".into())
}

impl Reading {
    /// Reads kubelet's flags from an installer's mapping, list or string. They need no dashes.
    pub(super) fn add_installer_flags(
        &mut self,
        key: &str,
        flags: &Value,
        precedence: Precedence,
    ) -> Result<(), String> {
        let dashed =
            |word: String| if word.starts_with("--") || !word.contains('=') { word } else { format!("--{word}") };
        let pair = |name: &str, value: &Value| format!("--{}={}", name.trim_start_matches('-'), plain(value));
        let mut all: Vec<String> = Vec::new();
        let items = flags.as_array().map_or(std::slice::from_ref(flags), Vec::as_slice);
        for item in items {
            match (item, item["name"].as_str()) {
                (_, Some(name)) => all.push(pair(name, &item["value"])),
                (Value::Object(flags), None) => all.extend(flags.iter().map(|(name, value)| pair(name, value))),
                (Value::String(flag), _) if flags.is_array() && !flag.starts_with("--") => {
                    all.push(dashed(flag.clone()));
                }
                _ => {
                    for word in words(&plain(item))? {
                        let is_value = all.last().is_some_and(|last| last.starts_with("--") && !last.contains('='));
                        all.push(if is_value { word } else { dashed(word) });
                    }
                }
            }
        }
        self.add_flags(key, &all, precedence)
    }

    /// Reads kubelet's flags from the words of a command line, as the list called `name`. It replaces a list of that
    /// name with lower precedence, or extends that list if `name` ends in `+`.
    pub(super) fn add_flags(&mut self, name: &str, line: &[String], precedence: Precedence) -> Result<(), String> {
        let (mut flags, mut rest, mut names_file) = (Vec::new(), Vec::new(), false);
        let mut pending: Vec<String> = line.iter().rev().cloned().collect();
        while let Some(word) = pending.pop() {
            let (flag, attached) = word.split_once('=').map_or((&*word, None), |(flag, value)| (flag, Some(value)));
            let flag = flag.strip_prefix("--").unwrap_or_default().replace('_', "-");
            let mut value = || attached.map(String::from).or_else(|| pending.pop()).unwrap_or_default();
            match flag.as_str() {
                SWITCH => {}
                "config" | "config-dir" => names_file |= !value().is_empty(),
                "kubelet-arg" => {
                    let inner = format!("--{}", value().trim_start_matches('-'));
                    pending.push(inner);
                }
                _ if WRAPPERS.contains(&&*flag) => {
                    self.installer = Some(Installer::Eks);
                    let inner = words(&value())?;
                    let variables = inner.iter().filter(|word| word.starts_with('$'));
                    self.unmodelled.extend(variables.map(|name| format!("the variable {name}")));
                    pending.extend(inner.into_iter().rev());
                }
                _ if FLAG_NAMES.contains(&&*flag) => flags.push(format!("--{flag}={}", value())),
                _ if LOOKALIKES.contains(&&*flag) => drop(value()),
                _ => rest.push(word),
            }
        }
        let (name, extends) = name.strip_suffix('+').map_or((name, false), |name| (name, true));
        let variables =
            rest.iter().filter_map(|word| Some(word.strip_prefix('$')?.trim_matches(['{', '}']).into())).collect();
        self.layers.push(Layer::Flags { name: name.into(), precedence, extends, flags, names_file, variables });
        self.check_leftovers(&rest.into())
    }

    /// Whether a script's command passes flags on to kubelet.
    pub(super) fn passes_flags(command: &str) -> bool {
        WRAPPERS.iter().any(|flag| command.contains(&format!("--{flag}")))
    }
}
