//! Prints a command's result as text or JSON.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use agent_engine::text::escape_json;
use anyhow::Context;
use clap::{Args, ValueEnum};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Args, Clone, Copy, Debug)]
pub struct Output {
    /// How to print the result
    #[arg(long = "output", short = 'o', value_name = "FORMAT", env = "PINWARDEN_OUTPUT", default_value = "text")]
    pub format: Format,
}

impl Output {
    /// Prints `result` as JSON, or as the text that `as_text` makes of it.
    pub fn show<T: Serialize>(self, result: &T, as_text: impl FnOnce(&T) -> String) -> anyhow::Result<()> {
        let mut text = match self.format {
            Format::Text => as_text(result),
            Format::Json => escape_json(serde_json::to_string_pretty(result)?),
        };
        text.truncate(text.trim_end().len());
        text.push('\n');
        Ok(print(&text)?)
    }
}

/// Writes `text` to `path`, or to standard output for `None` and `-`.
/// A new file gets mode 0600, because a snapshot names processes. One that exists keeps the mode that its owner gave it.
pub fn save(path: Option<&Path>, text: &str) -> anyhow::Result<()> {
    let Some(path) = path.filter(|&path| path != Path::new("-")) else { return Ok(print(text)?) };
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let written =
        options.write(true).create(true).truncate(true).open(path).and_then(|mut file| file.write_all(text.as_bytes()));
    written.with_context(|| path.display().to_string())
}

/// Writes to standard output, ignoring a broken pipe such as `head` causes.
pub fn print(text: &str) -> io::Result<()> {
    match io::stdout().lock().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
