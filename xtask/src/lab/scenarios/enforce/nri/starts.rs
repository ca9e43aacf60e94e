//! Which CPUs containers have at their first instruction.

use agent_engine::cpuset::CpuSet;
use agent_engine::status::{FindingKind, Verdict};
use agent_engine::view::{Source, SourceState};
use anyhow::{Result, ensure};
use fastrand::Rng;
use serde_json::json;

use super::steps::{first_cpus, restart_cpus, start_plugin, telling, wait_for_condition, wait_for_promise};
use crate::host::pollers::{POLLERS_IMAGE, TESTPMD_ARGUMENTS, pollers_image};
use crate::lab::scenarios::enforce::steps::wait_for_event;
use crate::lab::{APP, Container, Lab, Pod, wait_until};

/// Each wave starts five containers together, while those of the previous wave still run.
const WAVES: usize = 10;

/// Proves that an owner starts on exactly its promise, and that a shared container never starts on a promised CPU.
pub(super) fn first_instruction(lab: &Lab) -> Result<()> {
    start_plugin(lab, "")?;
    let (mut rng, mut earlier) = (Rng::with_seed(13), Vec::new());
    for wave in 0..WAVES {
        let [mixed, solo, web] = ["mixed", "solo", "web"].map(|name| format!("{name}-{wave}"));
        let sizes = [rng.usize(1..=2), rng.usize(1..=2)];
        let mut together = [telling(Container::new(APP, sizes[0])), telling(Container::new("side", "100m"))];
        rng.shuffle(&mut together);
        let mut pods = [
            Pod::new(&mixed, together),
            Pod::new(&solo, [telling(Container::new(APP, sizes[1]))]),
            Pod::new(&web, [APP, "side"].map(|name| telling(Container::unlimited(name)))),
        ];
        rng.shuffle(&mut pods);
        lab.run_all(pods)?;

        let mut owners = Vec::new();
        for (pod, size) in [(&mixed, sizes[0]), (&solo, sizes[1])] {
            let ((at, first), promise) = (first_cpus(lab, pod, APP)?, wait_for_promise(lab, pod, APP, size)?);
            ensure!(first == promise, "{pod} started on {first}, and its promise is {promise}");
            owners.push((at, promise));
        }
        for (pod, container) in [(&mixed, "side"), (&web, APP), (&web, "side")] {
            let (at, first) = first_cpus(lab, pod, container)?;
            let promised: CpuSet =
                owners.iter().chain(&earlier).filter(|(since, _)| *since <= at).map(|(_, cpus)| cpus).collect();
            ensure!(!first.intersects(&promised), "{pod}/{container} started on {first}, with {promised} promised");
        }
        if let Some(last) = wave.checked_sub(1) {
            lab.kubectl(&["delete", "pod", &format!("mixed-{last}"), &format!("solo-{last}"), &format!("web-{last}")])?;
        }
        earlier = owners;
    }
    lab.ensure_no_violation()
}

/// Proves that testpmd starts on its promise. With no core list, DPDK takes every CPU in its initial affinity mask.
pub(super) fn testpmd(lab: &Lab) -> Result<()> {
    lab.import_image(&pollers_image()?)?;
    start_plugin(lab, "")?;
    let amounts = json!({"cpu": "2", "memory": "256Mi"});
    let container = Container::unlimited(APP)
        .set("command", ["dpdk-testpmd"].into_iter().chain(TESTPMD_ARGUMENTS.split_whitespace()).collect())
        .set("image", POLLERS_IMAGE.into())
        .set("resources", json!({"requests": amounts, "limits": amounts}));
    let du = lab.run(&Pod::new("du", [container]))?;
    let promise = wait_for_promise(lab, "du", APP, 2)?;
    let forwarded = "grep -qE 'RX-packets: [1-9]' /var/log/containers/du_*";
    wait_until("testpmd has forwarded packets", || Ok(lab.try_sh(forwarded)?.code == 0))?;
    let process = lab.read(&du.file("cgroup.procs"))?;
    let workers = lab.sh(&format!("grep -h worker /proc/{process}/task/*/comm"))?;
    ensure!(
        promise.iter().last().is_some_and(|cpu| workers.ends_with(&format!("-{cpu}"))) && workers.lines().count() == 1,
        "{workers}"
    );
    ensure!(lab.wait_for_verdict("du", Verdict::Held)?.effect.escaped.time.is_zero());
    lab.ensure_no_violation()
}

/// Proves that with no free CPUs a new pod waits for some. A static pod starts unpinned instead, as does any pod with
/// `--on-no-room unpinned`.
pub(super) fn no_room(lab: &Lab) -> Result<()> {
    const TWO_FREE: &str = "--reserved-cpus 0-9";
    let owner = |name| Pod::new(name, [telling(Container::new(APP, 2))]);
    start_plugin(lab, &format!("{TWO_FREE} --on-no-room unpinned"))?;
    lab.run(&owner("first"))?;
    let promise = wait_for_promise(lab, "first", APP, 2)?;
    let second = lab.run(&owner("second"))?;
    ensure!(!first_cpus(lab, "second", APP)?.1.intersects(&promise), "it started on another's promise");
    lab.wait_for_finding("second", FindingKind::Unpinned)?;
    wait_for_event(lab, &second, "CPUPromiseBroken", "not_enough_cpus")?;
    wait_for_condition(lab, "second", "NoRoom")?;
    lab.kubectl(&["delete", "pod", "second"])?;
    lab.stop_agent()?;

    start_plugin(lab, TWO_FREE)?;
    lab.create(&owner("second"))?;
    wait_until("its creation has failed with the reason", || {
        Ok(lab.pod("second")?["status"]["containerStatuses"][0]["state"]["waiting"]
            .to_string()
            .contains("not_enough_cpus"))
    })?;
    lab.wait_for_finding("second", FindingKind::NoRoom)?;
    let story = lab.pinwarden("explain second")?.stdout;
    ensure!(story.contains("it cannot start") && !story.contains("unpinned"), "{story}");
    lab.wait_for_finding("", FindingKind::ReservedMismatch)?;
    ensure!(lab.pinwarden(&format!("doctor --mode manage {TWO_FREE}"))?.stdout.contains("the scheduler sends"));
    lab.undo_later("rm -f /etc/kubernetes/manifests/static.json");
    lab.write("/etc/kubernetes/manifests/static.json", owner("static").json().to_string())?;
    ensure!(!first_cpus(lab, "static-node1", APP)?.1.intersects(&promise), "it started on another's promise");
    lab.sh("rm /etc/kubernetes/manifests/static.json")?;
    wait_until("the static pod has gone", || Ok(lab.pod("static-node1").is_err()))?;
    lab.kubectl(&["delete", "pod", "first"])?;
    let second = lab.container("second", APP)?;
    ensure!(first_cpus(lab, "second", APP)?.1 == promise, "it did not start on the CPUs that came free");

    lab.stop_api_server();
    lab.wait_for_status("the API server is missed", |status| {
        (status.sources[&Source::Pods] != SourceState::Up).then_some(())
    })?;
    lab.write(&second.file("cgroup.kill"), "1")?;
    ensure!(restart_cpus(lab, "second", APP)? == promise, "it did not restart on its CPUs");
    Ok(())
}
