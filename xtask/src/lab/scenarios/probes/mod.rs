//! The probes, in real kernels.

use crate::lab::Scenario;

pub const SCENARIOS: &[Scenario] = &[];
