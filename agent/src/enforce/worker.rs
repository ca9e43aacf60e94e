//! The thread for blocking writes: a cpuset write waits for every task to migrate, and a save waits for the disk.

use std::path::PathBuf;
use std::sync::mpsc;
use std::{io, thread};

use agent_engine::enforce::{Job, Order, OrderOutcome, Store, carry_out};
use agent_engine::ids::CgroupPath;
use agent_engine::text::Text;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::writer::Writer;
use crate::sources::cgroups::Cgroupfs;
use crate::store_file::StoreFile;

/// What the jobs act on.
pub(super) enum Target {
    DryRun,
    /// `systemd` is the path of systemd's socket, used only if it exists.
    Repair {
        cgroups: Cgroupfs,
        systemd: Option<PathBuf>,
    },
    Manage {
        cgroups: Cgroupfs,
        store: StoreFile,
        systemd: PathBuf,
    },
}

#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub(super) enum WorkItem {
    Job(Job),
    LiftQuotas(Vec<CgroupPath>),
}

#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub(super) enum Finished {
    /// The owners whose quota could not be lifted, and why.
    Lifted(Vec<(CgroupPath, Text)>),
    Saved(Store, Result<(), Text>),
    Wrote(Vec<(Order, OrderOutcome)>),
}

/// A handle to the worker thread, which runs one job at a time.
pub(super) struct Worker {
    jobs: mpsc::Sender<WorkItem>,
    finished: UnboundedReceiver<Finished>,
    busy: bool,
}

impl Worker {
    /// Starts the thread that writes cpusets and saves the store.
    pub(super) fn start(target: Target) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let (report, finished) = unbounded_channel();
        let work = move || queue.iter().all(|job| report.send(target.run(job)).is_ok());
        thread::Builder::new().name("enforce".into()).spawn(work)?;
        Ok(Self { jobs, finished, busy: false })
    }

    /// Whether a job has been submitted and its result not yet taken.
    pub(super) fn is_busy(&self) -> bool {
        self.busy
    }

    /// Hands a job to the worker thread.
    pub(super) fn submit(&mut self, task: WorkItem) {
        self.busy = self.jobs.send(task).is_ok();
    }

    /// Waits for the current job's result. Cancel-safe.
    pub(super) async fn finished(&mut self) -> Finished {
        let Some(finished) = self.finished.recv().await else { return std::future::pending().await };
        self.busy = false;
        finished
    }
}

impl Target {
    /// Runs one work item, blocking until it is done.
    fn run(&self, task: WorkItem) -> Finished {
        let mut writer = match self {
            Self::DryRun => None,
            Self::Repair { cgroups, systemd } => {
                Some(Writer::new(cgroups, systemd.as_deref().filter(|socket| socket.exists())))
            }
            Self::Manage { cgroups, systemd, .. } => Some(Writer::new(cgroups, Some(systemd))),
        };
        match task {
            WorkItem::LiftQuotas(owners) => {
                let failure = |owner| writer.as_mut()?.lift_quota(&owner).err().map(|error| (owner, error));
                Finished::Lifted(owners.into_iter().filter_map(failure).collect())
            }
            WorkItem::Job(Job::Save(assignments)) => {
                let result = if let Self::Manage { store, .. } = self { store.save(&assignments) } else { Ok(()) };
                Finished::Saved(assignments, result.map_err(|error| error.to_string().into()))
            }
            WorkItem::Job(Job::Write(orders)) => Finished::Wrote(carry_out(orders, |order| {
                writer.as_mut().map_or(OrderOutcome::DryRun, |writer| writer.set(&order.cgroup, &order.cpus))
            })),
        }
    }
}

#[cfg(test)]
mod tests {
    use agent_engine::enforce::Stored;
    use agent_engine::journal::Purpose;
    use agent_engine::status::Subject;

    use super::*;
    use crate::enforce::test_node::{TestNode, store};

    /// An order to change the pod's cpuset from `was` to `cpus`.
    fn order(pod: &str, was: &str, cpus: &str) -> Order {
        let (was, cpus, cgroup) = (was.parse().unwrap(), cpus.parse().unwrap(), TestNode::cgroup(pod));
        Order { container: pod.into(), subject: Subject::default(), cgroup, purpose: Purpose::Place, was, cpus }
    }

    /// Has a worker shrink `web` and grow `du`, and returns the two outcomes.
    async fn outcomes(target: Target) -> Vec<OrderOutcome> {
        let mut worker = Worker::start(target).unwrap();
        worker.submit(WorkItem::Job(Job::Write(vec![order("web", "0-1,4-7", "0-1,6-7"), order("du", "2-3", "2-5")])));
        assert!(worker.is_busy());
        let Finished::Wrote(results) = worker.finished().await else { panic!("nothing was to be saved") };
        assert!(!worker.is_busy());
        results.into_iter().map(|(_, outcome)| outcome).collect()
    }

    #[tokio::test]
    async fn a_dry_run_writes_nothing_and_a_real_one_writes_each_order() {
        let node = TestNode::with(&[("web", "0-1,4-7"), ("du", "2-3")]);
        assert_eq!(outcomes(Target::DryRun).await, [OrderOutcome::DryRun, OrderOutcome::DryRun]);
        assert_eq!(node.cpuset("du"), "2-3");
        assert_eq!(
            outcomes(Target::Repair { cgroups: node.cgroups(), systemd: None }).await,
            [OrderOutcome::Written, OrderOutcome::Written]
        );
        assert_eq!([node.cpuset("web"), node.cpuset("du")], ["0-1,6-7", "2-5"]);
    }

    #[tokio::test]
    async fn an_owner_stays_put_when_its_neighbour_cannot_be_moved() {
        let node = TestNode::with(&[("du", "2-3")]);
        node.write("web", "cgroup.procs", "7");
        let outcomes = outcomes(Target::Repair { cgroups: node.cgroups(), systemd: None }).await;
        assert!(matches!(outcomes[..], [OrderOutcome::Failed(_), OrderOutcome::Blocked]), "{outcomes:?}");
        assert_eq!(node.cpuset("du"), "2-3");
    }

    #[test]
    fn a_save_that_fails_names_the_store_and_leaves_none() {
        let node = TestNode::with(&[]);
        node.0.write("state/assignments.json.new/in-the-way", "");
        let file = StoreFile::lock(&node.path("state")).unwrap();
        let target = Target::Manage { cgroups: node.cgroups(), store: file, systemd: node.path("systemd") };
        let Finished::Saved(_, Err(error)) = target.run(WorkItem::Job(Job::Save(store()))) else {
            panic!("it was saved")
        };
        assert!(error.raw().contains("assignments.json: "), "{error}");
        drop(target);
        assert!(matches!(StoreFile::lock(&node.path("state")).unwrap().load(), Ok(Stored::Absent)));
    }
}
