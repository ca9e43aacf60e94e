//! `simulate`: runs a scenario through the allocator.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use agent_engine::alloc::Step;
use agent_engine::cpuset::Cpu;
use agent_engine::scenario::Simulation;
use agent_engine::text::Text;
use agent_engine::topology::Topology;
use agent_engine::view::Quietness;
use agent_text::allocation;
use agent_text::cpu_map::CpuMap;
use clap::builder::BoolishValueParser;
use serde::Serialize;

use crate::output::Output;
use crate::scenario_files;

/// Up to this many steps, each gets a CPU map. A longer scenario gets one map, from its start to its end.
const MAPPED_STEPS: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// Scenarios, manifests, kubelet's settings, lscpu's output, a checkpoint or a snapshot, or directories of them; - reads standard input
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Break ties toward quiet CPUs, which kubelet does not do
    #[arg(long, env = "PINWARDEN_PREFER_QUIET", value_parser = BoolishValueParser::new())]
    prefer_quiet: bool,
}

#[derive(Serialize)]
struct Results {
    steps: Vec<Step>,
    left_out: Vec<Text>,
    notes: Vec<Text>,
}

/// A topology, with the noise measured on each CPU.
pub type Machine = (Topology, BTreeMap<Cpu, Quietness>);

impl Args {
    /// Runs the scenario and prints its steps. `this_machine` supplies the topology if the scenario has none.
    pub fn run(self, output: Output, this_machine: impl FnOnce() -> anyhow::Result<Machine>) -> anyhow::Result<()> {
        let (scenario, left_out) = scenario_files::read(&self.files)?;
        let (topology, observed) =
            scenario.topology().map_or_else(this_machine, |topology| Ok((topology.clone(), BTreeMap::new())))?;
        let mut notes = scenario.notes().to_vec();
        notes.extend(scenario.topology().is_none().then(|| {
            format!("no file gives a topology, so this machine's is used, with CPUs {}", topology.online()).into()
        }));
        let mut simulation = Simulation::new(scenario, &topology, observed)?;
        if self.prefer_quiet && !simulation.prefer_quiet() {
            writeln!(
                io::stderr(),
                "pinwarden: --prefer-quiet changes nothing: no noise is known; give `quietness` in the scenario"
            )?;
        }

        let map = |simulation: &Simulation| allocation::map(simulation.node(), |uid| uid.raw().into());
        let (count, mut steps, mut maps) = (simulation.len(), Vec::new(), vec![map(&simulation)]);
        while let Some(step) = simulation.next() {
            steps.push(step?);
            if count <= MAPPED_STEPS || steps.len() == count {
                maps.push(map(&simulation));
            }
        }
        output.show(&Results { steps, left_out, notes }, |results| {
            remarks(results) + &steps_text(&results.steps, &maps, simulation.topology())
        })
    }
}

/// Formats the `Left out` and `Note` lines. They are printed first, since they affect every step.
fn remarks(Results { left_out, notes, .. }: &Results) -> String {
    let lines: Vec<_> = left_out
        .iter()
        .map(|what| format!("Left out: {what}\n"))
        .chain(notes.iter().map(|note| format!("Note: {note}\n")))
        .collect();
    lines.concat() + if lines.is_empty() { "" } else { "\n" }
}

/// Formats the steps with their CPU maps. `maps` has the initial map, then one for each step or only the final one.
fn steps_text(steps: &[Step], maps: &[CpuMap], topology: &Topology) -> String {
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
