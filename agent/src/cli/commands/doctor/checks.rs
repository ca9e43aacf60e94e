//! The checks that `doctor` makes, with the agent's own readers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use agent_engine::cgroup_path::{CgroupKind, classify};
use agent_engine::cpuset::CpuSet;
use agent_engine::kubelet::config::{CpuPolicy, KubeletConfig};
use agent_engine::kubelet::refusal;
use agent_engine::scheduler::reserved_mismatch;
use agent_engine::status::Status;
use agent_engine::text::Text;
use agent_engine::view::{Mode, NodeView, PodResourcesAnswer, Source, SourceState};

use crate::affinity::Affinity;
use crate::answers::diagnosis::Health::{self, Failed, Warning};
use crate::answers::diagnosis::{Check, core_sizes, reserved_cpus};
use crate::clock;
use crate::config::NodeFlags;
use crate::node::Allocators;
use crate::nri::WITHOUT_NRI;
use crate::probes::{ProbeSetup, Probes, SOURCES};
use crate::server::client::{self, ClientError};
use crate::sources::cgroups::{CgroupVersion, Cgroupfs};
use crate::sources::checkpoint::{self, Checkpoint};
use crate::sources::{allocated, api, kubelet, log_links, numa, pod_resources, pods, procfs, topology};
use cli_common::input::InputError;

const UNKNOWN: (Health, &str) = (Failed, "no promise can be shown to hold");

/// Runs every check of whether the node is ready for `mode`.
pub(super) async fn all(
    flags: &NodeFlags,
    mode: Mode,
    reserved: Option<&CpuSet>,
    state_dir: &Path,
    nri_socket: &Path,
    agent: Result<&Status, &ClientError>,
) -> Vec<Check> {
    let process = kubelet::find(&flags.proc_root);
    let config = kubelet::read_config(process.as_ref(), flags.kubelet_config.as_deref());
    let checkpoint = checkpoint::read(&flags.kubelet_dir).map_err(|error| {
        let elsewhere = process.as_ref().and_then(kubelet::Kubelet::root_dir).filter(|dir| *dir != flags.kubelet_dir);
        let hint = elsewhere.map(|dir| format!(" (the running kubelet uses {})", dir.display()));
        format!("{error}{}", hint.unwrap_or_default())
    });
    let answer = pod_resources::query(&flags.kubelet_dir).await;
    let (mut allocators, mut others) = (Allocators::new(flags), NodeView { mode, ..NodeView::default() });
    allocators.refresh(&mut others, answer.as_ref().ok().map(|(_, claims)| claims), clock::now());
    if let (Ok(checkpoint), Ok(online)) = (&checkpoint, topology::online(&flags.sys_root)) {
        let by_agent: CpuSet = agent.iter().flat_map(|status| &status.containers).map(|one| &one.promise).collect();
        Affinity::new().avoid(&(&(&checkpoint.assignments.assigned() | &allocators.set_aside()) | &by_agent), &online);
    }
    let cgroupfs = Cgroupfs::open(&flags.cgroup_root).map_err(|error| error.to_string());
    let containers = cgroupfs.clone().and_then(|cgroupfs| count_containers(&cgroupfs, checkpoint.as_ref().ok()));

    let mut checks = vec![
        Check::new(Source::Topology.into(), describe_topology(&flags.sys_root), UNKNOWN),
        Check::new(Source::Cgroups.into(), containers, UNKNOWN),
        Check::new(Source::Checkpoint.into(), checkpoint.as_ref().map(describe_checkpoint), UNKNOWN),
        Check::new(
            Source::KubeletConfig.into(),
            config.as_ref().map(describe_config),
            (
                Warning,
                "findings that depend on kubelet's settings are skipped, and the settle window assumes its defaults",
            ),
        ),
    ];
    if let Ok(checkpoint) = &checkpoint {
        checks.push(if others.has_other_allocator() {
            policy_beside_others(checkpoint.policy)
        } else {
            policy(checkpoint.policy, mode)
        });
        checks
            .extend(topology::read(&flags.sys_root).ok().and_then(|topology| core_sizes(&topology, checkpoint.policy)));
        if let Ok(online) = topology::online(&flags.sys_root) {
            let reason = refusal(&checkpoint.assignments, checkpoint.policy, config.as_ref().ok(), &online);
            let mend = "kubelet will not start again until this is mended, or the node is drained and the file deleted";
            let outcome = reason.map_or(Ok("kubelet would accept its checkpoint"), Err);
            checks.push(Check::new("kubelet_restart", outcome, (Warning, mend)));
        }
    }
    checks.extend(other_allocators(&others));
    checks.extend(config.as_ref().ok().and_then(|config| cfs_quota(config, mode)));
    if mode == Mode::Manage {
        let both = reserved.zip(config.as_ref().ok());
        checks.extend(both.map(|(reserved, config)| reserved_cpus(reserved_mismatch(reserved, config).as_deref())));
        checks.extend(placement(flags, state_dir, nri_socket));
    }
    checks.extend(probes(flags, cgroupfs.ok().as_ref(), agent, state_dir));
    checks.extend(counters(&flags.proc_root));
    checks.extend(names(flags, mode, state_dir).await);
    checks.extend(kubelet_records(&flags.kubelet_dir, answer.map(|(pod_resources, _)| pod_resources)));
    let agent = agent.map(|status| format!("running in mode {}", status.mode));
    checks.push(Check::new("agent", agent, (Warning, "nothing is watching this node")));
    checks
}

