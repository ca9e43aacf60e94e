//! A scenario either runs to its end or is refused with an error.
#![no_main]

use std::collections::BTreeMap;

use agent_engine::scenario::{Scenario, Simulation};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(scenario) = Scenario::parse(text) else { return };
    let topology = scenario.topology().cloned().unwrap_or_default();
    let Ok(mut simulation) = Simulation::new(scenario, &topology, BTreeMap::new()) else { return };
    simulation.prefer_quiet();
    for step in simulation.map_while(Result::ok) {
        serde_json::to_string(&step).unwrap();
    }
});
