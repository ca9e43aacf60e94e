//! The allocator's predictions, against what kubelet does.

use crate::lab::Scenario;

pub const SCENARIOS: &[Scenario] = &[];
