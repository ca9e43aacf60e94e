//! Scenarios for `simulate`: a node, a starting state and a list of steps, read from the files that people keep.

mod documents;
mod forms;
mod injection;
mod input;
mod lscpu;
mod pods;
mod run;
mod setup;
mod start;
mod startup;
#[cfg(test)]
mod tests;
mod workloads;

mod yaml;

use serde_json::Value;

use self::documents::Parts;
use self::injection::Injectors;
pub use self::input::File;
use self::input::Location;
pub(crate) use self::input::ScenarioError;
use self::pods::Request;
pub use self::run::Simulation;
use self::setup::Setup;
use crate::alloc::Caveats;
use crate::pod::Pod;
use crate::text::Text;
use crate::topology::Topology;

#[derive(Clone, Debug)]
pub struct Scenario {
    setup: Setup,
    steps: Vec<(Location, Request)>,
    templates: Vec<Value>,
    injectors: Injectors,
    left_out: Vec<Text>,
    notes: Vec<Text>,
}

impl Scenario {
    /// Parses a scenario from the text of one unnamed file.
    pub fn parse(text: &str) -> Result<Self, ScenarioError> {
        Self::from_files(&[File { name: None, text: text.to_owned() }])
    }

    /// Parses a scenario from the files given to `simulate`.
    pub fn from_files(files: &[File]) -> Result<Self, ScenarioError> {
        let Parts { given, steps, templates, injectors, left_out, notes, .. } = documents::read(files)?;
        Ok(Self { setup: Setup::read(given)?, steps, templates, injectors, left_out, notes })
    }

    /// The scenario's own topology; `None` if it is for the local machine.
    pub fn topology(&self) -> Option<&Topology> {
        self.setup.topology.as_ref()
    }

    /// A pod's manifest for each pod and each workload.
    pub fn templates(&self) -> &[Value] {
        &self.templates
    }

    /// Why `template` may differ from the pod that kubelet gets after admission.
    pub fn caveats(&self, template: &Value) -> Caveats {
        self.injectors.caveats(template)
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

/// Reads the manifest of one pod, within a scenario's limits.
pub fn read_pod(text: &str) -> Result<Pod, ScenarioError> {
    let documents = yaml::parse(text)?;
    let [manifest] = documents.as_slice() else { return Err(ScenarioError::new("expected one pod")) };
    let (target, mut pod) = pods::manifest("pod", manifest)?.ok_or_else(|| ScenarioError::new("expected a pod"))?;
    (pod.metadata.namespace, pod.metadata.name) = (target.namespace.unwrap_or_default().into(), target.name.into());
    Ok(*pod)
}
