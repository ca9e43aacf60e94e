//! The lab's program inside the guest: the server that takes the host's commands, and the workload of every pod.

mod disturb;
mod serve;
mod spinner;
mod work;

use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Takes commands from the lab on the host
    Serve,
    /// Uses CPUs in a chosen way
    Work(work::Work),
    /// Takes a CPU from its owner, and prints when
    Disturb(disturb::Disturb),
}

/// Runs the guest's server, a workload or a disturbance, as the command line says.
fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Serve => serve::serve(),
        Command::Work(work) => work.run(),
        Command::Disturb(disturb) => disturb.run(),
    }
}
