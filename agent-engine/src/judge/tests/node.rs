//! A node of eight CPUs that tests can change step by step.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::cpuset::{Cpu, CpuSet};
use crate::ids::{ContainerId, Pid};
use crate::judge::{Judge, Settings};
use crate::kubelet::config::{CpuPolicy, KubeletConfig};
pub(super) use crate::model::FindingKind::*;
use crate::model::{Assignment, Assignments, Cause, FindingKind, Severity, Source, SourceState, Subject, Tally};
pub(super) use crate::status::Verdict::*;
use crate::status::{Change, Finding, Status, Verdict};
use crate::time::{Duration, Timestamp, after};
use crate::topology::{CoreId, CpuPlace, NumaId, SocketId, UncoreId};
use crate::view::{Activity, Container, CpusetWrite, Identity, Lifecycle, NodeView, Occupant, Run};

/// The settle window with kubelet's defaults, in seconds.
pub(super) const WINDOW: u64 = 25;
pub(super) const CLEAR_AFTER: u64 = 30;
pub(super) const TASK: Pid = Pid(4242);

pub(super) fn cpus(list: &str) -> CpuSet {
    list.parse().unwrap()
}

pub(super) fn subject(pod: &str) -> Subject {
    Subject { namespace: "ran".into(), pod: pod.into(), container: "c".into(), pod_uid: pod.into() }
}

/// A writer process named `comm`, in a systemd service of the same name.
pub(super) fn process(comm: &str) -> Cause {
    Cause {
        pid: Pid(812),
        comm: comm.into(),
        cgroup: format!("/system.slice/{comm}.service").into(),
        ..Cause::default()
    }
}

/// A simulated node and its judge. Each pod has one container, `c`, and its name is also its UID and container ID.
pub(super) struct Node {
    pub view: NodeView,
    pub judge: Judge,
    pub now: Timestamp,
    pub status: Status,
    pub changes: Vec<Change>,
}

impl Node {
    /// A node that has not been judged yet. `du` has long owned CPUs 2-3, and `web` is on the shared pool.
    pub(super) fn unseen(settings: Settings) -> Self {
        let mut view = NodeView::default();
        view.topology.cpus = (cpus("0-7").iter())
            .map(|cpu| (cpu, cpu.number() / 2 * 2, cpu.number() / 4))
            .map(|(cpu, core, half)| CpuPlace {
                cpu,
                core: CoreId(core),
                socket: SocketId(half),
                numa: NumaId(half),
                uncore: UncoreId(half),
            })
            .collect();
        view.policy = Some(CpuPolicy::Static);
        view.kubelet =
            Some(KubeletConfig { cpu_policy: CpuPolicy::Static, reserved_cpus: cpus("0"), ..KubeletConfig::default() });
        view.assignments = Some(Assignments::default());
        view.sources = <Source as strum::IntoEnumIterator>::iter().map(|source| (source, SourceState::Up)).collect();
        let now = Timestamp::from_second(1_800_000_000).unwrap();
        let mut node = Self { view, judge: Judge::new(settings), now, status: Status::default(), changes: Vec::new() };
        node.promise("du", "2-3").pod("du", "2").pod("web", "100m");
        for (pod, effective) in [("du", "2-3"), ("web", "0-1,4-7")] {
            node.start(pod, effective);
            (node.container(pod).created, node.container(pod).started) = (None, None);
        }
        node.assignments().modified = Timestamp::UNIX_EPOCH;
        node
    }

    /// The node of [`Self::unseen`] after one judgement.
    pub(super) fn with(settings: Settings) -> Self {
        let mut node = Self::unseen(settings);
        node.wait(1);
        node
    }

    pub(super) fn new() -> Self {
        Self::with(Settings::default())
    }

    /// Judges once a second for `seconds`, after a round trip of the judge through JSON, as in a replayed snapshot.
    pub(super) fn wait(&mut self, seconds: u64) -> &mut Self {
        self.judge = serde_json::from_value(serde_json::to_value(&self.judge).unwrap()).unwrap();
        for _ in 0..seconds {
            self.view.activity.from = self.now;
            self.now = after(self.now, Duration::from_secs(1));
            let judgement = self.judge.judge(&self.view, self.now);
            self.view.activity = Activity::default();
            self.status = judgement.status;
            self.changes.extend(judgement.changes);
        }
        self
    }

    pub(super) fn assignments(&mut self) -> &mut Assignments {
        self.view.assignments.as_mut().unwrap()
    }

    /// Sets the pod's promise in the checkpoint as kubelet would. An empty list removes the entry.
    pub(super) fn promise(&mut self, pod: &str, list: &str) -> &mut Self {
        let now = self.now;
        let all = self.assignments();
        all.containers.remove(pod);
        if !list.is_empty() {
            all.containers.insert(pod.into(), [("c".into(), Assignment { cpus: cpus(list), baseline: None })].into());
        }
        (all.shared, all.modified) = (&cpus("0-7") - &all.assigned(), now);
        self
    }

