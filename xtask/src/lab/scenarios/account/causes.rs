//! Each cause, alone and in a random mix.

use agent_engine::account::Mechanism;
use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::faults::{Answer, Fault, Poller, Staged, ensure_acquitted, note, stage, start_agent, wait_for_account};
use crate::lab::scenarios::stalls::steps::{ensure_not_cleared, ensure_prints};
use crate::lab::{APP, Container, Lab, Pod, wait_for};

/// How far the agent's time waited may be from `schedstat`'s.
const AGREEMENT: f64 = 0.1;

/// Checks that the wait in the agent's account agrees with the kernel's `schedstat`.
fn ensure_agrees(lab: &Lab, what: &str, staged: &Staged, answer: &Answer) -> Result<()> {
    let (ours, kernels) = (answer.account.waited.as_secs_f64(), staged.waited.as_secs_f64());
    note(
        lab,
        &format!(
            "{what}: waited {ours:.3} s, schedstat {kernels:.3} s, unexplained {:.3} s",
            answer.account.unexplained.as_secs_f64()
        ),
    )?;
    ensure!((ours - kernels).abs() <= AGREEMENT * kernels, "{what}: schedstat has {kernels} s: {answer:#?}");
    Ok(())
}

/// Proves that each kind of fault is blamed on the right culprit, and that the quiet time before it is acquitted.
pub(super) fn each_with_its_twin(lab: &Lab) -> Result<()> {
    const SECONDS: u32 = 4;
    let poller = Poller::run(lab, "owner", SECONDS)?;
    start_agent(lab, "", &["owner"])?;
    for fault in Fault::ALL {
        ensure_acquitted(lab, "owner")?;
        let staged = poller.stage(fault, SECONDS)?;
        let answer = poller.explain(&staged)?;
        ensure_not_cleared(lab, &staged.flags(), if fault == Fault::Freeze { &["frozen"] } else { &["next step"] })?;
        let worst = answer.stalls.causes.first().filter(|cause| fault.is_blamed_by(&cause.culprit, lab.guest()));
        let worst =
            worst.filter(|cause| cause.next_step.is_some()).with_context(|| format!("{fault:?}: {answer:#?}"))?;
        match fault {
            Fault::Freeze | Fault::Stop => {
                ensure!((worst.seconds / f64::from(SECONDS) - 1.0).abs() < AGREEMENT, "{worst:?}");
            }

            _ => ensure_agrees(lab, &format!("{fault:?}"), &staged, &answer)?,
        }
    }
    lab.delete("owner")?;

    let crowded = lab.run(&Pod::exclusive("owner", 2, "--threads 4 --spread"))?;
    wait_for_account(lab, "owner")?;
    let staged = stage(lab, &lab.read(&crowded.file("cgroup.procs"))?, "sleep 8")?;
    // The wait never stops, so the period has no quiet ends.
    let edge = std::time::Duration::from_millis(2100);
    let staged = Staged { from: staged.from + edge, to: staged.to - edge, ..staged };
    ensure_agrees(lab, "more threads than CPUs", &staged, &staged.explain(lab, "owner")?)?;
    ensure_not_cleared(lab, &staged.flags(), &["more busy threads than CPUs"])?;
    lab.ensure_no_violation()
}

/// Proves that the causes which show only in counters, such as the tick, NMIs and reclaim, are named.
pub(super) fn counted(lab: &Lab) -> Result<()> {
    let poller = Poller::run(lab, "owner", 3)?;
    start_agent(lab, "", &["owner"])?;
    let Poller { pod, pid, .. } = &poller;
    ensure_seen_only_with(&poller, Mechanism::Tick, &format!("kill -USR1 {pid}; sleep 3"))?;
    ensure_seen_only_with(&poller, Mechanism::Nmi, "echo l > /proc/sysrq-trigger")?;
    let (high, spare) = (pod.file("memory.high"), pod.cpus.iter().last().context("no CPU")?);
    let hog = format!("timeout -s KILL 3 taskset -c {spare} lab-guest work --cgroup {} --memory 40", pod.cgroup);
    let staged = ensure_seen_only_with(
        &poller,
        Mechanism::Reclaim,
        &format!("echo 8M > {high}; {hog} || true; echo max > {high}"),
    )?;
    ensure_not_cleared(lab, &staged.flags(), &["memory reclaim", "memory.high"])?;
    ensure_acquitted(lab, "owner")?;
    ensure_prints(lab, "doctor", &["fair_server", "no queue steers packets to them", "nmi_watchdog", "steal", "psi"])
        .map(drop)
}

