//! The kernel probes. `agent/build.rs` builds them for the BPF target; on any other they can only be linted.
#![cfg_attr(target_arch = "bpf", no_std, feature(asm_experimental_arch))]
#![no_main]
#![expect(clippy::needless_pass_by_value, reason = "aya's macros fix each probe's signature")]

mod cgroups;
mod events;
mod interrupts;
mod kernel;
mod maps;
mod scheduler;
mod senders;
mod tasks;
mod threads;
mod throttling;

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Required by `no_std`. The verifier would reject a program that could reach it.
#[cfg(target_arch = "bpf")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can get here.
    loop {}
}
