//! Twenty stalls beside the real `oslat` on a real-time kernel. The reference is the kernel's osnoise tracer.

use agent_engine::cpuset::Cpu;
use agent_engine::stalls::{CulpritClass, Stall};
use anyhow::{Context, Result, ensure};

use super::steps::{JOB, disturb, ensure_prints, is_the_job, seconds, stalls};
use crate::host::pollers::pollers_image;
use crate::lab::scenarios::watch::pollers::poller_pod;
use crate::lab::{Lab, wait_until};

/// The `oslat` command. It has no real-time policy, or no kernel worker could take its CPU.
const OSLAT: &str = "oslat --cpu-main-thread ${cpus%-*} --cpu-list ${cpus#*-} --duration 1h";
const TRACING: &str = "/sys/kernel/tracing";
const MILLIS: u32 = 20;
/// How many IPIs `lab-guest` sends in one storm.
const IPIS_IN_A_STORM: u32 = 6;
const TOLERANCE: f64 = 0.2;

type IsRight<'a> = &'a dyn Fn(&Stall) -> bool;

/// One of osnoise's events. Times are in seconds, on the monotonic clock.
struct Noise {
    is_thread: bool,
    name: String,
    ended: f64,
    length: f64,
}

/// Injects stalls by tasks, work, interrupts and IPIs, and checks their culprits and their times against osnoise.
pub(super) fn beside_oslat(lab: &Lab) -> Result<()> {
    lab.import_image(&pollers_image()?)?;
    // First, since oslat leaves the emulator little time for the other CPUs.
    lab.start_agent("--settle 25s")?;
    let owner = lab.run(&poller_pod("owner", OSLAT).annotation("pinwarden.io/stall-threshold", "10ms"))?;
    let cpu = owner.cpus.iter().last().context("no CPUs")?;
    start_osnoise(lab, cpu)?;
    lab.wait_for_status("its interrupts are timed", |status| {
        status.containers.first()?.stalls.as_ref()?.interrupts_timed.then_some(())
    })?;
    wait_until("oslat measures", || Ok(lab.sh("ps -eLo psr=,s=,comm=")?.contains(&format!("{cpu} R oslat"))))?;
    let line = lab.sh("grep -l $(basename /sys/bus/virtio/drivers/virtio_rng/virtio[0-9]*)-input /sys/kernel/irq/*/actions | cut -d / -f 5")?;
    lab.undo_later(&format!("echo 0-5 > /proc/irq/{line}/smp_affinity_list"));
    lab.sh(&format!("echo {cpu} > /proc/irq/{line}/smp_affinity_list; head -c 512 /dev/hwrng > /dev/null"))?;

    let sent_by_the_job = |stall: &Stall, class, function: &str| {
        let sender = stall.culprit.sender.as_ref().and_then(|sender| sender.cgroup.as_ref());
        (stall.culprit.class, &stall.culprit.function) == (class, &Some(function.into()))
            && sender.is_some_and(|cgroup| cgroup.raw() == JOB)
    };
    // Its handler's thread has the same name, and turns that emulation can make as long.
    let is_the_device = |stall: &Stall| {
        stall.culprit.task.pid.is_none()
            && stall.culprit.name.as_ref().is_some_and(|name| name.raw().starts_with(&format!("{line} virtio")))
    };
    let means: [(&str, &str, IsRight); 4] = [
        ("task", "lab-guest", &is_the_job),
        ("work", "kworker", &|stall| sent_by_the_job(stall, CulpritClass::Kernel, "refresh_vm_stats")),
        ("interrupt", "virtio", &|stall| stall.culprit.class == CulpritClass::Interrupt && is_the_device(stall)),
        ("ipis", "call_function", &|stall| sent_by_the_job(stall, CulpritClass::Ipi, "do_sync_core")),
    ];
    let mut worst = 0.0_f64;
    for (by, osnoise_name, is_right) in means {
        let injected = disturb(lab, by, cpu, MILLIS, 5)?;
        let injected_time = f64::from(MILLIS * if by == "ipis" { IPIS_IN_A_STORM } else { 1 }) / 1e3;
        let last = injected.last().context("nothing was injected")?.to;
        lab.wait_for_status("the agent has judged since", |status| (seconds(status.at) > last + 1.0).then_some(()))?;
        let (listed, noise) = (stalls(lab, "")?, take_noise(lab, by)?);
        ensure!(listed.iter().all(|stall| !stall.ongoing || seconds(stall.at) > last), "one never ended: {listed:#?}");
        for injection in injected {
            let near: Vec<_> = listed.iter().filter(|stall| injection.covers(stall)).collect();
            let right: Vec<&Stall> = near.iter().copied().filter(|stall| is_right(stall)).collect();
            let length: f64 = right.iter().map(|stall| stall.length.as_secs_f64()).sum();
            let ended = right.iter().map(|stall| seconds(stall.end())).fold(0.0, f64::max);
            ensure!(length >= injected_time * (1.0 - TOLERANCE), "{injection:?} by {by} is listed as {near:#?}");
            let (their_length, their_end) = osnoise_total(&noise, osnoise_name, injection.booted, &right);
            let error = (length - their_length).abs().max((ended - their_end).abs()) / their_length;
            println!(
                "  {by}: {:.1} ms, by osnoise {:.1} ms; the ends are {:.1} ms apart",
                length * 1e3,
                their_length * 1e3,
                (ended - their_end).abs() * 1e3
            );
            ensure!(error <= TOLERANCE, "{injection:?} by {by} is listed as {near:#?}");
            worst = worst.max(error);
        }
    }
    println!("  the largest difference is {:.1}%", worst * 100.0);
    ensure_prints(lab, "stalls default/owner", &["sent by lab-guest"])?;
    lab.ensure_no_violation()
}

