//! Kills the agent at each step of a container's creation, with strace, and restarts the runtime and kubelet.

use anyhow::{Context, Result, ensure};

use super::steps::{ensure_promises_are_apart, first_cpus, start_plugin, telling, wait_for_nri, wait_for_promise};
use crate::lab::scenarios::enforce::manage::STORE;
use crate::lab::{APP, Container, Lab, Pod, wait_until};

/// Where to kill the agent: a thread's name, a system call, and which occurrence of that call.
const STEPS: [(&str, &str, u32); 8] = [
    // Syncing the store's temporary file, renaming it, and syncing its directory.
    ("enforce", "fsync", 1),
    ("enforce", "rename", 1),
    ("enforce", "fsync", 2),
    // Moving the first neighbour.
    ("enforce", "sendto", 1),
    ("cpu-files", "rename", 1),
    // Reading the relay's report, and briefing it.
    ("nri", "recvfrom", 1),
    ("nri", "writev", 1),
    ("nri", "writev", 2),
];

/// Proves that promises stay disjoint and stable when the agent is killed at each step of a container's creation.
pub(super) fn in_a_creation(lab: &Lab) -> Result<()> {
    let owner = |name: &str| Pod::new(name, [telling(Container::new(APP, 1))]);
    start_plugin(lab, "")?;
    let [keeper, web] = lab.run_all([owner("keeper"), Pod::shared("web", "")])?;
    let kept = wait_for_promise(lab, "keeper", APP, 1)?;
    let is_sound = |pod: &str| {
        // A container that started while the agent was dead has its CPU now, but stays `started_unplaced`.
        let promise = lab.wait_for_status(&format!("{pod} is on a CPU of its own"), |status| {
            let found = status.containers.iter().find(|one| one.subject.pod.raw() == pod)?;
            (found.promise.len() == 1 && found.effective == found.promise).then(|| found.promise.clone())
        })?;
        ensure!(wait_for_promise(lab, "keeper", APP, 1)? == kept && lab.effective(&keeper.cgroup)? == kept);
        // An unplaced owner is narrowed to its CPU first, and its neighbours leave later in that batch of writes.
        wait_until(&format!("web has left {promise}"), || Ok(!lab.effective(&web.cgroup)?.intersects(&promise)))?;
        ensure_promises_are_apart(lab).map(|()| promise)
    };
    for (index, (thread, call, nth)) in STEPS.into_iter().enumerate() {
        let (pod, agent) = (format!("owner-{index}"), kill_at(lab, thread, call, nth)?);
        lab.run(&owner(&pod))?;
        wait_until(&format!("{thread} has made {call} {nth}"), || Ok(lab.read(&format!("{agent}/comm")).is_err()))?;
        // If the agent replied to the runtime before it died, the container's promise must have survived.
        let (first, stored) = (first_cpus(lab, &pod, APP)?.1, lab.read(STORE)?);
        start_plugin(lab, "")?;
        let promise = is_sound(&pod).with_context(|| format!("stopped at {thread} {call} {nth} with {stored}"))?;
        ensure!(
            first == promise || (first.len() > 1 && !first.intersects(&kept)),
            "{pod} started on {first}, and now has {promise}"
        );
    }

    lab.sh("systemctl restart containerd")?;
    wait_until("the agent has connected again", || {
        Ok(lab.agent_log()?.rsplit("serves http").next().is_some_and(|run| run.matches("through NRI").count() == 2))
    })?;
    wait_for_nri(lab)?;
    lab.restart_kubelet()?;
    lab.run(&owner("last"))?;
    ensure!(first_cpus(lab, "last", APP)?.1 == is_sound("last")?, "it was not placed before it started");
    lab.ensure_no_violation_but(&[agent_engine::status::FindingKind::StartedUnplaced])
}

/// Attaches strace to kill the agent at the `nth` `call` of `thread`. Returns the agent's directory in `/proc`.
fn kill_at(lab: &Lab, thread: &str, call: &str, nth: u32) -> Result<String> {
    let agent = format!("/proc/{}", lab.agent_pid()?);
    let id = lab.sh(&format!("grep -lx {thread} {agent}/task/*/comm"))?;
    let id = id.split('/').nth(4).with_context(|| format!("the agent has no thread {thread}"))?;
    let tracer = lab.sh(&format!(
        "strace -p {id} -e trace={call} -e inject={call}:signal=KILL:when={nth} > /dev/null 2>&1 & echo $!"
    ))?;
    wait_until("strace has attached", || {
        Ok(lab.read(&format!("{agent}/task/{id}/status"))?.contains(&format!("TracerPid:\t{tracer}\n")))
    })?;
    Ok(agent)
}
