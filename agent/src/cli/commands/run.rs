//! `run`: the agent.

use std::net::SocketAddr;
use std::process::ExitCode;

use agent_engine::view::Mode;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use tracing::level_filters::LevelFilter;

use crate::config::{JudgeFlags, NodeFlags, StallFlags, StateDir};
use crate::enforce::EnforceFlags;
use crate::run::AgentOptions;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    node: NodeFlags,
    #[command(flatten)]
    state_dir: StateDir,
    /// Where to serve /metrics, /healthz and /readyz
    #[arg(long, env = "PINWARDEN_LISTEN", value_name = "ADDRESS", default_value = "127.0.0.1:9757")]
    listen: SocketAddr,
    /// Answer kubectl pinwarden on this port of loopback. Outside a pod's own network, any local user can ask [default: none]
    #[arg(long, env = "PINWARDEN_QUERY_PORT", value_name = "PORT")]
    query_port: Option<u16>,
    #[command(flatten)]
    judge: JudgeFlags,
    #[command(flatten)]
    stalls: StallFlags,
    /// How much to log: error, warn, info or debug
    #[arg(long, env = "PINWARDEN_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
    #[command(flatten)]
    enforce: EnforceFlags,
}

impl Args {
    /// Runs the agent, as `pinwarden run`.
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let enforce = self.enforce.for_node(&self.node);
        if enforce.mode == Mode::Observe || enforce.dry_run {
            drop_sys_nice()?;
        }
        let agent = crate::run::agent(AgentOptions {
            settings: self.stalls.added_to(self.judge.settings()),
            flags: self.node,
            enforce,
            state_dir: self.state_dir.path,
            listen: self.listen,
            query_port: self.query_port,
        });
        crate::cli::process::block_on(self.log_level, agent)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Gives up the right to set other processes' masks, which the systemd unit has in every mode. No other thread runs yet.
fn drop_sys_nice() -> std::io::Result<()> {
    let mut sets = capabilities(None)?;
    sets.effective.remove(CapabilitySet::SYS_NICE);
    sets.permitted.remove(CapabilitySet::SYS_NICE);
    Ok(set_capabilities(None, sets)?)
}
