//! Prints a command's result as text or JSON.

use std::io::{self, Write};

use agent_engine::text::escape_json;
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

/// A reader that has had enough, such as `head`, is no error.
pub fn print(text: &str) -> io::Result<()> {
    match io::stdout().lock().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
