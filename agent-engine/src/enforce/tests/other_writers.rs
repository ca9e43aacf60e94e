//! `manage` beside exempt pods and stopping containers, by parent slices, and while the agent is away.

use super::bench::Bench;
use super::placement::runtime_container;
use super::*;
use crate::cgroup_path::QosSlice;
use crate::enforce::{KillingEvent, OnNoRoom, Placements, RuntimeContainer, Store, stopping_pod};
use crate::judge::Exemptions;
use crate::pod::{QosClass, Running};
use crate::time::Timestamp;

const SLICE: &str = "/kubepods.slice/kubepods-burstable.slice";

impl Bench {
    /// Starts a Burstable pod in its slice.
    fn start_burstable(&mut self, pod: &str, cpuset: &str) {
        self.view.qos_slices.entry(SLICE.into()).or_default();
        self.view.start(pod, "100m", cpuset);
        self.view.pod(pod).status.qos_class = Some(QosClass::Burstable);
        self.view.container(pod).cgroup = format!("{SLICE}/{pod}").into();
    }

    /// Exempts the pods with the label `pinned=yes`, and gives `pod` that label.
    fn exempt(&mut self, pod: &str) {
        self.settings.exemptions = Exemptions(vec!["ns/pinned=yes".parse().unwrap()]);
        self.view.pod(pod).metadata.labels.insert("pinned".into(), "yes".into());
        self.restart();
    }

    pub(super) fn while_away(&self) -> Placements {
        Placements::stored(&Store::decode(self.disk.as_ref().unwrap().as_bytes()).unwrap(), Exemptions::default())
    }
}

#[test]
fn a_resize_moves_any_number_of_burstable_neighbours_with_one_write() {
    let mut bench = Bench::new();
    bench.view.qos_slices.insert(SLICE.into(), cpus(""));
    assert_eq!(bench.settle(), ["store", "slice 0-1,4-11"]);
    (0..250).for_each(|number| bench.start_burstable(&format!("b{number}"), ""));
    assert!(bench.settle().is_empty());
    assert_eq!(bench.resize("du", "4"), ["store", "web 0-1,6-11", "slice 0-1,6-11", "du 2-5"]);
    let new = RuntimeContainer { slice: Some(QosSlice::Burstable), ..runtime_container("new", None) };
    assert_eq!(new.create(&bench.placements(), OnNoRoom::Reject), Ok(None));
    assert!(new.may_start(&bench.placements()));
}

#[test]
fn an_exempt_pods_cpus_stay_in_its_slice_and_are_promised_to_nobody() {
    let mut bench = Bench::new();
    bench.start_burstable("vm", "4-5");
    bench.exempt("vm");
    bench.resize("du", "4");
    assert_eq!([bench.view.cpuset("du"), bench.view.cpuset("vm")], ["2-3,6-7", "4-5"]);
    assert!(cpus("4-5").is_subset(&bench.view.qos_slices[SLICE]));
    bench.view.end("vm");
    bench.resize("du", "6");
    assert!(bench.manage.assignments().unwrap().withheld.is_empty());
}

#[test]
fn an_exempt_pod_with_no_cpuset_keeps_every_cpu_and_its_neighbours_are_written_one_by_one() {
    let mut bench = Bench::new();
    bench.start_burstable("tuner", "");
    bench.start_burstable("other", "");
    bench.exempt("tuner");
    bench.settle();
    assert_eq!([bench.view.cpuset("tuner"), bench.view.cpuset("other")], ["0-11", "0-1,4-11"]);
}

#[test]
fn while_the_agent_is_away_an_owner_gets_its_cpus_and_nobody_else_does() {
    let placements = Bench::new().while_away();
    for (pod, size, given, is_unplaced) in
        [("du", Some(2), "2-3", false), ("new", Some(2), "0-1,4-11", true), ("small", None, "0-1,4-11", false)]
    {
        let mut container = runtime_container(pod, size);
        container.resources.cpus = container.create(&placements, OnNoRoom::Unpinned).unwrap().unwrap().cpus;
        assert_eq!(
            (&container.resources.cpus, container.would_start_unplaced(&placements)),
            (&cpus(given), is_unplaced)
        );
    }
}

#[test]
fn an_owner_that_started_before_its_cpus_were_given_is_reported_until_it_restarts() {
    let mut bench = Bench::new();
    assert_eq!(bench.notices(), "");
    bench.view.start("early", "2", "");
    for _ in 0..2 {
        bench.restart();
        bench.settle();
        assert_eq!(bench.notices(), "started_unplaced: it started on other CPUs, before it was given 4-5");
    }
    bench.view.containers.remove("early");
    bench.settle();
    assert_eq!(bench.notices(), "");
}

#[test]
fn a_pause_container_that_the_runtime_pinned_or_dropped_is_not_written() {
    let mut bench = Bench::new();
    for (id, cpuset, is_empty) in [("pinned", "0", false), ("dropped", "", true)] {
        let (configured, identity) = (cpus(cpuset), Identity::Sandbox);
        let infra = Container { pod: "web".into(), identity, configured, is_empty, ..Container::default() };
        bench.view.containers.insert(id.into(), infra.into());
    }
    assert!(bench.settle().is_empty());
}

#[test]
fn a_container_is_stopping_from_its_deletion_or_kubelets_event_until_it_exits() {
    let (mut view, at) = (Bench::new().view, |second| Timestamp::from_second(second).unwrap());
    view.pod("du").status.container_statuses[0].state.running = Some(Running { started_at: Some(at(100)) });
    view.pod("du").spec.termination_grace_period_seconds = Some(600);
    let is_stopping = |view: &NodeView, killed: Option<i64>, now| {
        let event = killed.map(|second| KillingEvent { pod: "du".into(), container: "app".into(), at: at(second) });
        stopping_pod(view, event.as_slice(), at(now)).is_some()
    };
    assert!(is_stopping(&view, Some(200), 700));
    assert!(
        !is_stopping(&view, None, 700) && !is_stopping(&view, Some(50), 700) && !is_stopping(&view, Some(200), 2000)
    );
    view.pod("du").metadata.deletion_timestamp = Some(at(800));
    assert!(is_stopping(&view, None, 700));
    view.pods.remove("du");
    assert!(is_stopping(&view, Some(200), 700) && !is_stopping(&view, None, 700));
    view.containers.remove("du");
    assert!(!is_stopping(&view, Some(200), 700));
}
