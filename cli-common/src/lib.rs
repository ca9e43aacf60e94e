//! What `pinwarden` and `kubectl pinwarden` share: reading files, printing, times, and the commands that need no node.
//! It needs no eBPF toolchain and nothing from Linux.

#![warn(unreachable_pub)]

pub mod commands;
pub mod exit;
pub mod explain;
pub mod input;
pub mod moment;
pub mod network_error;
pub mod new_size;
pub mod output;
pub mod paging;
pub mod report;
pub mod scenario_files;
