//! The kinds of vector that need no topology: hint merges, checkpoint states and checksums.

use std::collections::BTreeMap;

use agent_engine::alloc::Grant;
use agent_engine::alloc::parts::{Hint, Merger};
use agent_engine::cpuset::CpuSet;
use agent_engine::kubelet::checkpoint::{self, Checksum, Format};
use agent_engine::kubelet::config::{CpuPolicy, TopologyPolicy};
use agent_engine::topology::NumaId;
use agent_engine::view::{Assignment, Assignments};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Deserialize)]
pub struct Merge {
    policy: TopologyPolicy,
    nodes: Vec<NumaId>,
    distances: Option<Vec<Vec<u32>>>,
    hint_lists: Vec<Option<Vec<WrittenHint>>>,
    expected: WrittenHint,
    admit: bool,
}

#[derive(Deserialize)]
struct WrittenHint {
    numa: Option<Vec<NumaId>>,
    preferred: bool,
}

impl WrittenHint {
    /// Converts to the engine's `Hint`.
    fn hint(&self) -> Hint {
        Hint { mask: self.numa.as_ref().map(|nodes| nodes.iter().copied().collect()), preferred: self.preferred }
    }
}

/// Checks a case of merging topology hints: the best hint, and whether the policy admits it.
pub fn merge(case: &Merge) -> Result<()> {
    let distances = case.distances.clone().map(|rows| case.nodes.iter().copied().zip(rows).collect());
    let all_nodes = case.nodes.iter().copied().collect();
    let merger = Merger { policy: case.policy, all_nodes, distances: distances.as_ref() };
    let lists: Vec<Vec<Hint>> =
        case.hint_lists.iter().flatten().map(|list| list.iter().map(WrittenHint::hint).collect()).collect();
    let best = merger.merge(&lists);
    let (got, wanted) = ((best, merger.admits(best)), (case.expected.hint(), case.admit));
    ensure!(got == wanted, "wanted {wanted:?}, got {got:?}");
    Ok(())
}

#[derive(Deserialize)]
pub struct State {
    cpus: CpuSet,
    shared: CpuSet,
    containers: BTreeMap<String, Held>,
}

#[derive(Deserialize)]
struct Held {
    current: CpuSet,
    baseline: CpuSet,
}

/// Checks a test vector of CPU assignments: each CPU is shared or has exactly one owner, each owner keeps its baseline,
/// and the assignments round-trip through a checkpoint. The allocator's choices are not tested.
pub fn state(case: &State) -> Result<()> {
    let mut assignments = Assignments { shared: case.shared.clone(), ..Assignments::default() };
    let mut seen = case.shared.clone();
    for (name, Held { current, baseline }) in &case.containers {
        ensure!(!seen.intersects(current), "{name} shares CPUs");
        seen |= current;
        Grant { cpus: current.clone(), baseline: baseline.clone() }.kept_for(current.len())?;
        let (pod, container) = name.split_once('/').context("a name is not POD/CONTAINER")?;
        let entry = Assignment { cpus: current.clone(), baseline: Some(baseline.clone()) };
        assignments.containers.entry(pod.into()).or_default().insert(container.into(), entry);
    }
    ensure!(seen == case.cpus, "CPUs {} are lost or invented", &seen ^ &case.cpus);
    let decoded = checkpoint::decode(&checkpoint::encode_v4(CpuPolicy::Static, &assignments))?;
    ensure!(decoded.assignments == assignments, "a checkpoint reads back as {:?}", decoded.assignments);
    Ok(())
}

#[derive(Deserialize)]
pub struct Summed {
    form: String,
    document: Map<String, Value>,
    checksum: u32,
}

/// Checks a test vector of a checkpoint: it must verify with the given checksum, and not with a wrong one.
pub fn checksum(mut case: Summed) -> Result<()> {
    let (field, format) = match case.form.as_str() {
        "v1" => ("checksum", Format::V1),
        "v2" => ("checksum", Format::V2),
        "v3" => ("checksum", Format::V3),
        "string" | "v4" => ("dataChecksum", Format::V4),
        other => bail!("unknown form {other}"),
    };
    let mut decode_with = |sum: u32| {
        case.document.insert(field.to_owned(), sum.into());
        checkpoint::decode(&Value::from(case.document.clone()).to_string())
    };
    let (right, wrong) = (decode_with(case.checksum)?, decode_with(case.checksum ^ 1));
    ensure!(
        right.checksum == Checksum::Valid && right.format == format,
        "read as {:?}, {:?}",
        right.format,
        right.checksum
    );
    ensure!(!wrong.is_ok_and(|wrong| wrong.checksum == Checksum::Valid), "a wrong checksum passes too");
    Ok(())
}
