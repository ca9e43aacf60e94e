//! Everything in a scenario but its steps: the machine, kubelet's settings and the starting state.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::forms::Merged;
use super::input::{Name, ScenarioError, deserialize_at};
use super::lscpu::Guess;
use super::start::Start;
use crate::alloc::eligibility::Resource;
use crate::alloc::parse_version;
use crate::alloc::plan::{Resident, allocatable_cpu, node_config, residents};
use crate::cpuset::{Cpu, CpuSet};
use crate::kubelet::config::{CpuPolicy, KubeletConfig, KubeletVersion};
use crate::kubelet::settings::Settings;
use crate::model::Assignments;
use crate::pod::{ContainerRole, ResourceList};
use crate::quantity::Quantity;
use crate::text::Text;
use crate::topology::{CoreId, CpuPlace, NumaId, SocketId, Topology, UncoreId};
use crate::view::Quietness;

/// The 1.x releases whose choices the engine reproduces.
const MINOR_VERSIONS: std::ops::RangeInclusive<u16> = 33..=38;

const ALPHA_OPTIONS_GATE: &str = "CPUManagerPolicyAlphaOptions";

/// Where kubelet's settings come from, which decides what those that are left out mean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Basis {
    /// Policy `static` is a guess.
    #[default]
    Nothing,
    /// A scenario of our own, in which the policy is `static` by default.
    Scenario,
    /// A node's real settings, with kubelet's own defaults and checks.
    Files,
    /// The rest are as a snapshot has them.
    Snapshot,
}

/// What the documents gave for the setup.
#[derive(Default)]
pub(super) struct Given {
    /// A scenario's top-level keys, but for `kubelet`.
    pub settings: Map<String, Value>,
    /// The file that gave each of those, `kubelet` and the `checkpoint`.
    pub origins: BTreeMap<String, Option<Text>>,
    pub start: Option<Start>,
    pub kubelet: Merged,
    pub basis: Basis,
    pub guesses: BTreeSet<Guess>,
}

#[derive(Clone, Debug)]
pub(super) struct Setup {
    pub topology: Option<Topology>,
    pub guesses: BTreeSet<Guess>,
    pub config: KubeletConfig,
    pub kubelet: Merged,
    pub basis: Basis,
    pub checkpoint: Option<(CpuPolicy, Assignments)>,
    pub allocatable: ResourceList,
    pub assigned: Vec<Assigned>,
    pub quietness: Vec<(CpuSet, Quietness)>,
    /// The pods from a checkpoint or a snapshot.
    pub residents: Vec<Resident>,
    /// The file that gave each setting.
    origins: BTreeMap<String, Option<Text>>,
}

/// A scenario's top-level keys, as written.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    topology: Option<Vec<Row>>,
    distances: Option<Vec<Vec<u32>>>,
    rules: Option<Name>,
    /// Read elsewhere, like `steps`.
    #[serde(rename = "kubelet")]
    _kubelet: Option<IgnoredAny>,
    allocatable: Option<Allocatable>,
    assigned: Option<Vec<Assigned>>,
    quietness: Option<Vec<Noisy>>,
    /// Read elsewhere; here so that an error about an unknown key lists it.
    #[serde(rename = "steps")]
    _steps: Option<IgnoredAny>,
}

/// One CPU in `topology`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Row {
    cpu: Cpu,
    core: CoreId,
    socket: SocketId,
    numa: NumaId,
    uncore: Option<UncoreId>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Allocatable {
    cpu: Option<Quantity>,
    memory: Option<Quantity>,
}

/// One entry of `assigned`: a container that already has CPUs.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Assigned {
    pub pod: Name,
    pub container: Name,
    pub cpus: CpuSet,
    pub baseline: Option<CpuSet>,
    pub role: Option<ContainerRole>,
    pub priority: Option<i32>,
    pub gates: Option<Vec<Name>>,
}

/// One entry of `quietness`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Noisy {
    cpus: CpuSet,
    #[serde(default)]
    noise: f64,
    #[serde(default)]
    interrupts_per_second: f64,
}