/// Reads the topology, and sums it up in a line for `doctor`.
fn describe_topology(sys_root: &Path) -> Result<String, InputError> {
    let (topology, isolated) = (topology::read(sys_root)?, topology::isolated(sys_root)?);
    let (cores, nodes) = (topology.grouped(|place| place.core).len(), topology.grouped(|place| place.numa).len());
    let isolcpus =
        if isolated.is_empty() { String::new() } else { format!("; isolcpus stops load balancing on {isolated}") };
    Ok(format!("CPUs {}; cores: {cores}; NUMA nodes: {nodes}{isolcpus}", topology.online()))
}

/// Counts containers' cgroups for `doctor`. Finding none while kubelet has assigned CPUs is an error, since the mount
/// is then likely a container's own.
fn count_containers(cgroupfs: &Cgroupfs, checkpoint: Option<&Checkpoint>) -> Result<String, String> {
    let root = "/".into();
    let all = cgroupfs.effective(&root).and_then(|_| cgroupfs.walk(&root)).map_err(|error| error.to_string())?;
    let containers = all.iter().filter_map(|(_, path)| match classify(path) {
        CgroupKind::Container { id, .. } => Some(id),
        _ => None,
    });
    let count = containers.collect::<BTreeSet<_>>().len();
    let expects_pods = checkpoint.is_some_and(|checkpoint| !checkpoint.assignments.containers.is_empty());
    if count == 0 && expects_pods {
        return Err("kubelet has assigned CPUs, but no container's cgroup is in sight; mount the host's \
                    /sys/fs/cgroup and set --cgroup-root to it"
            .into());
    }
    Ok(format!("cgroup {}; containers and sandboxes: {count}", cgroupfs.version()))
}

/// Sums up kubelet's checkpoint in a line for `doctor`.
fn describe_checkpoint(checkpoint: &Checkpoint) -> String {
    format!("format {}; promises: {}", checkpoint.format, checkpoint.assignments.iter().count())
}

/// Sums up kubelet's configuration in a line for `doctor`.
fn describe_config(config: &KubeletConfig) -> String {
    let reserved = if config.reserved_cpus.is_empty() {
        format!("{} CPU reserved", config.reserved_amount)
    } else {
        format!("reserved CPUs {}", config.reserved_cpus)
    };
    let period = agent_engine::time::format_duration(config.reconcile_period);
    format!("{reserved}; topology policy {}; reconcile period {period}", config.topology_policy)
}

/// Checks that kubelet's CPU manager policy suits `mode`.
fn policy(policy: CpuPolicy, mode: Mode) -> Check {
    let set_static = "kubelet's policy is none; set cpuManagerPolicy: static, or use --mode manage";
    let (problem, otherwise) = match (policy, mode) {
        (CpuPolicy::None, Mode::Observe) => (Some(set_static), (Warning, "no container is promised exclusive CPUs")),
        (CpuPolicy::None, Mode::Repair) => (Some(set_static), (Failed, "repair has no promises to restore")),
        (CpuPolicy::Static, Mode::Manage) => (
            Some("kubelet's policy is static; set cpuManagerPolicy: none, or use --mode repair"),
            (Failed, "manage does not run beside kubelet's own allocator"),
        ),
        _ => (None, UNKNOWN),
    };
    Check::new("policy", problem.map_or_else(|| Ok(format!("{policy}, which suits {mode}")), Err), otherwise)
}

/// Checks that kubelet's CPU manager policy is `none`, as another allocator needs.
fn policy_beside_others(policy: CpuPolicy) -> Check {
    let outcome = match policy {
        CpuPolicy::None => Ok("none, which suits another allocator"),
        CpuPolicy::Static => Err("kubelet's policy is static, beside another allocator; set cpuManagerPolicy: none"),
    };
    Check::new("policy", outcome, (Warning, "both may promise the same CPU, and repair holds back"))
}

