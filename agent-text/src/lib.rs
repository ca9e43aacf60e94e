//! What pinwarden prints, as text. It needs no eBPF toolchain and nothing from Linux.

#![warn(unreachable_pub)]

mod account;
pub mod allocation;
pub mod cpu_map;
mod explanation;
mod findings;
mod perfetto;
#[cfg(test)]
mod samples;
mod stalls;
mod status;
mod table;

pub use self::explanation::explanation_text;
pub use self::findings::{blindness, cpus};
pub use self::perfetto::perfetto_trace;
pub use self::stalls::{brief_stall, stalls_text};
pub use self::status::status_text;
pub use self::table::table;
