//! Scenarios for `simulate`: a node, a starting state and a list of steps, read from YAML or JSON.

mod documents;
mod input;
mod pods;
mod run;
mod setup;

use self::input::STEP_LIMIT;
pub use self::input::{SIZE_LIMIT, ScenarioError};
use self::pods::Request;
pub use self::run::Simulation;
use self::setup::Setup;
use crate::topology::Topology;

#[derive(Clone, Debug)]
pub struct Scenario {
    setup: Setup,
    /// Each with its place in the file.
    steps: Vec<(String, Request)>,
}

impl Scenario {
    pub fn parse(text: &str) -> Result<Self, ScenarioError> {
        let documents::Parts { settings, steps } = documents::read(text)?;
        if steps.len() > STEP_LIMIT {
            return Err(ScenarioError::at(
                "steps",
                format_args!("{} are more than the limit of {STEP_LIMIT}", steps.len()),
            ));
        }
        let setup = Setup::read(&settings.into())?;
        let steps = steps.into_iter().map(|(place, step)| Request::read(&place, step).map(|request| (place, request)));
        Ok(Self { setup, steps: steps.collect::<Result<_, _>>()? })
    }

    /// `None` if the scenario is for the machine that it runs on.
    pub fn topology(&self) -> Option<&Topology> {
        self.setup.topology.as_ref()
    }
}
