//! Checks the real probes against the kernel's own accounting. It takes over CPUs, so it is for the lab's guest only.

mod events;
mod fast_path;
mod loading;
mod puppet;
mod rig;
mod runs;
mod storms;

use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use lab_tools::workload::Work;

use self::rig::Rig;

type Check = (&'static str, fn(&mut Rig) -> Result<()>);

/// Defines a module's `CHECKS`, naming each check after its function.
macro_rules! checks {
    ($($check:ident),* $(,)?) => {
        pub const CHECKS: &[crate::Check] = &[$((stringify!($check), $check)),*];
    };
}
use checks;

#[derive(Parser)]
enum Command {
    /// Time on promised CPUs, and migrations
    Runs,
    /// Random migrations, forks and moves, against a trace of the switches
    FastPath,
    /// Writes, cgroups, membership and exec
    Events,
    /// Privileges, and what happens without them
    Loading,
    /// Full maps, a full ring, and recovery
    Storms,
    /// Prints this kernel's BTF as it would be if the ring buffer's lock were a `spinlock_t`
    BtfWithSleepingRing,
    #[command(hide = true)]
    Work { work: Work },
    #[command(hide = true)]
    Puppet { name: String, threads: u8 },
    #[command(hide = true)]
    Attach { confinement: loading::Confinement },
}

/// Runs one group of checks against the real probes, and prints each result.
fn main() -> Result<ExitCode> {
    let checks = match Command::parse() {
        Command::Runs => runs::CHECKS,
        Command::FastPath => fast_path::CHECKS,
        Command::Puppet { name, threads } => return puppet::obey(&name, threads).map(|()| ExitCode::SUCCESS),
        Command::Events => events::CHECKS,
        Command::Loading => loading::CHECKS,
        Command::Storms => storms::CHECKS,
        Command::BtfWithSleepingRing => return loading::print_btf_with_sleeping_ring().map(|()| ExitCode::SUCCESS),
        Command::Work { work } => return work.run().map(|()| ExitCode::SUCCESS),
        Command::Attach { confinement } => return loading::attach_confined(confinement).map(|()| ExitCode::SUCCESS),
    };
    let mut rig = Rig::new()?;
    let mut outcome = ExitCode::SUCCESS;
    for (name, check) in checks {
        let start = Instant::now();
        rig.reset();
        match check(&mut rig) {
            Ok(()) => println!("ok   {name} ({:.1?})", start.elapsed()),
            Err(error) => {
                println!("FAIL {name}: {error:#}");
                outcome = ExitCode::FAILURE;
            }
        }
    }
    Ok(outcome)
}
