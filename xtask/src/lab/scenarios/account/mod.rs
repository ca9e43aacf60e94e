//! The account: every wait goes to its culprit, agrees with `schedstat`, and a quiet time is acquitted.

mod causes;
mod faults;
mod quiet;
mod threads;

use crate::lab::{Guest, Kubelet, Lab, Scenario};

/// A scenario on the `nohz_full` CPUs of a node that is tuned for pollers.
const fn tuned(name: &'static str, guest: Guest, run: fn(&Lab) -> anyhow::Result<()>) -> Scenario {
    Scenario::new(name, run).on(guest).kubelet(Kubelet::STATIC.reserved("0-5"))
}

pub const SCENARIOS: &[Scenario] = &[
    tuned("account-names-a-health-check", Guest::Isolcpus, causes::health_check).core(),
    tuned("account-causes-on-5.10", Guest::OldestTuned, causes::each_with_its_twin),
    Scenario::new("account-migrations-on-5.10", threads::migrations).on(Guest::OLDEST),
    tuned("account-causes-on-6.1", Guest::OldTuned, causes::each_with_its_twin),
    tuned("account-causes-on-rt", Guest::Realtime, causes::each_with_its_twin),
    tuned("account-counters-on-6.1", Guest::OldTuned, causes::counted),
    tuned("account-counters-on-rt", Guest::Realtime, causes::counted),
    tuned("account-threads-on-6.1", Guest::OldTuned, threads::pins_and_starved_work),
    tuned("account-threads-on-rt", Guest::Realtime, threads::pins_and_starved_work),
    tuned("account-yield-on-6.1", Guest::OldTuned, quiet::deadline_thread_that_yields),
    tuned("account-yield-on-rt", Guest::Realtime, quiet::deadline_thread_that_yields),
    tuned("account-random-mix", Guest::OldTuned, causes::random_mix),
    tuned("account-quiet-pods", Guest::Realtime, quiet::are_acquitted),
    tuned("account-outlives-the-agent", Guest::Isolcpus, quiet::outlives_the_agent),
    Scenario::new("account-migrations", threads::migrations),
    Scenario::new("account-steered-packets", causes::steered_packets),
];
