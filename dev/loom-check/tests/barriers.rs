use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use loom_check::MODELS;
use loom_check::order::{LEFT_OUT, PASSED};

/// Each file that has barriers.
const SOURCES: [&str; 6] = [
    include_str!("../../../agent-common/src/slot.rs"),
    include_str!("../../../agent-common/src/stalls/interrupts.rs"),
    include_str!("../../../agent-common/src/stalls/table.rs"),
    include_str!("../../../agent-common/src/tasks.rs"),
    include_str!("../../../agent/src/probes/open_runs/mod.rs"),
    include_str!("../../../agent/src/probes/stalls/cpu.rs"),
];
/// A slot of loom's atomics does not fit on its first thread's stack.
const STACK_WORDS: usize = 1 << 15;
const CALLS: [&str; 5] =
    ["order::acquire(", "order::release(", "order::full(", "order::add_then_full(", "kernel.fence("];

/// Whether every outcome is right, among the interleavings with up to two preemptions and every stale read in those.
fn holds(model: fn() -> bool) -> bool {
    let mut checker = loom::model::Builder::new();
    (checker.preemption_bound, checker.max_branches) = (Some(2), 10_000);
    let has_failed = Arc::new(AtomicBool::new(false));
    let failure = Arc::clone(&has_failed);
    // A panic would be loom's own, and must not pass for a wrong outcome.
    checker.check(move || {
        let agent = loom::thread::Builder::new().stack_size(STACK_WORDS).spawn(model).expect("loom makes threads");
        failure.fetch_or(!agent.join().expect("a model does not panic"), Relaxed);
    });
    !has_failed.load(Relaxed)
}

#[test]
fn the_barriers_suffice_and_each_is_needed() {
    let passing = |&(name, model): &(&str, fn() -> bool)| {
        assert!(holds(model), "it does not hold that {name}");
        (model, PASSED.take())
    };
    let models: Vec<_> = MODELS.iter().map(passing).collect();
    let sites: BTreeSet<_> = models.iter().flat_map(|(_, sites)| sites).collect();
    let written: usize = SOURCES.iter().flat_map(|source| CALLS.map(|call| source.matches(call).count())).sum();
    assert_eq!(sites.len(), written, "some barrier is in no model; these are: {sites:#?}");

    let is_needless = |site: &&_| {
        LEFT_OUT.set(Some(**site));
        models.iter().filter(|(_, passed)| passed.contains(*site)).all(|&(model, _)| holds(model))
    };
    let needless: Vec<_> = sites.into_iter().filter(is_needless).collect();
    assert!(needless.is_empty(), "every model holds without {needless:#?}");
}
