//! What a release made public keeps working. Each release has a folder here, with files that its own binary wrote;
//! they are never edited or regenerated. CONTRIBUTING.md says how to add one.
#![expect(clippy::unwrap_used, reason = "the helpers of tests fail as tests do")]

mod agent;
mod chart;
mod compare;
mod flags;

mod metrics;
mod outputs;
mod release;
mod stored;
#[path = "../support/mod.rs"]
mod support;