/// Proves that packets which RPS steers to a promised CPU are named. The kernel refuses to steer to an isolated CPU, so
/// this needs an ordinary node.
pub(super) fn steered_packets(lab: &Lab) -> Result<()> {
    const RPS: &str = "/sys/class/net/lo/queues/rx-0/rps_cpus";
    let poller = Poller::run(lab, "owner", 1)?;
    start_agent(lab, "", &["owner"])?;
    lab.undo_later(&format!("echo 0 > {RPS}"));
    let steer =
        format!("printf %x {} > {RPS}; taskset -c 0 lab-guest work --flood --seconds 3", 1_u32 << poller.cpu.number());
    ensure_seen_only_with(&poller, Mechanism::Rps, &steer)?;
    ensure_prints(lab, "doctor", &["these steer packets to them: lo rx-0"]).map(drop)
}

/// Checks that `explain` names `mechanism` for the period in which `script` runs, which it returns, and not for a quiet
/// one.
fn ensure_seen_only_with(poller: &Poller, mechanism: Mechanism, script: &str) -> Result<Staged> {
    let has_it = |answer: &Answer| {
        answer.stalls.causes.iter().chain(&answer.stalls.also_seen).any(|one| one.culprit.mechanism == Some(mechanism))
    };
    let quiet = poller.explain(&poller.stage_script("true")?)?;
    ensure!(!has_it(&quiet), "{mechanism} with no fault: {quiet:#?}");
    let staged = poller.stage_script(script)?;
    let answer = poller.explain(&staged)?;
    ensure_prints(poller.lab, &format!("stalls default/owner {}", staged.flags()), &[&mechanism.to_string()])?;
    ensure!(has_it(&answer), "no {mechanism}: {answer:#?}");
    Ok(staged)
}

/// Proves that the waits from 100 random faults go to the right culprits. Each goes to the next of three pods, so each
/// has quiet time on both sides.
pub(super) fn random_mix(lab: &Lab) -> Result<()> {
    const SECONDS: u32 = 2;
    let names = ["first", "second", "third"];
    let pollers = names.iter().map(|name| Poller::run(lab, name, SECONDS)).collect::<Result<Vec<_>>>()?;
    start_agent(lab, "", &names)?;
    let mut random = fastrand::Rng::with_seed(24);
    let mut faults = Vec::new();
    for poller in pollers.iter().cycle().take(100) {
        let fault = Fault::ALL[random.usize(..Fault::ALL.len())];
        faults.push((poller, fault, poller.stage(fault, SECONDS)?));
    }
    let (mut waited, mut right, mut kernels) = (0.0, 0.0, 0.0);
    for (poller, fault, staged) in faults {
        let answer = poller.explain(&staged)?;
        let is_right = |total: &&super::faults::Total| fault.is_blamed_by(&total.culprit, lab.guest());
        ensure!(
            answer.acquittal.is_none() && answer.stalls.causes.iter().any(|cause| is_right(&cause)),
            "{fault:?}: {answer:#?}"
        );
        waited += answer.account.waited.as_secs_f64();
        kernels += staged.waited.as_secs_f64();
        right += answer.stalls.waits.iter().filter(is_right).map(|wait| wait.seconds).sum::<f64>();
    }
    let figures =
        format!("waited {waited:.1} s, schedstat {kernels:.1} s, to the right culprit {:.1}%", 100.0 * right / waited);
    note(lab, &figures)?;
    ensure!(right >= 0.95 * waited && (waited - kernels).abs() <= AGREEMENT * kernels, "{figures}");
    Ok(())
}

/// Proves that a real exec probe is blamed for a wait, though it lives for 200 ms and is gone before any sample.
pub(super) fn health_check(lab: &Lab) -> Result<()> {
    let command: Vec<_> = "lab-guest work --threads 1 --spread --seconds 0.2 --name healthcheck".split(' ').collect();
    let probe = json!({"exec": {"command": command}, "periodSeconds": 4, "timeoutSeconds": 20});
    lab.run(&Pod::new("owner", [Container::new(APP, 2).work("--threads 2 --spread").set("livenessProbe", probe)]))?;
    lab.start_agent("")?;
    wait_for_account(lab, "owner")?;
    wait_for("the probe is blamed", || {
        let answer: Answer = lab.pinwarden_json("explain default/owner")?;
        let mut causes = answer.stalls.causes.into_iter().map(|cause| cause.culprit);
        Ok(causes.find(|culprit| {
            culprit.mechanism == Some(Mechanism::Exec) && culprit.task.comm == Some("healthcheck".into())
        }))
    })?;
    ensure_not_cleared(lab, "", &["by the kernel's count"])?;
    let metrics = lab.metrics()?;
    ensure!(metrics.sum("pinwarden_waited_seconds_total", &[("class", "own")])? > 0.0, "no wait is exported");
    ensure!(metrics.sum("pinwarden_promised_cpu_seconds_total", &[("state", "used")])? > 0.0, "no use is exported");
    lab.ensure_no_violation()
}
