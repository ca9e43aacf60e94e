//! Each model has a probe on one CPU and the agent on another, and says whether the outcome was right.

mod stalls;
mod switches;

use std::sync::Arc;

use crate::tasks::Exit;

type Model = (&'static str, fn() -> bool);

pub const MODELS: [Model; 11] = [
    ("a turn is read whole", switches::turn_is_read_whole),
    ("a claimed stretch is charged once", switches::claimed_stretch),
    ("a stretch that closes at a flip is charged once", switches::flipped_half),
    ("an emptied half stays empty", switches::emptied_half),
    ("an old verdict is not remembered", switches::changed_promise),
    ("a changed promise closes the fast path", switches::fast_path_and_promise),
    ("an arriving thread closes the fast path", switches::fast_path_and_arrival),
    ("a stall that ends at a flip is reported once", stalls::flipped_table),
    ("an emptied table stays empty", stalls::emptied_table),
    ("a burst is read whole", stalls::burst_is_read_whole),
    ("an exit is read whole", exit_is_read_whole),
];

/// Runs a probe's step and the agent's step concurrently under loom, and returns what the agent found.
fn side_by_side<S: 'static, T>(state: &Arc<S>, probe: fn(&S), agent: impl FnOnce(&S) -> T) -> T {
    let theirs = Arc::clone(state);
    let other_cpu = loom::thread::spawn(move || probe(&theirs));
    let found = agent(state);
    other_cpu.join().expect("a probe does not panic");
    found
}

/// Whether the agent never reads a torn record of an exited process.
fn exit_is_read_whole() -> bool {
    let exit = Arc::new(Exit::default());
    exit.record(1, 1, [1; 2]);
    let is_whole = |exit: &Exit, pid: u32| exit.of(pid).is_none_or(|found| found == (pid.into(), [pid.into(); 2]));
    side_by_side(&exit, |exit| exit.record(2, 2, [2; 2]), |exit| is_whole(exit, 1) && is_whole(exit, 2))
}
