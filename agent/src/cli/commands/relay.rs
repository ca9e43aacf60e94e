//! `relay`: the process that holds `manage`'s connection to the runtime.

use std::os::fd::RawFd;
use std::process::ExitCode;

use tracing::level_filters::LevelFilter;

use crate::enforce::NriSocket;
use crate::nri;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The descriptor of a connection that the runtime made
    #[arg(long, env = nri::CONNECTED_SOCKET, value_parser = clap::value_parser!(RawFd).range(3..))]
    connected: Option<RawFd>,
    #[command(flatten)]
    socket: NriSocket,
}

impl Args {
    /// Runs the NRI relay as a process of its own.
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        crate::cli::process::block_on(LevelFilter::INFO, nri::run_as_process(self.connected, &self.socket.nri_socket))?;
        Ok(ExitCode::SUCCESS)
    }
}
