//! What a scenario is, and which ones a command line selects.

use anyhow::{Result, ensure};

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
    pub const fn new(name: &'static str, run: fn(&Lab) -> Result<()>) -> Self {
        Self { name, run, guest: Guest::Default, kubelet: Kubelet::STATIC, core: false }
    }

    pub const fn on(self, guest: Guest) -> Self {
        Self { guest, ..self }
    }

    pub const fn kubelet(self, kubelet: Kubelet) -> Self {
        Self { kubelet, ..self }
    }

    /// Makes it part of `cargo xtask test`.
    pub const fn core(self) -> Self {
        Self { core: true, ..self }
    }
}

/// Every scenario, in the order that needs the fewest boots and restarts of kubelet.
pub fn all() -> Vec<Scenario> {
    let mut all = super::scenarios::LISTS.concat();
    all.sort_by_key(|scenario| (scenario.guest, scenario.kubelet));
    all
}

pub fn starting_with(prefixes: &[String]) -> Result<Vec<Scenario>> {
    let mut chosen = all();
    for prefix in prefixes {
        let known = chosen.iter().any(|scenario| scenario.name.starts_with(prefix));
        ensure!(known, "no scenario's name starts with {prefix:?}; see `cargo xtask lab --list`");
    }
    chosen.retain(|scenario| prefixes.iter().any(|prefix| scenario.name.starts_with(prefix)));
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn names_are_unique() {
        let mut names = BTreeSet::new();
        for scenario in super::all() {
            assert!(names.insert(scenario.name), "{} is there twice", scenario.name);
        }
    }
}
