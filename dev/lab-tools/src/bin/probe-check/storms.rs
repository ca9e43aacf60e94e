//! Overload: losses are counted and declared, and the probes recover by themselves.

use std::fs::File;
use std::os::unix::fs::FileExt;

use agent_engine::ids::CgroupId;
use anyhow::{Result, ensure};
use lab_tools::cgroup::probe_setup;
use lab_tools::workload::{Work, wait_for};
use pinwarden::probes::{DropReason, EventKind, OwnedCpus, Probes};

use crate::rig::{Observed, Rig, busy, promise};

crate::checks![
    a_full_ring_counts_every_loss_and_spares_the_totals,
    a_full_map_of_runs_is_a_gap_that_ends,
    a_full_map_of_owners_is_a_gap_that_ends,
    cgroups_made_and_removed_leave_nothing_behind,
    a_fork_storm_is_one_run,
];

/// The capacity of each hash map in the checks that fill one.
const SMALL: u32 = 32;

/// Checks that a full ring buffer counts and reports every dropped event, keeps charging run time, and recovers.
fn a_full_ring_counts_every_loss_and_spares_the_totals(rig: &mut Rig) -> Result<()> {
    const WRITES: u64 = 100_000;
    let (own, other, cpu) = (rig.top.child("own")?, rig.top.child("other")?, rig.near[0]);
    promise(&mut rig.probes, &own, &[cpu]);
    rig.events();
    let file = File::options().write(true).open(own.dir.join("cpuset.cpus"))?;
    for _ in 0..WRITES {
        file.write_all_at(b"0-1", 0)?;
    }
    let dropped = rig.probes.drops()[&DropReason::RingFull];
    let task = busy(Work::Burst.start(&other, cpu)?)?;
    Observed::over_a_second(&mut rig.probes, &other, &task)?.all_charged()?;

    let events: Vec<_> = std::iter::from_fn(|| Some(rig.events()).filter(|some| !some.is_empty())).flatten().collect();
    let is_ours = |event: &&EventKind| matches!(event, EventKind::Write { cgroup, .. } if *cgroup == own.id);
    let delivered = events.iter().filter(is_ours).count() as u64;
    // The node's own events can be among the dropped.
    ensure!((WRITES..WRITES + 1000).contains(&(delivered + dropped)), "{delivered} delivered, {dropped} dropped");
    ensure!(events.contains(&EventKind::Lost), "the loss was not declared");

    file.write_all_at(b"1", 0)?;
    let events = rig.events();
    ensure!(events.iter().filter(is_ours).count() == 1 && !events.contains(&EventKind::Lost), "{events:?}");
    Ok(())
}

/// Checks that the probes report missing data when their map of run times overflows, and that charging then resumes.
fn a_full_map_of_runs_is_a_gap_that_ends(rig: &mut Rig) -> Result<()> {
    let (own, cpu) = (rig.top.child("own")?, rig.near[0]);
    let crowd = (0..2 * SMALL).map(|number| rig.top.child(&number.to_string())).collect::<Result<Vec<_>>>()?;
    let mut probes = Probes::attach_with_capacity(&probe_setup(), SMALL)?;
    promise(&mut probes, &own, &[cpu]);
    for cgroup in &crowd {
        Work::Sleep.start(cgroup, cpu)?;
    }
    ensure!(probes.collect().gap.is_some_and(|gap| gap.raw().contains("full")), "no gap");
    ensure!(probes.drops()[&DropReason::MapFull] > 0, "no loss was counted");
    let task = busy(Work::Burst.start(&crowd[0], cpu)?)?;
    Observed::over_a_second(&mut probes, &crowd[0], &task)?.all_charged()
}

/// Checks that the probes report missing data when their map of owners overflows, until the owners fit again.
fn a_full_map_of_owners_is_a_gap_that_ends(rig: &mut Rig) -> Result<()> {
    let mut probes = Probes::attach_with_capacity(&probe_setup(), SMALL)?;
    let cpus = rig.near[0].into();
    for (cgroups, is_gap) in [(SMALL + 1, true), (SMALL + 1, true), (SMALL, false)] {
        let cgroups = (0..cgroups).map(|number| CgroupId(u64::MAX - u64::from(number))).collect();
        probes.publish(&[OwnedCpus { cgroups, cpus: Clone::clone(&cpus) }], &cpus);
        let gap = probes.collect().gap;
        ensure!(gap.is_some() == is_gap, "{gap:?}");
    }
    Ok(())
}

/// Checks that removed cgroups free their map entries.
fn cgroups_made_and_removed_leave_nothing_behind(rig: &mut Rig) -> Result<()> {
    let own = rig.top.child("own")?;
    let mut probes = Probes::attach_with_capacity(&probe_setup(), SMALL)?;
    promise(&mut probes, &own, &[rig.near[0]]);
    for _ in 0..SMALL * 30 {
        own.child("brief")?;
        probes.events();
    }
    ensure!(probes.drops().values().all(|&count| count == 0), "{:?}", probes.drops());
    let _kept = (0..=SMALL).map(|number| own.child(&number.to_string())).collect::<Result<Vec<_>>>()?;
    ensure!(probes.drops()[&DropReason::MapFull] > 0, "cgroups that stay did not fill the map");
    Ok(())
}

/// Checks that the run time of one cgroup's short-lived children on one CPU is summed in a single record.
fn a_fork_storm_is_one_run(rig: &mut Rig) -> Result<()> {
    let (own, other, cpu) = (rig.top.child("own")?, rig.top.child("other")?, rig.near[0]);
    promise(&mut rig.probes, &own, &[cpu]);
    let storm = Work::Fork.start(&other, cpu)?;
    let mut stretches = 0;
    wait_for("2,000 stretches", || {
        let collected = rig.probes.collect();
        let runs: Vec<_> = collected.runs.iter().filter(|run| run.cgroup == other.id && run.cpu == cpu).collect();
        ensure!(collected.gap.is_none() && runs.len() <= 1, "{collected:?}");
        stretches += runs.first().map_or(0, |run| run.tally.count);
        Ok((stretches >= 2000).then_some(()))
    })?;
    drop(storm);
    let members = other.dir.join("cgroup.procs");
    wait_for("the last child to exit", || Ok(std::fs::read(&members)?.is_empty().then_some(())))
}
