//! What pinwarden prints, as text. It needs no eBPF toolchain and nothing from Linux.

#![warn(unreachable_pub)]

pub mod allocation;
pub mod cpu_map;
mod explanation;
mod findings;
#[cfg(test)]
mod samples;
mod status;
mod table;

pub use self::explanation::explanation_text;
pub use self::findings::{blindness, cpus};
pub use self::status::status_text;
pub use self::table::table;
