//! The barriers between the probes and user space. `loom-check` shows that each use is needed, and that they suffice.
//!
//! BPF has no fence. x86 needs none but the full one, which any atomic addition is there. Elsewhere an addition that
//! fetches is a full barrier, and stands in for all of them.

use core::sync::atomic::Ordering;

use crate::Shared;

/// An acquire barrier: earlier loads come before later loads and stores.
#[inline]
pub fn acquire() {
    fence(Ordering::Acquire);
}

/// A release barrier: earlier loads and stores come before later stores.
#[inline]
pub fn release() {
    fence(Ordering::Release);
}

/// A full barrier: earlier stores also come before later loads.
#[cfg(not(target_arch = "bpf"))]
pub fn full() {
    fence(Ordering::SeqCst);
}

/// Adds to `word` and acts as a full barrier, which is how a probe gets one.
#[inline]
pub fn add_then_full(word: &Shared<u64>, amount: u64) {
    word.add(amount);
    fence(Ordering::SeqCst);
}

/// Spins briefly between two attempts to read what a probe is writing.
#[cfg(not(target_arch = "bpf"))]
pub fn pause() {
    core::hint::spin_loop();
}

#[cfg(not(target_arch = "bpf"))]
use core::sync::atomic::fence;

/// Does nothing on x86, where it is enough that the compiler keeps volatile accesses in order. It is not a full
/// barrier: a probe gets that from [`add_then_full`].
#[cfg(all(target_arch = "bpf", bpf_target_arch = "x86_64"))]
#[inline]
fn fence(_: Ordering) {}

/// A memory fence for architectures that need an instruction for it.
#[cfg(all(target_arch = "bpf", not(bpf_target_arch = "x86_64")))]
#[inline]
fn fence(_: Ordering) {
    let mut word = 0_u64;
    // SAFETY: the word is valid and aligned. It is on the stack, where no other CPU contends for it.
    unsafe {
        core::arch::asm!("{1} = atomic_fetch_add((u64 *)({0} + 0), {1})", in(reg) &raw mut word, inout(reg) 0_u64 => _);
    }
}
