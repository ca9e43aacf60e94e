//! Checks how the probes charge run time on and off promised CPUs, above all for tasks that never switch out.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use agent_engine::cpuset::Cpu;
use agent_engine::status::MigrationScope;
use anyhow::{Result, ensure};
use lab_tools::cgroup::{Cgroup, probe_setup};
use lab_tools::workload::{Process, Work, pin, placed, wait_for};
use pinwarden::probes::{OwnedCpus, Probes, Who};

use crate::rig::{Observed, Rig, busy, promise};

crate::checks![
    a_switching_task_is_charged_only_where_it_offends,
    a_poller_that_was_there_before_the_probes_is_charged,
    a_poller_follows_the_promises_that_change_under_it,
    a_poller_follows_its_moves_between_cgroups,
    a_followed_thread_escapes_as_its_home,
    a_new_child_cgroup_is_the_owners_at_once,
    owners_may_overlap,
    the_root_cgroups_processes_are_charged_apart,
    kernel_threads_are_charged_apart,
    migrations_are_counted_by_scope,
];

/// Checks that a task that sleeps and wakes is charged only on another's promised CPU, or off its own.
fn a_switching_task_is_charged_only_where_it_offends(rig: &mut Rig) -> Result<()> {
    let (own, other, [cpu, elsewhere]) = (rig.top.child("own")?, rig.top.child("other")?, rig.near);
    let task = busy(Work::Burst.start(&own, cpu)?)?;
    for (owner, promised, offends) in
        [(&own, cpu, false), (&other, cpu, true), (&own, elsewhere, true), (&other, elsewhere, false)]
    {
        promise(&mut rig.probes, owner, &[promised]);
        let seen = Observed::over_a_second(&mut rig.probes, &own, &task)?;
        if !offends {
            seen.none_charged()?;
            continue;
        }
        seen.all_charged()?;
        ensure!(seen.tally.count > 1 && seen.tally.longest < seen.tally.time, "{:?}", seen.tally);
        let named = |run: &_| matches!(run, pinwarden::probes::RawRun { who: Who::User, comm, .. } if comm.raw() == "probe-check");
        ensure!(seen.runs.iter().all(|run| named(run) && run.cpu == cpu && run.pid == task.pid()), "{:?}", seen.runs);
    }
    Ok(())
}

/// Checks that a poller is charged even if it has not switched since before the probes were attached.
fn a_poller_that_was_there_before_the_probes_is_charged(rig: &mut Rig) -> Result<()> {
    let (own, other, cpu) = (rig.top.child("own")?, rig.top.child("other")?, rig.near[0]);
    let task = busy(Work::Poll.start(&other, cpu)?)?;
    let mut probes = Probes::attach(&probe_setup())?;
    promise(&mut probes, &own, &[cpu]);
    let seen = Observed::over_a_second(&mut probes, &other, &task)?;
    // The longest run outlasts three collections. Expect no more: kernel threads take the CPU a few times a second.
    ensure!(seen.tally.longest > Duration::from_millis(100), "{:?}", seen.tally);
    ensure!(seen.runs.iter().all(|run| run.pid == task.pid() && run.comm.raw() == "probe-check"), "{:?}", seen.runs);
    seen.all_charged()
}

/// Checks that a running poller starts and stops being charged as its CPU's promise changes owner.
fn a_poller_follows_the_promises_that_change_under_it(rig: &mut Rig) -> Result<()> {
    let (own, other, cpu) = (rig.top.child("own")?, rig.top.child("other")?, rig.near[0]);
    promise(&mut rig.probes, &own, &[cpu]);
    let task = busy(Work::Poll.start(&own, cpu)?)?;
    Observed::over_a_second(&mut rig.probes, &own, &task)?.none_charged()?;
    promise(&mut rig.probes, &other, &[cpu]);
    Observed::over_a_second(&mut rig.probes, &own, &task)?.all_charged()?;
    promise(&mut rig.probes, &own, &[cpu]);
    Observed::over_a_second(&mut rig.probes, &own, &task)?.none_charged()
}

/// Checks that a running poller is charged once moved out of the owner's cgroup, unless followed as the owner's.
fn a_poller_follows_its_moves_between_cgroups(rig: &mut Rig) -> Result<()> {
    let (own, other, cpu) = (rig.top.child("own")?, rig.top.child("other")?, rig.near[0]);
    for cgroup in [&own, &other] {
        cgroup.write("cpuset.cpus", cpu)?;
    }
    promise(&mut rig.probes, &own, &[cpu]);
    let task = busy(Work::Poll.start(&own, cpu)?)?;
    other.write("cgroup.procs", task.pid())?;
    rig.events();
    Observed::over_a_second(&mut rig.probes, &other, &task)?.all_charged()?;
    rig.probes.follow(&BTreeMap::from([(task.pid(), own.id)]));
    Observed::over_a_second(&mut rig.probes, &other, &task)?.none_charged()
}

/// Checks that a thread outside its owner's cgroup and promise is charged as that owner's escape, for as long as the
/// probes follow it by ID.
fn a_followed_thread_escapes_as_its_home(rig: &mut Rig) -> Result<()> {
    let (own, other, [cpu, elsewhere]) = (rig.top.child("own")?, rig.top.child("other")?, rig.near);
    promise(&mut rig.probes, &own, &[cpu]);
    let task = busy(Work::Burst.start(&other, elsewhere)?)?;
    rig.probes.follow(&BTreeMap::from([(task.pid(), own.id)]));
    let seen = Observed::over_a_second(&mut rig.probes, &other, &task)?;
    ensure!(seen.runs.iter().all(|run| run.who == Who::Stray { home: own.id }), "{:?}", seen.runs);
    seen.all_charged()?;
    rig.probes.follow(&BTreeMap::new());
    Observed::over_a_second(&mut rig.probes, &other, &task)?.none_charged()
}

