//! The kinds of vector that choose CPUs on a named topology.

use std::collections::{BTreeMap, BTreeSet};

use agent_engine::alloc::parts::{Chooser, PolicyOption};
use agent_engine::alloc::{Caveats, Grant, Holding, Node, Reason, Rules};
use agent_engine::cpuset::{Cpu, CpuSet};
use agent_engine::kubelet::config::{CpuPolicy, KubeletConfig, Options, TopologyPolicy};
use agent_engine::topology::{CpuPlace, NumaId, Topology};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::json;

pub struct Topologies(BTreeMap<String, Topology>);

/// The fields that every case has.
#[derive(Deserialize)]
struct Setting {
    topology: String,
    options: Vec<String>,
    rules: Option<String>,
}

/// A case's expected result: CPUs, or else a reason code.
#[derive(Debug, PartialEq, Deserialize)]
struct Answer {
    expected: Option<CpuSet>,
    error: Option<String>,
}

#[derive(Deserialize)]
pub struct Take {
    #[serde(flatten)]
    setting: Setting,
    available: CpuSet,
    count: usize,
    group_size: usize,
    #[serde(flatten)]
    answer: Answer,
}

#[derive(Deserialize)]
pub struct Retake {
    #[serde(flatten)]
    take: Take,
    current: CpuSet,
    baseline: CpuSet,
    hint_nodes: Option<usize>,
    /// NUMA nodes, written as a CPU list is.
    expected_numa: Option<CpuSet>,
}

#[derive(Deserialize)]
pub struct Admit {
    #[serde(flatten)]
    setting: Setting,
    reserved: CpuSet,
    shared: CpuSet,
    numa_mask: Option<Vec<NumaId>>,
    count: usize,
    #[serde(flatten)]
    answer: Answer,
}

#[derive(Deserialize)]
pub struct Scenario {
    #[serde(flatten)]
    setting: Setting,
    topology_policy: TopologyPolicy,
    reserved: CpuSet,
    steps: Vec<Step>,
}

#[derive(Deserialize)]
struct Step {
    op: String,
    container: String,
    #[serde(default)]
    millicpu: u64,
    shared: CpuSet,
    #[serde(flatten)]
    answer: Answer,
}

impl Answer {
    /// Fails unless `result` is this expected answer.
    fn check(&self, result: Result<Option<CpuSet>, Reason>) -> Result<()> {
        let got = Self { error: result.as_ref().err().map(Reason::to_string), expected: result.ok().flatten() };
        ensure!(got == *self, "wanted {self:?}, got {got:?}");
        Ok(())
    }
}

impl Topologies {
    pub fn new(rows: BTreeMap<String, Vec<CpuPlace>>) -> Self {
        let topology = |(name, mut cpus): (String, Vec<CpuPlace>)| {
            cpus.sort_by_key(|place| place.cpu);
            (name, Topology { cpus, ..Topology::default() })
        };
        Self(rows.into_iter().map(topology).collect())
    }

    /// The topology that a test vector names.
    fn topology(&self, setting: &Setting) -> Result<&Topology> {
        self.0.get(&setting.topology).with_context(|| format!("topologies.json has no {}", setting.topology))
    }

    /// The CPU chooser for a case's topology, rules and options.
    fn chooser(&self, setting: &Setting) -> Result<Chooser> {
        let rules = setting.rules.as_deref().map_or(Ok(Rules::V1_38), str::parse).context("rules")?;
        let options: Result<BTreeSet<PolicyOption>, _> = setting.options.iter().map(|name| name.parse()).collect();
        Ok(Chooser::new(self.topology(setting)?, rules, options.context("options")?))
    }

    /// Checks a case that picks CPUs from an available set.
    pub fn take(&self, case: &Take) -> Result<()> {
        let chooser = self.chooser(&case.setting)?.in_groups_of(case.group_size);
        let taken = chooser.take(&case.available, None, case.count, 0, &mut Caveats::new());
        case.answer.check(taken.map(Some).map_err(|refusal| refusal.reason))
    }

