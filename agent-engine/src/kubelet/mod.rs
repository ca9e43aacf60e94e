//! Parsers for kubelet's configuration and state files.

pub mod allocated;
pub mod checkpoint;
mod checksum;
pub mod config;
pub mod devices;
mod go_json;
mod pod_list;
mod refusal;
pub mod settings;

pub use self::go_json::StateError;
pub use self::refusal::{FileRefusal, file_refusals, refusal};