/// Checks that cgroups created under an owner count as the owner's before the promises are published again.
fn a_new_child_cgroup_is_the_owners_at_once(rig: &mut Rig) -> Result<()> {
    let (own, other, cpu) = (rig.top.child("own")?, rig.top.child("other")?, rig.near[0]);
    promise(&mut rig.probes, &own, &[cpu]);
    let child = own.child("child")?;
    let grandchild = child.child("grandchild")?;
    let task = busy(Work::Burst.start(&grandchild, cpu)?)?;
    Observed::over_a_second(&mut rig.probes, &grandchild, &task)?.none_charged()?;
    promise(&mut rig.probes, &other, &[cpu]);
    Observed::over_a_second(&mut rig.probes, &grandchild, &task)?.all_charged()
}

/// Checks that neither of two owners is charged on a CPU that is promised to both.
fn owners_may_overlap(rig: &mut Rig) -> Result<()> {
    let (first, second, cpu) = (rig.top.child("first")?, rig.top.child("second")?, rig.near[0]);
    let owners = [&first, &second].map(|cgroup| OwnedCpus { cgroups: vec![cgroup.id], cpus: cpu.into() });
    rig.probes.publish(&owners, &cpu.into());
    for cgroup in [&first, &second] {
        let task = busy(Work::Burst.start(cgroup, cpu)?)?;
        Observed::over_a_second(&mut rig.probes, cgroup, &task)?.none_charged()?;
    }
    Ok(())
}

/// Starts a busy process that has another name than the workloads.
fn spinning_shell(cgroup: &Cgroup, cpu: Cpu) -> Result<Process> {
    busy(Process::start(placed(Command::new("sh").args(["-c", "while :; do :; done"]), cgroup, cpu)?)?)
}

/// Checks that two processes of the root cgroup that share a promised CPU are each charged their own time.
fn the_root_cgroups_processes_are_charged_apart(rig: &mut Rig) -> Result<()> {
    let (own, cpu) = (rig.top.child("own")?, rig.near[0]);
    promise(&mut rig.probes, &own, &[cpu]);
    let tasks = [("sh", spinning_shell(&own, cpu)?), ("probe-check", busy(Work::Burst.start(&own, cpu)?)?)];
    for (_, task) in &tasks {
        fs::write(rig.top.dir.with_file_name("cgroup.procs"), task.pid().to_string())?;
        pin(Some(task.pid()), cpu)?;
    }
    rig.events();
    rig.probes.collect();
    let before = tasks.each_ref().map(|(_, task)| task.cpu_time());
    thread::sleep(Duration::from_secs(4));
    let runs = rig.probes.collect().runs;
    for ((comm, task), before) in tasks.iter().zip(before) {
        let used = task.cpu_time()?.saturating_sub(before?);
        let its_own = runs.iter().filter(|run| run.comm.raw() == *comm && run.pid == task.pid());
        let charged: Duration = its_own.map(|run| run.tally.time).sum();
        ensure!(charged.abs_diff(used) < used / 4, "{comm} used {used:?}: {runs:?}");
    }
    Ok(())
}

/// Checks that one collection names both of two kernel threads that ran on a promised CPU.
fn kernel_threads_are_charged_apart(rig: &mut Rig) -> Result<()> {
    let (own, [cpu, elsewhere]) = (rig.top.child("own")?, rig.near);
    promise(&mut rig.probes, &own, &[cpu, elsewhere]);
    let task = spinning_shell(&own, cpu)?;
    rig.probes.collect();
    // The stopper thread moves a running task, and a refresh queues work on every CPU.
    pin(Some(task.pid()), elsewhere)?;
    fs::write("/proc/sys/vm/stat_refresh", "1")?;
    let mut runs = rig.probes.collect().runs;
    runs.retain(|run| run.cpu == cpu && run.who == Who::KernelThread);
    for family in ["migration/", "kworker/"] {
        ensure!(runs.iter().any(|run| run.comm.raw().starts_with(family)), "no {family} in {runs:?}");
    }
    Ok(())
}

/// Checks that a migration is counted as inside the promise, across NUMA nodes or outside the promise.
fn migrations_are_counted_by_scope(rig: &mut Rig) -> Result<()> {
    let (own, [first, second]) = (rig.top.child("own")?, rig.near);
    promise(&mut rig.probes, &own, &[first, second, rig.far]);
    let task = busy(Work::Burst.start(&own, first)?)?;
    rig.probes.collect();
    for (cpu, scope) in
        [(second, MigrationScope::Inside), (rig.far, MigrationScope::CrossNuma), (rig.shared, MigrationScope::Outside)]
    {
        pin(Some(task.pid()), cpu)?;
        let counted =
            wait_for("a migration", || Ok(Some(rig.probes.collect().migrations).filter(|all| !all.is_empty())))?;
        ensure!(counted == [(own.id, scope, 1)], "to CPU {cpu}: {counted:?}");
    }
    Ok(())
}
