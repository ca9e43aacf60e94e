use std::collections::BTreeMap;

use super::*;
use crate::cgroup_path::is_within;
use crate::cpuset::CpuSet;
use crate::enforce::{Job, Manage, ManageSettings, Order, OrderOutcome, Store, Stored, carry_out};

use crate::pod::{BASELINE_ANNOTATION, CPUS_ANNOTATION, SIZES_ANNOTATION};
use crate::time::{Duration, Timestamp, after};

/// `manage` with a simulated disk, systemd and cgroups. The agent can be killed at any write.
pub(super) struct Bench {
    pub view: NodeView,
    pub manage: Manage,
    pub disk: Option<String>,
    pub systemd: BTreeMap<ContainerId, CpuSet>,
    pub now: Timestamp,
    /// How many more writes succeed before the agent is killed.
    pub writes_left: usize,
    /// The pod whose cpuset writes fail, or `"disk"` to fail saves of the store.
    pub unwritable: Option<&'static str>,
    /// Every write so far.
    pub log: Vec<String>,
    pub settings: ManageSettings,
}

impl Bench {
    /// A node with `du` on 2 exclusive CPUs and `web` on the shared pool.
    pub(super) fn new() -> Self {
        let settings = ManageSettings { max_shrink_notice: Duration::from_mins(1), ..ManageSettings::default() };
        let (view, manage) =
            (node(CpuPolicy::None), Manage::new(Stored::Absent, settings.clone(), Timestamp::default()));
        let mut bench = Self {
            view,
            manage,
            disk: None,
            systemd: BTreeMap::default(),
            now: Timestamp::default(),
            writes_left: usize::MAX,
            unwritable: None,
            log: Vec::default(),
            settings,
        };
        bench.view.start("du", "2", "");
        bench.view.start("web", "100m", "");
        bench.settle();
        bench
    }

    /// Restarts `manage` from the store on the simulated disk.
    pub(super) fn restart(&mut self) {
        self.writes_left = usize::MAX;
        let stored = match self.disk.as_ref().map(|text| Store::decode(text.as_bytes())) {
            None => Stored::Absent,
            Some(Ok(store)) => Stored::Sound(store),
            Some(Err(error)) => Stored::Damaged(error.to_string().into()),
        };
        self.manage = Manage::new(stored, self.settings.clone(), Timestamp::default());
    }

    /// Simulates `systemctl daemon-reload`, which writes systemd's cpusets back to the cgroups.
    pub(super) fn reload_systemd(&mut self) {
        for (id, cpus) in
            self.systemd.iter().filter(|(id, _)| self.view.containers.contains_key(*id)).collect::<Vec<_>>()
        {
            self.view.set_cpuset(id.raw(), &cpus.to_string());
        }
    }

    /// Logs one write and counts it against `writes_left`. Returns false if the agent was killed first.
    pub(super) fn survives_write(&mut self, write: String) -> bool {
        let lives = self.writes_left > 0;
        self.writes_left = self.writes_left.saturating_sub(1);
        self.log.extend(lives.then_some(write));
        lives
    }

    /// Applies an order to systemd and then to the cgroup, asserting that nobody enters CPUs that are still in use.
    pub(super) fn write(&mut self, order: &Order) -> OrderOutcome {
        let pod = order.container.raw();
        assert!(!order.cpus.is_empty());
        if let Some(slice) = self.view.qos_slices.get_mut(&order.cgroup) {
            slice.clone_from(&order.cpus);
            let inside = self.view.containers.values_mut().filter(|one| is_within(&one.cgroup, &order.cgroup));
            for container in inside.filter(|one| one.configured.is_empty()) {
                Arc::make_mut(container).effective = order.cpus.clone();
            }
            self.log.push(format!("slice {}", order.cpus));
            return OrderOutcome::Written;
        }
        if self.unwritable == Some(pod) || !self.survives_write(format!("systemd {pod}")) {
            return OrderOutcome::Failed("no".into());
        }
        self.systemd.insert(pod.into(), order.cpus.clone());
        let gained = &order.cpus - &self.view.containers[pod].effective;
        let is_owner = |pod: &str| self.manage.assignments().unwrap().get(&key(pod)).is_some();
        let alive =
            self.view.containers.iter().filter(|(_, theirs)| theirs.lifecycle != crate::view::Lifecycle::Exited);
        for (other, theirs) in alive.filter(|(other, _)| is_owner(pod) || is_owner(other.raw())) {
            // An owner that must both leave and enter CPUs goes first, so that the others can follow.
            let is_moving = is_owner(pod) && !order.was.is_subset(&order.cpus);
            assert!(is_moving || !theirs.effective.intersects(&gained), "{pod} enters {gained} while {other} is there");
        }
        if self.survives_write(format!("{pod} {}", order.cpus)) {
            self.view.set_cpuset(pod, &order.cpus.to_string());
        }
        OrderOutcome::Written
    }

    /// Runs `manage` for 20 s or until it is killed, and returns its writes to the store and the cgroups.
    pub(super) fn settle(&mut self) -> Vec<String> {
        self.log.clear();
        for _ in 0..20 {
            self.now = after(self.now, Duration::from_secs(1));
            match self.manage.decide(&self.view, self.now) {
                Some(Job::Save(store)) if self.unwritable == Some("disk") => {
                    self.manage.saved(store, Err("full".into()), self.now);
                }
                Some(Job::Save(store)) if self.survives_write("store".into()) => {
                    assert_eq!(store.fault(), None);
                    self.disk = Some(store.encode());
                    self.manage.saved(store, Ok(()), self.now);
                }
                Some(Job::Write(orders)) => {
                    for (order, outcome) in carry_out(orders, |order| self.write(order)) {
                        self.manage.done(&order, &outcome);
                    }
                }
                _ => {}
            }
            if self.writes_left == 0 {
                break;
            }
            for (uid, values) in self.manage.annotations(&self.view) {
                let annotations = &mut self.view.pod(uid.raw()).metadata.annotations;
                for (name, value) in [
                    (CPUS_ANNOTATION, values.cpus),
                    (BASELINE_ANNOTATION, values.baseline),
                    (SIZES_ANNOTATION, values.sizes),
                ] {
                    annotations.remove(name);
                    annotations.extend(value.map(|value| (name.into(), value.into())));
                }
            }
        }
        self.log.iter().filter(|write| !write.starts_with("systemd")).cloned().collect()
    }

    /// Grants the pod a new CPU request, runs `manage`, and returns its writes.
    pub(super) fn resize(&mut self, pod: &str, cpu: &str) -> Vec<String> {
        self.view.grant(pod, cpu);
        self.settle()
    }

    /// The current notices, one `kind: message` per line.
    pub(super) fn notices(&self) -> String {
        self.manage
            .notices()
            .map(|notice| format!("{}: {}", notice.kind, notice.message))
            .collect::<Vec<_>>()
            .join("\n")
    }

    /// Asserts that every container has its desired cpuset in both its cgroup and systemd.
    pub(super) fn assert_converged(&self, context: &str) {
        let assignments = self.manage.assignments().unwrap();
        for (id, container) in &self.view.containers {
            let due = assignments.due(&container.key().unwrap());
            assert_eq!((&container.effective, &self.systemd[id]), (due, due), "{id}, {context}");
        }
    }
}
