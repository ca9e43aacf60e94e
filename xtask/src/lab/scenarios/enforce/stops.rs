//! Kills the agent at each write of a resize in turn.
//!
//! strace sends the SIGKILL as the agent's writing thread enters its Nth system call of one kind, so the binary that is
//! tested is the one that ships.

use agent_engine::cpuset::CpuSet;
use agent_engine::status::Verdict;
use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::manage::{MANAGE, STORE, start};
use super::steps::{allowed_cpus, wait_for_split};
use crate::lab::{Lab, Running, wait_for, wait_until};

const SLICE_CPUSET: &str = "/sys/fs/cgroup/kubepods.slice/kubepods-burstable.slice/cpuset.cpus";
/// The system calls of a resize: `write` for the temporary store and cgroups, its `rename`, and `sendto` for systemd.
const CALLS: [&str; 3] = ["rename", "write", "sendto"];

/// Proves that killing the agent at any write of a resize leaves no overlap, and that a restart completes the resize.
pub fn at_each_write(lab: &Lab) -> Result<()> {
    let (owner, web) = start(lab, "")?;
    for call in CALLS {
        let mut stops = 0;
        for nth in 1.. {
            let stopped = [resize(lab, &owner, &web, 4, call, nth)?, resize(lab, &owner, &web, 2, call, nth)?];
            if stopped == [false; 2] {
                break;
            }
            stops += stopped.iter().filter(|&&stopped| stopped).count();
        }
        ensure!(stops > 0, "no resize made the call {call}");
        println!("stopped at {call} {stops} times");
    }
    lab.wait_for_verdict("du", Verdict::Held).map(drop)
}

/// Resizes to `count` CPUs, killing the agent at its `nth` `call`. Returns whether it died before the resize ended.
fn resize(lab: &Lab, owner: &Running, web: &Running, count: u32, call: &str, nth: usize) -> Result<bool> {
    let agent = format!("/proc/{}", lab.agent_pid()?);
    let thread = lab.sh(&format!("grep -lx enforce {agent}/task/*/comm"))?;
    let thread = thread.split('/').nth(4).context("the agent has no writing thread")?;
    // Trace only these files: the thread's other writes only wake the agent's main thread.
    let files = format!("-P {STORE}.new -P {} -P {}", owner.file("cpuset.cpus"), SLICE_CPUSET);
    let files = if call == "write" { &files } else { "" };
    let trace = format!("strace -p {thread} {files} -e trace={call} -e inject={call}:signal=KILL:when={nth}");
    let tracer = lab.sh(&format!("{trace} > /dev/null 2> /tmp/strace.log & echo $!"))?;
    let is_traced = || {
        lab.read(&format!("{agent}/task/{thread}/status"))
            .is_ok_and(|status| status.contains(&format!("TracerPid:\t{tracer}\n")))
    };
    let is_dead = || lab.read(&format!("{agent}/comm")).is_err();
    // A late call of the last resize can kill the agent as soon as strace attaches, between two polls.
    wait_until("strace has attached", || Ok(is_traced() || is_dead()))?;

    lab.resize("du", count)?;
    // The annotation follows the last write.
    let is_published = || {
        let pod = lab.pod("du")?;
        let lists: Value =
            serde_json::from_str(pod["metadata"]["annotations"]["pinwarden.io/cpus"].as_str().unwrap_or_default())?;
        anyhow::Ok(lists["app"].as_str().unwrap_or_default().parse::<CpuSet>()?.len() == count as usize)
    };
    let stopped = wait_for("the agent has died or finished", || {
        Ok(if is_dead() { Some(true) } else { is_published()?.then_some(false) })
    })?;
    let (theirs, ours) = (lab.effective(&web.cgroup)?, lab.effective(&owner.cgroup)?);
    ensure!(!theirs.intersects(&ours), "stopped at {call} {nth}, du has {ours} and web has {theirs}");
    // Until strace has detached, it can still kill the agent at a write that corrects a late update from the runtime.
    lab.try_sh(&format!("kill {tracer}"))?;
    wait_until("strace has let go", || Ok(!is_traced()))?;
    if stopped || lab.status().is_err() {
        wait_until("the agent has gone", || Ok(is_dead()))?;
        lab.start_agent(MANAGE)?;
    }
    let cpus = wait_for_split(lab, owner, count as usize, web)?;
    ensure!(owner.cpus.is_subset(&cpus), "stopped at {call} {nth}, du has {cpus}, without its baseline");
    wait_until("the resize is published", is_published)?;
    // Kubelet's update can still be in flight with the old cpuset. The agent then writes again.
    wait_until(&format!("systemd has {cpus}, after a stop at {call} {nth}"), || Ok(allowed_cpus(lab, owner)? == cpus))?;
    Ok(stopped)
}
