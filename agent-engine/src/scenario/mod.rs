//! Scenarios for `simulate`: a node, a starting state and a list of steps, read from the files that people keep.

mod documents;
mod input;
mod lscpu;
mod pods;
mod run;
mod setup;
mod start;
#[cfg(test)]
mod tests;
mod workloads;
mod wrappers;
mod yaml;

use serde_json::Value;

use self::documents::Parts;
pub use self::input::File;
use self::input::Location;
pub(crate) use self::input::ScenarioError;
use self::pods::Request;
pub use self::run::Simulation;
use self::setup::Setup;
use crate::text::Text;
use crate::topology::Topology;

#[derive(Clone, Debug)]
pub struct Scenario {
    setup: Setup,
    steps: Vec<(Location, Request)>,
    templates: Vec<Value>,
    left_out: Vec<Text>,
    notes: Vec<Text>,
}

impl Scenario {
    /// Parses a scenario from the text of one unnamed file.
    pub fn parse(text: &str) -> Result<Self, ScenarioError> {
        Self::from_files(&[File { name: None, text: text.to_owned() }])
    }

    pub fn from_files(files: &[File]) -> Result<Self, ScenarioError> {
        let Parts { settings, origins, start, steps, templates, left_out, notes, .. } = documents::read(files)?;
        Ok(Self { setup: Setup::read(settings, origins, start)?, steps, templates, left_out, notes })
    }

    /// The scenario's own topology; `None` if it is for the local machine.
    pub fn topology(&self) -> Option<&Topology> {
        self.setup.topology.as_ref()
    }

    /// A pod's manifest for each pod and each workload.
    pub fn templates(&self) -> &[Value] {
        &self.templates
    }

    /// Each document that was ignored, with the reason.
    pub fn left_out(&self) -> &[Text] {
        &self.left_out
    }

    /// Notes for the user on what was assumed.
    pub fn notes(&self) -> &[Text] {
        &self.notes
    }
}
