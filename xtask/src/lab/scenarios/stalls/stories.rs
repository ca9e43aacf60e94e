//! Scenarios that check what the commands print about stalls.

use std::time::Duration;

use agent_engine::stalls::{CulpritClass, Sent, SentKind};
use agent_engine::status::{FindingKind, StallStatus, Verdict};
use agent_engine::view::Source;
use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::steps::{JOB, disturb, ensure_not_cleared, ensure_prints, is_the_job, stalls, wait_for_acquittal};
use crate::lab::{Lab, Pod, Running, wait_for, wait_until};

const BUSY: &str = "--threads 2 --spread";
const THRESHOLD: &str = "pinwarden.io/stall-threshold";
const BY_DEFAULT: &[&str] = &["no stall over 1.0 ms from", "not seen: how long interrupts took, time in firmware"];

/// Runs the pod and the agent, and waits until the pod is held and watched for stalls.
fn watch(lab: &Lab, flags: &str, pod: &Pod) -> Result<Running> {
    let owner = lab.run(pod)?;
    lab.start_agent(flags)?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    wait_for_watch(lab, "it is watched", |_| true)?;
    Ok(owner)
}

/// Waits until the stall status of the pod `owner` satisfies `holds`.
fn wait_for_watch(lab: &Lab, what: &str, holds: impl Fn(&StallStatus) -> bool) -> Result<()> {
    lab.wait_for_status(what, |status| {
        let owner = status.containers.into_iter().find(|one| one.subject.pod.raw() == "owner")?;
        owner.stalls.filter(&holds).map(drop)
    })
}

/// Checks that a stall can still be explained after the agent is killed, and after both it and the pod are gone.
pub(super) fn outlive_the_agent(lab: &Lab) -> Result<()> {
    let owner = watch(lab, "", &Pod::exclusive("owner", 2, BUSY))?;
    wait_for_acquittal(lab, BY_DEFAULT)?;

    let injected = disturb(lab, "task", owner.cpu()?, 858, 1)?[0];
    let stall = wait_for("the stall is listed", || Ok(stalls(lab, "")?.into_iter().find(is_the_job)))?;
    let fits = (0.858..injected.to - injected.from).contains(&stall.length.as_secs_f64());
    ensure!(fits && injected.covers(&stall) && stall.cpu == owner.cpus.first(), "{stall:?} for {injected:?}");
    ensure_prints(lab, "status", &["(host lab-guest)"])?;
    wait_until("it is on the disk", || Ok(lab.try_sh(&format!("grep -r {JOB} /var/lib/pinwarden/stalls"))?.code == 0))?;

    lab.kill_agent()?;
    let blind: jiff::Timestamp = lab.sh("sleep 3; date -u +%FT%T.%NZ")?.parse()?;
    lab.start_agent("")?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    let at = format!("--at {}", stall.at.strftime("%T"));
    ensure_not_cleared(lab, &at, &["yes, it was the CPUs", JOB])?;
    ensure_not_cleared(lab, &format!("--since {} --until {blind}", blind - Duration::from_secs(1)), &["not watched"])?;
    ensure_prints(lab, "report", &["node1 from", "(host lab-guest)"])?;

    lab.delete("owner")?;
    lab.stop_agent()?;
    ensure_not_cleared(lab, &at, &[JOB])?;
    ensure_prints(lab, "stalls default/owner", &[JOB, "By culprit", "Timeline"])?;
    let trace = lab.pinwarden("stalls default/owner --output trace")?.stdout;
    std::fs::write(lab.logs().join("trace.json"), &trace)?;
    let trace: Value = serde_json::from_str(&trace)?;
    let events = trace["traceEvents"].as_array().context("no events")?;
    let slice = events.iter().find(|event| event["args"]["culprit"]["cgroup"] == JOB).context("no slice")?;
    let cpu_name = format!("CPU {}", owner.cpu()?);
    ensure!(events.iter().any(|event| event["tid"] == slice["tid"] && event["args"]["name"] == cpu_name), "{trace}");
    Ok(())
}

/// Proves that TLB shootdowns are named with their sender, and that remote memory is reported.
pub(super) fn shootdowns_and_remote_memory(lab: &Lab) -> Result<()> {
    watch(lab, "", &Pod::exclusive("owner", 2, &format!("{BUSY} --memory 24")))?;
    wait_for_acquittal(lab, BY_DEFAULT)?;
    lab.delete("owner")?;

    let owner = lab.run(&Pod::exclusive("owner", 2, &format!("{BUSY} --memory 24 --remap")))?;
    let report = wait_for("the shootdowns are many", || {
        Ok(Some(lab.pinwarden_json::<Value>("stalls default/owner")?)
            .filter(|report| report["many_interrupts"] == true))
    })?;
    let sent: Sent = serde_json::from_value(report["senders"][0].clone())?;
    let from_itself =
        sent.sender.as_ref().and_then(|sender| sender.pod.as_ref()).is_some_and(|pod| pod.pod.raw() == "owner");
    ensure!(sent.kind == SentKind::Ipi && sent.function == Some("flush_tlb_func".into()) && from_itself, "{sent:?}");
    ensure_not_cleared(lab, "--since 3s", &["IPI flush_tlb_func, from lab-guest"])?;

    lab.write(&owner.file("cpuset.mems"), "0")?;
    lab.wait_for_status("its pages are found on the other node", |status| {
        status
            .findings
            .into_iter()
            .find(|one| one.kind == FindingKind::RemoteMemory && one.message.raw().contains("MiB are on NUMA node 0"))
    })?;
    ensure_not_cleared(lab, "--since 10s", &["TLB shootdown", "remote_memory"])
}