    /// Adds or replaces a Guaranteed pod whose request of `cpu` is granted.
    pub(super) fn pod(&mut self, name: &str, cpu: &str) -> &mut Self {
        self.pod_with(name, cpu, |_| {})
    }

    /// Like [`Self::pod`], but `change` edits the pod's JSON first.
    pub(super) fn pod_with(&mut self, name: &str, cpu: &str, change: impl FnOnce(&mut Value)) -> &mut Self {
        let amounts = json!({"cpu": cpu, "memory": "64Mi"});
        let mut pod = json!({
            "metadata": {"name": name, "namespace": "ran", "uid": name},
            "spec": {"containers": [{"name": "c", "resources": {"requests": amounts, "limits": amounts}}]},
            "status": {"phase": "Running", "containerStatuses": [{"name": "c", "allocatedResources": amounts}]},
        });
        change(&mut pod);
        self.view.pods.insert(name.into(), Arc::new(serde_json::from_value(pod).unwrap()));
        self
    }

    /// Starts the pod's container now, with the cpuset `effective`.
    pub(super) fn start(&mut self, pod: &str, effective: &str) -> &mut Self {
        let container = Container {
            pod: pod.into(),
            identity: Identity::Named(subject(pod)),
            cgroup: format!("/kubepods/pod{pod}/{pod}").into(),
            lifecycle: Lifecycle::Running,
            created: Some(self.now),
            started: Some(self.now),
            configured: cpus(effective),
            effective: cpus(effective),
            ..Container::default()
        };
        self.view.containers.insert(pod.into(), Arc::new(container));
        self
    }

    pub(super) fn container(&mut self, pod: &str) -> &mut Container {
        Arc::make_mut(self.view.containers.get_mut(pod).unwrap())
    }

    /// Simulates the process `comm` writing `list` to the pod's cpuset.
    pub(super) fn write(&mut self, pod: &str, list: &str, comm: &str) -> &mut Self {
        let container = self.container(pod);
        (container.configured, container.effective) = (cpus(list), cpus(list));
        let (cgroup, at) = (container.cgroup.clone(), after(self.now, Duration::from_millis(500)));
        self.view.activity.writes.push(CpusetWrite { at, cgroup, applied: Some(cpus(list)), writer: process(comm) });
        self
    }

    /// Simulates `occupant` running on `cpu` for half a second.
    pub(super) fn occupy(&mut self, occupant: Occupant, cpu: u32) -> &mut Self {
        let time = Duration::from_millis(500);
        let tally = Tally { time, count: 1, longest: time };
        self.view.activity.runs.push(Run {
            cpu: Cpu::try_from(cpu).unwrap(),
            occupant,
            pid: TASK,
            comm: "task".into(),
            tally,
        });
        self
    }

    /// Simulates the pod's container running on `cpu` for half a second.
    pub(super) fn run(&mut self, pod: &str, cpu: u32) -> &mut Self {
        self.occupy(Occupant::Container(ContainerId::from(pod)), cpu)
    }

    /// Marks `source` as down.
    pub(super) fn fail(&mut self, source: Source) -> &mut Self {
        self.view.sources.insert(source, SourceState::Down("away".into()));
        self
    }

    pub(super) fn verdict(&self, pod: &str) -> Option<Verdict> {
        self.status.containers.iter().find(|status| status.subject.pod.raw() == pod).map(|status| status.verdict)
    }

    /// The kinds of the open findings.
    pub(super) fn active(&self) -> Vec<FindingKind> {
        self.status.findings.iter().map(|finding| finding.kind).collect()
    }

    /// The open finding of this kind. Panics if there is none.
    pub(super) fn finding(&self, kind: FindingKind) -> &Finding {
        let found = self.status.findings.iter().find(|finding| finding.kind == kind);
        found.unwrap_or_else(|| panic!("no {kind} among {:?}", self.active()))
    }

    /// The command name of the process blamed for the open finding of this kind.
    pub(super) fn writer(&self, kind: FindingKind) -> Option<&str> {
        self.finding(kind).cause.as_ref().map(|cause| cause.comm.raw())
    }

    /// Every violation that has ever opened, however briefly.
    pub(super) fn violations(&self) -> Vec<FindingKind> {
        let opened = self.changes.iter().filter_map(|change| match change {
            Change::FindingOpened(finding) if finding.severity == Severity::Violation => Some(finding.kind),
            _ => None,
        });
        opened.collect()
    }

    /// Waits two settle windows, then asserts that no violation ever opened and that every promise is held.
    #[track_caller]
    pub(super) fn assert_quiet(&mut self) {
        self.wait(2 * WINDOW);
        assert_eq!(self.violations(), []);
        assert!(!self.status.containers.is_empty());
        assert!(self.status.containers.iter().all(|status| status.verdict == Held), "{:?}", self.status.containers);
    }
}
