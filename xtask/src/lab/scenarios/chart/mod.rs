//! The Helm chart, installed on the node.

use crate::lab::Scenario;

pub const SCENARIOS: &[Scenario] = &[];
