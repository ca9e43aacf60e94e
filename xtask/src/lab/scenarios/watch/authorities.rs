//! Promises that other allocators make. Stand-ins make them, through the real scheduler, kubelet and containerd 2.

use agent_engine::status::Authority::{self, DraDriverCpu, NriTopologyAware};
use agent_engine::status::FindingKind::{CpusetDrift, Escape, Intrusion, Overlap};
use agent_engine::status::Verdict;
use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::writers::names_a_writer;
use super::{ALL_CPUS, PAST_SETTLING, blames, ensure_all_held, intrude, stay_quiet, wait_for_blame, write_cpuset_as};
use crate::host::target_dir;
use crate::lab::{APP, Container, Guest, Kubelet, Lab, Pod, Running, Scenario, wait_until};

const STAND_IN: &str = "/usr/local/bin/stand-in";
const CACHE: &str = "/var/lib/nri-resource-policy/cache";
/// A value in every owner's environment, and so in the policy's cache, which the agent must never print.
const SECRET: &str = "hunter2";
/// A longer settle window: under emulation a container can take longer to start than the lab's usual one.
const SETTLE: &str = "--settle 25s";

/// A scenario on containerd 2, under kubelet's policy `none`.
const fn scenario(name: &'static str, run: fn(&Lab) -> Result<()>) -> Scenario {
    Scenario::new(name, run).on(Guest::Nri).kubelet(Kubelet::NONE)
}

pub const SCENARIOS: &[Scenario] = &[
    scenario("authority-dra-faults", |lab| faults(lab, DraDriverCpu)).core(),
    scenario("authority-dra-quiet", |lab| quiet(lab, DraDriverCpu)),
    scenario("authority-dra-repair", |lab| repair(lab, DraDriverCpu)),
    scenario("authority-nri-faults", |lab| faults(lab, NriTopologyAware)),
    scenario("authority-nri-quiet", |lab| quiet(lab, NriTopologyAware)),
    scenario("authority-nri-repair", |lab| repair(lab, NriTopologyAware)),
    scenario("authority-none-or-not-followed", not_followed),
    Scenario::new("authority-two-on-one-cpu", two_on_one_cpu).on(Guest::Nri),
];

/// Starts the stand-in for `authority`, with any DRA objects that it needs, and waits until it has connected.
fn install(lab: &Lab, authority: Authority) -> Result<()> {
    lab.put(&target_dir().join("debug/stand-in"), STAND_IN)?;
    lab.undo_later("rm -rf /var/run/cdi/* /var/lib/nri-resource-policy /var/lib/kubelet/plugins*/dra.cpu*");
    lab.spawn(
        "allocator",
        &format!("{STAND_IN} {}", if authority == DraDriverCpu { "dra" } else { "topology-aware" }),
    )?;
    if authority == DraDriverCpu && lab.get(&["deviceclass", "dra.cpu"]).is_err() {
        let devices: Value = (0..5).map(|number| json!({"name": format!("cpudev{number}")})).collect();
        let pool = json!({"name": "node1", "generation": 1, "resourceSliceCount": 1});
        let requests = json!([{"name": "cpus", "exactly": {"deviceClassName": "dra.cpu"}}]);
        for (kind, spec) in [
            ("DeviceClass", json!({})),
            // Use `allNodes`: kubelet would delete a slice with the node's name whenever the driver is down.
            ("ResourceSlice", json!({"driver": "dra.cpu", "allNodes": true, "pool": pool, "devices": devices})),
            ("ResourceClaimTemplate", json!({"spec": {"devices": {"requests": requests}}})),
        ] {
            let metadata = json!({"name": "dra.cpu"});
            lab.create_object(
                &json!({"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": metadata, "spec": spec}),
            )?;
        }
    }
    // A pod created before kubelet knows the driver waits over a minute for a retry.
    if authority == DraDriverCpu {
        let latest = "grep 'Connection changed.*dra.cpu' /var/log/kubelet.log | tail -n 1";
        wait_until("kubelet knows the driver", || Ok(lab.try_sh(latest)?.stdout.contains("connected=true")))?;
    }
    wait_until("the stand-in has connected", || {
        let log = "journalctl -q _SYSTEMD_INVOCATION_ID=$(systemctl show --value -p InvocationID lab-allocator)";
        Ok(lab.sh(log)?.contains("connected to the runtime"))
    })
}

