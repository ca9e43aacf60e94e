//! `doctor`: tries each source once, and says what is lost without it and how to mend it.

mod checks;

use std::process::ExitCode;

use agent_engine::cpuset::CpuSet;
use agent_engine::view::Mode;
use tracing::level_filters::LevelFilter;

use crate::answers::diagnosis::{self, Diagnosis, Health};
use crate::config::{NodeFlags, StateDir};
use crate::enforce::NriSocket;
use crate::server::client;
use crate::sources::checkpoint;
use cli_common::output::Output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The mode to check the node for: observe, repair or manage
    #[arg(long, env = "PINWARDEN_MODE", value_name = "MODE", default_value = "observe")]
    mode: Mode,
    /// For manage: the agent's --reserved-cpus, to compare with kubelet's
    #[arg(long, env = "PINWARDEN_RESERVED_CPUS", value_name = "LIST")]
    reserved_cpus: Option<CpuSet>,
    #[command(flatten)]
    node: NodeFlags,
    #[command(flatten)]
    nri: NriSocket,
    #[command(flatten)]
    state_dir: StateDir,
    #[command(flatten)]
    output: Output,
}

impl Args {
    /// Runs `pinwarden doctor`.
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let agent = client::first_status(&self.state_dir.path);
        let checks = async {
            Ok(checks::all(
                &self.node,
                self.mode,
                self.reserved_cpus.as_ref(),
                &self.state_dir.path,
                &self.nri.nri_socket,
                agent.as_ref(),
            )
            .await)
        };
        let checks = crate::cli::process::block_on(LevelFilter::WARN, checks)?;
        // The checks above say why either of these cannot be had.
        let by_agent = agent.map(|status| status.containers.iter().map(|one| &one.promise).collect());
        let by_kubelet = checkpoint::read(&self.node.kubelet_dir).map(|checkpoint| checkpoint.assignments.assigned());
        let promised = &by_agent.unwrap_or_else(|_| CpuSet::new()) | &by_kubelet.unwrap_or_default();
        let diagnosis = Diagnosis::new(&self.node, self.mode, checks, promised);
        self.output.show(&diagnosis, diagnosis::as_text)?;
        Ok(if diagnosis.result == Health::Failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}
