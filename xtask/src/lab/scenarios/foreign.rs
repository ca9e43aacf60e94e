//! Cpusets that are neither kubelet's nor pinwarden's. The lab has no OpenShift or CRI-O, so those
//! scenarios make by hand the files and cgroups that they would.

use std::time::Duration;

use agent_engine::cpuset::CpuSet;
use agent_engine::status::{FindingKind, Verdict};
use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::host::containerd;
use crate::lab::{APP, Kubelet, Lab, Pod, Running, Scenario, stays_true, wait_until};

const ALL_CPUS: &str = "0-11";
const REPAIR: &str = "--mode repair --settle 3s";
/// How long to watch for an unwanted write: well past the settle window in `REPAIR`.
const WATCH_PERIOD: Duration = Duration::from_secs(8);
const PINNING_FILE: &str = "/etc/kubernetes/openshift-workload-pinning";

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("foreign-release", release).kubelet(Kubelet::NONE),
    Scenario::new("foreign-openshift", openshift).kubelet(Kubelet::STATIC.options(&["strict-cpu-reservation"])),
    Scenario::new("foreign-crio", crio),
    Scenario::new("foreign-gvisor", gvisor),
];

/// Proves that `release` leaves alone a cpuset that `manage` did not set, and needs `--all` once the store is lost.
fn release(lab: &Lab) -> Result<()> {
    const EXEMPT: &str = "--exempt default/pinned=yes";
    let [owner, pinned] = lab.run_all([Pod::exclusive("owner", 2, ""), Pod::shared("pinned", "")])?;
    lab.kubectl(&["label", "pod", "pinned", "pinned=yes"])?;
    pin(lab, &pinned, "10-11")?;
    let released = |flags: &str| {
        lab.pinwarden_json::<Value>(&format!("release {flags}"))?;
        ensure!(
            has_cpus(lab, &owner, ALL_CPUS)? && has_cpus(lab, &pinned, "10-11")?,
            "wrong cpusets after `release {flags}`"
        );
        Ok(())
    };
    let manage_for_a_while = || {
        lab.start_agent(&format!("--mode manage --settle 25s {EXEMPT}"))?;
        wait_until("owner is placed", || Ok(!lab.pod("owner")?["metadata"]["annotations"].is_null()))?;
        lab.stop_agent()
    };
    released("").context("where manage never ran")?;
    manage_for_a_while()?;
    released("")?;

    manage_for_a_while()?;
    lab.sh("rm /var/lib/pinwarden/assignments.json")?;
    let refusal = lab.pinwarden("release")?;
    ensure!(refusal.code == 1 && refusal.stdout.contains("--all") && !has_cpus(lab, &owner, ALL_CPUS)?, "{refusal:?}");
    released(&format!("--all {EXEMPT}"))
}

/// Proves that OpenShift's management pods stay on the reserved CPU under `repair`, with no false finding.
/// `strict-cpu-reservation` makes kubelet write the checkpoint that OpenShift's would; the agent is not shown it.
fn openshift(lab: &Lab) -> Result<()> {
    let owner = lab.run(&Pod::exclusive("owner", 2, ""))?;
    let management =
        Pod::shared("etcd", "--threads 1 --duty 5").annotation("target.workload.openshift.io/management", "{}");
    let etcd = lab.run(&management)?;
    pin(lab, &etcd, "0")?;
    lab.undo_later(&format!("rm -f {PINNING_FILE}"));
    lab.write(PINNING_FILE, "{}")?;
    lab.write("/tmp/kubelet.yaml", "{cpuManagerPolicy: static, reservedSystemCPUs: '0'}")?;
    let flags = format!("{REPAIR} --kubelet-config /tmp/kubelet.yaml");
    lab.start_agent(&flags)?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    stays_true(WATCH_PERIOD, "etcd stays on CPU 0", || {
        let findings = lab.status()?.findings;
        ensure!(findings.iter().all(|finding| finding.kind == FindingKind::Noise), "{findings:#?}");
        has_cpus(lab, &etcd, "0")
    })?;

    lab.write(&etcd.file("cpuset.cpus"), format!("0,{}", owner.cpus))?;
    wait_until("etcd has lost the promised CPUs, and gained none", || has_cpus(lab, &etcd, "0"))?;

    lab.stop_agent()?;
    lab.sh(&format!("rm {PINNING_FILE}"))?;
    lab.start_agent(&flags)?;
    lab.wait_for_finding("", FindingKind::CheckpointInvalid).map(drop)
}

