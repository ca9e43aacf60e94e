//! Resizes as users make them: against the admission policy, of a `StatefulSet`, and with evictions.

use agent_engine::pod::YIELDS_TO_ANNOTATION;
use agent_engine::status::FindingKind;
use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::lab::node::users::User;
use crate::lab::scenarios::chart::plugin::install_for;
use crate::lab::scenarios::chart::release::Release;
use crate::lab::scenarios::enforce::nri::steps::{pod_budget, stage_pod_level_grant, wait_for_nri, wait_for_promise};
use crate::lab::scenarios::enforce::steps::crash;
use crate::lab::{APP, Container, Lab, Pod, wait_for, wait_until};

/// Installs the chart in `manage`, for a user who may resize pods.
fn install<'a>(lab: &'a Lab, user: &str, values: &str) -> Result<(Release<'a>, User<'a>)> {
    let installed =
        install_for(lab, user, &format!("mode=manage,settle=25s,hostNetwork=true,queries.enabled=true,{values}"))?;
    lab.grant(user, "patch", "pods/resize")?;
    wait_for_nri(lab).map(|()| installed)
}

/// A Guaranteed pod that only sleeps.
fn sleeper(name: &str, cpus: impl std::fmt::Display) -> Pod {
    Pod::new(name, [Container::new(APP, cpus).script("exec sleep inf")])
}

/// Creates a `StatefulSet` of `replicas` copies of `pod`.
pub(super) fn create_statefulset(lab: &Lab, pod: &Pod, replicas: usize) -> Result<()> {
    let labels = json!({"app": pod.name()});
    let template = json!({"metadata": {"labels": labels}, "spec": pod.json()["spec"]});
    let selector = json!({"matchLabels": labels});
    lab.create_object(&json!({
        "apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": pod.name()},
        "spec": {"replicas": replicas, "podManagementPolicy": "Parallel", "selector": selector, "template": template},
    }))
}

/// Proves that the admission policy refuses sizes that a container can never have, that `pinwarden.io/min-cpus` allows
/// a shrink below the first size, and that a restart carries out a gated shrink.
pub(super) fn admission_policy(lab: &Lab) -> Result<()> {
    let _installed = install(lab, "scaler", "manage.policyOptions.full-pcpus-only=true")?;
    let boosted = sleeper("boosted", 6).annotation("pinwarden.io/min-cpus", "2");
    let [du, ..] = lab.run_all([sleeper("du", 4), boosted, sleeper("web", "200m")])?;
    lab.wait_for_cpus_assigned("du")?;
    for size in ["100m", "4500m", "2", "5"] {
        let refusal = lab.resize("du", size).err().map(|error| format!("{error:#}")).unwrap_or_default();
        ensure!(refusal.contains("container app has exclusive CPUs, and can have 4, 6, 8"), "for {size}: {refusal}");
    }
    lab.resize("web", "100m")?;
    lab.resize("boosted", 2)?;
    wait_for_promise(lab, "boosted", APP, 2)?;

    // A gated shrink is charged at its old size, until a restart carries it out.
    lab.kubectl(&["annotate", "pod", "du", "pinwarden.io/min-cpus=2", "pinwarden.io/resize-gates=review"])?;
    wait_until("the policy takes the new minimum", || Ok(lab.resize("du", 2).is_ok()))?;
    lab.wait_for_finding("du", FindingKind::ResizeRefused)?;
    ensure!(lab.pod("du")?["status"]["containerStatuses"][0]["resources"]["requests"]["cpu"] == "4");
    let restarted = crash(lab, &du)?;
    ensure!(restarted.cpus.len() == 2 && restarted.cpus.is_subset(&du.cpus), "it restarted on {}", restarted.cpus);
    lab.ensure_no_violation()
}

/// Proves that three replicas go from 2 to 3 CPUs with no restart, and that one which is deleted comes back with 3.
pub(super) fn statefulset(lab: &Lab) -> Result<()> {
    let (_release, tuner) = install(lab, "stateful", "logLevel=info")?;
    create_statefulset(lab, &sleeper("du", 2), 3)?;
    lab.kubectl(&["rollout", "status", "sts/du", "--timeout=120s"])?;
    let names = ["du-0", "du-1", "du-2"];
    let ids = || names.iter().map(|name| Ok(lab.container(name, APP)?.id)).collect::<Result<Vec<_>>>();
    let before = ids()?;
    names.iter().try_for_each(|name| wait_for_promise(lab, name, APP, 2).map(drop))?;

    lab.grant("stateful", "get,patch", "statefulsets,pods")?;
    tuner.run_plugin("resize sts/du --cpus 9 --yes", 1, &["Nothing was changed"])?;
    // Each replica's plan fits, and the third growth does not.
    tuner.run_plugin("resize sts/du --cpus 4 --yes --timeout 15s", 3, &["Stopped at default/du-0"])?;
    tuner.run_plugin("resize sts/du --cpus 3 --yes", 0, &["all 3 replicas have 3 CPUs, and so has the template"])?;
    tuner.run_plugin("resize sts/du --cpus 3 --yes", 0, &["Nothing was changed"])?;
    names.iter().try_for_each(|name| wait_for_promise(lab, name, APP, 3).map(drop))?;
    let set = wait_for("the controller has finished", || {
        Ok(Some(lab.get(&["sts", "du"])?)
            .filter(|set| set["status"]["currentRevision"] == set["status"]["updateRevision"]))
    })?;
    ensure!(set["spec"]["updateStrategy"]["rollingUpdate"]["partition"] == 0, "{set:#}");
    ensure!(ids()? == before, "a replica was restarted");

    lab.kubectl(&["delete", "pod", "du-1"])?;
    wait_until("it is recreated", || Ok(lab.pod("du-1").is_ok()))?;
    ensure!(lab.container("du-1", APP)?.cpus.len() == 3, "it came back at another size");
    lab.ensure_no_violation()
}

