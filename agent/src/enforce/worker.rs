//! The thread that does the writing. A cpuset write waits for every task to move, and a save waits for the disk.

use std::path::PathBuf;
use std::sync::mpsc;
use std::{io, thread};

use agent_engine::enforce::{Job, Order, Outcome, Store, carry_out};
use agent_engine::text::Text;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::store_file::StoreFile;
use super::writer::Writer;
use crate::sources::cgroups::Cgroupfs;

/// What the jobs act on.
pub(super) enum Target {
    DryRun,
    Repair(Cgroupfs),
    Manage { cgroups: Cgroupfs, store: StoreFile, systemd: PathBuf },
}

pub(super) enum Finished {
    Saved(Store, Result<(), Text>),
    Wrote(Vec<(Order, Outcome)>),
}

/// Takes one job at a time.
pub(super) struct Worker {
    jobs: mpsc::Sender<Job>,
    finished: UnboundedReceiver<Finished>,
    busy: bool,
}

impl Worker {
    pub fn start(target: Target) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let (report, finished) = unbounded_channel();
        let work = move || queue.iter().try_for_each(|job| report.send(target.run(job))).is_ok();
        thread::Builder::new().name("enforce".into()).spawn(work)?;
        Ok(Self { jobs, finished, busy: false })
    }

    pub fn is_busy(&self) -> bool {
        self.busy
    }

    pub fn give(&mut self, job: Job) {
        self.busy = self.jobs.send(job).is_ok();
    }

    /// Cancel-safe.
    pub async fn finished(&mut self) -> Finished {
        let Some(finished) = self.finished.recv().await else { return std::future::pending().await };
        self.busy = false;
        finished
    }
}

impl Target {
    fn run(&self, job: Job) -> Finished {
        let mut writer = match self {
            Self::DryRun => None,
            Self::Repair(cgroups) => Some(Writer::new(cgroups, None)),
            Self::Manage { cgroups, systemd, .. } => Some(Writer::new(cgroups, Some(systemd))),
        };
        match job {
            Job::Save(assignments) => {
                let result = if let Self::Manage { store, .. } = self { store.save(&assignments) } else { Ok(()) };
                Finished::Saved(assignments, result.map_err(|error| error.to_string().into()))
            }
            Job::Write(orders) => Finished::Wrote(carry_out(orders, |order| {
                writer.as_mut().map_or(Outcome::DryRun, |writer| writer.set(&order.cgroup, &order.cpus))
            })),
        }
    }
}
