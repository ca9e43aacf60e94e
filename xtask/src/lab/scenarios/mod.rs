//! Every scenario, by topic, and which ones a command line selects.

mod account;
mod admission;
mod arm64;
pub(super) mod chart;
mod cluster;
pub(super) mod enforce;
mod foreign;
mod node;
mod probes;
mod sources;
pub(super) mod stalls;
mod timeline;
pub(super) mod watch;

use anyhow::{Result, ensure};

use super::Scenario;

const LISTS: &[&[Scenario]] = &[
    node::SCENARIOS,
    probes::SCENARIOS,
    watch::cpusets::SCENARIOS,
    watch::tasks::SCENARIOS,
    watch::pollers::SCENARIOS,
    watch::kernels::SCENARIOS,
    watch::matrix::SCENARIOS,
    watch::authorities::SCENARIOS,
    watch::promises::SCENARIOS,
    watch::resizes::SCENARIOS,
    watch::advisories::SCENARIOS,
    watch::quiet::SCENARIOS,
    watch::outages::SCENARIOS,
    watch::agent::SCENARIOS,
    sources::SCENARIOS,
    stalls::SCENARIOS,
    account::SCENARIOS,
    timeline::SCENARIOS,
    admission::SCENARIOS,
    enforce::SCENARIOS,
    enforce::nri::SCENARIOS,
    enforce::other_writers::SCENARIOS,
    foreign::SCENARIOS,
    chart::SCENARIOS,
    cluster::SCENARIOS,
    arm64::SCENARIOS,
    &[super::demo::SCENARIO],
];

/// Every scenario, in the order that needs the fewest boots and restarts of kubelet.
pub fn all() -> Vec<Scenario> {
    let mut all = LISTS.concat();
    all.sort_by_key(|scenario| (scenario.guest, scenario.kubelet));
    all
}

/// The scenarios whose names start with any of `prefixes`. Fails if one matches none.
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
