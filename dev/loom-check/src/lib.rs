//! The shipped sources of both sides, compiled over loom's atomics and fences in place of `shared` and `order`.
#![allow(dead_code, unused_imports, reason = "the models use a part of the sources that they include")]

extern crate self as agent_common;

mod models;
pub mod order;
mod shared;

#[path = "../../../agent/src/probes/open_runs/mod.rs"]
mod open_runs;
#[path = "../../../agent-common/src/records.rs"]
mod records;
#[path = "../../../agent-common/src/slot.rs"]
mod slot;
#[path = "../../../agent/src/probes/stalls/cpu.rs"]
mod stall_reader;
#[path = "../../../agent-common/src/stalls/mod.rs"]
pub mod stalls;
#[path = "../../../agent-common/src/tasks.rs"]
mod tasks;

pub use self::models::MODELS;
use self::records::{Comm, RunKey, RunTotal, offends};
use self::shared::Shared;
use self::slot::{Incoming, Kernel, SchedTask, Slot};
