//! The modes that write, beside the runtime, systemd and the kernel, and while the agent is away.

mod absence;
mod host;
pub mod steps;
mod uninstall;
mod writes;

use crate::host::guest::{Containerd, KernelBuild, Parts};
use crate::lab::scenarios::watch::matrix::NEWEST;
use crate::lab::{Guest, Kubelet, Scenario};

/// Linux 6.1, where each cpuset write resets the threads' masks, with NRI.
pub const OLD_WITH_NRI: Guest =
    Guest::Of(Parts { kernel: KernelBuild::Cloud("6.1"), containerd: Containerd::V2, ..Parts::USUAL });

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("writers-no-start-waits", absence::no_start_waits).on(Guest::Nri).kubelet(Kubelet::NONE),
    Scenario::new("writers-agent-is-away", absence::promise_holds).on(Guest::Nri).kubelet(Kubelet::NONE).core(),
    Scenario::new("writers-uninstall", uninstall::leaves_the_node_as_found).on(Guest::Nri).kubelet(Kubelet::NONE),
    Scenario::new("writers-pins-on-6.1", writes::pins_stay).on(OLD_WITH_NRI).kubelet(Kubelet::NONE),
    Scenario::new("writers-quota", writes::quota_stays),
    Scenario::new("writers-shield-on-rt", host::shield_gives_back).on(Guest::Realtime),
    Scenario::new("writers-shield-on-6.1", host::shield_gives_back).on(Guest::OldTuned),
    // Linux 6.12 refuses to turn a fair server off while real-time throttling is on.
    Scenario::new("writers-attach-hangs", host::attach_hangs).on(Guest::Of(Parts { kernel: NEWEST, ..Parts::USUAL })),
    Scenario::new("writers-read-only-state", host::read_only_state),
];
