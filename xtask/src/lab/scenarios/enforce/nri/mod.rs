//! `manage` as an NRI plugin of containerd 2, on the real kubelet under policy `none`.

mod numa;
mod resizes;
mod starts;
pub(in crate::lab) mod steps;
mod stops;
mod variants;

use crate::host::guest::{Containerd, Parts};
use crate::lab::{Guest, Kubelet, Lab, Scenario};

/// A scenario on containerd 2, under kubelet's policy `none`.
const fn scenario(name: &'static str, run: fn(&Lab) -> anyhow::Result<()>) -> Scenario {
    Scenario::new(name, run).on(Guest::Nri).kubelet(Kubelet::NONE)
}

pub const SCENARIOS: &[Scenario] = &[
    scenario("nri-example-follows-resizes", resizes::example_follows).core(),
    scenario("nri-refused-shrink-is-not-throttled", resizes::refused_shrink),
    scenario("nri-withdrawn-growth", resizes::withdrawn_growth),
    scenario("nri-growth-of-a-starting-container", resizes::growth_at_a_start),
    scenario("nri-first-instruction", starts::first_instruction),
    scenario("nri-testpmd", starts::testpmd),
    scenario("nri-no-room", starts::no_room),
    scenario("nri-devices-and-memory", numa::devices_and_memory),
    scenario("nri-pod-set", numa::pod_set),
    scenario("nri-killed-in-a-creation", stops::in_a_creation),
    scenario("nri-crun-exemptions-and-dry-run", variants::crun_exemptions_and_dry_run),
    scenario("nri-takes-over-an-older-store", variants::older_store),
    scenario("nri-cgroupfs", resizes::example_follows).on(Guest::NriCgroupfs),
    scenario("nri-containerd-1.7", resizes::example_follows)
        .on(Guest::Of(Parts { containerd: Containerd::V1_7, ..Parts::USUAL })),
];
