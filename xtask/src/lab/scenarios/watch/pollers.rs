//! The agent beside real-time tasks that never give up their CPU. It must start, name writers, and end.

use std::time::Duration;

use agent_engine::cpuset::Cpu;
use agent_engine::status::FindingKind::{CpusetDrift, Escape};
use agent_engine::status::Verdict;
use anyhow::{Result, ensure};
use serde_json::json;

use super::writers::{ensure_write_probe_is, names_a_writer};
use super::{PAST_SETTLING, blames, ensure_all_held, intrude, owner, reported_findings, stay_quiet, write_cpuset_as};
use crate::host::pollers::{POLLERS_IMAGE, TESTPMD_ARGUMENTS, pollers_image};
use crate::lab::{
    APP, Container, Guest, Kubelet, Lab, Pod, Running, Scenario, stays_true, wait_until, wait_until_within,
};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("pollers-with-throttling-off", with_throttling_off).core(),
    Scenario::new("pollers-on-an-old-kernel", on_an_old_kernel)
        .on(Guest::OldTuned)
        .kubelet(Kubelet::STATIC.reserved("0-5")),
    Scenario::new("pollers-after-the-agent", after_the_agent),
    Scenario::new("pollers-on-a-real-time-kernel", on_a_real_time_kernel)
        .on(Guest::Realtime)
        .kubelet(Kubelet::STATIC.reserved("0-5")),
];

pub const OSLAT: &str = "oslat --cpu-main-thread ${cpus%-*} --cpu-list ${cpus#*-} --rtprio 1 --duration 1h";
const PINS: &str = "ls /sys/fs/bpf";

/// Proves that beside an unthrottled poller the agent starts, names writers with fanotify, and exits.
fn with_throttling_off(lab: &Lab) -> Result<()> {
    let owner = lab.run(&owner(""))?;
    never_throttle(lab, owner.cpu()?)?;
    start_poller(lab, &owner)?;
    lab.start_agent("")?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    ensure_write_probe_is(lab, "fanotify")?;
    names_a_writer(lab, &owner)?;
    lab.stop_agent()?;
    ensure_check_passes(lab)?;
    ensure!(is_polling(lab, &owner)?, "the poller has gone");
    Ok(())
}

/// Proves that on Linux 6.1 the agent works beside a poller, whereas forcing fexit hangs until the poller ends.
fn on_an_old_kernel(lab: &Lab) -> Result<()> {
    with_throttling_off(lab)?;
    // Force fexit, to show the hang that `--write-probe auto` avoids.
    lab.spawn("forced", "pinwarden doctor --write-probe on")?;
    let stacks = "cat /proc/$(systemctl show --value -p MainPID lab-forced)/task/*/stack";
    let is_stuck = || Ok(lab.try_sh(stacks)?.stdout.contains("ftrace"));
    wait_until("attaching fexit waits for the poller", is_stuck)?;
    stays_true(Duration::from_secs(5), "it waits", is_stuck)?;
    lab.sh("kill -KILL $(systemctl show --value -p MainPID lab-intruder)")?;
    wait_until("it has gone on", || Ok(!is_stuck()?))
}

/// Proves that the agent can still exit when RT throttling is turned off after fexit was attached. It pins the probe in
/// bpffs if a poller already runs, and otherwise changes to fanotify.
fn after_the_agent(lab: &Lab) -> Result<()> {
    let owner = lab.run(&owner(""))?;
    let logs = |words: &str| wait_until(&format!("the agent logs {words:?}"), || Ok(lab.agent_log()?.contains(words)));
    lab.start_agent("")?;
    logs("fexit gives")?;
    start_poller(lab, &owner)?;
    never_throttle(lab, owner.cpu()?)?;
    logs("stays pinned")?;
    lab.stop_agent()?;
    ensure!(lab.sh(PINS)?.contains("pinwarden"), "the probe is not pinned");

    lab.sh("systemctl stop lab-intruder; echo 950000 > /proc/sys/kernel/sched_rt_runtime_us")?;
    lab.sh(&format!("echo 50000000 > {}; : > /var/log/pinwarden.log", fair_server(owner.cpu()?)))?;
    lab.start_agent("")?;
    logs("fexit gives")?;
    ensure!(!lab.sh(PINS)?.contains("pinwarden"), "the pin is still there");

    // With no poller running yet, the agent can still detach fexit.
    never_throttle(lab, owner.cpu()?)?;
    logs("fanotify names")?;
    start_poller(lab, &owner)?;
    names_a_writer(lab, &owner)?;
    lab.stop_agent()
}

