//! Measures the journal's size and read time. The engine's own recorders write it, on a simulated clock.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::SystemTime;

use agent_engine::account::{Account, AccountSlice, Charge};
use agent_engine::journal::{ClockReading, Recorder};
use agent_engine::stalls::{Culprit, CulpritClass, PodHash, Stall, Watch, WatchLog};
use agent_engine::status::{ContainerStatus, StallStatus, Status, Subject, Verdict};
use agent_engine::time::{Duration, Timestamp, between};
use anyhow::Result;

use crate::command::millis;
use crate::report::{Report, in_turns, ratios, real};

const MIB: usize = 1 << 20;
const DAY: u64 = 24 * 3600;
/// This many pods, each with a day of stalls, are the full journal.
const PODS: u32 = 8;

/// Measures a day's stall records, and times `report` and `explain` on a full journal and on its newest files alone.
pub fn measure(binary: &Path, report: &mut Report) -> Result<()> {
    let clock = pinwarden::clock::reading();
    for (key, stalls_each_second) in [("account_mib_per_day", 0), ("stalls_mib_per_day", 20)] {
        let bytes: usize = stall_records(0, stalls_each_second, &clock)?.iter().map(|(_, line)| line.len()).sum();
        report.add(key, &[real(bytes as u64) / real(MIB as u64)]);
    }

    let (full, newest) = (tempfile::tempdir()?, tempfile::tempdir()?);
    write_stalls([full.path(), newest.path()], &clock)?;
    write_verdicts([full.path(), newest.path()], &clock)?;
    let [recent, old] = [120, 3 * 3600].map(|ago| format!("{:.0}", clock.now - Duration::from_secs(ago)));
    let run =
        |dir: &Path, words: &[&str]| millis(binary, &[words, &["--state-dir", &dir.to_string_lossy()]].concat(), 0);
    for (name, words) in
        [("report", &["report", "--since", "10m"][..]), ("explain_at", &["explain", "bench/pod-0", "--at", &recent])]
    {
        let times = in_turns(11, [&|| run(full.path(), words), &|| run(newest.path(), words)])?;
        report.add(&format!("{name}_ms"), &times[0]);
        report.add(&format!("{name}_full_vs_newest"), &ratios(&times[0], &times[1]));
    }
    let (earlier, all) = (["explain", "bench/pod-0", "--at", &old], ["report", "--since", "30d"]);
    let times = in_turns(5, [&|| run(full.path(), &earlier), &|| run(full.path(), &all)])?;
    report.add("explain_long_ago_ms", &times[0]);
    report.add("report_everything_ms", &times[1]);
    Ok(())
}

/// The status of a container whose promise of one CPU is held.
fn owner(pod: u32) -> Result<ContainerStatus> {
    let name = format!("pod-{pod}");
    let subject =
        Subject { namespace: "bench".into(), pod: name.as_str().into(), container: "app".into(), pod_uid: name.into() };
    Ok(ContainerStatus {
        subject,
        promise: (pod + 1).to_string().parse()?,
        verdict: Verdict::Held,
        ..ContainerStatus::default()
    })
}

/// The timestamped journal lines of a pod over the last day.
fn stall_records(pod: u32, stalls_each_second: u64, clock: &ClockReading) -> Result<Vec<(Timestamp, String)>> {
    let (mut log, mut lines, owner) = (WatchLog::default(), Vec::new(), owner(pod)?);
    let mut culprit = Culprit::of_class(CulpritClass::Host);
    (culprit.task.comm, culprit.task.cgroup) =
        (Some("logrotate".into()), Some("/system.slice/logrotate.service".into()));
    for at in (0..DAY).rev().map(|ago| clock.now - Duration::from_secs(ago)) {
        let (mut watch, mut stalls) = (Watch::default(), StallStatus::default());
        (watch.from, watch.until, watch.cpus) = (at - Duration::from_secs(1), at, owner.promise.clone());
        let stall = |nth: u64| {
            Stall::new(
                at - Duration::from_millis(40 * nth),
                owner.promise.first(),
                Duration::from_millis(2),
                culprit.clone(),
            )
        };
        watch.seen.stalls.extend((1..=stalls_each_second).map(stall));
        stalls.latest = Some(watch);
        stalls.latest_slice = (at.as_second() % 2 == 0).then(|| quiet_slice(at));
        let containers = vec![ContainerStatus { stalls: Some(stalls), ..owner.clone() }];
        let closed = log.advance(&Status { at, containers, ..Status::default() });
        lines.extend(closed.into_iter().map(|record| (at, record.dated(clock).line())));
    }
    Ok(lines)
}

/// Two seconds of a pod that waited briefly for a kworker, and for its own wake-ups.
fn quiet_slice(until: Timestamp) -> AccountSlice {
    let (length, wait) = (Duration::from_secs(2), Duration::from_micros(120));
    let charge = |class| Charge { culprit: Culprit::of_class(class), time: wait, ..Charge::default() };
    AccountSlice {
        from: until - length,
        until,
        account: Account { promised: length, idle: length / 3, taken: wait, ..Account::default() },
        waits: [CulpritClass::Kernel, CulpritClass::Unexplained].map(charge).into(),
        ..AccountSlice::default()
    }
}

/// Writes stall files: all of a day's into `dirs[0]`, and only each pod's newest into `dirs[1]`.
fn write_stalls(dirs: [&Path; 2], clock: &ClockReading) -> Result<()> {
    for pod in 0..PODS {
        let (lines, subject) = (stall_records(pod, 20, clock)?, owner(pod)?.subject);
        let per_file = MIB / 2 / lines[lines.len() - 1].1.len();
        for (age, chunk) in lines.rchunks(per_file).take(64).enumerate() {
            for dir in &dirs[..if age == 0 { 2 } else { 1 }] {
                fs::create_dir_all(dir.join("stalls"))?;
                let hash = PodHash::of(&subject.namespace, &subject.pod).0;
                let mut file = File::create(dir.join(format!("stalls/{hash:08x}.{}.jsonl", 63 - age)))?;
                chunk.iter().try_for_each(|(_, line)| file.write_all(line.as_bytes()))?;
                file.set_modified(SystemTime::UNIX_EPOCH + between(Timestamp::UNIX_EPOCH, chunk[chunk.len() - 1].0))?;
            }
        }
    }
    Ok(())
}

/// Writes the journal's four files into `dirs[0]` and only the newest into `dirs[1]`. One verdict flips every 2 s.
fn write_verdicts(dirs: [&Path; 2], clock: &ClockReading) -> Result<()> {
    const SECONDS_PER_FILE: u64 = 2 * 3600;
    let (mut recorder, mut status) = (Recorder::default(), Status::default());
    status.containers = (0..PODS).map(owner).collect::<Result<_>>()?;
    recorder.set_clock(&ClockReading { now: clock.now - Duration::from_secs(DAY), ..clock.clone() });
    for age in (0..4).rev() {
        let mut text: String = recorder.open_records().iter().map(|record| recorder.line(record)).collect();
        for ago in (age * SECONDS_PER_FILE..(age + 1) * SECONDS_PER_FILE).rev() {
            status.at = clock.now - Duration::from_secs(ago);
            status.containers[1].verdict = if ago % 4 < 2 { Verdict::Held } else { Verdict::Settling };
            text.extend(recorder.advance(&status, &[]).iter().map(|record| recorder.line(record)));
        }
        match age {
            0 => dirs.iter().try_for_each(|dir| fs::write(dir.join("journal.jsonl"), &text)),
            _ => fs::write(dirs[0].join(format!("journal.{age}.jsonl")), &text),
        }?;
    }
    Ok(())
}
