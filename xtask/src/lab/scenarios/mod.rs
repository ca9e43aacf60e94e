//! Every scenario, by topic.

mod admission;
mod chart;
mod enforce;
mod foreign;
mod node;
mod probes;
mod sources;
mod timeline;
mod watch;

use super::Scenario;

pub const LISTS: &[&[Scenario]] = &[
    node::SCENARIOS,
    probes::SCENARIOS,
    watch::cpusets::SCENARIOS,
    watch::tasks::SCENARIOS,
    watch::pollers::SCENARIOS,
    watch::kernels::SCENARIOS,
    watch::promises::SCENARIOS,
    watch::resizes::SCENARIOS,
    watch::advisories::SCENARIOS,
    watch::quiet::SCENARIOS,
    watch::outages::SCENARIOS,
    watch::agent::SCENARIOS,
    sources::SCENARIOS,
    timeline::SCENARIOS,
    admission::SCENARIOS,
    enforce::SCENARIOS,
    foreign::SCENARIOS,
    chart::SCENARIOS,
    &[super::demo::SCENARIO],
];
