//! Quiet pods are acquitted, and an answer about the past stays as it is.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::faults::{AGENT_FLAGS, Fault, Poller, Staged, ensure_acquitted, note, stage, start_agent};
use crate::host::pollers::{POLLERS_IMAGE, TESTPMD_ARGUMENTS, pollers_image};
use crate::lab::{APP, Container, Lab, Pod, wait_until};

/// Proves that each undisturbed pod, testpmd among them, is acquitted in at least 19 of 20 periods.
pub(super) fn are_acquitted(lab: &Lab) -> Result<()> {
    const PERIODS: u32 = 20;
    const LENGTH: Duration = Duration::from_secs(4);
    lab.stop_proactive_compaction()?;
    lab.import_image(&pollers_image()?)?;
    let amounts = json!({"cpu": "2", "memory": "256Mi"});
    let testpmd = Container::unlimited(APP)
        .set("command", ["dpdk-testpmd"].into_iter().chain(TESTPMD_ARGUMENTS.split_whitespace()).collect())
        .set("image", POLLERS_IMAGE.into())
        .set("resources", json!({"requests": amounts, "limits": amounts}));
    let pods = [
        Pod::exclusive("poller", 2, "--threads 2 --spread"),
        Pod::exclusive("sleeper", 2, "--threads 1 --duty 5"),
        Pod::new("testpmd", [testpmd]),
    ];
    let names = ["poller", "sleeper", "testpmd"];
    lab.run_all(pods)?;
    let forwarded = "grep -qE 'RX-packets: [1-9]' /var/log/containers/testpmd_*";
    wait_until("testpmd has forwarded packets", || Ok(lab.try_sh(forwarded)?.code == 0))?;
    start_agent(lab, "--mode repair --shield host,workqueues,irqs", &names)?;
    lab.undo_later("pinwarden release || true");
    let stored = || Ok::<u64, anyhow::Error>(lab.sh("cat /var/lib/pinwarden/stalls/*.jsonl | wc -c")?.parse()?);
    let start = lab.status()?.at;
    lab.sh(&format!("sleep {}", (LENGTH * PERIODS).as_secs()))?;
    note(lab, &format!("the three pods' records take {} bytes", stored()?))?;
    for pod in names {
        let period =
            |nth| Staged { from: start + LENGTH * nth, to: start + LENGTH * (nth + 1), waited: Duration::ZERO };
        let mut answers = (0..PERIODS).map(|nth| period(nth).explain(lab, pod)).collect::<Result<Vec<_>>>()?;
        answers.retain(|answer| answer.acquittal.is_none());
        note(lab, &format!("{pod}: {} of {PERIODS} periods are not acquitted", answers.len()))?;
        ensure!(answers.len() <= 1, "{pod}: {answers:#?}");
    }
    lab.ensure_no_violation()
}

/// Proves that a `SCHED_DEADLINE` thread that yields is acquitted, though `schedstat` counts the rest of each period as
/// a wait.
pub(super) fn deadline_thread_that_yields(lab: &Lab) -> Result<()> {
    let pod = lab.run(&Pod::exclusive("owner", 2, "--threads 1 --spread --yields"))?;
    start_agent(lab, "", &["owner"])?;
    let pid = lab.read(&pod.file("cgroup.procs"))?;
    lab.sh(&format!("chrt -d -T 250000000 -P 500000000 -p 0 $(ls /proc/{pid}/task | grep -vx {pid})"))?;
    let staged = stage(lab, &pid, "sleep 4")?;
    let answer = staged.explain(lab, "owner")?;
    note(lab, &format!("schedstat {:?}, waited {:?}", staged.waited, answer.account.waited))?;
    ensure!(answer.account.idle > answer.account.promised.mul_f64(0.7), "it does not yield: {answer:#?}");
    ensure_acquitted(lab, "owner")
}

/// Proves that `explain` gives the same account of a fault after the agent is killed.
pub(super) fn outlives_the_agent(lab: &Lab) -> Result<()> {
    let poller = Poller::run(lab, "owner", 2)?;
    lab.sh("sleep 3")?;
    start_agent(lab, "", &["owner"])?;
    let report: Value = lab.pinwarden_json("report")?;
    let unknown = report["promises"][0]["seconds"]["unknown"].as_f64();
    ensure!(unknown >= Some(3.0), "the time before the agent started is left out: {report}");

    let staged = poller.stage(Fault::SecondThread, 2)?;
    ensure!(poller.explain(&staged)?.account.waited > Duration::from_secs(1), "the wait is missing");
    let answer = || {
        Ok::<_, anyhow::Error>(
            lab.pinwarden_json::<Value>(&format!("explain default/owner {}", staged.flags()))?["stalls"].take(),
        )
    };
    let first = answer()?;
    // Long enough for the open record to be saved.
    poller.stage(Fault::SecondThread, 8)?;
    lab.kill_agent()?;
    ensure!(answer()? == first, "with no agent, {first} became {}", answer()?);
    lab.start_agent(AGENT_FLAGS)?;
    lab.delete("owner")?;
    lab.stop_agent()?;
    ensure!(answer()? == first, "with no pod, {first} became {}", answer()?);
    Ok(())
}