/// Starts the kernel's osnoise tracer on `cpu`.
fn start_osnoise(lab: &Lab, cpu: Cpu) -> Result<()> {
    lab.undo_later(&format!("cd {TRACING}; echo nop > current_tracer; echo 0 > events/osnoise/enable"));
    lab.sh(&format!(
        "[ -d {TRACING}/osnoise ] || mount -t tracefs tracefs {TRACING}
         cd {TRACING}; echo mono > trace_clock; echo {cpu} > osnoise/cpus; echo NO_OSNOISE_WORKLOAD > osnoise/options
         echo 1 > events/osnoise/irq_noise/enable; echo 1 > events/osnoise/thread_noise/enable; echo osnoise > current_tracer"
    ))
    .map(drop)
}

/// Reads and clears osnoise's trace, and saves it in the logs under `name`.
fn take_noise(lab: &Lab, name: &str) -> Result<Vec<Noise>> {
    let trace = lab.sh(&format!("grep _noise: {TRACING}/trace; : > {TRACING}/trace"))?;
    std::fs::write(lab.logs().join(format!("osnoise-{name}.txt")), &trace)?;
    let parse = |line: &str| {
        let (start, event) = line.split_once("_noise: ")?;
        let (start, kind) = start.rsplit_once(": ")?;
        let nanos: f64 = event.rsplit(' ').nth(1)?.parse().ok()?;
        let (ended, name) = (start.rsplit(' ').next()?.parse().ok()?, event.trim_start().to_owned());
        Some(Noise { is_thread: kind == "thread", name, ended, length: nanos / 1e9 })
    };
    trace.lines().map(|line| parse(line).with_context(|| format!("cannot read {line}"))).collect()
}

/// The total length of osnoise's events during `stalls`, and the wall time at which the last ended; zeros if none has a
/// name that starts with `name`. Other events of the same kind count too, since emulation can make a kworker's next
/// item or a tick as slow as the injected one.
fn osnoise_total(noise: &[Noise], name: &str, booted: f64, stalls: &[&Stall]) -> (f64, f64) {
    let (mut total, mut ended, mut of_that_name) = (0.0, 0.0, 0.0);
    let is_a_thread = noise.iter().any(|event| event.is_thread && event.name.starts_with(name));
    // Threads that follow one another are one stall, and so are interrupts.
    let counts = |event: &Noise| event.is_thread == is_a_thread && !event.name.starts_with("oslat");
    for (index, event) in noise.iter().enumerate().filter(|(_, event)| counts(event)) {
        // A thread's turn is from the event before it, so that it has the interrupts within it, as a stall does.
        let before = noise[..index].iter().rfind(|earlier| earlier.is_thread).filter(|_| event.is_thread);
        let length = before.map_or(event.length, |before| event.ended - before.ended);
        let end = event.ended + booted;
        if stalls.iter().any(|stall| (seconds(stall.at)..seconds(stall.end())).contains(&(end - length / 2.0))) {
            (total, ended) = (total + length, end);
            of_that_name += if event.name.starts_with(name) { length } else { 0.0 };
        }
    }
    if of_that_name > 0.0 { (total, ended) } else { (0.0, 0.0) }
}
