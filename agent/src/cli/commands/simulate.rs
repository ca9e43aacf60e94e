//! `simulate`: runs an allocation scenario, on this machine's topology if the scenario has none.

use std::path::PathBuf;

use cli_common::commands::simulate;

use crate::config::StateDir;
use crate::server::client;
use crate::sources::topology;
use cli_common::output::Output;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Args {
    #[command(flatten)]
    scenario: simulate::Args,
    /// Where sysfs is mounted, for a scenario with no topology
    #[arg(long, env = "PINWARDEN_SYS_ROOT", value_name = "DIR", default_value = "/sys")]
    sys_root: PathBuf,
    #[command(flatten)]
    state_dir: StateDir,
    #[command(flatten)]
    output: Output,
}

impl Args {
    /// Runs `pinwarden simulate`.
    pub(crate) fn run(self) -> anyhow::Result<()> {
        self.scenario.run(self.output, || {
            // Only a running agent knows this machine's noise, and a simulation does not need one.
            let observed = client::view(&self.state_dir.path).map(|view| view.quietness).unwrap_or_default();
            Ok((topology::read(&self.sys_root)?, observed))
        })
    }
}
