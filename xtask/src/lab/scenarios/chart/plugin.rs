//! `kubectl pinwarden`, through the real API server and kubelet, as users with few permissions.

use agent_engine::status::{FindingKind, Verdict};
use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::release::{EVERY_CPU, Release, wait_for_every_source};
use crate::lab::node::users::User;
use crate::lab::{Lab, Pod, wait_until};

/// Installs the chart with its Role bound to the user.
pub(in crate::lab) fn install_for<'a>(lab: &'a Lab, user: &str, values: &str) -> Result<(Release<'a>, User<'a>)> {
    let subject = ["kind=ServiceAccount", "namespace=default", &format!("name={user}")]
        .map(|field| format!("queries.subjects[0].{field}"));
    let release = Release::install(lab, &format!("{values},{}", subject.join(",")))?;
    wait_for_every_source(lab)?;
    Ok((release, lab.user(user)?))
}

/// Proves that the plugin's read-only commands work with the reader Role, and reveal nothing without it.
pub fn asks(lab: &Lab) -> Result<()> {
    let (_release, reader) = install_for(lab, "reader", "privileged=false")?;
    let owner = lab.run(&Pod::exclusive("owner", 2, "").label("app", "du"))?;
    let promise = lab.wait_for_verdict("owner", Verdict::Held)?.promise.to_string();

    reader.run_plugin("status --verbose", 0, &["node1", "held"])?;
    reader.run_plugin(
        "report -n default --pod-selector app=du -o html",
        0,
        &["<td>default/owner/app", "Its CPUs now"],
    )?;
    reader.run_plugin("explain owner --verbose --time-zone Asia/Kolkata", 0, &["+05:30"])?;
    reader.run_plugin("status --node node1 --context lab", 0, &["socket 1", "default/owner/app", &promise])?;
    reader.run_plugin("explain owner -n default", 0, &["held", &promise])?;
    reader.run_plugin("explain -A -l app=du", 0, &["default/owner"])?;
    reader.run_plugin("explain ownr", 2, &["no pod in the namespace default matches ownr"])?;
    reader.run_plugin("plan owner --cpus 4", 0, &["infeasible"])?;
    reader.run_plugin("resize owner --cpus 4 --yes", 1, &["Nothing was changed"])?;
    reader.run_plugin("report --since 1h", 0, &["default/owner/app"])?;
    reader.run_plugin(
        &format!("doctor --kubeconfig {}", reader.kubeconfig.display()),
        0,
        &["node1", "scheduler_probes"],
    )?;
    ensure!(reader.json("stalls owner", 0)?["stalls"].is_array(), "`stalls` gives no list");
    ensure!(reader.run_plugin("stalls owner -o trace", 0, &[])?.contains("traceEvents"), "that is no trace");
    reader.run_plugin("snapshot node.json --node node1", 0, &[])?;
    reader.run_plugin("replay node.json", 0, &["default/owner/app", "held"])?;
    let offered = reader.kubectl(["__complete", "pinwarden", "explain", "ow"])?;
    ensure!(offered.stdout.starts_with("owner\n"), "kubectl completes with {offered:?}");

    fit_agrees_with_kubelet(lab, &reader)?;
    finds_a_deployment(lab, &reader)?;

    lab.write(&owner.file("cpuset.cpus"), EVERY_CPU)?;
    lab.wait_for_finding("owner", FindingKind::CpusetDrift)?;
    reader.run_plugin("status", 1, &["default/owner/app", "broken", "cpuset_drift"])?;
    reader.run_plugin("explain owner", 0, &["cpuset_drift", "lab-guest"])?;

    let stranger = lab.user("stranger")?;
    for question in [
        "status",
        "explain owner",
        "stalls owner",
        "plan owner --cpus 4",
        "report",
        "doctor",
        "snapshot",
        "fit -f even.json",
    ] {
        let stdout = stranger.run_plugin(question, 2, &["pinwarden-reader"])?;
        ensure!(stdout.is_empty(), "without the Role, `{question}` tells {stdout}");
    }
    let entered = reader.kubectl(["auth", "can-i", "create", "pods", "--subresource=exec", "--namespace=pinwarden"])?;
    ensure!(entered.stdout.trim() == "no", "the Role allows exec: {entered:?}");

    a_stuck_agent_is_unknown(lab, &reader)?;

    let agent = lab.sh("grep -slx pinwarden /proc/[0-9]*/comm | cut -d / -f 3")?;
    lab.sh(&format!("kill -STOP {agent}"))?;
    let unanswered =
        reader.run_plugin("status --request-timeout 3s", 3, &["Blind nodes: 1", "node1", "did not answer"]);
    lab.sh(&format!("kill -CONT {agent}"))?;
    unanswered.map(drop)
}

