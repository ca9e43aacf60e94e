//! Stages faults on a pinned poller, and reads both the kernel's count and the agent's answer.

use std::time::Duration;

use agent_engine::account::{Account, Mechanism};
use agent_engine::cpuset::Cpu;
use agent_engine::stalls::{Culprit, CulpritClass};
use agent_engine::status::Verdict;
use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use crate::lab::{Guest, Lab, Pod, Running, wait_for, wait_until};

/// Above the emulator's noise: a virtual CPU can go without a turn for tens of milliseconds.
pub(super) const AGENT_FLAGS: &str = "--stall-threshold 100ms";
/// Figures are of their period to within this, so a period has this much quiet time at each end.
const EDGE: Duration = Duration::from_millis(2100);
const RT_RUNTIME: &str = "/proc/sys/kernel/sched_rt_runtime_us";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    HostProcess,
    Exec,
    SecondThread,
    CfsQuota,
    /// Real-time throttling on Linux 6.1, and the fair server on 6.12.
    RealTime,
    Deadline,
    Freeze,
    Stop,
}

/// A pod with two CPUs, and one busy thread that is pinned to the first.
pub(super) struct Poller<'a> {
    pub lab: &'a Lab,
    pub pod: Running,
    pub cpu: Cpu,
    pub pid: String,
    pub tid: String,
}

/// A period in which something was staged.
pub(super) struct Staged {
    pub from: Timestamp,
    pub to: Timestamp,
    /// The growth of the threads' `schedstat`.
    pub waited: Duration,
}

/// The part of `explain`'s JSON that these scenarios check.
#[derive(Debug, Deserialize)]
pub(super) struct Answer {
    pub account: Account,
    pub stalls: Report,
    pub acquittal: Option<Value>,
}

#[derive(Debug, Deserialize)]
pub(super) struct Report {
    pub waits: Vec<Total>,
    pub causes: Vec<Total>,
    pub also_seen: Vec<Total>,
}

#[derive(Debug, Deserialize)]
pub(super) struct Total {
    pub culprit: Culprit,
    pub seconds: f64,
    pub next_step: Option<String>,
}

impl Fault {
    pub(super) const ALL: [Self; 8] = [
        Self::HostProcess,
        Self::Exec,
        Self::SecondThread,
        Self::CfsQuota,
        Self::RealTime,
        Self::Deadline,
        Self::Freeze,
        Self::Stop,
    ];

    /// Whether `culprit` is the right one to blame for this injected fault.
    pub(super) fn is_blamed_by(self, culprit: &Culprit, guest: Guest) -> bool {
        let is = |comm: &str| culprit.task.comm == Some(comm.into());
        let by_shell = culprit.sender.as_ref().is_some_and(|sender| sender.comm == Some("sh".into()));
        match self {
            Self::HostProcess => culprit.class == CulpritClass::Host && is("intruder"),
            Self::Exec => culprit.mechanism == Some(Mechanism::Exec) && is("visitor"),
            Self::SecondThread => culprit.mechanism == Some(Mechanism::Stacked) && (is("poller") || is("helper")),
            Self::CfsQuota => culprit.mechanism == Some(Mechanism::CfsQuota),
            Self::RealTime if guest == Guest::Realtime => culprit.mechanism == Some(Mechanism::FairServer),
            Self::RealTime => culprit.mechanism == Some(Mechanism::RealTime),
            Self::Deadline => culprit.mechanism == Some(Mechanism::Deadline),
            Self::Freeze => culprit.class == CulpritClass::Frozen && by_shell,
            Self::Stop => culprit.class == CulpritClass::Stopped && by_shell,
        }
    }
}

impl<'a> Poller<'a> {
    /// Starts a pod with a polling thread. `helper_seconds` is how long its second thread is busy for
    /// [`Fault::SecondThread`].
    pub(super) fn run(lab: &'a Lab, name: &str, helper_seconds: u32) -> Result<Self> {
        let pod = lab.run(&Pod::exclusive(
            name,
            2,
            &format!("--threads 1 --spread --name poller --helper {helper_seconds}"),
        ))?;
        let cpu = pod.cpu()?;
        let pid = lab.read(&pod.file("cgroup.procs"))?;
        let busy = format!(
            "cd /proc/{pid}/task; for t in *; do [ $t != {pid} ] && grep -q poller $t/comm && echo $t; done; true"
        );
        let tid = wait_for("it polls", || Ok(Some(lab.sh(&busy)?).filter(|tid| tid.parse::<u32>().is_ok())))?;
        Ok(Self { lab, pod, cpu, pid, tid })
    }

