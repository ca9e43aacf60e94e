//! `status`: the running agent's CPU map, verdicts and findings.

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use agent_engine::status::Status;
use agent_engine::text::escape_json;
use agent_engine::time::Duration;
use agent_text::{blindness, status_text};

use crate::answers::pod::unanswered;
use crate::config::StateDir;
use crate::server::client;
use cli_common::output::{Format, Output};

const REFRESH: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Show it again every second until interrupted; as JSON, one object on each line
    #[arg(long, short)]
    watch: bool,
    #[command(flatten)]
    state_dir: StateDir,
    #[command(flatten)]
    output: Output,
}

impl Args {
    /// Runs `pinwarden status`.
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let status = client::status(&self.state_dir.path)?;
        if self.watch {
            self.watch_status(status)?;
        } else {
            self.output.show(&status, status_text)?;
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Reprints the status every second. Reports a stopped agent and waits: a frozen screen would look healthy.
    fn watch_status(&self, first: Status) -> anyhow::Result<()> {
        let start = if io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
        let mut answer = Ok(first);
        loop {
            let frame = match (self.output.format, answer) {
                (Format::Json, answer) => {
                    escape_json(serde_json::to_string(&answer.unwrap_or_else(|error| unanswered(&error)))?)
                }
                (Format::Text, Ok(status)) => format!("{start}{}\n", status_text(&status)),
                (Format::Text, Err(error)) => {
                    blindness(&unanswered(&error).blind).fold(start.to_owned(), |all, line| all + &line)
                }
            };
            match writeln!(io::stdout(), "{frame}") {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
                written => written?,
            }
            std::thread::sleep(REFRESH);
            answer = client::status(&self.state_dir.path);
        }
    }
}
