//! A pod's stalls and migrations in the Trace Event format, which Perfetto opens.

use std::collections::BTreeSet;

use agent_engine::cpuset::Cpu;
use agent_engine::explain::Explanation;
use agent_engine::text::escape_json;
use agent_engine::time::{Timestamp, between};
use serde_json::{Value, json};

const PROCESS: u32 = 1;
/// Tracks are threads to Perfetto, which treats thread 0, and one with its process's ID, as special.
const WATCHED: u32 = 2;
const WHOLE_CONTAINER: u32 = 3;
const FIRST_CPU: u32 = 1000;

/// A pod's stalls, migrations and watched periods, as a JSON trace that Perfetto opens.
pub fn perfetto_trace(explanation: &Explanation) -> String {
    let report = &explanation.stalls;
    let track = |cpu: Option<Cpu>| cpu.map_or(WHOLE_CONTAINER, |cpu| FIRST_CPU + cpu.number());
    let name = |what: &str, tid: u32, name: String| json!({"ph": "M", "name": what, "pid": PROCESS, "tid": tid, "args": {"name": name}});
    let slice = |tid: u32, name: String, from: Timestamp, to: Timestamp, args: Value| {
        let micros = between(from, to).as_secs_f64() * 1e6;
        json!({"ph": "X", "name": name, "pid": PROCESS, "tid": tid, "ts": from.as_microsecond(), "dur": micros, "args": args})
    };
    let mut events = vec![
        name("process_name", PROCESS, format!("{}/{}", explanation.namespace, explanation.pod)),
        name("thread_name", WATCHED, "watched".into()),
    ];
    let cpus: BTreeSet<_> = report
        .cpus
        .iter()
        .chain(report.migrations.iter().map(|one| one.to))
        .map(Some)
        .chain(report.stalls.iter().map(|one| one.stall.cpu))
        .collect();
    for cpu in cpus {
        events.push(name("thread_name", track(cpu), cpu.map_or("all CPUs".into(), |cpu| format!("CPU {cpu}"))));
    }
    let details = json!({"not_seen": report.not_seen, "threshold_seconds": report.threshold.as_secs_f64()});
    events.extend(
        report.watched.iter().map(|part| slice(WATCHED, "watched".into(), part.from, part.to, details.clone())),
    );
    for one in &report.stalls {
        events.push(slice(
            track(one.stall.cpu),
            one.stall.culprit.to_string(),
            one.stall.at,
            one.stall.end(),
            json!(one),
        ));
    }
    for one in &report.migrations {
        let (name, at) = (format!("{} migrated from CPU {}", one.comm, one.from), one.at.as_microsecond());
        events.push(json!({"ph": "i", "s": "t", "name": name, "pid": PROCESS, "tid": track(Some(one.to)), "ts": at, "args": one}));
    }
    escape_json(json!({"traceEvents": events}).to_string()) + "\n"
}