/// A pod that gets two CPUs from `authority`. With a DRA claim it is best-effort, and the scheduler places it.
fn owner(name: &str, authority: Authority, work: &str) -> Pod {
    let secret = json!([{"name": "PASSWORD", "value": SECRET}]);
    if authority == NriTopologyAware {
        return Pod::new(name, [Container::new(APP, 2).work(work).set("env", secret)]);
    }
    let container = Container::unlimited(APP).work(work).set("resources", json!({"claims": [{"name": "cpus"}]}));
    Pod::new(name, [container.set("env", secret)])
        .spec("resourceClaims", json!([{"name": "cpus", "resourceClaimTemplateName": "dra.cpu"}]))
        .spec("nodeName", Value::Null)
}

/// Starts the allocator, the agent and two pods, and waits until the promise is held. Returns `owner` and `web`.
fn start(lab: &Lab, authority: Authority, flags: &str, work: &str) -> Result<[Running; 2]> {
    install(lab, authority)?;
    lab.start_agent(&format!("{SETTLE} {flags}"))?;
    let (web, owner) = (lab.run(&Pod::shared("web", ""))?, lab.run(&owner("owner", authority, work))?);
    let held = lab.wait_for_verdict("owner", Verdict::Held)?;
    ensure!(held.authority == Some(authority) && held.promise == owner.cpus && owner.cpus.len() == 2, "{held:?}");
    lab.ensure_no_violation()?;
    Ok([owner, web])
}

/// Runs `pinwarden COMMAND`, which must exit with `code`, print `words`, and not print `SECRET`.
fn ensure_says(lab: &Lab, command: &str, code: u8, words: &str) -> Result<()> {
    let output = lab.pinwarden(command)?;
    let text = output.stdout + &output.stderr;
    ensure!(
        output.code == code && text.contains(words) && !text.contains(SECRET),
        "`{command}`: {}\n{text}",
        output.code
    );
    Ok(())
}

/// Proves that drifts, overlaps, intrusions and stalls are caught for a promise from `authority`.
fn faults(lab: &Lab, authority: Authority) -> Result<()> {
    // A thread that may sleep or move can keep out of the intruder's way, and then has no stall.
    let [owner, web] = start(lab, authority, "", "--threads 2 --spread")?;
    let name = authority.to_string();
    for command in ["status", "explain default/owner --verbose", "check --duration 2s"] {
        ensure_says(lab, command, 0, &name)?;
    }
    ensure!(lab.metrics()?.sum("pinwarden_container_authority_info", &[("authority", &name)])? > 0.0, "no metric");
    names_a_writer(lab, &owner)?;

    write_cpuset_as(lab, "widener", &web, ALL_CPUS)?;
    wait_for_blame(lab, Overlap, |overlap| blames(overlap, "widener"))?;
    intrude(lab, &web, owner.cpu()?, "--duty 50 --fifo 1 --name busybody")?;
    lab.wait_for_finding("owner", Intrusion)?;
    wait_until("the intruder has caused a stall", || {
        Ok(lab.pinwarden("stalls default/owner")?.stdout.contains("busybody"))
    })?;
    lab.sh("systemctl stop lab-intruder")?;
    ensure_says(lab, "report", 0, "default/owner")?;
    ensure_says(lab, "snapshot", 0, &name)?;
    lab.ensure_no_violation_but(&[CpusetDrift, Escape, Overlap, Intrusion])
}