    /// Checks a case that picks CPUs for a resize, given the current CPUs and the baseline.
    pub fn retake(&self, case: &Retake) -> Result<()> {
        let Take { setting, available, count, group_size, answer } = &case.take;
        let chooser = self.chooser(setting)?.in_groups_of(*group_size);
        let grant = Grant { cpus: case.current.clone(), baseline: case.baseline.clone() };
        let floor = case.hint_nodes.unwrap_or(0);
        let taken = grant
            .kept_for(*count)
            .and_then(|kept| chooser.take(available, Some(kept), *count, floor, &mut Caveats::new()));
        let Some(expected) = &case.expected_numa else {
            return answer.check(taken.map(Some).map_err(|refusal| refusal.reason));
        };
        let (taken, topology) = (taken?, self.topology(setting)?);
        let used: BTreeSet<u32> = taken.iter().filter_map(|cpu| Some(topology.place(cpu)?.numa.0)).collect();
        let right_nodes = used.iter().copied().eq(expected.iter().map(Cpu::number));
        ensure!(
            right_nodes && taken.len() == *count,
            "wanted {count} CPUs on nodes {expected}, got {taken} on {used:?}"
        );
        Ok(())
    }

    /// Checks a case that admits a container, with SMT alignment and an optional NUMA mask.
    pub fn admit(&self, case: &Admit) -> Result<()> {
        let chooser = self.chooser(&case.setting)?;
        let mask = case.numa_mask.as_ref().map(|nodes| nodes.iter().copied().collect());
        let taken = chooser.check_whole_cores(case.count, 0, &case.shared, &case.reserved).and_then(|()| {
            chooser.take_aligned(&(&case.shared - &case.reserved), None, case.count, mask, &mut Caveats::new())
        });
        case.answer.check(taken.map(Some).map_err(|refusal| refusal.reason))
    }

    /// Checks a sequence of admissions, resizes and removals. Each container is a pod of its own.
    pub fn scenario(&self, case: &Scenario) -> Result<()> {
        let options = case.setting.options.iter().map(|name| (name.as_str().into(), "true".into()));
        let rules = case.setting.rules.as_deref().map_or(Ok(Rules::V1_38), str::parse).context("rules")?;
        let config = KubeletConfig {
            version: Some(rules.version()),
            cpu_policy: CpuPolicy::Static,
            cpu_policy_options: Options(options.collect()),
            topology_policy: case.topology_policy,
            reserved_cpus: case.reserved.clone(),
            ..KubeletConfig::default()
        };
        let mut node = Node::new(self.topology(&case.setting)?, &config)?;
        for (number, step) in (1..).zip(&case.steps) {
            step.run(&mut node).with_context(|| format!("step {number}"))?;
        }
        Ok(())
    }
}

impl Step {
    /// Applies this step to `node`, and checks the container's CPUs and the shared pool.
    fn run(&self, node: &mut Node) -> Result<()> {
        let uid = self.container.as_str().into();
        let limits = json!({"cpu": format!("{}m", self.millicpu), "memory": "1Gi"});
        let pod =
            serde_json::from_value(json!({"spec": {"containers": [{"name": "c", "resources": {"limits": limits}}]}}))?;
        let refusal = match self.op.as_str() {
            "admit" => node.admit(&uid, pod)?.refusal,
            "resize" => node.resize(&uid, pod)?.refusal,
            "remove" => {
                node.remove(&uid);
                None
            }
            other => bail!("unknown op {other}"),
        };
        let held = node.holding(&uid).map(Holding::cpus).filter(|cpus| !cpus.is_empty());
        self.answer.check(refusal.map_or(Ok(held), |refusal| Err(refusal.reason)))?;
        ensure!(*node.shared() == self.shared, "wanted the shared pool {}, got {}", self.shared, node.shared());
        Ok(())
    }
}
