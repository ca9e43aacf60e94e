//! Every scenario, by topic.

mod admission;
mod chart;
mod enforce;
mod node;
mod probes;

use super::Scenario;

pub const LISTS: &[&[Scenario]] =
    &[node::SCENARIOS, probes::SCENARIOS, admission::SCENARIOS, enforce::SCENARIOS, chart::SCENARIOS];