/// Checks that twenty 4 ms stalls are each listed, and that a 20 µs threshold shows the tick.
pub(super) fn short_and_often(lab: &Lab) -> Result<()> {
    let owner = watch(lab, "", &Pod::exclusive("owner", 2, BUSY))?;
    wait_for_acquittal(lab, BY_DEFAULT)?;
    let injected = disturb(lab, "task", owner.cpu()?, 4, 20)?;
    wait_until("each is listed", || {
        let listed = stalls(lab, "")?;
        Ok(injected
            .iter()
            .all(|one| listed.iter().any(|stall| one.covers(stall) && stall.length >= Duration::from_millis(4))))
    })?;
    ensure_not_cleared(lab, "", &["yes, it was the CPUs", JOB])?;
    let counted = lab.metrics()?.sum("pinwarden_stall_seconds_count", &[])?;
    ensure!(counted >= 20.0, "the histogram has {counted}");

    lab.kubectl(&["annotate", "pod", "owner", &format!("{THRESHOLD}=20us")])?;
    wait_for_watch(lab, "its own threshold applies", |watch| {
        watch.threshold.as_micros() == 20 && watch.interrupts_timed
    })?;
    // An emulated tick takes longer than that.
    wait_until("the tick is a culprit", || {
        Ok(stalls(lab, "")?.iter().any(|stall| stall.culprit.name == Some("timer".into())))
    })?;
    ensure_prints(lab, "stalls default/owner", &["interrupt timer"])?;
    lab.ensure_no_violation()
}

/// Proves that interrupts are timed only with the operator's consent, and not on a pod's annotation alone.
pub(super) fn tracing_needs_consent(lab: &Lab) -> Result<()> {
    let attached = || Ok::<_, anyhow::Error>(lab.sh("bpftool link")?.contains("irq_handler_entry"));
    lab.run(&Pod::exclusive("other", 2, ""))?;
    watch(lab, "", &Pod::exclusive("owner", 2, BUSY).annotation(THRESHOLD, "1ns"))?;
    wait_for_watch(lab, "it has the floor, and no tracing", |watch| {
        watch.threshold.as_micros() == 10 && watch.not_timed_because.is_some()
    })?;
    ensure!(!attached()?, "one pod's annotation attached the probes");
    ensure_prints(lab, "stalls default/owner --trace 3s", &["interrupt timer", "not seen: time in firmware"])?;
    wait_until("they are detached", || Ok(!attached()?))?;
    lab.stop_agent()?;

    lab.start_agent("--interrupt-tracing forbid")?;
    wait_for_watch(lab, "it is watched", |_| true)?;
    ensure_prints(lab, "stalls default/owner --trace 3s", &["the operator forbids it"])?;
    lab.stop_agent()?;

    lab.start_agent("--interrupt-tracing allow")?;
    wait_for_watch(lab, "its interrupts are timed", |watch| watch.interrupts_timed)?;
    ensure!(attached()?, "bpftool does not see them");
    Ok(())
}

/// Proves that a busy SMT sibling and CFS throttling each keep the CPUs from being acquitted.
pub(super) fn busy_sibling_and_throttling(lab: &Lab) -> Result<()> {
    let owner = watch(lab, "", &Pod::exclusive("owner", 1, "--threads 1"))?;
    wait_for_acquittal(lab, BY_DEFAULT)?;
    lab.spawn("sibling", &format!("lab-guest work --threads 1 --pin {}", owner.cpu()?.number() ^ 1))?;
    lab.wait_for_finding("owner", FindingKind::BusySibling)?;
    ensure_not_cleared(lab, "--since 3s", &["busy_sibling"])?;
    lab.write(&owner.file("cpu.max"), "20000 100000")?;
    wait_until("throttling is a culprit", || {
        Ok(stalls(lab, "")?.iter().any(|stall| stall.culprit.class == CulpritClass::Throttling))
    })?;
    ensure_prints(lab, "doctor", &["all are isolated", "are not free of the tick", "boot with nohz_full"]).map(drop)
}

/// Checks that stalls and work are still named on a kernel with no IPI tracepoint.
pub(super) fn on_an_old_kernel(lab: &Lab) -> Result<()> {
    let owner = watch(lab, "", &Pod::exclusive("owner", 2, &format!("{BUSY} --remap")))?;
    ensure!(
        lab.status()?.sources[&Source::IpiProbes] != lab.status()?.sources[&Source::WorkProbes],
        "only the first is down"
    );
    disturb(lab, "task", owner.cpu()?, 50, 1)?;
    lab.write("/proc/sys/vm/stat_refresh", "1")?;
    wait_until("the stall and the shootdowns are there", || {
        let text = ensure_prints(lab, "stalls default/owner", &["who sent IPIs"])?;
        Ok([JOB, "TLB shootdown", "work refresh_vm_stats, from lab-guest"].iter().all(|word| text.contains(word)))
    })?;
    ensure_prints(lab, "stalls default/owner --trace 3s", &["not seen: who sent IPIs, time in firmware"]).map(drop)
}