    /// Injects `fault` into the poller for `seconds`, and returns the period and the wait that `schedstat` counted.
    pub(super) fn stage(&self, fault: Fault, seconds: u32) -> Result<Staged> {
        let Self { pod, cpu, pid, tid, .. } = self;
        let busy = |name| format!("lab-guest work --threads 1 --pin {cpu} --seconds {seconds} --name {name}");
        let during = |on: String, off: String| format!("{on}; sleep {seconds}; {off}");
        let write = |file: &str, on, off| during(format!("echo {on} > {file}"), format!("echo {off} > {file}"));
        let (fifo, normal) = (format!("chrt -f -p 1 {tid}"), format!("chrt -o -p 0 {tid}"));
        let server = format!("/sys/kernel/debug/sched/fair_server/cpu{cpu}/runtime");
        self.stage_script(&match fault {
            Fault::HostProcess => busy("intruder"),
            Fault::Exec => format!("{} --cgroup {} --print-wait", busy("visitor"), pod.cgroup),
            Fault::SecondThread => format!("kill -USR1 {pid}; sleep {seconds}.1"),
            Fault::CfsQuota => write(&pod.file("cpu.max"), "30000 100000", "max"),
            Fault::RealTime if self.lab.guest() == Guest::Realtime => format!(
                "echo 300000000 > {server}; {} & sleep 0.3; {fifo}; sleep {seconds}; {normal}; wait; echo 0 > {server}",
                busy("intruder")
            ),
            // A nohz_full CPU charges real-time runtime only at its remote tick, once a second. A runtime of half the
            // period can then be replenished at once, and throttle for less than the threshold. This one takes periods.
            Fault::RealTime => {
                during(format!("echo 200000 > {RT_RUNTIME}; {fifo}"), format!("{normal}; echo -1 > {RT_RUNTIME}"))
            }
            Fault::Deadline => during(format!("chrt -d -T 200000000 -P 500000000 -p 0 {tid}"), normal),
            Fault::Freeze => write(&pod.file("cgroup.freeze"), "1", "0"),
            Fault::Stop => during(format!("kill -STOP {pid}"), format!("kill -CONT {pid}")),
        })
    }

    /// Runs `script` as a fault on the poller, and returns the period and the wait that `schedstat` counted. If the
    /// script runs a short-lived task in the pod, it must print that task's wait in nanoseconds.
    pub(super) fn stage_script(&self, script: &str) -> Result<Staged> {
        stage(self.lab, &self.pid, script)
    }

    /// Runs `explain` for the poller's pod over the period of an injected fault.
    pub(super) fn explain(&self, staged: &Staged) -> Result<Answer> {
        staged.explain(self.lab, &self.pod.pod)
    }
}

/// Runs `script`, and returns its period, widened by `EDGE` at each end, and how long the threads of process `pid`
/// waited by `schedstat`. Any number that the script prints is added to the wait, as nanoseconds.
pub(super) fn stage(lab: &Lab, pid: &str, script: &str) -> Result<Staged> {
    let read = format!("date -u +%FT%T.%NZ; cut -d' ' -f2 /proc/{pid}/task/*/schedstat");
    let printed = lab.sh(&format!("{read}; echo -; {script}; echo -; {read}"))?;
    let [before, during, after] = printed.split("\n-").collect::<Vec<_>>()[..] else {
        anyhow::bail!("it printed {printed}")
    };
    let nanos = |part: &str| part.lines().filter_map(|line| line.parse::<u64>().ok()).sum::<u64>();
    let time = |part: &str| part.lines().find_map(|line| line.parse::<Timestamp>().ok()).context("it printed no time");
    let waited = Duration::from_nanos(nanos(after) + nanos(during) - nanos(before));
    Ok(Staged { from: time(before)? - EDGE, to: time(after)? + EDGE, waited })
}

impl Staged {
    /// The `--since` and `--until` flags for the period of the injected fault.
    pub(super) fn flags(&self) -> String {
        format!("--since {} --until {}", self.from, self.to)
    }

    /// Runs `explain` over the period of the injected fault, once the agent has sampled past its end.
    pub(super) fn explain(&self, lab: &Lab, pod: &str) -> Result<Answer> {
        wait_until("the period is over", || Ok(lab.status()?.at > self.to + EDGE))?;
        let answer: Answer = lab.pinwarden_json(&format!("explain default/{pod} {}", self.flags()))?;
        let Account { promised, used, idle, taken, .. } = answer.account;
        ensure!(
            promised.abs_diff(used + idle + taken) < Duration::from_micros(1),
            "the account does not add up: {answer:?}"
        );
        Ok(answer)
    }
}

/// Starts the agent, and returns once it has an account for each of these pods.
pub(super) fn start_agent(lab: &Lab, flags: &str, pods: &[&str]) -> Result<()> {
    lab.start_agent(&format!("{AGENT_FLAGS} {flags}"))?;
    pods.iter().try_for_each(|pod| wait_for_account(lab, pod))
}

/// Waits until the agent has accounted for the pod's CPU time long enough that a measured period can begin.
pub(super) fn wait_for_account(lab: &Lab, pod: &str) -> Result<()> {
    lab.wait_for_verdict(pod, Verdict::Held)?;
    lab.wait_for_status("it has an account", |status| {
        let owner = status.containers.into_iter().find(|one| one.subject.pod.raw() == pod)?;
        (owner.stalls?.account.promised > EDGE * u32::try_from(owner.promise.len()).ok()?).then_some(())
    })
}

/// Checks that the next few seconds, which have no fault, are acquitted. The emulator can disturb one try.
pub(super) fn ensure_acquitted(lab: &Lab, pod: &str) -> Result<()> {
    let mut answers = Vec::new();
    for _ in 0..3 {
        let from = lab.status()?.at;
        let answer = Staged { from, to: from + Duration::from_secs(3), waited: Duration::ZERO }.explain(lab, pod)?;
        if answer.acquittal.is_some() {
            return Ok(());
        }
        answers.push(answer);
    }
    anyhow::bail!("no quiet period is acquitted: {answers:#?}")
}

/// Keeps a measured figure with the scenario's logs.
pub(super) fn note(lab: &Lab, line: &str) -> Result<()> {
    let path = lab.logs().join("figures.txt");
    Ok(std::fs::write(&path, format!("{}{line}\n", std::fs::read_to_string(&path).unwrap_or_default()))?)
}
