//! A workload that follows resizes: it keeps one busy thread pinned to each CPU that its container will go on having.
//!
//! It goes by `coming` in the file that `manage` mounts, so with `pinwarden.io/shrink-notice` its threads have left a CPU
//! before that is taken.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::Duration;
use std::{fs, hint, thread};

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_setaffinity};

const FILE: &str = "/run/pinwarden/cpus.json";
/// inotify on the file's directory would do as well.
const POLL_PERIOD: Duration = Duration::from_millis(100);

/// Keeps one polling thread on each of the container's CPUs, as resizes change them.
fn main() -> Result<()> {
    // Dropping a sender ends its worker.
    let mut workers = BTreeMap::<usize, mpsc::Sender<()>>::new();
    loop {
        let cpus = coming_cpus().with_context(|| format!("cannot read {FILE}"))?;
        if !workers.keys().eq(&cpus) {
            pin(&cpus)?;
            workers.retain(|cpu, _| cpus.contains(cpu));
            for &cpu in &cpus {
                workers.entry(cpu).or_insert_with(|| {
                    let (running, stopped) = mpsc::channel();
                    thread::spawn(move || work(cpu, &stopped));
                    running
                });
            }
            println!("working on CPUs {cpus:?}");
        }
        thread::sleep(POLL_PERIOD);
    }
}

/// Reads from `cpus.json` the CPUs that the container has once any announced shrink is done.
fn coming_cpus() -> Result<Vec<usize>> {
    let file: serde_json::Value = serde_json::from_slice(&fs::read(FILE)?)?;
    let mut cpus = Vec::new();
    for range in file["coming"].as_str().context("it has no list")?.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<usize>()?..=last.parse()?);
    }
    Ok(cpus)
}

/// Polls on `cpu` until it is told to stop.
fn work(cpu: usize, stopped: &Receiver<()>) {
    if let Err(error) = pin(&[cpu]) {
        return eprintln!("{error:#}");
    }
    while stopped.try_recv() == Err(TryRecvError::Empty) {
        // A real workload polls its queue here.
        hint::spin_loop();
    }
}

/// Sets the calling thread's affinity.
fn pin(cpus: &[usize]) -> Result<()> {
    let mut mask = CpuSet::new();
    for &cpu in cpus {
        mask.set(cpu);
    }
    sched_setaffinity(None, &mask).with_context(|| format!("cannot move to CPUs {cpus:?}"))
}