impl Setup {
    /// Builds the setup from a scenario's top-level keys and its starting state. Errors name the file at fault.
    pub(super) fn read(mut given: Given) -> Result<Self, ScenarioError> {
        let origins = std::mem::take(&mut given.origins);
        let read = Self::from_values(given).map_err(|error| locate(&origins, error))?;
        Ok(Self { origins, ..read })
    }

    /// Adds to an error the name of the file that gave the setting at fault.
    pub(super) fn locate(&self, error: ScenarioError) -> ScenarioError {
        locate(&self.origins, error)
    }

    /// Builds the setup. Settings written in the scenario override those of a snapshot.
    fn from_values(Given { settings, start, mut kubelet, basis, guesses, .. }: Given) -> Result<Self, ScenarioError> {
        let written: Written = deserialize_at("", &settings.into())?;
        let checkpoint = start.as_ref().and_then(|start| start.checkpoint_policy.zip(start.view.assignments.clone()));
        let (mut config, basis) = match (start.as_ref().and_then(|start| node_config(&start.view)), basis) {
            (Some(config), _) => (override_config(config, &mut kubelet)?, Basis::Snapshot),
            (None, Basis::Files) => {
                let mut config = kubelet_config(&kubelet.fields, CpuPolicy::None)?;
                let has_all_alpha = config.gate_is_on("AllAlpha");
                config.feature_gates.entry(ALPHA_OPTIONS_GATE.into()).or_insert(has_all_alpha);
                (config, basis)
            }
            // With no settings at all, only a checkpoint knows the policy.
            (None, _) if kubelet.fields.is_empty() && checkpoint.is_some() => {
                let policy = checkpoint.as_ref().map_or(CpuPolicy::Static, |(policy, _)| *policy);
                (kubelet_config(&kubelet.fields, policy)?, Basis::Nothing)
            }
            (None, _) => (kubelet_config(&kubelet.fields, CpuPolicy::Static)?, basis),
        };
        config.version = written.rules.as_ref().map(version).transpose()?.or(config.version);
        let residents = start.as_ref().map(|start| residents(&start.view, &start.status, &config)).transpose();
        let residents = residents
            .map_err(|_| {
                ScenarioError::new("the snapshot's agent did not know which CPUs were assigned; take another")
            })?
            .unwrap_or_default();
        let Allocatable { cpu, memory } = written.allocatable.unwrap_or_default();
        let on_its_node = start.as_ref().filter(|start| written.topology.is_none() && start.view.kubelet.is_some());
        let cpu = cpu.or(on_its_node.map(|start| allocatable_cpu(&start.view, &config)));
        let amounts = Resource::BOTH.into_iter().zip([cpu, memory]);
        let quietness = written.quietness.into_iter().flatten().enumerate().map(|(index, row)| row.checked(index));
        Ok(Self {
            topology: match (written.topology, written.distances) {
                (Some(rows), distances) => Some(topology(&rows, distances)?),
                (None, None) => start.map(|start| start.view.topology).filter(|topology| !topology.cpus.is_empty()),
                (None, Some(_)) => return Err(ScenarioError::at("distances", "these need a `topology`")),
            },
            guesses,
            config,
            kubelet,
            basis,
            checkpoint,
            allocatable: ResourceList(
                amounts.filter_map(|(resource, amount)| Some((resource.name().into(), amount?))).collect(),
            ),
            assigned: written.assigned.unwrap_or_default(),
            quietness: quietness.collect::<Result<_, _>>()?,
            residents,
            origins: BTreeMap::new(),
        })
    }
}

/// Attributes `error` to the file that gave the setting that it is about.
fn locate(origins: &BTreeMap<String, Option<Text>>, error: ScenarioError) -> ScenarioError {
    let file = error.setting.as_ref().and_then(|key| origins.get(key)?.as_ref());
    error.in_file(file)
}

impl Noisy {
    /// Validates the ranges of the entry `quietness[index]`.
    fn checked(self, index: usize) -> Result<(CpuSet, Quietness), ScenarioError> {
        let Self { cpus, noise, interrupts_per_second } = self;
        if !(0.0..=1.0).contains(&noise) || interrupts_per_second < 0.0 {
            let problem = "noise is a share from 0 to 1, and interrupts_per_second cannot be negative";
            return Err(ScenarioError::at(format_args!("quietness[{index}]"), problem));
        }
        Ok((cpus, Quietness { noise, interrupts_per_second }))
    }
}