/// Proves that CRI-O's shared CPUs and isolated partitions are held, and are kept by `repair`.
/// `mixed` has shared CPUs and a partition below it; `isolated` runs under crun and is a partition itself.
fn crio(lab: &Lab) -> Result<()> {
    let unbalanced =
        |name| Pod::exclusive(name, 2, "--threads 1 --duty 5").annotation("cpu-load-balancing.crio.io", "disable");
    let pods =
        [unbalanced("mixed").annotation("cpu-shared.crio.io/app", "enable"), unbalanced("isolated").runtime("crun")];
    let [mixed, isolated] = lab.run_all(pods)?;
    let (child, with_shared) = (mixed.file("cgroup-child"), &mixed.cpus | &"0".parse::<CpuSet>()?);
    pin(lab, &mixed, &with_shared.to_string())?;
    lab.sh(&format!("echo +cpuset > {}; mkdir {child}", mixed.file("cgroup.subtree_control")))?;
    lab.write(&format!("{child}/cpuset.cpus"), mixed.cpus.to_string())?;
    lab.undo_later("echo > /sys/fs/cgroup/kubepods.slice/cpuset.cpus.exclusive");
    make_partition(lab, &child, &mixed.cpus)?;
    let subgroup = isolated.file("container");
    make_partition(lab, &subgroup, &lab.effective(&subgroup)?)?;
    ensure!(has_cpus(lab, &mixed, "0")?, "mixed's own thread is not on the shared CPU");

    lab.start_agent(REPAIR)?;
    lab.wait_for_verdict("mixed", Verdict::Held)?;
    lab.wait_for_verdict("isolated", Verdict::Held)?;
    let is_as_made = || Ok(lab.read(&mixed.file("cpuset.cpus"))?.parse::<CpuSet>()? == with_shared);
    stays_true(WATCH_PERIOD, "mixed keeps its shared CPU", is_as_made)?;
    lab.ensure_no_violation()?;
    ensure!(lab.metrics()?.sum("pinwarden_repairs_total", &[])? == 0.0, "something was repaired");

    lab.write(&mixed.file("cpuset.cpus"), format!("{with_shared},11"))?;
    wait_until("the drift is mended, and the shared CPU kept", is_as_made)
}

/// Makes `cgroup` an isolated remote partition, as CRI-O does: each of its ancestors lists the CPUs as exclusive.
fn make_partition(lab: &Lab, cgroup: &str, cpus: &CpuSet) -> Result<()> {
    let ends = cgroup.match_indices('/').map(|(end, _)| end).chain([cgroup.len()]);
    for dir in ends.map(|end| &cgroup[..end]).filter(|dir| dir.contains("kubepods")) {
        let file = format!("{dir}/cpuset.cpus.exclusive");
        lab.write(&file, (&lab.read(&file)?.parse::<CpuSet>()? | cpus).to_string())?;
    }
    let file = format!("{cgroup}/cpuset.cpus.partition");
    lab.undo_later(&format!("[ ! -e {file} ] || echo member > {file}"));
    lab.write(&file, "isolated")?;
    let state = lab.read(&file)?;
    ensure!(state == "isolated", "{cgroup} is {state}");
    Ok(())
}

