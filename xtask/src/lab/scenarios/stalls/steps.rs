//! The steps that these scenarios share.

use agent_engine::cpuset::Cpu;
use agent_engine::stalls::Stall;
use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::lab::{Lab, wait_for};

pub(super) const JOB: &str = "/system.slice/lab-job.service";

/// When a stall was caused, in seconds of the guest's wall clock.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Injection {
    pub from: f64,
    pub to: f64,
    /// When its monotonic clock read zero.
    pub booted: f64,
}

impl Injection {
    /// Whether the stall overlaps this injection in time.
    pub fn covers(&self, stall: &Stall) -> bool {
        seconds(stall.end()) >= self.from && seconds(stall.at) <= self.to
    }
}

/// A timestamp in Unix seconds.
pub(super) fn seconds(time: Timestamp) -> f64 {
    time.as_duration().as_secs_f64()
}

/// Injects `times` stalls of the kind `by` on `cpu`, with `lab-guest disturb` in the cgroup [`JOB`], and returns when
/// each was.
pub(super) fn disturb(lab: &Lab, by: &str, cpu: Cpu, millis: u32, times: u32) -> Result<Vec<Injection>> {
    let job = format!("lab-guest disturb {by} --cpu {cpu} --millis {millis} --times {times}");
    let printed = lab.sh(&format!("systemd-run --quiet --pipe --wait --collect --unit=lab-job {job}"))?;
    printed.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
}

/// The stalls that `pinwarden stalls` lists for the pod `owner`.
pub fn stalls(lab: &Lab, flags: &str) -> Result<Vec<Stall>> {
    Ok(serde_json::from_value(lab.pinwarden_json::<Value>(&format!("stalls default/owner {flags}"))?["stalls"].take())?)
}

/// Whether the stall has ended and its culprit is in [`JOB`].
pub(super) fn is_the_job(stall: &Stall) -> bool {
    stall.culprit.task.cgroup.as_ref().is_some_and(|cgroup| cgroup.raw() == JOB) && !stall.ongoing
}

/// Runs a `pinwarden` command, checks that it prints all of `words`, and logs and returns its output.
pub fn ensure_prints(lab: &Lab, command: &str, words: &[&str]) -> Result<String> {
    let text = lab.pinwarden(command).map(|output| output.stdout + &output.stderr)?;
    let transcript = lab.logs().join("transcript.txt");
    std::fs::write(
        &transcript,
        format!("{}$ pinwarden {command}\n{text}\n", std::fs::read_to_string(&transcript).unwrap_or_default()),
    )?;
    ensure!(words.iter().all(|word| text.contains(word)), "`{command}` leaves out one of {words:?}:\n{text}");
    Ok(text)
}

/// Checks that `explain` for the pod `owner` gives a cause and a next step on one 80 by 24 screen, and that with
/// `--verbose` it prints `words` and does not acquit the CPUs.
pub fn ensure_not_cleared(lab: &Lab, flags: &str, words: &[&str]) -> Result<()> {
    let screen = ensure_prints(lab, &format!("explain default/owner {flags}"), &["\nCause: ", "\nNext: "])?;
    ensure!(screen.lines().count() <= 24 && screen.lines().all(|line| line.chars().count() <= 80), "{screen}");
    let text = ensure_prints(lab, &format!("explain default/owner --verbose {flags}"), words)?;
    ensure!(!text.contains("not the CPUs"), "{text}");
    Ok(())
}

/// Waits until three seconds with no fault are acquitted, and checks that `explain` prints `words` for them. It can
/// take several tries, since under emulation even the kernel's routine work takes over a millisecond at times.
pub(super) fn wait_for_acquittal(lab: &Lab, words: &[&str]) -> Result<()> {
    let period = wait_for("some quiet time is cleared", || {
        let answer: Value = lab.pinwarden_json("stalls default/owner --since 6s --until 3s")?;
        let time = |end: &str| answer[end].as_str().unwrap_or_default().to_owned();
        let period = format!("--since {} --until {}", time("from"), time("to"));
        Ok((answer["acquittal"]["watched"] == json!([{"from": time("from"), "to": time("to")}])).then_some(period))
    })?;
    ensure_prints(lab, &format!("explain default/owner {period}"), &["no, it was not the CPUs"])?;
    ensure_prints(lab, &format!("explain default/owner --verbose {period}"), words).map(drop)
}
