//! Every public item of 0.1.0, listed from rustdoc's JSON. `It` is the type that a line is about.
#![allow(unused, deprecated, clippy::all, clippy::pedantic, reason = "this only has to compile")]

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use agent_common::{CGROUP_V1, Comm, Constants, EventHeader, EventTag, Field, Kernel, LONG_TEXT, MAP_ENTRIES, MAX_OWNERS,
    Migrations as AgentCommonMigrations, Ownership, PLACEHOLDER, RING_BYTES, RunKey, RunTotal, Shared, Signals, Slot,
    Task, offends, with_fields};
use agent_engine as _;
use agent_engine::alloc::{Action, Agreement, Audit, Caveat, Caveats, ConfigError as AllocConfigError, Decision, Grant,
    Holding, Misalignment, Node as AllocNode, NodeError, Outcome as AllocOutcome, Reason, Refusal, Requests, Retried,
    Rules, Step, Victims, misalignment, parse_version, reserved_cpus, resize_order, with_cpus};
use agent_engine::alloc::eligibility::{Obstacle, Placement, Resource, looks_pinned, placement, pod_set_size, qos_class};
use agent_engine::alloc::plan::{Decider, Forecast, Plan, PlanError, Question, name_of, plan};
use agent_engine::alloc::scenario::{SIZE_LIMIT, Scenario, ScenarioError, Simulation};
use agent_engine::alloc::parts::{Chooser, Hint, Merger, NumaMask, PolicyOption};
use agent_engine::cgroup_path::{Place, classify, container_root, is_container_id, is_within,
    parent as cgroup_path_parent, runtime_subgroup};
use agent_engine::cpuset::{CPU_LIMIT, Cpu, CpuListError, CpuSet};
use agent_engine::enforce::{Allowance, Annotations, Job, Manage, Order, Outcome as EnforceOutcome, Pause, Repair, Store,
    StoreError, Stored, carry_out};
use agent_engine::ids::{CgroupId, CgroupPath, ContainerId, ContainerKey, ContainerName, Namespace, NodeName, Pid,
    PodName, PodUid};
use agent_engine::judge::{Exemptions, Judge, Judgement, RememberedBaseline, Selector, SelectorError,
    Settings as JudgeSettings, Share, ShareError, Snapshot, SnapshotError};
use agent_engine::kubelet::{StateError, refusal};
use agent_engine::kubelet::allocated::{AllocatedPods, decode as allocated_decode, encode};
use agent_engine::kubelet::checkpoint::{Checkpoint as CheckpointCheckpoint, Checksum, Format as CheckpointFormat,
    decode as checkpoint_decode, encode_v2, encode_v4};
use agent_engine::kubelet::config::{CpuPolicy, CpuPolicyIter, KubeletConfig, KubeletVersion, MemoryPolicy, Options,
    TopologyPolicy, TopologyPolicyIter, TopologyScope, TopologyScopeIter};
use agent_engine::kubelet::settings::{Flags, Settings as SettingsSettings, SettingsError};
use agent_engine::ledger::{Exemption, History, Ledger, Memory, PromiseReport, Purpose, Record, Report, SealError,
    Seconds, Write, WriteResult as LedgerWriteResult};
use agent_engine::pod::{BASELINE_ANNOTATION, CPUS_ANNOTATION, Condition, ContainerReport, ContainerRole, ContainerSpec,
    ContainerState, Metadata, NOISE_BUDGET_ANNOTATION, Phase, Pod, PodSpec, PodStatus, QosClass, REPAIR_ANNOTATION,
    RESIZE_GATES_ANNOTATION, ResizeRestart, ResizeRule, ResourceList, Resources, RestartPolicy, Running, Terminated};
use agent_engine::quantity::{Quantity, QuantityError};
use agent_engine::status::{Cause, Change, ContainerStatus, Effect, Finding, FindingKind, ForeignClass, ForeignClassIter,
    Incident, IncidentId, MigrationScope, MigrationScopeIter, NoiseKind, NoiseShare, Resize, ResizeStage, ResizeState,
    Severity, StageReached, Status, Subject, Tally, Verdict, VerdictIter};
use agent_engine::text::Text;
use agent_engine::time::{Duration, Timestamp, after, between, spoken};
use agent_engine::time::seconds::{deserialize, serialize};
use agent_engine::timeline::Timelines;
use agent_engine::topology::{CoreId, CpuPlace, NumaId, SocketId, Topology, UncoreId};
use agent_engine::view::{Activity, AllocatedPod, Assignment, Assignments, ChildCgroup, Container, CpuLoad, CpusetWrite,
    Identity, Interrupts, Join, Lifecycle, Migrations as ViewMigrations, Mode, ModeIter, NodeView, Notice, Occupant,
    Quietness, Quota, Run, Source, SourceIter, SourceState, Threads, Witness};
use pinwarden as _;
use pinwarden::cli::{Cli, main};
use pinwarden::cli::flags::{JudgeFlags, NodeFlags, StateDir, parse_span};
use pinwarden::cli::output::{Format as AgentOutputFormat, Output, print};
use pinwarden::clock::{from_monotonic, monotonic, now};
use pinwarden::cpu_map::CpuMap;
use pinwarden::enforce::{EnforceError, EnforceFlags, Enforcer, Released, SystemdSocket, release};
use pinwarden::events::Events;
use pinwarden::input::{InputError, Problem as AgentInputProblem, SizeLimit, read_argument, read_bytes, read_text};
use pinwarden::journal::{Journal, read as agent_journal_read};
use pinwarden::metrics::{EventResult, Metrics, PredictionResult, RepairResult, WriteResult as AgentMetricsWriteResult,
    WrittenFile};
use pinwarden::node::{Enforcement, Node as AgentNodeNode};
use pinwarden::probes::{Actor, Collected, DropReason, Event, EventKind, Hierarchy, Moved, Owner, ProbeError, ProbeSetup,
    Probes, RawRun, Who, WriteProbe};
use pinwarden::probes::btf::{Btf, BtfError};
use pinwarden::published::{Latest, Published};
use pinwarden::run::{agent, once};
use pinwarden::server::{Server, ServerError, Serving};
use pinwarden::server::client::{ClientError, Problem as AgentClientProblem, snapshot, status, view};
use pinwarden::sources::STATE_FILE_LIMIT;
use pinwarden::sources::allocated::{read as agent_allocated_read};
use pinwarden::sources::api::{client, describe};
use pinwarden::sources::cgroups::{Cgroupfs, Version};
use pinwarden::sources::checkpoint::{Checkpoint as AgentCheckpointCheckpoint, CheckpointError, FILE_NAME,
    read as agent_checkpoint_read};
