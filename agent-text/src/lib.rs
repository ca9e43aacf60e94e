//! What pinwarden prints, as text. It needs no eBPF toolchain and nothing from Linux.

#![warn(unreachable_pub)]

mod account;
pub mod allocation;
pub mod cpu_map;
mod explanation;
mod findings;
mod perfetto;
pub mod report;
#[cfg(test)]
mod samples;
mod stalls;
mod status;
mod table;
mod zone;

pub use self::explanation::{Detail, explanation_text};
pub use self::findings::{blindness, cpus};
pub use self::perfetto::perfetto_trace;
pub use self::stalls::{brief_stall, stalls_text};
pub use self::status::status_text;
pub use self::table::{table, table_lines};
pub use self::zone::Zone;

/// Formats a count of occurrences, such as `once` or `4 times`.
fn times(count: u64) -> String {
    if count == 1 { "once".into() } else { format!("{count} times") }
}
