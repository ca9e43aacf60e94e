//! A shared word, as a relaxed atomic.

use std::marker::PhantomData;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::AtomicU64;

#[derive(Default)]
pub struct Shared<T> {
    word: AtomicU64,
    /// Zeros over a word that has only been zero are left out, since loom would try a read of each.
    is_used: AtomicBool,
    /// Stored to at each load. Loom reorders a store only with the last access to its word, so a thread's own load would
    /// hide the other's.
    visited: AtomicU64,
    width: PhantomData<T>,
}

impl<T: Default + PartialEq + Into<u64> + TryFrom<u64>> Shared<T> {
    /// A relaxed load of the shared word, which loom tracks.
    pub fn get(&self) -> T {
        self.visited.store(0, Relaxed);
        T::try_from(self.word.load(Relaxed)).unwrap_or_default()
    }

    /// A relaxed store to the shared word, which loom tracks.
    pub fn set(&self, value: T) {
        let is_zero = value == T::default();
        if self.is_used.fetch_or(!is_zero, Relaxed) || !is_zero {
            self.word.store(value.into(), Relaxed);
        }
    }

    /// Reads and clears the shared word, in two steps.
    pub fn take(&self) -> T {
        let value = self.get();
        if value != T::default() {
            self.set(T::default());
        }
        value
    }

    /// Adds to the shared word.
    pub fn add(&self, amount: T) {
        self.is_used.store(true, Relaxed);
        self.word.fetch_add(amount.into(), Relaxed);
    }
}
