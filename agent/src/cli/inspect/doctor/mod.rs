//! `doctor`: tries each source once, and says what is lost without it and how to mend it.

mod checks;

use std::fmt::Display;
use std::process::ExitCode;

use agent_engine::ids::NodeName;
use agent_engine::text::Text;
use agent_engine::view::Mode;
use serde::Serialize;
use tracing::level_filters::LevelFilter;

use crate::cli::flags::{NodeFlags, StateDir};
use crate::cli::output::Output;
use crate::cli::table::table;

#[derive(clap::Args)]
pub struct Args {
    /// The mode to check the node for: observe, repair or manage
    #[arg(long, env = "PINWARDEN_MODE", value_name = "MODE", default_value = "observe")]
    mode: Mode,
    #[command(flatten)]
    node: NodeFlags,
    #[command(flatten)]
    state_dir: StateDir,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
enum Health {
    Ok,
    /// Promises can be verified, with less detail or fewer findings.
    Warning,
    /// Promises cannot be verified, or the mode cannot work.
    Failed,
}

#[derive(Debug, Serialize)]
struct Check {
    name: &'static str,
    result: Health,
    /// What was found, or what is wrong and how to mend it.
    detail: Text,
    /// What that costs.
    #[serde(skip_serializing_if = "Option::is_none")]
    consequence: Option<&'static str>,
}

#[derive(Serialize)]
struct Diagnosis {
    node: NodeName,
    mode: Mode,
    result: Health,
    checks: Vec<Check>,
}

impl Check {
    /// `otherwise` is what an error means.
    fn new(name: &'static str, outcome: Result<impl Display, impl Display>, otherwise: (Health, &'static str)) -> Self {
        match outcome {
            Ok(found) => Self { name, result: Health::Ok, detail: found.to_string().into(), consequence: None },
            Err(error) => {
                Self { name, result: otherwise.0, detail: error.to_string().into(), consequence: Some(otherwise.1) }
            }
        }
    }
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let checks = async { Ok(checks::all(&self.node, self.mode, &self.state_dir.path).await) };
        let checks = crate::cli::process::block_on(LevelFilter::WARN, checks)?;
        let result = checks.iter().map(|check| check.result).max().unwrap_or(Health::Ok);
        self.output.show(&Diagnosis { node: self.node.node_name(), mode: self.mode, result, checks }, as_text)?;
        Ok(if result == Health::Failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

fn as_text(diagnosis: &Diagnosis) -> String {
    let rows = diagnosis.checks.iter().flat_map(|check| {
        let consequence = check.consequence.map(|text| [String::new(), String::new(), format!("→ {text}")]);
        [[check.result.to_string(), check.name.into(), check.detail.to_string()]].into_iter().chain(consequence)
    });
    let conclusion = match diagnosis.result {
        Health::Ok => "is ready",
        Health::Warning => "is ready, with the limits above,",
        Health::Failed => "is not ready",
    };
    format!("{}\n\n{} {conclusion} for mode {}.", table(rows).join("\n"), diagnosis.node, diagnosis.mode)
}
