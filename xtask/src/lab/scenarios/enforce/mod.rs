//! The modes that change cpusets.

use crate::lab::Scenario;

pub const SCENARIOS: &[Scenario] = &[];