/// Proves that a sandbox cgroup is judged and repaired as its container only if the container has no task of its own.
fn gvisor(lab: &Lab) -> Result<()> {
    lab.put(&containerd::gvisor()?, "/usr/bin/runsc")?;
    let owner = lab.run(&Pod::exclusive("owner", 2, ""))?;
    let plain = lab.run(&Pod::shared("plain", ""))?;
    let busy_in = |name: &str, sandbox: &Running| {
        let (cgroup, cpu) = (&sandbox.cgroup, owner.cpu()?);
        lab.spawn(name, &format!("lab-guest work --cgroup {cgroup} --threads 1 --duty 20 --pin {cpu}"))
    };
    busy_in("beside-pause", &sandbox_of(lab, &plain)?)?;
    lab.start_agent("--settle 3s")?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    lab.wait_for_finding("owner", FindingKind::Noise)?;
    lab.ensure_no_violation()?;
    lab.stop_agent()?;

    let boxed_sandbox = run_in_gvisor(lab, Pod::exclusive("boxed", 2, "--threads 1 --duty 10"))?;
    let guest_sandbox = run_in_gvisor(lab, Pod::shared("guest", "--threads 1 --duty 30"))?;
    let promise: CpuSet =
        lab.checkpoint()?["entries"][&boxed_sandbox.pod_uid][APP].as_str().context("no promise")?.parse()?;
    // The sandbox's cpuset allows this, since kubelet narrows only the container's.
    let (threads, cpu) = (guest_sandbox.file("cgroup.threads"), owner.cpu()?);
    lab.sh(&format!("for tid in $(cat {threads}); do taskset -pc {cpu} $tid > /dev/null || true; done"))?;
    lab.start_agent("--settle 3s")?;
    let intrusion = lab.wait_for_finding("owner", FindingKind::Intrusion)?;
    ensure!(intrusion.message.raw().contains("default/guest/app"), "{intrusion:?}");
    lab.wait_for_finding("boxed", FindingKind::CpusetDrift)?;
    lab.stop_agent()?;

    lab.start_agent(REPAIR)?;
    wait_until("the sandboxes are where their containers should be", || {
        Ok(lab.effective(&boxed_sandbox.cgroup)? == promise
            && lab.effective(&guest_sandbox.cgroup)? == lab.effective(&plain.cgroup)?)
    })?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    lab.wait_for_verdict("boxed", Verdict::Held)?;
    ensure!(has_cpus(lab, &sandbox_of(lab, &plain)?, ALL_CPUS)?, "an ordinary pause container was moved");
    Ok(())
}

/// Runs a pod under gVisor, and returns its sandbox, which must have all of the pod's tasks.
fn run_in_gvisor(lab: &Lab, pod: Pod) -> Result<Running> {
    let name = pod.name().to_owned();
    lab.create(&pod.runtime("gvisor"))?;
    wait_until(&format!("{name} runs"), || Ok(lab.pod(&name)?["status"]["phase"] == "Running"))?;
    let pod_uid = lab.pod(&name)?["metadata"]["uid"].as_str().unwrap_or_default().to_owned();
    let slice = format!("$(find {} -name '*{}.slice')", lab.cgroup_root(), pod_uid.replace('-', "_"));
    let cgroup = lab.sh(&format!("dirname $(grep -rl --include=cgroup.procs . {slice})"))?;
    ensure!(cgroup.lines().count() == 1, "the pod's tasks are in {cgroup}");
    // The shim for runc waits for the sandbox's process as if it were the container's.
    lab.undo_later(&format!("echo 1 > {cgroup}/cgroup.kill || true"));
    Ok(Running { pod: name, pod_uid, id: String::new(), cpus: lab.effective(&cgroup)?, cgroup })
}

/// The sandbox (pause container) of the container's pod.
fn sandbox_of(lab: &Lab, container: &Running) -> Result<Running> {
    let Running { cgroup, id, .. } = container;
    Ok(Running { cgroup: lab.sh(&format!("ls -d $(dirname {cgroup})/*.scope | grep -v {id}"))?, ..container.clone() })
}

/// Sets a container's cpuset through systemd, as a runtime does, and waits until it applies.
fn pin(lab: &Lab, container: &Running, cpus: &str) -> Result<()> {
    lab.sh(&format!("systemctl set-property --runtime {} AllowedCPUs={cpus}", container.scope()))?;
    wait_until(&format!("{} has CPUs {cpus}", container.pod), || has_cpus(lab, container, cpus))
}

/// Whether the container's effective cpuset is `cpus`.
fn has_cpus(lab: &Lab, container: &Running, cpus: &str) -> Result<bool> {
    Ok(lab.effective(&container.cgroup)? == cpus.parse()?)
}
