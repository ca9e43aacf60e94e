//! The forms that are not YAML: units, environment files, command lines, TOML, and the user data of cloud machines.

use std::collections::BTreeMap;

use serde_json::Value;

use super::flags::words;
use super::layers::{COMMAND, Precedence};
use super::{Reading, Source, leftovers};
use crate::scenario::yaml;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Syntax {
    Multipart,
    Script,
    Unit,
    Toml,
    Environment,
    CommandLine,
}

/// Whether the text is a script or MIME user data, which can embed YAML and so must not be split at `---`.
pub(in crate::scenario) fn may_contain_documents(text: &str) -> bool {
    matches!(syntax(text), Some(Syntax::Multipart | Syntax::Script))
}

/// Whether the text is a script, a systemd unit, TOML or another syntax that must not be parsed as YAML.
pub(in crate::scenario) fn is_not_yaml(text: &str) -> bool {
    syntax(text).is_some()
}

/// Parses YAML documents that are embedded in another file.
pub(super) fn parse_yaml(text: &str) -> Result<Vec<Value>, String> {
    yaml::parse(text).map_err(|error| error.to_string())
}

/// Detects a syntax other than YAML and JSON, from the text's first statement.
fn syntax(text: &str) -> Option<Syntax> {
    let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with(['#', ';']))?;
    let line: Vec<&str> = first.split_whitespace().collect();
    let is_mapping = line.iter().any(|word| word.ends_with(':')) || first.starts_with(['{', '"']);
    // `ps` puts its own columns before the command.
    let runs_kubelet =
        line.windows(2).any(|two| two[0].rsplit('/').next() == Some("kubelet") && two[1].starts_with(['-', '\\']));
    let is_table = first.starts_with('[') && first.ends_with(']') && !first.contains([',', '{', ':']);
    let lower = first.to_ascii_lowercase();
    Some(if lower.starts_with("mime-version:") || lower.starts_with("content-type: multipart") {
        Syntax::Multipart
    } else if text.trim_start().starts_with("#!") {
        Syntax::Script
    } else if ["[Unit]", "[Service]", "[Install]"].contains(&first) {
        Syntax::Unit
    } else if is_table || (!is_mapping && (line.get(1) == Some(&"=") || first.starts_with("settings."))) {
        Syntax::Toml
    } else if variable(first.trim_start_matches("export ")).is_some() {
        Syntax::Environment
    } else if (first.starts_with("--") && !first.starts_with("---")) || (runs_kubelet && !is_mapping) {
        Syntax::CommandLine
    } else {
        return None;
    })
}

/// Splits `NAME=VALUE`.
fn variable(word: &str) -> Option<(&str, &str)> {
    let is_name = |name: &str| {
        !name.is_empty()
            && name.chars().all(|letter| letter.is_ascii_uppercase() || letter.is_ascii_digit() || letter == '_')
    };
    word.split_once('=').filter(|(name, _)| is_name(name))
}

/// The lines, with continuations joined and comments left out.
fn statements(text: &str) -> Vec<String> {
    let lines = text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';']));
    lines.collect::<Vec<_>>().join("\n").replace("\\\n", " ").lines().map(String::from).collect()
}

impl Reading {
    /// Reads kubelet's settings from a file that is embedded in another, unless it shows no sign of any.
    pub(super) fn add_embedded(&mut self, text: &str, source: Source) -> Result<(), String> {
        let is_known = ["KubeletConfiguration", "PerformanceProfile", "MachineConfig", "kubelet-arg"];
        if leftovers::setting_in(text).is_none() && !is_known.iter().any(|word| text.contains(word)) {
            return self.check_leftovers(&text.into());
        }
        match (syntax(text), parse_yaml(text)) {
            (None, Ok(documents)) if documents.iter().all(Value::is_object) => {
                documents.into_iter().try_for_each(|document| self.add_document(document, source))
            }
            _ => self.add_text(text, source),
        }
    }

