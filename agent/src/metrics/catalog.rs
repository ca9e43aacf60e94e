//! Every metric's name, type, labels and meaning. `docs/metrics.md` is generated from this list.

use prometheus_client::metrics::MetricType;

#[derive(Debug)]
pub(super) struct Metric {
    /// Without the prefix, and for a counter without `_total`.
    pub name: &'static str,
    pub kind: MetricType,
    pub labels: &'static [&'static str],
    pub help: &'static str,
}

pub(super) const PREFIX: &str = "pinwarden";

/// Declares each metric's constant, and `ALL`. `..` before the labels stands for those of a container.
macro_rules! catalog {
    (@labels .. $($label:ident)*) => { catalog!(@labels namespace pod container $($label)*) };
    (@labels $($label:ident)*) => { &[$(stringify!($label)),*] };
    ($($constant:ident: $kind:ident $name:ident {$($labels:tt)*} $help:literal;)*) => {
        $(pub(super) const $constant: &Metric = &Metric {
            name: stringify!($name),
            kind: MetricType::$kind,
            labels: catalog!(@labels $($labels)*),
            help: $help,
        };)*
        pub(super) const ALL: &[&Metric] = &[$($constant),*];
    };
}

catalog! {
    VERDICT: Gauge container_verdict {.. verdict}
        "1 for the container's current verdict and 0 for the others.";
    FINDING_ACTIVE: Gauge finding_active {.. kind severity}
        "1 while a finding is active. The container's labels are empty for a finding about the node.";
    INCIDENT_ACTIVE: Gauge incident_active {.. kind}
        "1 while an incident is open, labelled with the finding that caused the others in it.";
    FINDINGS: Counter findings {kind severity}
        "Findings raised, those that ended between two scrapes included.";
    INCIDENTS: Counter incidents {}
        "Incidents opened.";

    CPUSET: Gauge container_cpuset_info {.. promise baseline effective}
        "Always 1. The labels hold the container's CPU lists.";
    AUTHORITY: Gauge container_authority_info {.. authority}
        "Always 1. The label names the allocator that made the promise.";
    PROMISED: Gauge promised_cpus {..}
        "CPUs assigned exclusively to the container.";
    GRANTED: Gauge granted_cpus {..}
        "The CPU request that kubelet granted. Absent while it is not known.";
    EFFECTIVE: Gauge effective_cpus {..}
        "CPUs in the cpuset that the kernel applies to the container.";
    ESCAPED: Counter escaped_seconds {..}
        "CPU time that the container ran outside its promise, while settling too.";
    FOREIGN: Counter foreign_seconds {.. class}
        "CPU time that others ran on the container's promise, while settling too.";
    FOREIGN_LONGEST: Gauge foreign_longest_seconds {.. class}
        "The longest single stretch of foreign time since the agent first saw the container.";
    MIGRATIONS: Counter migrations {.. scope}
        "Moves of the container's threads from one CPU to another.";

    STALLS: Counter stalls {..}
        "Stalls of the container that have ended. This and the next three are absent while it is not watched for them.";
    LOST: Counter lost_seconds {..}
        "Time that others took from the container while it was runnable, in stalls that have ended and in shorter stretches.";
    STALL_ONGOING: Gauge stall_ongoing_seconds {..}
        "How long the container has been in a stall that has not ended, or 0.";
    STALL_THRESHOLD: Gauge stall_threshold_seconds {.. set_by}
        "The container's threshold for stalls, and whether the pod or the node set it.";
    STALL_LENGTHS: Histogram stall_seconds {class}
        "The node's stalls, by the class of their culprit. Those that a storm left unlisted count at their mean length.";

    ACCOUNT: Counter promised_cpu_seconds {.. state}
        "The CPU time of the container's promise, by whether it was used, idle or taken. This and the next are absent while it is not watched.";
    WAITED: Counter waited_seconds {.. class}
        "Time for which the container's threads were runnable and not running, by the class of the culprit. What has none is `unexplained`.";

    RESIZE_STATE: Gauge resize_state {.. state stage}
        "1 for the state of the container's latest resize and the last stage that it reached.";
    RESIZE_TARGET: Gauge resize_target_cpus {..}
        "The CPU request that the latest resize asked for.";
    RESIZE_AGE: Gauge resize_age_seconds {..}
        "Time since the latest resize was requested. Absent once it is done.";
    RESIZE_STAGES: Histogram resize_stage_seconds {stage}
        "Time from a resize's request to each stage that it reached.";

    BLIND: Gauge blind {}
        "1 while promises cannot be verified: a needed source is down, or the agent is not judging.";
    BLIND_BEYOND_CHECKPOINT: Gauge blind_beyond_checkpoint {}
        "1 while the agent is blind for a reason other than kubelet's checkpoint.";
    LAST_JUDGEMENT: Gauge last_judgement_timestamp_seconds {}
        "When the agent last judged the node. 0 before the first time.";
    SOURCE_UP: Gauge source_up {source}
        "1 while a source can be read. A source that does not apply to this run is absent.";
    PROBE_DROPS: Counter probe_drops {reason}
        "Observations that the probes lost.";
    NODE_CPUS: Gauge node_cpus {set}
        "CPUs that are online, reserved, in the shared pool or promised. The shared pool can hold the reserved ones.";
    FREE_CORES: Gauge free_cores {numa}
        "Cores of a NUMA node of which no CPU is reserved or promised. This and the next are absent while that is not known.";
    FREE_CORE_CPUS: Gauge free_core_cpus {numa}
        "The CPUs of those cores: the largest container that gets whole cores on this NUMA node.";
    POLICY: Gauge kubelet_cpu_policy {policy}
        "1 for kubelet's CPU manager policy and 0 for the others.";
    MODE: Gauge mode {mode}
        "1 for the agent's mode and 0 for the others.";
    BUILD: Gauge build_info {version}
        "Always 1. The label holds the agent's version.";

    WRITES: Counter cgroup_writes {file result}
        "Writes by any process to the cgroup files that bear on CPUs.";
    REPAIRS: Counter repairs {result}
        "Attempts by the agent to write a cpuset.";
    PREDICTIONS: Counter admission_predictions {result}
        "Admissions, by whether kubelet chose the CPUs that the engine predicted.";
    EVENTS: Counter events {result}
        "Kubernetes Events that the agent had to send.";
    JOURNAL_FAILURES: Counter journal_failures {}
        "Records that did not reach the journal.";
}