/// A check for each source about other allocators. `view` must have no other sources.
fn other_allocators(view: &NodeView) -> impl Iterator<Item = Check> {
    view.sources.iter().map(|(&source, state)| {
        let names: Vec<_> = view.other_authorities.iter().map(ToString::to_string).collect();
        let outcome = match state {
            SourceState::Down(why) => Err(why.clone()),
            SourceState::Up if source != Source::Allocators => Ok("its record can be read".into()),
            SourceState::Up if names.is_empty() => Ok("no other allocator was found".into()),
            SourceState::Up => Ok(format!("found {}", names.join(" and "))),
        };
        Check::new(source.into(), outcome, UNKNOWN)
    })
}

/// Says whether kubelet enforces CFS quotas, if `manage` is asked for or is the only way to exclusive CPUs.
fn cfs_quota(config: &KubeletConfig, mode: Mode) -> Option<Check> {
    let found = if config.cfs_quota { "on; manage lifts it for exclusive CPUs" } else { "off" };
    (mode == Mode::Manage || config.cpu_policy == CpuPolicy::None)
        .then(|| Check::new("cfs_quota", Ok::<_, &str>(found), UNKNOWN))
}

/// Checks what `manage` needs to place containers: NRI, devices and NUMA memory. A second NRI plugin would hold up the
/// runtime, so this only asks the running agent or looks for the socket.
fn placement(flags: &NodeFlags, state_dir: &Path, nri_socket: &Path) -> [Check; 3] {
    let check = |outcome: Result<String, String>| Check::new(Source::Nri.into(), outcome, (Warning, WITHOUT_NRI));
    let nri = match client::status(state_dir).ok().and_then(|mut status| status.sources.remove(&Source::Nri)) {
        Some(SourceState::Up) => check(Ok("the agent places containers before they start".to_owned())),
        // The agent's own reason says what is lost.
        Some(SourceState::Down(why)) => Check { consequence: None, ..check(Err(why.raw().to_owned())) },
        None => check(
            nri_socket
                .metadata()
                .map(|_| format!("{} is there", nri_socket.display()))
                .map_err(|error| format!("{}: {error}", nri_socket.display())),
        ),
    };
    let devices = numa::devices(&flags.kubelet_dir)
        .map(|nodes| format!("containers with devices on a NUMA node: {}", nodes.len()));
    let memory = numa::free_memory(&flags.sys_root).map(|nodes| format!("NUMA nodes: {}", nodes.len()));
    [
        nri,
        Check::new(
            Source::Devices.into(),
            devices,
            (Warning, "under a topology policy, a pod with devices has no room"),
        ),
        Check::new(
            Source::NumaMemory.into(),
            memory,
            (Warning, "memory is not confined to the nodes of a container's CPUs"),
        ),
    ]
}

/// Attaches the probes once. Gives the state of each source, and how writers are named.
fn try_probes(flags: &NodeFlags, cgroupfs: Option<&Cgroupfs>) -> (BTreeMap<Source, SourceState>, Option<Text>) {
    let setup = ProbeSetup::for_node(flags, cgroupfs.map_or(CgroupVersion::V2, Cgroupfs::version));
    match Probes::attach(&setup) {
        Ok(mut probes) => {
            if let Some(cgroupfs) = cgroupfs {
                probes.watch_writes(&cgroupfs.dir(&"/".into()));
            }
            (probes.sources(), probes.describe_writes().map(Text::from))
        }
        Err(error) => (no_probes(&error), None),
    }
}

/// The states of the sources when no probe could be tried, for the reason `why`.
fn no_probes(why: &impl ToString) -> BTreeMap<Source, SourceState> {
    [(Source::SchedulerProbes, SourceState::Down(why.to_string().into()))].into()
}

/// Checks the probes. A running agent is asked about its own, since attaching them interrupts every CPU.
fn probes(
    flags: &NodeFlags,
    cgroupfs: Option<&Cgroupfs>,
    agent: Result<&Status, &ClientError>,
    state_dir: &Path,
) -> Vec<Check> {
    let (sources, way) = match agent {
        Ok(status) => {
            let state = |source| Some((source, status.sources.get(&source)?.clone()));
            // Without the view, the check only lacks its detail.
            let way = client::view(state_dir).ok().and_then(|view| view.write_method);
            (SOURCES.into_iter().filter_map(state).collect(), way)
        }
        Err(error) if error.problem.finds_no_agent() => try_probes(flags, cgroupfs),
        Err(error) => (no_probes(error), None),
    };
    let works = if agent.is_ok() { "attached by the agent" } else { "can attach" };
    let check = |(source, state): (Source, SourceState)| {
        let found = way.as_ref().filter(|_| source == Source::WriteProbes).map_or(works, Text::raw);
        let outcome = if let SourceState::Down(reason) = state { Err(reason) } else { Ok(found) };
        let check = Check::new(source.into(), outcome, UNKNOWN);
        // The others' reasons say what is lost.
        let is_essential = matches!(source, Source::SchedulerProbes | Source::LifecycleProbes);
        if is_essential { check } else { Check { result: check.result.min(Warning), consequence: None, ..check } }
    };
    sources.into_iter().map(check).collect()
}