    /// Reads kubelet's settings from text that is not YAML, by its syntax.
    pub(super) fn add_text(&mut self, text: &str, source: Source) -> Result<(), String> {
        match syntax(text) {
            Some(Syntax::Multipart) => self.add_multipart(text, source),
            Some(Syntax::Unit) => self.add_unit(text, source),
            Some(Syntax::Toml) if !text.contains("settings") => self.check_leftovers(&text.into()),
            Some(Syntax::Toml) => {
                let settings = toml::from_str(text).map_err(|error| format!("not TOML: {}", error.message()))?;
                self.add_document(settings, source)
            }
            // An environment file wins over a unit's own `Environment=`.
            Some(Syntax::Environment) if !statements(text).iter().any(|line| Self::passes_flags(line)) => {
                self.add_variables(&words(&statements(text).join("\n"))?, &Precedence::Last)
            }
            Some(Syntax::CommandLine) => {
                self.add_flags(COMMAND, &words(&statements(text).join(" "))?, Precedence::Main)
            }
            Some(Syntax::Script | Syntax::Environment) | None => self.add_script(text),
        }
    }

    /// Reads kubelet's flags from a shell script's commands. What any other command does to kubelet's files cannot be
    /// known.
    fn add_script(&mut self, text: &str) -> Result<(), String> {
        let (passing, rest): (Vec<_>, Vec<_>) = statements(text).into_iter().partition(|line| Self::passes_flags(line));
        let calls = passing.len() + rest.iter().filter(|line| line.contains("bootstrap.sh")).count();
        self.unmodelled
            .extend((!passing.is_empty() && calls > 1).then(|| "a script with several ways to start kubelet".into()));
        for command in passing {
            // A variable such as INSTALL_K3S_EXEC holds more words.
            let inner =
                |word: String| variable(&word).map_or_else(|| Ok(vec![word.clone()]), |(_, value)| words(value));
            let line = words(&command)?.into_iter().map(inner).collect::<Result<Vec<_>, _>>()?.concat();
            self.add_flags("kubelet-arg", &line, Precedence::Main)?;
        }
        self.check_leftovers(&rest.into())
    }

    /// Reads kubelet's settings from each part of cloud-init's MIME user data.
    fn add_multipart(&mut self, text: &str, source: Source) -> Result<(), String> {
        let text = text.replace("\r\n", "\n");
        let boundary = text.split_once("boundary=").and_then(|(_, rest)| rest.split([';', '\n']).next());
        let boundary = boundary.ok_or("its MIME header names no boundary")?.trim().trim_matches('"');
        for part in text.split(&format!("\n--{boundary}")).skip(1) {
            let (headers, body) = part.split_once("\n\n").unwrap_or(("", part));
            self.unmodelled.extend(headers.contains("base64").then(|| "a part of the user data in base64".into()));
            self.add_embedded(body, source.inner("")?)?;
        }
        Ok(())
    }

    /// Reads kubelet's flags from a systemd unit's `Environment` and `ExecStart`.
    fn add_unit(&mut self, text: &str, source: Source) -> Result<(), String> {
        let (mut variables, mut command, mut rest) = (Vec::new(), None, Vec::new());
        for line in statements(text) {
            match line.split_once('=').map(|(key, value)| (key.trim_end(), value)) {
                Some(("Environment", value)) => variables.extend(words(value)?),
                Some(("ExecStart", value)) if value.contains("kubelet") => command = Some(words(value)?),
                Some(("Description", _)) => {}
                _ => rest.push(line),
            }
        }
        // Unquoted, a variable's value ends at its first space.
        if let Some(lost) =
            variables.iter().find(|word| variable(word).is_none() && leftovers::setting_in(word).is_some())
        {
            return Err(format!(
                "systemd ignores {lost}, since Environment= has no quotes around its whole assignment"
            ));
        }
        self.add_variables(&variables, &source.precedence())?;
        command.map_or(Ok(()), |command| self.add_flags(COMMAND, &command, source.precedence()))?;
        self.check_leftovers(&rest.into())
    }

    /// Reads kubelet's flags from shell variable assignments, each of which runs up to the next.
    fn add_variables(&mut self, assignments: &[String], precedence: &Precedence) -> Result<(), String> {
        let (mut variables, mut current) = (BTreeMap::<&str, Vec<String>>::new(), "");
        for word in assignments.iter().filter(|word| *word != "export") {
            if let Some((name, value)) = variable(word) {
                current = name;
                variables.insert(name, words(value)?);
            } else {
                variables.entry(current).or_default().push(word.clone());
            }
        }
        for (name, line) in variables {
            leftovers::refuse_settings_in(&name.into())?;
            if name.contains("KUBELET") || line.iter().any(|word| leftovers::setting_in(word).is_some()) {
                self.add_flags(name, &line, precedence.clone())?;
            }
        }
        Ok(())
    }
}