/// Checks that a stuck agent gives `unknown`. Its `state` thread is blocked opening a FIFO, as on a hung disk.
fn a_stuck_agent_is_unknown(lab: &Lab, reader: &User) -> Result<()> {
    const FIFO: &str = "/var/lib/pinwarden/trace.request";
    const STALE: &str = "has not judged the node";
    lab.sh(&format!("mkfifo {FIFO}"))?;
    wait_until("the status is stale", || Ok(lab.status()?.stale))?;
    reader.run_plugin("explain owner", 0, &["its promise was broken", STALE])?;
    reader.run_plugin("explain default/even", 0, &[STALE])?;
    reader.run_plugin("status --node node1", 1, &["Promises: 3 unknown", STALE])?;
    reader.run_plugin("plan owner --cpus 4", 3, &["stopped judging"])?;
    lab.sh(&format!("exec 3<> {FIFO}; rm {FIFO}"))?;
    wait_until("the agent judges again", || Ok(!lab.status()?.stale))
}

/// Checks `fit` against kubelet. There are two NUMA nodes of three cores; the first has one pod and the reserved CPU.
fn fit_agrees_with_kubelet(lab: &Lab, reader: &User) -> Result<()> {
    for (name, cpus, refusal) in
        [("odd", 3, Some("SMTAlignmentError")), ("wide", 8, Some("TopologyAffinityError")), ("even", 4, None)]
    {
        let pod = Pod::exclusive(name, cpus, "");
        std::fs::write(lab.logs().join(format!("{name}.json")), pod.json().to_string())?;
        let (question, code) = (format!("fit -f {name}.json"), refusal.is_some().into());
        reader.run_plugin(&question, code, &["node1"])?;
        let fit = reader.json(&question, code)?["nodes"][0].take();
        ensure!(fit["exact"] == true, "the answer is {fit}");
        let Some(refusal) = refusal else {
            reader.run_plugin(
                &format!("simulate node.json {name}.json"),
                0,
                &[fit["cpus"]["app"].as_str().unwrap_or("?")],
            )?;
            let given = lab.run(&pod)?.cpus;
            ensure!(fit["cpus"]["app"] == given.to_string(), "kubelet gave {given}, and `fit` said {fit}");
            continue;
        };
        lab.create(&pod)?;
        wait_until(&format!("kubelet rejects {name} with {refusal}"), || {
            Ok(lab.pod(name)?["status"]["reason"] == refusal)
        })?;
        let reason = if name == "odd" { "smt_alignment" } else { "topology_affinity" };
        ensure!(fit["reason"] == reason, "kubelet said {refusal}, and `fit` {fit}");
    }
    Ok(())
}

/// Checks that `explain deploy/NAME` finds a Deployment's pod.
fn finds_a_deployment(lab: &Lab, reader: &User) -> Result<()> {
    let labels = json!({"app": "upf"});
    let template = json!({"metadata": {"labels": labels}, "spec": Pod::exclusive("upf", 2, "").json()["spec"]});
    lab.create_object(&json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "upf"},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }))?;
    lab.wait_for_status("its pod is held", |status| {
        let is_upf = |one: &&agent_engine::status::ContainerStatus| one.subject.pod.raw().starts_with("upf-");
        status.containers.iter().find(is_upf).filter(|one| one.verdict == Verdict::Held).map(drop)
    })?;
    reader.run_plugin("explain deploy/upf", 0, &["default/upf-", "held"]).map(drop)
}

/// Proves that `kubectl pinwarden resize` grows and shrinks a pod as planned, and changes nothing when it refuses.
pub fn resizes(lab: &Lab) -> Result<()> {
    let (_release, tuner) = install_for(lab, "tuner", "mode=manage,manage.reservedCpus=0-1")?;
    let owner = lab.run(&Pod::follower("owner"))?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    let requested = || {
        Ok::<Value, anyhow::Error>(lab.pod("owner")?["spec"]["containers"][0]["resources"]["requests"]["cpu"].take())
    };

    tuner.run_plugin("resize owner --cpus 4 --yes", 2, &["pods/resize"])?;
    lab.grant("tuner", "patch", "pods/resize")?;
    tuner.run_plugin("resize owner --cpus 4", 2, &["give --yes"])?;
    tuner.run_plugin("resize owner --cpus 20 --yes", 1, &["Nothing was changed"])?;
    ensure!(requested()? == "2", "it was resized, though each of those was refused");

    let planned = tuner.json("plan owner --cpus 4", 0)?["this_node"]["cpus"]["app"].take();
    tuner.run_plugin("resize owner --cpus 4 --yes", 0, &["threads_moved", "Done: its threads use CPUs"])?;
    let grown = lab.effective(&owner.cgroup)?;
    ensure!(planned == grown.to_string(), "it has {grown}, and the plan was {planned}");
    let shrunk = tuner.json("resize owner --cpus 2 --yes", 0)?;
    ensure!(lab.effective(&owner.cgroup)?.len() == 2, "it has not shrunk, after {shrunk}");
    tuner.run_plugin("report", 0, &["default/owner/app", "Incidents: none"]).map(drop)
}
