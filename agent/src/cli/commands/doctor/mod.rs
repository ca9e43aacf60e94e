//! `doctor`: tries each source once, and says what is lost without it and how to mend it.

mod check;
mod checks;
mod tuning;

use std::process::ExitCode;

use agent_engine::cpuset::CpuSet;
use agent_engine::ids::NodeName;
use agent_engine::view::Mode;
use agent_text::table;
use serde::Serialize;
use tracing::level_filters::LevelFilter;

use self::check::{Check, Health};
use crate::cli::output::Output;
use crate::config::{NodeFlags, StateDir};
use crate::enforce::NriSocket;
use crate::server::client;
use crate::sources::checkpoint;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The mode to check the node for: observe, repair or manage
    #[arg(long, env = "PINWARDEN_MODE", value_name = "MODE", default_value = "observe")]
    mode: Mode,
    #[command(flatten)]
    node: NodeFlags,
    #[command(flatten)]
    nri: NriSocket,
    #[command(flatten)]
    state_dir: StateDir,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Diagnosis {
    node: NodeName,
    mode: Mode,
    result: Health,
    checks: Vec<Check>,
    /// The CPUs that `tuning` is about.
    promised: CpuSet,
    /// These do not count in `result`, and each `consequence` is what to change.
    tuning: Vec<Check>,
}

impl Args {
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let checks = async { Ok(checks::all(&self.node, self.mode, &self.state_dir.path, &self.nri.nri_socket).await) };
        let checks = crate::cli::process::block_on(LevelFilter::WARN, checks)?;
        let result = checks.iter().map(|check| check.result).max().unwrap_or(Health::Ok);
        // The checks above say why either of these cannot be had.
        let by_agent = client::status(&self.state_dir.path)
            .map(|status| status.containers.iter().map(|one| &one.promise).collect());
        let by_kubelet = checkpoint::read(&self.node.kubelet_dir).map(|checkpoint| checkpoint.assignments.assigned());
        let promised = &by_agent.unwrap_or_else(|_| CpuSet::new()) | &by_kubelet.unwrap_or_default();
        let tuning = tuning::all(&self.node.sys_root, &self.node.proc_root, &promised);
        self.output.show(
            &Diagnosis { node: self.node.node_name(), mode: self.mode, result, checks, promised, tuning },
            as_text,
        )?;
        Ok(if result == Health::Failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

fn as_table(checks: &[Check]) -> String {
    let rows = checks.iter().flat_map(|check| {
        let consequence = check.consequence.map(|text| [String::new(), String::new(), format!("→ {text}")]);
        [[check.result.to_string(), check.name.into(), check.detail.to_string()]].into_iter().chain(consequence)
    });
    table(rows).join("\n")
}

fn as_text(diagnosis: &Diagnosis) -> String {
    let tuning = (!diagnosis.tuning.is_empty())
        .then(|| format!("\n\nTuning of the promised CPUs, {}\n{}", diagnosis.promised, as_table(&diagnosis.tuning)));
    let conclusion = match diagnosis.result {
        Health::Ok => "is ready",
        Health::Warning => "is ready, with the limits above,",
        Health::Failed => "is not ready",
    };
    format!(
        "{}{}\n\n{} {conclusion} for mode {}.",
        as_table(&diagnosis.checks),
        tuning.unwrap_or_default(),
        diagnosis.node,
        diagnosis.mode
    )
}
