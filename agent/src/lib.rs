//! The pinwarden agent: everything that touches the node. The decisions are in `agent-engine`.

#![warn(unreachable_pub)]

mod answers;
pub mod cli;
pub mod clock;
pub mod config;
pub mod enforce;
pub mod journal;
pub mod kube_events;
#[cfg(test)]
mod manual;
pub mod metrics;
pub mod node;
pub mod nri;
pub mod probes;
pub mod published;
mod queries;
pub mod run;
pub mod server;
pub mod sources;
mod trace_request;

pub use agent_cli::input;
// The paths of 0.1.0.
#[doc(hidden)]
pub use agent_text::cpu_map;

#[doc(hidden)]
pub use self::kube_events as events;