use pinwarden::sources::kubelet::{ConfigError as AgentKubeletConfigError, Kubelet, find, read_config};
use pinwarden::sources::log_links::{dir, read as agent_log_links_read, read_wanted};
use pinwarden::sources::pod_resources::ask;
use pinwarden::sources::pods::{PodUpdate, PodsError, list, watch};
use pinwarden::sources::procfs::{MountNamespace, Thread, cpu_times, interrupts, mask, mount_namespace,
    parent as agent_procfs_parent, processes, thread, threads_of};
use pinwarden::sources::topology::{isolated, online, read as agent_topology_read};
use pinwarden::sources::watch::DirWatch;

use crate::items::{any, fields, functions, methods, variants};

type Shared32 = Shared<u32>;
type Shared64 = Shared<u64>;

/// Another crate's type, which has only the methods that the traits had.
struct Outside;

impl Kernel for Outside {
    fn now(&self) -> u64 { any() }
    fn fence(&self, _: &Shared64) {}
    fn home(&self, _: u32) -> Option<u64> { any() }
    fn owns(&self, _: u64, _: u32) -> Option<bool> { any() }
    fn incoming_comm(&self) -> Comm { any() }
    fn outgoing_comm(&self) -> Comm { any() }
    fn spill(&self, _: usize, _: &RunKey, _: &RunTotal) {}
}

impl Enforcement for Outside {
    fn mode(&self) -> Mode { any() }
    fn assignments(&self) -> Option<Assignments> { any() }
    fn config(&self, _: Option<KubeletConfig>) -> Option<KubeletConfig> { any() }
    fn notices(&self) -> Vec<Notice> { any() }
    fn prefers_quiet(&self) -> bool { any() }
}

