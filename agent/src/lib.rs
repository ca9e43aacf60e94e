//! The pinwarden agent: everything that touches the node. The decisions are in `agent-engine`.

#![warn(unreachable_pub)]

mod affinity;
mod answers;
mod background;
pub mod cli;
pub mod clock;
pub mod config;
pub mod enforce;
pub mod journal;
mod kube_events;
#[cfg(test)]
mod manual;
pub mod metrics;
mod node;
pub mod nri;
pub mod probes;
pub mod published;
pub mod queries;
mod run;
mod selinux;
pub mod server;
pub mod sources;
mod store_file;
mod systemd;
mod trace_request;
mod uninstall;
