//! The pinwarden agent: everything that touches the node. The decisions are in `agent-engine`.

pub mod cli;
pub mod clock;
pub mod cpu_map;
pub mod enforce;
pub mod events;
pub mod input;
pub mod journal;
#[cfg(test)]
mod manual;
pub mod metrics;
pub mod node;
pub mod probes;
pub mod published;
pub mod run;
pub mod server;
pub mod sources;