/// Checks that `/proc/stat` and `/proc/interrupts` can be read.
fn counters(proc_root: &Path) -> [Check; 2] {
    let times = procfs::cpu_times(proc_root).map(|times| format!("CPUs listed: {}", times.len()));
    let interrupts = procfs::interrupts(proc_root, &CpuSet::new()).map(|_| "can be read");
    let without_times = "no time in interrupts and no idle_cpus; a promise with a noise budget is unknown";
    [
        Check::new(Source::CpuTimes.into(), times, (Warning, without_times)),
        Check::new(Source::Interrupts.into(), interrupts, (Warning, "interrupts on promised CPUs are not counted")),
    ]
}

/// Checks that containers can be named, by the API server or kubelet's log links. Either is enough, except that
/// `manage` needs the API server.
async fn names(flags: &NodeFlags, mode: Mode, state_dir: &Path) -> [Check; 2] {
    let (pods, links) = (count_pods(flags, state_dir).await, log_links::read(&flags.log_dir));
    let (without_pods, without_links) = match (&pods, &links) {
        (Err(_), Err(_)) => ((Failed, "containers cannot be named"), (Failed, "containers cannot be named")),
        _ => (
            if mode == Mode::Manage {
                (Failed, "manage cannot tell which containers qualify for exclusive CPUs")
            } else {
                (Warning, "no Events, annotations, pending resizes, or findings that need a pod's spec")
            },
            (Warning, "new containers cannot be named while the API server is away"),
        ),
    };
    let links = links.map(|links| format!("containers named: {}", links.len()));
    [Check::new(Source::Pods.into(), pods, without_pods), Check::new(Source::LogLinks.into(), links, without_links)]
}

/// Counts the node's pods to show that the API server answers. With no credentials, asks the running agent whether it
/// can read them.
async fn count_pods(flags: &NodeFlags, state_dir: &Path) -> anyhow::Result<String> {
    let Some(client) = api::client(flags).await? else {
        return match client::status(state_dir).ok().and_then(|mut status| status.sources.remove(&Source::Pods)) {
            Some(SourceState::Up) => Ok("the running agent reads them, with its own credentials".into()),
            Some(SourceState::Down(why)) => anyhow::bail!("the running agent cannot read them: {}", why.raw()),
            None => anyhow::bail!("no credentials; set --kubeconfig"),
        };
    };
    let node = flags.node_name();
    let count = pods::list(&client, &node).await?.len();
    let doubt = if count == 0 { "; if it has some, correct --node-name" } else { "" };
    Ok(format!("pods on {node}: {count}{doubt}"))
}

/// Checks kubelet's `allocated_pods_state` and its pod-resources API.
fn kubelet_records(kubelet_dir: &Path, pod_resources: Result<PodResourcesAnswer, InputError>) -> [Check; 2] {
    let allocated = allocated::read(kubelet_dir).map(|pods| match pods {
        Some(pods) => format!("pods on record: {}", pods.len()),
        None => "no such file; kubelet keeps one from 1.33".into(),
    });
    let pod_resources =
        pod_resources.map(|pod_resources| format!("containers listed: {}", pod_resources.containers.len()));
    [
        Check::new(Source::AllocatedState.into(), allocated, (Warning, "size_mismatch needs the API server")),
        Check::new(
            Source::PodResources.into(),
            pod_resources,
            (Warning, "a stale checkpoint goes unnoticed, so repair holds back"),
        ),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mode_needs_its_policy() {
        let modes = [Mode::Observe, Mode::Repair, Mode::Manage];
        assert_eq!(modes.map(|mode| policy(CpuPolicy::Static, mode).result), [Health::Ok, Health::Ok, Failed]);
        assert_eq!(modes.map(|mode| policy(CpuPolicy::None, mode).result), [Warning, Failed, Health::Ok]);
    }

    #[test]
    fn the_quota_is_raised_only_where_manage_would_meet_it() {
        let config = |cpu_policy, cfs_quota| KubeletConfig { cpu_policy, cfs_quota, ..KubeletConfig::default() };
        let advice = cfs_quota(&config(CpuPolicy::None, true), Mode::Manage).unwrap();
        assert!(advice.result == Health::Ok && advice.detail.raw().contains("manage lifts it"));
        assert_eq!(cfs_quota(&config(CpuPolicy::None, false), Mode::Manage).unwrap().result, Health::Ok);
        assert!(cfs_quota(&config(CpuPolicy::Static, true), Mode::Observe).is_none());
    }
}
