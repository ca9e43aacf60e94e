//! Stalls: when they were, whose they were, and that a quiet time is cleared.

mod injected;
pub mod steps;
mod stories;

use crate::lab::{Guest, Kubelet, Lab, Scenario};

/// A scenario on isolated CPUs, since on the others the guest's own daemons leave no quiet time.
const fn isolated(name: &'static str, run: fn(&Lab) -> anyhow::Result<()>) -> Scenario {
    Scenario::new(name, run).on(Guest::Isolcpus).kubelet(Kubelet::STATIC.reserved("0-5"))
}

pub const SCENARIOS: &[Scenario] = &[
    isolated("stalls-outlive-the-agent", stories::outlive_the_agent).core(),
    isolated("stalls-shootdowns-and-remote-memory", stories::shootdowns_and_remote_memory),
    isolated("stalls-short-and-often", stories::short_and_often),
    isolated("stalls-tracing-needs-consent", stories::tracing_needs_consent),
    isolated("stalls-busy-sibling-and-throttling", stories::busy_sibling_and_throttling),
    isolated("stalls-on-an-old-kernel", stories::on_an_old_kernel).on(Guest::OldTuned),
    isolated("stalls-beside-oslat", injected::beside_oslat).on(Guest::Realtime),
];