/// Parses `rules` as a supported kubelet version.
fn version(Name(rules): &Name) -> Result<KubeletVersion, ScenarioError> {
    parse_version(rules.raw()).filter(|version| MINOR_VERSIONS.contains(&version.minor)).ok_or_else(|| {
        let (first, last) = MINOR_VERSIONS.into_inner();
        let problem =
            format!("\"{}\" is not a kubelet version from \"1.{first}\" to \"1.{last}\"", Text::excerpt(rules.raw()));
        ScenarioError::at("rules", problem)
    })
}

/// Overrides a snapshot's `config` with the settings that are given.
fn override_config(
    mut config: KubeletConfig,
    Merged { fields, doubts, .. }: &mut Merged,
) -> Result<KubeletConfig, ScenarioError> {
    let written = kubelet_config(fields, CpuPolicy::Static)?;
    fields.retain(|key, value| !key.ends_with("Reserved") || value.get("cpu").is_some());
    let lists_none = config.reserved_cpus.is_empty() && written.reserved_cpus.is_empty();
    if lists_none && fields.contains_key("kubeReserved") != fields.contains_key("systemReserved") {
        doubts.push("a snapshot has only the sum of kubeReserved and systemReserved, so give both".into());
    }
    for key in fields.keys() {
        match key.as_str() {
            "cpuManagerPolicy" => config.cpu_policy = written.cpu_policy,
            "cpuManagerPolicyOptions" => config.cpu_policy_options = written.cpu_policy_options.clone(),
            "featureGates" => config.feature_gates.extend(written.feature_gates.clone()),
            "kubeReserved" | "systemReserved" => config.reserved_amount = written.reserved_amount,
            "memoryManagerPolicy" => config.memory_policy = written.memory_policy,
            "reservedSystemCPUs" => config.reserved_cpus = written.reserved_cpus.clone(),
            "topologyManagerPolicy" => config.topology_policy = written.topology_policy,
            "topologyManagerPolicyOptions" => config.topology_policy_options = written.topology_policy_options.clone(),
            "topologyManagerScope" => config.topology_scope = written.topology_scope,
            _ => {}
        }
    }
    Ok(config)
}

/// Parses kubelet's settings. `policy` stands for a CPU policy that they leave out.
fn kubelet_config(fields: &Map<String, Value>, policy: CpuPolicy) -> Result<KubeletConfig, ScenarioError> {
    let mut settings = Settings::default();
    settings.patch(json!({"cpuManagerPolicy": policy}));
    settings.patch(fields.clone().into());
    settings.config().map_err(|error| ScenarioError::at("kubelet", error))
}

/// Validates `topology` and `distances`, and builds the [`Topology`].
fn topology(rows: &[Row], distances: Option<Vec<Vec<u32>>>) -> Result<Topology, ScenarioError> {
    let (mut places, mut homes) = (BTreeMap::new(), BTreeMap::new());
    for (index, &Row { cpu, core, socket, numa, uncore }) in rows.iter().enumerate() {
        let wrong = |problem: String| Err(ScenarioError::at(format_args!("topology[{index}]"), problem));
        let uncore = uncore.unwrap_or(UncoreId(socket.0));
        if places.insert(cpu, CpuPlace { cpu, core, socket, numa, uncore }).is_some() {
            return wrong(format!("CPU {cpu} is listed twice"));
        }
        if *homes.entry(core).or_insert((socket, numa)) != (socket, numa) {
            return wrong(format!("core {} is on another socket or NUMA node too; give each core its own ID", core.0));
        }
    }
    if places.is_empty() {
        return Err(ScenarioError::at("topology", "there are no CPUs; leave it out for this machine's"));
    }
    let mut topology = Topology { cpus: places.into_values().collect(), ..Topology::default() };
    if let Some(rows) = distances {
        let nodes = topology.grouped(|place| place.numa);
        if rows.len() != nodes.len() || rows.iter().any(|row| row.len() != nodes.len()) {
            return Err(ScenarioError::at(
                "distances",
                format_args!("expected {0} rows of {0}, one for each NUMA node", nodes.len()),
            ));
        }
        topology.distances = nodes.into_keys().zip(rows).collect();
    }
    Ok(topology)
}
