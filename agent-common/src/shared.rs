//! The words that the probes and user space both reach. They order nothing; `order` does that.

use core::cell::UnsafeCell;

/// A word of memory that the other side may read or write at any moment.
#[derive(Default)]
#[repr(transparent)]
pub struct Shared<T>(UnsafeCell<T>);

macro_rules! shared_words {
    ($($word:ty),*) => {$(
        // SAFETY: an aligned word is loaded and stored whole. Volatile stands in for atomic, which the BPF target
        // has only in instructions that older kernels refuse.
        unsafe impl Sync for Shared<$word> {}

        impl Shared<$word> {
            /// Reads the word that the probe and the agent share, with a volatile load.
            #[inline]
            pub fn get(&self) -> $word {
                // SAFETY: the cell is valid and aligned, and every bit pattern is a value.
                unsafe { self.0.get().read_volatile() }
            }

            /// Writes the word that the probe and the agent share, with a volatile store.
            #[inline]
            pub fn set(&self, value: $word) {
                // SAFETY: as in `get`; no reference to the inside of the cell is ever made.
                unsafe { self.0.get().write_volatile(value) }
            }

            /// Reads and clears the word, in two steps. A zero is not written back, which spares the cache line.
            #[inline]
            pub fn take(&self) -> $word {
                let value = self.get();
                if value != 0 {
                    self.set(0);
                }
                value
            }

            /// A raw pointer to the shared word.
            #[inline]
            pub fn as_ptr(&self) -> *mut $word {
                self.0.get()
            }
        }
    )*};
}
shared_words!(u32, u64);

impl Shared<u64> {
    /// Adds to the word, atomically only in a probe.
    #[inline]
    pub fn add(&self, amount: u64) {
        #[cfg(target_arch = "bpf")]
        // SAFETY: the word is valid and aligned. `core` has no atomic arithmetic for this target.
        unsafe {
            core::arch::asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) self.as_ptr(), in(reg) amount);
        }
        #[cfg(not(target_arch = "bpf"))]
        self.set(self.get().wrapping_add(amount));
    }
}