/// Proves that `--evict` obeys a disruption budget, that a failed eviction leaves no annotation, and that the freed CPUs
/// go to the growth.
pub(super) fn eviction(lab: &Lab) -> Result<()> {
    let (_release, tuner) = install(lab, "evictor", "logLevel=info")?;
    lab.grant("evictor", "create,patch", "pods,pods/eviction")?;
    if lab.get(&["priorityclass", "radio"]).is_err() {
        lab.kubectl(&["create", "priorityclass", "radio", "--value=1000"])?;
    }
    let du = sleeper("du", 2).spec("priorityClassName", "radio".into());
    lab.run_all([du, sleeper("batch", 7).label("app", "batch")])?;
    wait_for_promise(lab, "du", APP, 2)?;
    lab.kubectl(&["create", "pdb", "batch", "--selector=app=batch", "--min-available=1"])?;
    wait_until("the budget is counted", || Ok(lab.get(&["pdb", "batch"])?["status"]["currentHealthy"] == 1))?;
    let requested = || anyhow::Ok(lab.pod("du")?["spec"]["containers"][0]["resources"]["requests"]["cpu"].take());

    tuner.run_plugin("resize du --cpus 6 --yes", 1, &["--evict would evict default/batch"])?;
    tuner.run_plugin("resize du --cpus 6 --yes --evict", 1, &["a disruption budget forbids evicting default/batch"])?;
    ensure!(lab.pod("batch")?["metadata"]["deletionTimestamp"].is_null() && requested()? == "2", "something changed");

    lab.kubectl(&["delete", "pdb", "batch"])?;
    while_evictions_fail(lab, || {
        tuner.run_plugin("resize du --cpus 6 --yes --evict", 2, &["cannot evict default/batch"])
    })?;
    let batch = lab.pod("batch")?["metadata"].take();
    ensure!(batch["annotations"][YIELDS_TO_ANNOTATION].is_null() && batch["deletionTimestamp"].is_null(), "{batch:#}");
    lab.resize("du", 2)?;

    // It sleeps, so no thread ever uses the new CPUs.
    tuner.run_plugin(
        "resize du --cpus 6 --yes --evict --timeout 30s",
        3,
        &["evicts default/batch (priority 0)", "it is idle"],
    )?;
    wait_for_promise(lab, "du", APP, 6)?;
    ensure!(lab.pod("batch").is_err(), "it was not evicted");
    lab.ensure_no_violation()
}

/// Runs `step` while the API server allows the dry run of an eviction, and denies the eviction itself.
fn while_evictions_fail<T>(lab: &Lab, step: impl FnOnce() -> Result<T>) -> Result<T> {
    const NAME: &str = "no-evictions";
    let create = |kind: &str, spec: Value| {
        let version = "admissionregistration.k8s.io/v1";
        lab.create_object(&json!({"apiVersion": version, "kind": kind, "metadata": {"name": NAME}, "spec": spec}))
    };
    // Admission comes before the pod is looked up, so evicting one that does not exist shows if the policy is in force.
    let canary = lab.logs().join("eviction.json");
    std::fs::write(
        &canary,
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "canary"}}).to_string(),
    )?;
    let is_in_force = || {
        let url = "/api/v1/namespaces/default/pods/canary/eviction";
        lab.kubectl(&["create", "--raw", url, "--filename", &canary.to_string_lossy()])
            .is_err_and(|error| format!("{error:#}").contains(NAME))
    };
    let rule =
        json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/eviction"]});
    create(
        "ValidatingAdmissionPolicy",
        json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "request.dryRun"}]}),
    )?;
    create("ValidatingAdmissionPolicyBinding", json!({"policyName": NAME, "validationActions": ["Deny"]}))?;
    let result = wait_until("the policy is in force", || Ok(is_in_force())).and_then(|()| step());
    lab.kubectl(&["delete", "validatingadmissionpolicy,validatingadmissionpolicybinding", NAME])?;
    wait_until("the policy has gone", || Ok(!is_in_force()))?;
    result
}

/// Proves that a pod-level plan is what `manage` then does. This API server refuses such a resize, so it is only staged.
pub(super) fn pod_level(lab: &Lab) -> Result<()> {
    let (_release, tuner) = install(lab, "podwise", "manage.topologyPolicy=best-effort,manage.topologyScope=pod")?;
    let containers = [Container::new(APP, 2), Container::unlimited("side")].map(|one| one.script("exec sleep inf"));
    let du = lab.run(&Pod::new("du", containers).spec("resources", pod_budget(3)))?;
    wait_for_promise(lab, "du", "side", 1)?;
    let plan: Value = tuner.json("plan du --pod-cpus 5", 0)?;
    tuner.run_plugin("resize du --pod-cpus 5 --yes", 2, &["Resize default/du to 5 CPUs", "cannot resize the pod"])?;
    lab.freeze_kubelet()?;
    stage_pod_level_grant(lab, &du, 5)?;
    let pool = wait_for_promise(lab, "du", "side", 3)?;
    ensure!(plan["container"] == "side" && plan["pod_shared"] == pool.to_string(), "it has {pool}, after {plan:#}");
    Ok(())
}