/// Proves that on `PREEMPT_RT`, beside testpmd and oslat, the agent verifies, traces, repairs and exits cleanly.
fn on_a_real_time_kernel(lab: &Lab) -> Result<()> {
    ensure!(lab.sh("uname -v")?.contains("PREEMPT_RT"), "this is no real-time kernel");
    ensure!(lab.read("/sys/devices/system/cpu/nohz_full")? == "6-11", "the tick is on");
    ensure!(lab.read("/proc/sys/kernel/sched_rt_runtime_us")? == "-1", "throttling is on");
    lab.import_image(&pollers_image()?)?;
    lab.start_agent("--settle 25s")?;
    let [testpmd, oslat] = lab.run_all([
        poller_pod("owner", &format!("chrt --fifo 1 dpdk-testpmd -l $cpus {TESTPMD_ARGUMENTS}")),
        poller_pod("oslat", OSLAT),
    ])?;
    lab.undo_later(&format!("echo 1 | tee {} {} || true", testpmd.file("cgroup.kill"), oslat.file("cgroup.kill")));
    let are_polling = || Ok(is_polling(lab, &testpmd)? && is_polling(lab, &oslat)?);
    wait_until("both poll", are_polling)?;
    let forwarded = "grep -qE 'RX-packets: [1-9]' /var/log/containers/owner_*";
    wait_until("testpmd has forwarded packets", || Ok(lab.try_sh(forwarded)?.code == 0))?;
    ensure_all_held(lab, &["owner", "oslat"])?;
    stay_quiet(lab, PAST_SETTLING)?;
    names_a_writer(lab, &testpmd)?;
    // The pollers can leave the emulated agent so little time that loading the probes outlasts the command's wait.
    wait_until_within(Duration::from_mins(3), "its interrupts have been timed", || {
        let traced = lab.pinwarden("stalls default/oslat --trace 2s")?;
        let is_timed = traced.stdout.contains("not seen: time in firmware");
        ensure!(is_timed || traced.stderr.contains("has not begun to time interrupts"), "{traced:?}");
        Ok(is_timed)
    })?;
    lab.stop_agent()?;

    lab.start_agent("--mode repair --clear-after 20s")?;
    ensure_all_held(lab, &["owner", "oslat"])?;
    write_cpuset_as(lab, "again", &testpmd, &format!("0,{}", testpmd.cpus))?;
    wait_until("repair has mended it", || Ok(lab.effective(&testpmd.cgroup)? == testpmd.cpus))?;
    // The finding cleared with the repair, so only the journal still has it.
    wait_until("the report blames the writer", || {
        Ok(reported_findings(lab)?.iter().any(|finding| finding.kind == CpusetDrift && blames(finding, "again")))
    })?;
    lab.ensure_no_violation_but(&[CpusetDrift, Escape])?;
    lab.stop_agent()?;

    ensure_check_passes(lab)?;
    ensure_write_probe_is(lab, "fanotify")?;
    // Loading a module takes the locks that a stuck detach would hold.
    lab.sh("modprobe dummy")?;
    ensure!(are_polling()?, "a poller has gone");
    Ok(())
}