/// Proves that ordinary events under `authority` raise no violation, and that a torn record gives `unknown`.
fn quiet(lab: &Lab, authority: Authority) -> Result<()> {
    start(lab, authority, "", "--threads 2 --duty 20")?;
    lab.run(&Pod::shared("busy", "--threads 4 --duty 20"))?;
    lab.run(&owner("second", authority, "--threads 1 --duty 20"))?;
    ensure_all_held(lab, &["owner", "second"])?;
    lab.restart_kubelet()?;
    ensure_all_held(lab, &["owner", "second"])?;
    lab.kubectl(&["delete", "pod", "second"])?;
    ensure_all_held(lab, &["owner"])?;
    // A pod's author can set the driver's variable, and the policy gives such a request the shared pool too.
    let forged = json!([{"name": "DRA_CPUSET_forged", "value": "6-7"}]);
    lab.run(&Pod::new("mixed", [Container::new(APP, "1500m").work("--threads 2 --duty 20").set("env", forged)]))?;
    ensure_all_held(lab, if authority == DraDriverCpu { &["owner"] } else { &["owner", "mixed"] })?;
    stay_quiet(lab, PAST_SETTLING * 3)?;

    let record = if authority == DraDriverCpu { "/var/run/cdi/dra.k8s.io-cpu_torn.json" } else { CACHE };
    lab.write(record, format!(r#"{{"Version": ["{SECRET}"#))?;
    let reason = lab.wait_for_verdict("owner", Verdict::Unknown)?.reason.unwrap_or_default();
    ensure!(reason.raw().contains(record), "{reason}");
    ensure_says(lab, "check --duration 1s", 3, record)?;
    lab.ensure_no_violation()
}

/// Proves that `repair` and the shield enforce a promise from `authority`, and that `manage` refuses to start.
fn repair(lab: &Lab, authority: Authority) -> Result<()> {
    lab.undo_later("pinwarden release > /dev/null || true");
    let [owner, web] = start(lab, authority, "--mode repair --shield host", "")?;
    let rest = &ALL_CPUS.parse()? - &owner.cpus;
    wait_until("the host is kept off", || Ok(lab.effective("/sys/fs/cgroup/system.slice")? == rest))?;
    for (container, expected) in [(&owner, &owner.cpus), (&web, &rest)] {
        write_cpuset_as(lab, "tuner", container, ALL_CPUS)?;
        wait_until(&format!("{} is back on {expected}", container.pod), || {
            Ok(lab.effective(&container.cgroup)? == *expected)
        })?;
    }
    lab.wait_for_verdict("owner", Verdict::Held)?;
    ensure_says(lab, "doctor --mode repair", 0, &format!("found {authority}"))?;
    let manage = "run --mode manage --listen 127.0.0.1:0 --state-dir /tmp/refused";
    ensure_says(lab, manage, 2, &format!("{authority} assigns CPUs here"))
}

/// Proves that an unsupported allocator makes the node `unknown`, and that a pod's annotation alone does not.
fn not_followed(lab: &Lab) -> Result<()> {
    // A pod's author cannot make the node unknown.
    lab.run(&Pod::shared("web", "").annotation("scheduling.koordinator.sh/resource-status", r#"{"cpuset":"4-7"}"#))?;
    ensure_says(lab, "check --duration 1s", 0, "nothing was verified")?;
    lab.undo_later("rm -rf /var/lib/nri-resource-policy /var/run/koordlet /var/lib/katalyst");
    for (dir, file, name) in [
        ("/var/lib/nri-resource-policy", "cache", "balloons"),
        ("/var/run/koordlet", "koordlet.sock", "Koordinator"),
        ("/var/lib/katalyst/qrm_advisor", "cpu_plugin_state", "Katalyst"),
    ] {
        lab.sh(&format!(r#"mkdir -p {dir}; echo '{{"Version":"1","PolicyName":"balloons"}}' > {dir}/{file}"#))?;
        ensure_says(lab, "check --duration 1s", 3, name)?;
        lab.sh(&format!("rm -r {dir}"))?;
    }
    Ok(())
}

/// Proves that CPUs promised by both kubelet's static policy and DRA are an overlap. Both take the first free core.
fn two_on_one_cpu(lab: &Lab) -> Result<()> {
    lab.start_agent("")?;
    let first = lab.run(&Pod::exclusive("owner", 2, ""))?;
    install(lab, DraDriverCpu)?;
    lab.create(&owner("claimant", DraDriverCpu, ""))?;
    lab.wait_for_status("both are said to promise its CPUs", |status| {
        let mut overlaps = status.findings.into_iter().filter(|finding| finding.kind == Overlap);
        overlaps.find(|finding| finding.cpus == first.cpus && finding.message.raw().contains("too, by "))
    })
    .map(drop)
}
