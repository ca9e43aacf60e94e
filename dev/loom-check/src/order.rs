//! Barriers that note where they are called from, of which one can be left out.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::panic::Location;
use std::sync::atomic::Ordering;

use crate::Shared;

pub type Site = &'static Location<'static>;

// Loom's threads all run on the one that starts the model.
thread_local! {
    pub static PASSED: RefCell<BTreeSet<Site>> = RefCell::default();
    pub static LEFT_OUT: Cell<Option<Site>> = Cell::default();
}

/// Loom's version of the acquire barrier.
#[track_caller]
pub(crate) fn acquire() {
    fence(Ordering::Acquire);
}

/// Loom's version of the release barrier.
#[track_caller]
pub(crate) fn release() {
    fence(Ordering::Release);
}

/// Loom's version of the full barrier.
#[track_caller]
pub(crate) fn full() {
    fence(Ordering::SeqCst);
}

/// Loom's version of an atomic add that is a full barrier.
#[track_caller]
pub(crate) fn add_then_full(word: &Shared<u64>, amount: u64) {
    word.add(amount);
    fence(Ordering::SeqCst);
}

/// Prunes a retry from loom's search: a failed attempt changes nothing, so a later first attempt covers it.
pub(crate) fn pause() {
    loom::skip_branch();
    loom::thread::yield_now();
}

/// Notes the caller's location, and fences unless that is the barrier being left out.
#[track_caller]
fn fence(ordering: Ordering) {
    let site = Location::caller();
    PASSED.with_borrow_mut(|passed| passed.insert(site));
    if LEFT_OUT.get() != Some(site) {
        loom::sync::atomic::fence(ordering);
    }
}
