//! `manage` as an NRI plugin of the container runtime.
//!
//! The connection belongs to the *relay*, a process outside the agent's pod. So it outlives the agent, whose restart
//! then neither lets containers start on promised CPUs nor registers a plugin again, which can freeze the runtime.

pub mod api;
pub(crate) mod cpu_files;
mod installation;
mod launch;
mod link;
mod messages;
mod plugin;
mod relay;
#[cfg(test)]
mod tests;
mod translate;
pub mod wire;

pub(crate) use self::installation::{Installation, uninstall};
pub(crate) use self::launch::Launcher;
pub(crate) use self::link::{LinkInputs, PluginState, start};
pub(crate) use self::messages::CpuRequests;
pub(crate) use self::relay::{CONNECTED_SOCKET, run_as_process};

pub(crate) const WITHOUT_NRI: &str = "Guaranteed pods' containers start on every CPU and are moved afterwards, with no \
    file of CPUs, no memory nodes and no --on-no-room; NRI is on by default from containerd 2.0 and CRI-O 1.30";
