//! `simulate`: runs a scenario through the allocator.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use agent_engine::alloc::Step;
use agent_engine::alloc::scenario::{SIZE_LIMIT, Scenario, Simulation};
use agent_engine::topology::Topology;
use agent_text::allocation;
use agent_text::cpu_map::CpuMap;
use clap::builder::BoolishValueParser;
use serde::Serialize;

use crate::cli::output::Output;
use crate::config::StateDir;
use crate::input::{self, InputError, SizeLimit};
use crate::server::client;
use crate::sources::topology;

/// A longer scenario gets one map, from its start to its end.
const MAPPED_STEPS: usize = 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The scenario, as YAML or JSON; - reads standard input
    file: PathBuf,
    /// Break ties toward quiet CPUs, which kubelet does not do
    #[arg(long, env = "PINWARDEN_PREFER_QUIET", value_parser = BoolishValueParser::new())]
    prefer_quiet: bool,
    /// Where sysfs is mounted, for a scenario with no topology
    #[arg(long, env = "PINWARDEN_SYS_ROOT", value_name = "DIR", default_value = "/sys")]
    sys_root: PathBuf,
    #[command(flatten)]
    state_dir: StateDir,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Results {
    steps: Vec<Step>,
}

impl Args {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        let name = if self.file == Path::new("-") { Path::new("standard input") } else { &self.file };
        let invalid = |error| InputError::invalid(name, error);
        let scenario =
            Scenario::parse(&input::read_argument(&self.file, SizeLimit(SIZE_LIMIT as u64))?).map_err(invalid)?;
        let (topology, observed) = if let Some(topology) = scenario.topology() {
            (topology.clone(), BTreeMap::new())
        } else {
            // Only a running agent knows this machine's noise, and a simulation does not need one.
            let observed = client::view(&self.state_dir.path).map(|view| view.quietness).unwrap_or_default();
            (topology::read(&self.sys_root)?, observed)
        };
        let mut simulation = Simulation::new(scenario, &topology, observed).map_err(invalid)?;
        if self.prefer_quiet && !simulation.prefer_quiet() {
            writeln!(
                io::stderr(),
                "pinwarden: --prefer-quiet changes nothing: no noise is known; give `quietness` in the scenario"
            )?;
        }

        let map = |simulation: &Simulation| allocation::map(simulation.node(), |uid| uid.raw().into());
        let (count, mut steps, mut maps) = (simulation.len(), Vec::new(), vec![map(&simulation)]);
        while let Some(step) = simulation.next() {
            steps.push(step.map_err(invalid)?);
            if count <= MAPPED_STEPS || steps.len() == count {
                maps.push(map(&simulation));
            }
        }
        self.output.show(&Results { steps }, |results| story(&results.steps, &maps, &topology))
    }
}

/// `maps` has the start, and then either the state after each step or only the last.
fn story(steps: &[Step], maps: &[CpuMap], topology: &Topology) -> String {
    let mut paragraphs = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        paragraphs.push(format!("Step {}: {} {}: {}", index + 1, step.action, step.pod, allocation::step(step)));
        if steps.len() <= MAPPED_STEPS {
            paragraphs.extend(allocation::change(&maps[index], &maps[index + 1], topology));
        }
    }
    match maps {
        [start] => paragraphs.push(start.draw(topology)),
        [start, end] if steps.len() > MAPPED_STEPS => paragraphs.push(start.draw_change(end, topology)),
        _ => {}
    }
    paragraphs.join("\n")
}
