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
    pub fn show<T: Serialize>(self, result: &T, as_text: impl FnOnce(&T) -> String) -> anyhow::Result<()> {
        let text = match self.format {
            Format::Text => as_text(result),
            Format::Json => escape_json(serde_json::to_string_pretty(result)?),
        };
        Ok(print(&format!("{}\n", text.trim_end()))?)
    }
}

/// For a snapshot, which names processes: readable by its owner only. `None` and `-` are standard output.
pub fn save(path: Option<&Path>, text: &str) -> anyhow::Result<()> {
    let Some(path) = path.filter(|&path| path != Path::new("-")) else { return Ok(print(text)?) };
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let written =
        options.write(true).create(true).truncate(true).open(path).and_then(|mut file| file.write_all(text.as_bytes()));
    written.with_context(|| path.display().to_string())
}

/// A reader that has had enough, such as `head`, is no error.
pub fn print(text: &str) -> io::Result<()> {
    match io::stdout().lock().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