/// A two-CPU pod that runs `command` from the pollers' image, with its CPU list in `$cpus`.
pub fn poller_pod(name: &str, command: &str) -> Pod {
    let amounts = json!({"cpu": "2", "memory": "256Mi"});
    let container = Container::unlimited(APP)
        .script(&format!("cpus=$(grep Cpus_allowed_list /proc/self/status | cut -f 2); exec {command}"))
        .set("image", POLLERS_IMAGE.into())
        .set("resources", json!({"requests": amounts, "limits": amounts}))
        .set("securityContext", json!({"capabilities": {"add": ["SYS_NICE", "IPC_LOCK"]}}));
    Pod::new(name, [container])
}

/// Checks that `pinwarden check` exits 0 with a promise held.
fn ensure_check_passes(lab: &Lab) -> Result<()> {
    let check = lab.pinwarden("check")?;
    ensure!(check.code == 0 && check.stdout.contains("held"), "{check:?}");
    Ok(())
}

/// Starts a `SCHED_FIFO` busy loop in the owner's cgroup, and waits until it runs.
fn start_poller(lab: &Lab, owner: &Running) -> Result<()> {
    lab.undo_later(&format!("echo 1 > {} || true", owner.file("cgroup.kill")));
    intrude(lab, owner, owner.cpu()?, "--fifo 50 --seconds 600")?;
    wait_until("the poller is there", || is_polling(lab, owner))
}

/// Whether a thread of the container is under `SCHED_FIFO`, and is runnable now and a moment later.
pub fn is_polling(lab: &Lab, container: &Running) -> Result<bool> {
    let threads = container.file("cgroup.threads");
    let script =
        format!("for tid in $(cat {threads}); do awk '$3 == \"R\" && $41 == 1' /proc/$tid/task/$tid/stat; done");
    let look = || Ok::<_, anyhow::Error>(!lab.try_sh(&script)?.stdout.is_empty());
    Ok(look()? && {
        std::thread::sleep(Duration::from_millis(300));
        look()?
    })
}

/// Turns off RT throttling and the fair server of `cpu` until the scenario ends. Linux 6.1 has no fair server.
pub(super) fn never_throttle(lab: &Lab, cpu: Cpu) -> Result<()> {
    lab.sh("mountpoint -q /sys/kernel/debug || mount -t debugfs none /sys/kernel/debug")?;
    let fair_server = (lab.guest() != Guest::OldTuned).then(|| (fair_server(cpu), "0"));
    for (file, off) in [("/proc/sys/kernel/sched_rt_runtime_us".to_owned(), "-1")].into_iter().chain(fair_server) {
        lab.undo_later(&format!("echo {} > {file}", lab.read(&file)?));
        lab.write(&file, off)?;
    }
    if lab.guest() == Guest::Default { rescue_srcu(lab, cpu) } else { Ok(()) }
}

/// Starts a watchdog that boosts the kernel workers of `cpu`, as stalld would, but only while SRCU is stuck.
/// A busy CPU outside `nohz_full` runs idle CPUs' timers, and so can be left with the work that ends a grace period.
/// Closing inotify then hangs, with a kworker waiting for SRCU, and so does detaching a kprobe, which waits itself.
fn rescue_srcu(lab: &Lab, cpu: Cpu) -> Result<()> {
    let script = format!(
        r#"while sleep 2; do
             before=$waiting
             blocked=$(ps -eLo tid=,s= | sed -n 's/ D$//p')
             waiting=$(for tid in $blocked; do grep -ls __synchronize_srcu /proc/$tid/stack; done)
             [ -n "$waiting" ] && [ "$waiting" = "$before" ] || continue
             workers=$(pgrep '^(kworker/{cpu}:|ksoftirqd/{cpu}$)')
             for pid in $workers; do chrt --fifo --pid 99 $pid; done
             sleep 0.5
             for pid in $workers; do chrt --other --pid 0 $pid; done
           done"#
    );
    lab.sh("systemctl stop lab-rescuer || true")?;
    lab.write("/run/rescue-srcu", script)?;
    lab.spawn("rescuer", "sh /run/rescue-srcu")
}

/// The debugfs file with the runtime of the fair server on `cpu`.
fn fair_server(cpu: Cpu) -> String {
    format!("/sys/kernel/debug/sched/fair_server/cpu{cpu}/runtime")
}
