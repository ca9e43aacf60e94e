//! What a scenario is.

use anyhow::Result;

use super::{Guest, Kubelet, Lab};

/// A test on a real node. It starts with kubelet running, no pods and no agent, and need not clean up.
#[derive(Clone, Copy)]
pub struct Scenario {
    pub(super) name: &'static str,
    pub(super) run: fn(&Lab) -> Result<()>,
    pub(super) guest: Guest,
    pub(super) kubelet: Kubelet,
    pub(super) core: bool,
}

impl Scenario {
    /// A scenario on the default guest, under kubelet's static policy.
    pub const fn new(name: &'static str, run: fn(&Lab) -> Result<()>) -> Self {
        Self { name, run, guest: Guest::Default, kubelet: Kubelet::STATIC, core: false }
    }

    /// Sets the guest that the scenario runs on.
    pub const fn on(self, guest: Guest) -> Self {
        Self { guest, ..self }
    }

    /// Sets the kubelet configuration that the scenario starts with.
    pub const fn kubelet(self, kubelet: Kubelet) -> Self {
        Self { kubelet, ..self }
    }

    /// Makes the scenario part of `cargo xtask test`.
    pub const fn core(self) -> Self {
        Self { core: true, ..self }
    }
}