fn never_called() {
    fields!(EventHeader: at: u64, cgroup: u64, result: i64, text_len: u64, actor_cgroup: u64, actor_comm: Comm,
        actor_tgid: u32, tid: u32, tag: u32, padding: u32, file: [u8; 32]);
    variants!(EventTag: Write, Created, Removed, ProcessAttached, ThreadAttached, Exec);
    methods!(EventTag: from_raw(u32) -> Option<It>);
    variants!(Field: TaskPid, TaskTgid, TaskFlags, TaskComm, TaskCgroups, TaskOnCpu, TaskCpu, TaskParent, TaskFs,
        FsRoot, SetDefault, SetControllers, StateCgroup, CgroupNode, CgroupRoot, RootId, RootControllers, NodeId,
        NodeParent, NodeName, NodePrivate, FileNode);
    methods!(Field: location(It) -> (&str, &[&str]));
    let _ = (Field::ALL);
    fields!(AgentCommonMigrations: inside: Shared<u64>, cross_numa: Shared<u64>, outside: Shared<u64>);
    fields!(Ownership: row: u32, inherited: u32);
    fields!(RunKey: cgroup: u64, home: u64, cpu: u32, kernel_thread: u32);
    fields!(RunTotal: nanos: u64, count: u64, longest: u64, comm: Comm, tgid: u64);
    methods!(RunTotal: add(&mut It, &It));
    methods!(Shared32: get(&It) -> u32, set(&It, u32), take(&It) -> u32, as_ptr(&It) -> _);
    methods!(Shared64: get(&It) -> u64, set(&It, u64), take(&It) -> u64, as_ptr(&It) -> _);
    fields!(Signals: unannounced: Shared<u64>, ring_full: Shared<u64>, runs_full: Shared<u64>,
        cgroups_full: Shared<u64>);
    fields!(Slot: sequence: Shared<u64>, since: Shared<u64>, cgroup: Shared<u64>, home: Shared<u64>, tid: Shared<u32>,
        tgid: Shared<u32>, kernel_thread: Shared<u32>, judged: Shared<u32>, comm: [Shared<u64>; 2], claim: Shared<u64>,
        ended_claim: Shared<u64>, ended_at: Shared<u64>, generation: Shared<u32>, promised: Shared<u32>,
        following: Shared<u32>, half: Shared<u32>, numa_node: Shared<u32>);
    methods!(Slot: switch(&It, &Task, &Outside), key(&It, u32) -> RunKey, take_closed(&It, usize, u32) -> _,
        take_spilled(&It, usize) -> bool);
    fields!(Task: cgroup: u64, tid: u32, tgid: u32, kernel_thread: u32, cpu: u32);
    variants!(Action: Admit, Resize, Remove, Ungate);
    variants!(Agreement: Agreed, Disagreed { pod, detail, .. }, NotComparable(_));
    methods!(Audit: advance(&mut It, &NodeView) -> Vec<Agreement>);
    variants!(Caveat: Devices, MemoryManager, OverwrittenWinner, KubeletHangs, SearchCut);
    variants!(AllocConfigError: NoCpus, UnknownOption(_), BadValue { setting, name, value, expected, .. },
        GateOff(_, _), Conflict(_, _), CannotAlignBySocket(_), UnknownTopologyOption(_),
        TooManyNodes { nodes, allowed, .. }, NodeIdTooHigh, ReservedOutside(_), ReservedTooMany(_));
    fields!(Decision: outcome: AllocOutcome, refusal: Option<Refusal>, caveats: Caveats, restarts: Vec<ContainerName>);
    fields!(Grant: cpus: CpuSet, baseline: CpuSet);
    methods!(Grant: new(CpuSet) -> It, kept_for(&It, usize) -> Result<&CpuSet, Refusal>);
    fields!(Holding: containers: BTreeMap<ContainerName, Grant>, pod_set: Option<Grant>,
        pooled: BTreeMap<ContainerName, CpuSet>);
    methods!(Holding: cpus(&It) -> CpuSet, entries(&It) -> _);
    variants!(Misalignment: SplitCores(_), SpansNodes { policy, used, allowed, .. });
    methods!(AllocNode: new(&Topology, &KubeletConfig) -> Result<It, AllocConfigError>,
        set_allocatable(&mut It, ResourceList), prefer_quiet(&mut It, &BTreeMap<Cpu, Quietness>),
        shared(&It) -> &CpuSet, reserved(&It) -> &CpuSet, holding(&It, &PodUid) -> Option<&Holding>, holdings(&It) -> _,
        restore(&mut It, &PodUid, Pod, Holding) -> Result<(), NodeError>,
        admit(&mut It, &PodUid, Pod) -> Result<Decision, NodeError>,
        resize(&mut It, &PodUid, Pod) -> Result<Decision, NodeError>, remove(&mut It, &PodUid) -> bool,
        set_gates(&mut It, &PodUid, Vec<Text>) -> Result<(), NodeError>, retry(&mut It) -> Vec<(PodUid, Decision)>,
        victims(&It, &PodUid) -> Option<Victims>, owners(&It, &PodUid) -> Vec<(Option<&ContainerName>, CpuSet)>);
    variants!(NodeError: UnknownPod(_), DuplicatePod(_), OutsideTopology(_), Overlap(_, _));
    variants!(AllocOutcome: Applied, Rejected, Deferred, Infeasible, Gated);
    variants!(Reason: NotEnoughCpus, SmtAlignment, TopologyAffinity, BelowBaseline, BaselineNotSubset,
        SharedToExclusive, ExclusiveToShared, InitContainer, PodLevelResources, EmptyPodSharedPool, ExceedsPodBudget,
        ExceedsAllocatable, NodeFull, QosChange, Invalid, StaticMemoryManager, AccountingError, ResizeGates, NotOnNode);
    fields!(Refusal: reason: Reason, message: String);
    fields!(Requests: desired: Quantity, allocated: Quantity, actual: Quantity);
    fields!(Retried: pod: Text, outcome: AllocOutcome, reason: Option<Reason>, message: Option<String>,
        cpus: BTreeMap<ContainerName, CpuSet>, restarts: Vec<ContainerName>);
    variants!(Rules: V1_36, V1_38);
    methods!(Rules: of(Option<KubeletVersion>) -> It, version(It) -> KubeletVersion);
    fields!(Step: action: Action, pod: Text, outcome: AllocOutcome, reason: Option<Reason>, message: Option<String>,
        cpus: BTreeMap<ContainerName, CpuSet>, baselines: BTreeMap<ContainerName, CpuSet>, pod_set: Option<CpuSet>,
        pod_shared: Option<CpuSet>, shared: CpuSet, requests: BTreeMap<ContainerName, Requests>,
        restarts: Vec<ContainerName>, exact: bool, inexact_reason: Option<String>, retried: Vec<Retried>,
        refused: Vec<Retried>, would_fit_without: Vec<Text>, fewest: Option<bool>, quietness: BTreeMap<Cpu, Quietness>);
    fields!(Victims: pods: Vec<PodUid>, smallest: bool);
    fields!(Obstacle: container: Option<ContainerName>, field: String);
    variants!(Placement: Shared, Exclusive(_), PodPool);
    methods!(Placement: count(It) -> usize);
    variants!(Resource: Cpu, Memory);
    variants!(Decider: ApiServer, Kubelet, Pinwarden);
    fields!(Forecast: decided_by: Decider, outcome: AllocOutcome, cpus: BTreeMap<ContainerName, CpuSet>,
        message: String);
    fields!(Plan: step: Step, container: ContainerName, this_node: Forecast, before: AllocNode, after: AllocNode);
    variants!(PlanError: Blind(_), UnknownPod(_, _), WhichContainer(_), Config(_), State(_));
    fields!(Question: namespace: Namespace, pod: PodName, container: Option<ContainerName>, cpus: Quantity,
        prefer_quiet: bool, version: Option<KubeletVersion>);
    methods!(Scenario: parse(&str) -> Result<It, ScenarioError>, topology(&It) -> Option<&Topology>);
    methods!(Simulation: new(Scenario, &Topology, BTreeMap<Cpu, Quietness>) -> Result<It, ScenarioError>,
        prefer_quiet(&mut It) -> bool, node(&It) -> &AllocNode);
    methods!(Chooser: new(&Topology, Rules, BTreeSet<PolicyOption>) -> It, in_groups_of(It, usize) -> It,
        take(&It, &CpuSet, Option<&CpuSet>, usize, usize, &mut Caveats) -> Result<CpuSet, Refusal>,
        take_aligned(&It, &CpuSet, Option<&CpuSet>, usize, Option<NumaMask>, &mut Caveats) -> Result<CpuSet, Refusal>,
        check_whole_cores(&It, usize, usize, &CpuSet, &CpuSet) -> Result<(), Refusal>);
    fields!(Hint: mask: Option<NumaMask>, preferred: bool);
    fields!(Merger: policy: TopologyPolicy, all_nodes: NumaMask, distances: Option<&BTreeMap<NumaId, Vec<u32>>>);
    methods!(Merger: merge(&It, &[Vec<Hint>]) -> Hint, admits(&It, Hint) -> bool);
    variants!(PolicyOption: FullPcpusOnly, DistributeCpusAcrossNuma, AlignBySocket, DistributeCpusAcrossCores,
        StrictCpuReservation, PreferAlignCpusByUncorecache);
    variants!(Place: Host, Pod(_), Helper(_), Container { pod, id, root, .. });
    methods!(Cpu: number(It) -> u32, index(It) -> usize);
    variants!(CpuListError: NotANumber(_), TooHigh(_), Backwards(_, _), TooLong);
    methods!(CpuSet: new() -> It, insert(&mut It, Cpu), remove(&mut It, Cpu), contains(&It, Cpu) -> bool,
        len(&It) -> usize, is_empty(&It) -> bool, is_subset(&It, &It) -> bool, intersects(&It, &It) -> bool,
        count_common(&It, &It) -> usize, iter(&It) -> _, first(&It) -> Option<Cpu>, words(&It) -> &[u64]);
    methods!(Allowance: new(u32, Duration) -> It, take(&mut It, Timestamp) -> bool, is_full(&It, Timestamp) -> bool);
    fields!(Annotations: cpus: Option<String>, baseline: Option<String>);
    methods!(Annotations: of(&Pod) -> It);
    variants!(Job: Save(_), Write(_));
    methods!(Manage: new(Stored, Exemptions, Timestamp) -> It, assignments(&It) -> Option<&Assignments>,
        notices(&It) -> _, pause(&It) -> Option<&Pause>, annotations(&It, &NodeView) -> BTreeMap<PodUid, Annotations>,
        decide(&mut It, &NodeView, Timestamp) -> Option<Job>, saved(&mut It, Store, Result<(), Text>, Timestamp),
        done(&mut It, &Order, &EnforceOutcome));
    fields!(Order: container: ContainerId, subject: Subject, cgroup: CgroupPath, purpose: Purpose, was: CpuSet,
        cpus: CpuSet);
    methods!(Order: record(&It, &EnforceOutcome, Timestamp) -> Option<Write>);
    variants!(EnforceOutcome: Written, DryRun, Unneeded, Unsaved(_), Failed(_), Blocked);
    variants!(Pause: Source(_), Policy(_), Disputed, NoConfig, BadConfig(_));
    methods!(Repair: new(JudgeSettings, Pid) -> It, notices(&It) -> &[Notice], wants_witness(&It) -> bool,
        observe(&mut It, &NodeView, Timestamp),
        decide(&mut It, &NodeView, &Status, Timestamp) -> Result<Vec<Order>, Pause>,
        done(&mut It, &Order, &EnforceOutcome, Timestamp));
    methods!(Store: encode(&It) -> String, decode(&[u8]) -> Result<It, StoreError>);
    variants!(StoreError: Newer(_), Damaged(_));
    variants!(Stored: Sound(_), Absent, Damaged(_));
    fields!(CgroupId: 0: u64);
    methods!(CgroupPath: raw(&It) -> &str);
    methods!(ContainerId: raw(&It) -> &str);
    fields!(ContainerKey: pod: PodUid, container: ContainerName);
    methods!(ContainerName: raw(&It) -> &str);
    methods!(Namespace: raw(&It) -> &str);
    methods!(NodeName: raw(&It) -> &str);
    fields!(Pid: 0: u32);
    methods!(PodName: raw(&It) -> &str);
    methods!(PodUid: raw(&It) -> &str);
    fields!(Exemptions: 0: Vec<Selector>);
    methods!(Exemptions: covers(&It, &Subject, Option<&Pod>) -> bool);
    methods!(Judge: new(JudgeSettings) -> It, settings(&It) -> &JudgeSettings,
        resume(&mut It, Vec<(ContainerKey, RememberedBaseline)>, Vec<Incident>, Timestamp),
        judge(&mut It, &NodeView, Timestamp) -> Judgement);
    fields!(Judgement: status: Status, changes: Vec<Change>);
    fields!(RememberedBaseline: container: ContainerId, cpus: CpuSet);
    fields!(JudgeSettings: settle: Option<Duration>, clear_after: Duration, noise_budget: Option<Share>,
        exemptions: Exemptions);
    methods!(JudgeSettings: settle_window(&It, &NodeView) -> Duration);
    methods!(Share: of(It, Duration) -> Duration);
    methods!(Snapshot: new(Arc<Judge>, Arc<NodeView>, Timestamp) -> It, parse(&str) -> Result<It, SnapshotError>,
        replay(&It) -> Status);
    variants!(SnapshotError: Malformed(_), UnknownVersion(_));
    variants!(StateError: Damaged(_), UnknownFormat(_));
    fields!(CheckpointCheckpoint: format: CheckpointFormat, checksum: Checksum, policy: Text, assignments: Assignments,
        by_container_id: BTreeMap<ContainerId, CpuSet>, unknown_field: Option<Text>);
    variants!(Checksum: Valid, Invalid, Absent);
    variants!(CheckpointFormat: V1, V2, V3, V4);
    variants!(CpuPolicy: None, Static);
    fields!(KubeletConfig: version: Option<KubeletVersion>, cpu_policy: CpuPolicy, cpu_policy_options: Options,
        reconcile_period: Duration, topology_policy: TopologyPolicy, topology_scope: TopologyScope,
        topology_policy_options: Options, memory_policy: MemoryPolicy, reserved_cpus: CpuSet, reserved_amount: Quantity,
        cfs_quota: bool, feature_gates: BTreeMap<Text, bool>);
    methods!(KubeletConfig: gate_is_on(&It, &str) -> bool);
    fields!(KubeletVersion: major: u16, minor: u16);
    variants!(MemoryPolicy: None, Static);
    fields!(Options: 0: BTreeMap<Text, Text>);
    methods!(Options: is_on(&It, &str) -> bool, span(&It, &str) -> Option<Duration>);
    variants!(TopologyPolicy: None, BestEffort, Restricted, SingleNumaNode);
    variants!(TopologyScope: Container, Pod);
    fields!(Flags: 0: Vec<String>);
    methods!(Flags: value(&It, &str) -> Option<&str>, values(&It, &str) -> Vec<&str>);
    methods!(SettingsSettings: add_file(&mut It, _) -> Result<(), SettingsError>, add_flags(&mut It, &Flags),
        config(&It) -> Result<KubeletConfig, SettingsError>);
    variants!(SettingsError: WrongKind, BadValue { name, value, cause, .. });
    fields!(Exemption: subject: Subject, reason: Option<Text>, seconds: Duration);
    methods!(History: read(&mut It, &[u8]), memory(&It) -> Memory, report(&It, Timestamp, Timestamp) -> Report);
    methods!(Ledger: resume(&History) -> It, advance(&mut It, &Status, &[Change]) -> Vec<Record>,
        alive(&It) -> Option<Record>, restate(&It) -> Vec<Record>);
    fields!(Memory: baselines: BTreeMap<ContainerKey, (ContainerId, CpuSet)>, open_incidents: Vec<Incident>);
    fields!(PromiseReport: subject: Subject, cpus: CpuSet, from: Timestamp, to: Option<Timestamp>, seconds: Seconds,
        unknown_because: BTreeSet<Text>);
    variants!(Purpose: Mend, Evict, GiveBack, Place);
    variants!(Record: Span(_), Incident(_), Write(_), Alive(_));
    methods!(Record: line(&It) -> String, parse(&[u8]) -> Result<It, SealError>);
    fields!(Report: from: Timestamp, to: Timestamp, last_record: Option<Timestamp>, promises: Vec<PromiseReport>,
        incidents: Vec<Incident>, exemptions: Vec<Exemption>, writes: Vec<Write>, not_covered: [&str; 4],
        damaged_records: usize, newer_records: usize);
    variants!(SealError: Newer(_), Checksum, Shape(_));
    fields!(Seconds: held: Duration, settling: Duration, broken: Duration, unknown: Duration, exempt: Duration);
    methods!(Seconds: total(It) -> Duration);
    fields!(Write: at: Timestamp, subject: Subject, cgroup: CgroupPath, purpose: Purpose, was: CpuSet, cpus: CpuSet,
        result: LedgerWriteResult, error: Option<Text>);
    variants!(LedgerWriteResult: Ok, Failed, DryRun);
    fields!(Condition: kind: Text, status: Text, reason: Text, message: Text, last_transition_time: Option<Timestamp>,
        observed_generation: Option<i64>);
    fields!(ContainerReport: name: ContainerName, container_id: Option<Text>, state: ContainerState, restart_count: u32,
        allocated_resources: ResourceList, resources: Option<Resources>);
    methods!(ContainerReport: id(&It) -> Option<ContainerId>);
    variants!(ContainerRole: Init, Sidecar, App, Ephemeral);
    fields!(ContainerSpec: name: ContainerName, resources: Resources, restart_policy: Option<RestartPolicy>,
        resize_policy: Vec<ResizeRule>);
    fields!(ContainerState: running: Option<Running>, terminated: Option<Terminated>);
    fields!(Metadata: name: PodName, namespace: Namespace, uid: Text, generation: Option<i64>,
        creation_timestamp: Option<Timestamp>, deletion_timestamp: Option<Timestamp>, labels: BTreeMap<Text, Text>,
        annotations: BTreeMap<Text, Text>);
    variants!(Phase: Pending, Running, Succeeded, Failed, Unknown);
    fields!(Pod: metadata: Metadata, spec: PodSpec, status: PodStatus);
    methods!(Pod: kubelet_uid(&It) -> PodUid, is_static(&It) -> bool, annotation(&It, &str) -> Option<&Text>,
        resize_gates(&It) -> _, containers(&It) -> _,
        container(&It, &ContainerName) -> Option<(ContainerRole, &ContainerSpec)>, reports(&It) -> _,
        report(&It, &ContainerName) -> Option<&ContainerReport>, has_pod_budget(&It) -> bool, is_ending(&It) -> bool);
    fields!(PodSpec: init_containers: Vec<ContainerSpec>, containers: Vec<ContainerSpec>,
        ephemeral_containers: Vec<ContainerSpec>, resources: Option<Resources>, overhead: ResourceList,
        priority: Option<i32>, scale_down_grace_period_seconds: Option<u32>);
    fields!(PodStatus: phase: Phase, qos_class: Option<QosClass>, observed_generation: Option<i64>,
        conditions: Vec<Condition>, resize: Option<Text>, init_container_statuses: Vec<ContainerReport>,
        container_statuses: Vec<ContainerReport>, ephemeral_container_statuses: Vec<ContainerReport>,
        allocated_resources: ResourceList);
    variants!(QosClass: Guaranteed, Burstable, BestEffort);
    variants!(ResizeRestart: NotRequired, RestartContainer);
    fields!(ResizeRule: resource_name: Text, restart_policy: ResizeRestart);
    fields!(ResourceList: 0: BTreeMap<Text, Quantity>);
    methods!(ResourceList: cpu(&It) -> Option<Quantity>, memory(&It) -> Option<Quantity>);
    fields!(Resources: requests: ResourceList, limits: ResourceList);
    variants!(RestartPolicy: Always, Other);
    fields!(Running: started_at: Option<Timestamp>);
    fields!(Terminated: exit_code: i32);
    methods!(Quantity: from_milli(u64) -> It, from_whole(usize) -> It, milli(It) -> u128, whole(It) -> Option<usize>,
        rounded_up(It) -> usize, as_f64(It) -> f64, saturating_sub(It, It) -> It);
    let _ = (Quantity::ZERO);
    variants!(QuantityError: Malformed(_), OutOfRange(_));
    fields!(Cause: pid: Pid, comm: Text, cgroup: CgroupPath, value: Option<Text>);
    methods!(Cause: is_same_writer(&It, &It) -> bool);
    variants!(Change: FindingOpened(_), FindingClosed(_), IncidentOpened(_), IncidentGrew(_), IncidentClosed(_),
        BadAnnotation { pod, problem, .. }, ResizeReached { subject, stage, since_request, .. });
    fields!(ContainerStatus: subject: Subject, id: ContainerId, verdict: Verdict, reason: Option<Text>, promise: CpuSet,
        baseline: CpuSet, effective: CpuSet, granted: Option<Quantity>, effect: Effect, resizes: Vec<Resize>);
    fields!(Effect: escaped: Tally, foreign: BTreeMap<ForeignClass, Tally>, migrations: BTreeMap<MigrationScope, u64>,
        noise: Vec<NoiseShare>);
    fields!(Finding: kind: FindingKind, severity: Severity, subject: Subject, cpus: CpuSet, since: Timestamp,
        message: Text, cause: Option<Cause>, other_causes: Vec<Cause>, time: Option<Tally>, next_step: Text,
        incident: Option<IncidentId>);
    variants!(FindingKind: CpuOffline, PromiseMoved, BaselineLost, Unpinned, SizeMismatch, Misaligned, CpusetDrift,
        Overlap, Escape, Intrusion, CheckpointInvalid, RepairContested, ResizeRefused, StoreRebuilt, Throttled,
        IdleCpus, Stranded, LooksPinned, Noise);
    methods!(FindingKind: severity(It) -> Severity);
    variants!(ForeignClass: Container, Sandbox, Host, Kernel);
    fields!(Incident: id: IncidentId, opened: Timestamp, closed: Option<Timestamp>, findings: Vec<Finding>);
    fields!(IncidentId: 0: u64);
    variants!(MigrationScope: Inside, CrossNuma, Outside);
    variants!(NoiseKind: Unit, Sandbox, KernelThread, Interrupt);
    fields!(NoiseShare: kind: NoiseKind, name: Text, tally: Tally);
    fields!(Resize: from: Quantity, to: Quantity, state: ResizeState, stages: Vec<StageReached>, reason: Option<Text>);
    variants!(ResizeStage: Requested, Gated, Deferred, Infeasible, Allocated, PromiseChanged, CpusetWritten,
        NeighboursGone, QuotaRight, ThreadsMoved);
    variants!(ResizeState: Waiting, Infeasible, Applying, Done, Replaced);
    variants!(Severity: Violation, Advisory);
    fields!(StageReached: stage: ResizeStage, at: Timestamp);
    fields!(Status: node: NodeName, mode: Mode, at: Timestamp, policy: Option<CpuPolicy>, shared: CpuSet,
        reserved: CpuSet, containers: Vec<ContainerStatus>, findings: Vec<Finding>,
        sources: BTreeMap<Source, SourceState>, blind: Vec<Text>, topology: Topology);
    fields!(Subject: namespace: Namespace, pod: PodName, container: ContainerName, pod_uid: PodUid);
    methods!(Subject: is_node(&It) -> bool, key(&It) -> ContainerKey);
    fields!(Tally: time: Duration, count: u64, longest: Duration);
    methods!(Tally: add(&mut It, It));
    variants!(Verdict: Held, Settling, Broken, Unknown, Exempt);
    methods!(Text: from_c_bytes(&[u8]) -> It, excerpt(&str) -> It, raw(&It) -> &str, is_empty(&It) -> bool);
    methods!(Timelines: advance(&mut It, &NodeView, Timestamp) -> Vec<Change>,
        resizes(&It, &ContainerKey) -> Vec<Resize>, shrink_delay(&It, &ContainerKey) -> Duration);
    fields!(CoreId: 0: u32);
    fields!(CpuPlace: cpu: Cpu, core: CoreId, socket: SocketId, numa: NumaId, uncore: UncoreId);
    fields!(NumaId: 0: u32);
    fields!(SocketId: 0: u32);
    fields!(Topology: cpus: Vec<CpuPlace>, distances: BTreeMap<NumaId, Vec<u32>>);
    methods!(Topology: online(&It) -> CpuSet, place(&It, Cpu) -> Option<&CpuPlace>,
        grouped(&It, fn(&CpuPlace) -> u32) -> BTreeMap<_, CpuSet>);
    fields!(UncoreId: 0: u32);
    fields!(Activity: from: Timestamp, runs: Vec<Run>, migrations: Vec<ViewMigrations>, writes: Vec<CpusetWrite>,
        joins: Vec<Join>, interrupts: Vec<Interrupts>, load: BTreeMap<Cpu, CpuLoad>, gap: Option<Text>);
    fields!(AllocatedPod: containers: BTreeMap<ContainerName, Resources>, budget: Option<Resources>);
    fields!(Assignment: cpus: CpuSet, baseline: Option<CpuSet>);
    fields!(Assignments: shared: CpuSet, containers: BTreeMap<PodUid, BTreeMap<ContainerName, Assignment>>,
        pod_sets: BTreeMap<PodUid, CpuSet>, modified: Timestamp);
    methods!(Assignments: get(&It, &ContainerKey) -> Option<&Assignment>, iter(&It) -> _,
        due(&It, &ContainerKey) -> &CpuSet, assigned(&It) -> CpuSet);
    fields!(ChildCgroup: cgroup: CgroupPath, effective: CpuSet);
    fields!(Container: pod: PodUid, identity: Identity, cgroup: CgroupPath, lifecycle: Lifecycle,
        created: Option<Timestamp>, started: Option<Timestamp>, configured: CpuSet, effective: CpuSet,
        children: Vec<ChildCgroup>, quota: Option<Quota>, threads: Option<Threads>);
    methods!(Container: subject(&It) -> Option<&Subject>, key(&It) -> Option<ContainerKey>);
    fields!(CpuLoad: busy: Duration, idle: Duration, interrupted: Duration);
    fields!(CpusetWrite: at: Timestamp, cgroup: CgroupPath, applied: Option<CpuSet>, writer: Cause);
    variants!(Identity: Unnamed, Sandbox, Named(_));
    fields!(Interrupts: cpu: Cpu, name: Text, count: u64);
    fields!(Join: container: ContainerId, pid: Pid);
    variants!(Lifecycle: Starting, Running, Exited);
    fields!(ViewMigrations: container: ContainerId, scope: MigrationScope, count: u64);
    variants!(Mode: Observe, Repair, Manage);
    fields!(NodeView: node: NodeName, mode: Mode, topology: Topology, isolated: CpuSet, kubelet: Option<KubeletConfig>,
        policy: Option<CpuPolicy>, assignments: Option<Assignments>, checkpoint_fault: Option<Text>,
        witness: Option<Witness>, pods: BTreeMap<PodUid, Arc<Pod>>, allocated: Arc<BTreeMap<PodUid, AllocatedPod>>,
        containers: BTreeMap<ContainerId, Arc<Container>>, sources: BTreeMap<Source, SourceState>, activity: Activity,
        quietness: BTreeMap<Cpu, Quietness>, notices: Vec<Notice>, prefers_quiet: bool);
    methods!(NodeView: is_up(&It, Source) -> bool, granted(&It, &ContainerKey) -> Option<Quantity>);
    fields!(Notice: kind: FindingKind, container: Option<ContainerKey>, cpus: CpuSet, message: Text,
        cause: Option<Cause>, stage: Option<ResizeStage>);
    variants!(Occupant: Container(_), Stray { home, now_in, mover, .. }, Helper(_), Host(_), KernelThread);
    fields!(Quietness: noise: f64, interrupts_per_second: f64);
    fields!(Quota: cgroup: CgroupPath, cpus: Quantity, throttled: Duration);
    fields!(Run: cpu: Cpu, occupant: Occupant, pid: Pid, comm: Text, tally: Tally);
    variants!(Source: Checkpoint, Pods, Cgroups, Topology, KubeletConfig, AllocatedState, PodResources, LogLinks,
        SchedulerProbes, MigrationProbes, WriteProbes, LifecycleProbes, Journal);
    variants!(SourceState: Up, Down(_));
    fields!(Threads: sampled: Timestamp, interval: Duration, count: usize, queued: Duration, queued_masks: CpuSet,
        used: CpuSet, idle: CpuSet);
    fields!(Witness: asked: Timestamp, containers: Vec<(Subject, CpuSet)>, allocatable: CpuSet);
    fields!(JudgeFlags: settle: Option<Duration>, clear_after: Duration, noise_budget: Option<Share>,
        exempt: Vec<Selector>);
    methods!(JudgeFlags: settings(&It) -> JudgeSettings);
    fields!(NodeFlags: node_name: Option<String>, kubeconfig: Option<PathBuf>, kubelet_dir: PathBuf,
        kubelet_config: Option<PathBuf>, cgroup_root: PathBuf, log_dir: PathBuf, proc_root: PathBuf, sys_root: PathBuf,
        write_probe: WriteProbe);
    methods!(NodeFlags: node_name(&It) -> NodeName);
    fields!(StateDir: path: PathBuf);
    variants!(AgentOutputFormat: Text, Json);
    fields!(Output: format: AgentOutputFormat);
    methods!(Output: show(It, &Status, fn(&Status) -> String) -> anyhow::Result<()>);
    methods!(CpuMap: new(&CpuSet, &CpuSet) -> It, own(&mut It, String, &CpuSet), draw(&It, &Topology) -> String,
        draw_change(&It, &It, &Topology) -> String);
    variants!(EnforceError: PolicyStatic, CgroupV1, NoApi(_), Config(_), Input(_), Thread(_));
    fields!(EnforceFlags: mode: Mode, dry_run: bool, reserved_cpus: Option<CpuSet>, policy_options: Option<Options>,
        topology_policy: Option<TopologyPolicy>, topology_scope: Option<TopologyScope>, prefer_quiet: bool,
        systemd: SystemdSocket);
    methods!(Enforcer: new(&EnforceFlags, &NodeFlags, &Path, Option<_>, &JudgeSettings, Metrics) -> Result<It, EnforceError>,
        wants_witness(&It) -> bool, step(&mut It, &NodeView, &Status, Timestamp) -> Vec<Write>, woken(&mut It) -> _);
    fields!(Released: cpus: Option<CpuSet>, containers: usize, pods: usize, failures: Vec<Text>);
    fields!(SystemdSocket: systemd_socket: PathBuf);
    methods!(Events: start(Option<_>, &[Incident], Metrics) -> It, record(&mut It, &NodeView, &[Change]),
        record_write(&mut It, &NodeView, &Write));
    fields!(InputError: path: PathBuf, problem: AgentInputProblem);
    methods!(InputError: io(&Path, std::io::Error) -> It, invalid(&Path, String) -> It, is_gone(&It) -> bool);
    variants!(AgentInputProblem: Io(_), TooLarge(_), Invalid(_));
    fields!(SizeLimit: 0: u64);
    methods!(SizeLimit: kib(u64) -> It, mib(u64) -> It);
    methods!(Journal: open(&Path, Metrics) -> std::io::Result<(It, Memory)>, record(&mut It, &Status, &[Change]),
        record_write(&It, &Write), state(&It) -> SourceState, close(It));
    variants!(EventResult: Sent, Failed, Dropped);
    methods!(Metrics: record(&It, &[Change]), count_write(&It, WrittenFile, AgentMetricsWriteResult),
        count_repair(&It, RepairResult), count_prediction(&It, PredictionResult), count_event(&It, EventResult),
        count_journal_failure(&It), set_probe_drops(&It, Vec<(&str, u64)>));
    variants!(PredictionResult: Agreed, Disagreed, Skipped);
    variants!(RepairResult: Applied, Failed, DryRun, Contested);
    variants!(AgentMetricsWriteResult: Ok, Error);
    variants!(WrittenFile: CpusetCpus, CpusetMems, CpusetPartition, CpuMax, CfsQuota, Procs, Threads, Tasks,
        SubtreeControl, Other);
    methods!(WrittenFile: named(&str) -> It);
    methods!(AgentNodeNode: open(&NodeFlags, Option<_>, Metrics) -> _, changed(&mut It) -> _, ask_witness(&It),
        set_source(&mut It, Source, SourceState),
        refresh(&mut It, &JudgeSettings, Option<&dyn Enforcement>) -> (Arc<NodeView>, Timestamp));
    fields!(Actor: pid: Pid, comm: Text, cgroup: CgroupId);
    fields!(Collected: runs: Vec<RawRun>, migrations: Vec<(CgroupId, MigrationScope, u64)>, gap: Option<Text>);
    variants!(DropReason: RingFull, MapFull, Recursion);
    fields!(Event: at: Timestamp, kind: EventKind);
    variants!(EventKind: Write { cgroup, file, value, result, writer, .. }, Created { cgroup, path, .. },
        Removed { cgroup, .. }, Attached { cgroup, pid, moved, by, .. }, Exec { cgroup, pid, .. }, Lost);
    variants!(Hierarchy: V1, V2);
    variants!(Moved: Process, Thread);
    fields!(Owner: cgroups: Vec<CgroupId>, cpus: CpuSet);
    variants!(ProbeError: NoBtf(_), NotPermitted, NoCpus(_), Load(_));
    fields!(ProbeSetup: sys_root: PathBuf, proc_root: PathBuf, hierarchy: Hierarchy, write_probe: WriteProbe);
    methods!(Probes: attach(&ProbeSetup) -> Result<It, ProbeError>,
        attach_with_capacity(&ProbeSetup, u32) -> Result<It, ProbeError>, sources(&It) -> BTreeMap<Source, SourceState>,
        publish(&mut It, &[Owner], &CpuSet), follow(&mut It, &BTreeMap<Pid, CgroupId>), collect(&mut It) -> Collected,
        events(&mut It) -> Vec<Event>, drops(&It) -> BTreeMap<DropReason, u64>);
    fields!(RawRun: cpu: Cpu, cgroup: CgroupId, who: Who, pid: Pid, comm: Text, tally: Tally);
    variants!(Who: User, KernelThread, Stray { home, .. });
    variants!(WriteProbe: On, Off);
    methods!(Btf: parse(&[u8]) -> Result<It, BtfError>, offset(&It, &str, &str) -> Option<u32>);
    variants!(BtfError: NotBtf, Version(_), Truncated, UnknownKind(_));
    fields!(Published: status: Arc<Status>, view: Arc<NodeView>, judge: Arc<Judge>);
    methods!(Published: snapshot(&It) -> Snapshot);
    methods!(Server: bind(SocketAddr, &Path) -> Result<It, ServerError>, address(&It) -> SocketAddr,
        serve(It, Latest, Metrics) -> Result<Serving, ServerError>);
    variants!(ServerError: AddressInUse(_), Listen { address, cause, .. }, StateDirInUse(_),
        StateDir { path, cause, .. }, Start(_));
    fields!(ClientError: state_dir: PathBuf, problem: AgentClientProblem);
    variants!(AgentClientProblem: NoAgent, Forbidden, Starting, Silent, TooLarge, Unreadable(_), Io(_));
    methods!(Cgroupfs: open(&Path) -> Result<It, InputError>, version(&It) -> Version, dir(&It, &CgroupPath) -> PathBuf,
        id(&It, &CgroupPath) -> Result<CgroupId, InputError>,
        walk(&It, &CgroupPath) -> Result<Vec<(CgroupId, CgroupPath)>, InputError>,
        configured(&It, &CgroupPath) -> Result<CpuSet, InputError>,
        effective(&It, &CgroupPath) -> Result<CpuSet, InputError>,
        populated(&It, &CgroupPath) -> Result<bool, InputError>,
        threads(&It, &CgroupPath) -> Result<Vec<Pid>, InputError>,
        own_threads(&It, &CgroupPath) -> Result<Vec<Pid>, InputError>,
        quota(&It, &CgroupPath) -> Result<Option<Quota>, InputError>);
    variants!(Version: V1, V2);
    fields!(AgentCheckpointCheckpoint: format: CheckpointFormat, policy: CpuPolicy, assignments: Assignments);
    variants!(CheckpointError: Refused(_), Unreadable(_));
    variants!(AgentKubeletConfigError: NoKubelet, HiddenFlags, File(_));
    fields!(Kubelet: pid: Pid);
    methods!(Kubelet: is_running(&It) -> bool, root_dir(&It) -> Option<PathBuf>);
    variants!(PodUpdate: Synced(_), Changed(_), Deleted(_), Down(_));
    variants!(PodsError: Forbidden(_), Away(_), Silent, Garbled(_), TooLarge(_), Expired);
    fields!(Thread: queued: Duration, last_cpu: Cpu);
    methods!(DirWatch: new(PathBuf) -> It, changed(&mut It) -> _);
    functions!(offends(Option<bool>, bool) -> bool,
        misalignment(&CpuSet, &Topology, &KubeletConfig) -> Option<Misalignment>,
        parse_version(&str) -> Option<KubeletVersion>, reserved_cpus(&Topology, &KubeletConfig) -> CpuSet,
        resize_order(&Pod, &Pod) -> _, with_cpus(&Pod, &ContainerName, Quantity) -> Option<Pod>,
        looks_pinned(&Pod, &ContainerName, &KubeletConfig) -> Option<Obstacle>,
        placement(&Pod, &ContainerName, Option<Quantity>, &KubeletConfig) -> Placement,
        pod_set_size(&Pod, &KubeletConfig) -> Option<usize>, qos_class(&Pod) -> QosClass,
        name_of(&NodeView, &PodUid) -> Text, plan(&NodeView, &Status, &Question) -> Result<Plan, PlanError>,
        classify(&CgroupPath) -> Place, container_root(&CgroupPath) -> Option<CgroupPath>,
        is_container_id(&str) -> bool, is_within(&CgroupPath, &CgroupPath) -> bool,
        cgroup_path_parent(&CgroupPath) -> Option<CgroupPath>, runtime_subgroup(&CgroupPath) -> CgroupPath,
        carry_out(Vec<Order>, fn(&Order) -> EnforceOutcome) -> Vec<(Order, EnforceOutcome)>,
        refusal(&Assignments, CpuPolicy, Option<&KubeletConfig>, &CpuSet) -> Option<String>,
        allocated_decode(&str) -> Result<AllocatedPods, StateError>, encode(&AllocatedPods) -> String,
        checkpoint_decode(&str) -> Result<CheckpointCheckpoint, StateError>,
        encode_v2(CpuPolicy, &Assignments) -> String, encode_v4(CpuPolicy, &Assignments) -> String,
        after(Timestamp, Duration) -> Timestamp, between(Timestamp, Timestamp) -> Duration, spoken(Duration) -> String,
        deserialize(serde_json::Value) -> Result<Duration, _>,
        serialize(&Duration, serde_json::value::Serializer) -> Result<_, _>, main() -> ExitCode,
        parse_span(&str) -> Result<Duration, String>, print(&str) -> std::io::Result<()>,
        from_monotonic(Duration) -> Timestamp, monotonic() -> Duration, now() -> Timestamp,
        release(&NodeFlags, &Path, &SystemdSocket) -> Result<Released, InputError>,
        read_argument(&Path, SizeLimit) -> Result<String, InputError>,
        read_bytes(&Path, SizeLimit) -> Result<Vec<u8>, InputError>,
        read_text(&Path, SizeLimit) -> Result<String, InputError>,
        agent_journal_read(&Path) -> Result<History, InputError>,
        agent(&NodeFlags, &EnforceFlags, JudgeSettings, &Path, SocketAddr) -> _,
        once(&NodeFlags, JudgeSettings, Duration) -> _, snapshot(&Path) -> Result<Snapshot, ClientError>,
        status(&Path) -> Result<Status, ClientError>, view(&Path) -> Result<NodeView, ClientError>,
        agent_allocated_read(&Path) -> Result<Option<AllocatedPods>, InputError>, client(&NodeFlags) -> _,
        describe(&std::io::Error) -> String,
        agent_checkpoint_read(&Path) -> Result<AgentCheckpointCheckpoint, CheckpointError>,
        find(&Path) -> Option<Kubelet>,
        read_config(Option<&Kubelet>, Option<&Path>) -> Result<KubeletConfig, AgentKubeletConfigError>,
        dir(&Path) -> PathBuf, agent_log_links_read(&Path) -> Result<BTreeMap<ContainerId, Subject>, InputError>,
        read_wanted(&Path, fn(&ContainerId) -> bool) -> Result<BTreeMap<ContainerId, Subject>, InputError>,
        ask(&Path) -> _, list(&_, &NodeName) -> _, watch(_, &NodeName) -> _,
        cpu_times(&Path) -> Result<BTreeMap<Cpu, CpuLoad>, InputError>,
        interrupts(&Path, &CpuSet) -> Result<Vec<Interrupts>, InputError>,
        mask(&Path, Pid) -> Result<CpuSet, InputError>,
        mount_namespace(&Path, Pid) -> Result<MountNamespace, InputError>,
        agent_procfs_parent(&Path, Pid) -> Result<Pid, InputError>, processes(&Path) -> Result<Vec<Pid>, InputError>,
        thread(&Path, Pid) -> Result<Thread, InputError>, threads_of(&Path, Pid) -> Result<Vec<Pid>, InputError>,
        isolated(&Path) -> Result<CpuSet, InputError>, online(&Path) -> Result<CpuSet, InputError>,
        agent_topology_read(&Path) -> Result<Topology, InputError>);
}
