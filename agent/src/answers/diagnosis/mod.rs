//! What `doctor` says of a node.

mod check;
mod tuning;

use agent_engine::alloc::UNEVEN_CORES;
use agent_engine::cpuset::CpuSet;
use agent_engine::ids::NodeName;
use agent_engine::kubelet::config::CpuPolicy;
use agent_engine::status::{FindingKind, Status};
use agent_engine::text::Text;
use agent_engine::topology::Topology;
use agent_engine::view::{Mode, SourceState};
use agent_text::table;
use serde::Serialize;

pub(crate) use self::check::{Check, Health};
use crate::config::NodeFlags;

#[derive(Serialize)]
pub(crate) struct Diagnosis {
    node: NodeName,
    mode: Mode,
    pub result: Health,
    checks: Vec<Check>,
    /// The CPUs that `tuning` is about.
    promised: CpuSet,
    /// The checks of kernel tuning. They do not count in `result`, and each `consequence` is what to change.
    tuning: Vec<Check>,
}

impl Diagnosis {
    /// Puts `doctor`'s checks together with its audit of how the `promised` CPUs are tuned.
    pub(crate) fn new(node: &NodeFlags, mode: Mode, checks: Vec<Check>, promised: CpuSet) -> Self {
        let result = checks.iter().map(|check| check.result).max().unwrap_or(Health::Ok);
        let tuning = tuning::all(&node.sys_root, &node.proc_root, &promised);
        Self { node: node.node_name(), mode, result, checks, promised, tuning }
    }

    /// Diagnoses the node from a running agent's status. It tries no probe, since attaching one interrupts every CPU.
    pub(crate) fn of_agent(node: &NodeFlags, status: &Status) -> Self {
        let reasons: Vec<_> = status.blind.iter().map(Text::raw).collect();
        let sight =
            if reasons.is_empty() { Ok(format!("running in mode {}", status.mode)) } else { Err(reasons.join("; ")) };
        let mut checks = vec![Check::new("agent", sight, (Health::Failed, "no promise can be shown to hold"))];
        for (source, state) in &status.sources {
            let outcome = if let SourceState::Down(why) = state { Err(why.raw()) } else { Ok("up") };
            checks.push(Check { consequence: None, ..Check::new(source.into(), outcome, (Health::Warning, "")) });
        }
        let mismatch = status.findings.iter().find(|finding| finding.kind == FindingKind::ReservedMismatch);
        checks.extend(mismatch.map(|finding| reserved_cpus(Some(finding.message.raw()))));
        checks.extend(status.policy.and_then(|policy| core_sizes(&status.topology, policy)));
        Self::new(node, status.mode, checks, status.containers.iter().map(|one| &one.promise).collect())
    }
}

/// The check that `--reserved-cpus` agrees with kubelet. `mismatch` says how it does not.
pub(crate) fn reserved_cpus(mismatch: Option<&str>) -> Check {
    let mend = "reserve the same CPUs in both: kubelet's reservedSystemCPUs, and --reserved-cpus";
    Check::new(
        "reserved_cpus",
        mismatch.map_or(Ok("--reserved-cpus agrees with kubelet"), Err),
        (Health::Warning, mend),
    )
}

/// A warning if cores have different numbers of threads under kubelet's static policy.
pub(crate) fn core_sizes(topology: &Topology, policy: CpuPolicy) -> Option<Check> {
    let cores = topology.grouped(|place| place.core);
    let is_uneven = cores.values().zip(cores.values().skip(1)).any(|(one, next)| one.len() != next.len());
    let mend = "turn SMT off, bring offline threads back, or use --mode manage, which never does so";
    (is_uneven && policy == CpuPolicy::Static)
        .then(|| Check::new("core_sizes", Err::<&str, _>(UNEVEN_CORES), (Health::Warning, mend)))
}

/// Formats `doctor`'s checks as a table.
fn as_table(checks: &[Check]) -> String {
    let rows = checks.iter().flat_map(|check| {
        let consequence = check.consequence.map(|text| [String::new(), String::new(), format!("→ {text}")]);
        [[check.result.to_string(), check.name.into(), check.detail.to_string()]].into_iter().chain(consequence)
    });
    table(rows).join("\n")
}

/// The text that `doctor` prints.
pub(crate) fn as_text(diagnosis: &Diagnosis) -> String {
    let tuning = (!diagnosis.tuning.is_empty())
        .then(|| format!("\n\nTuning of the promised CPUs, {}\n{}", diagnosis.promised, as_table(&diagnosis.tuning)));
    let conclusion = match diagnosis.result {
        Health::Ok => "is ready",
        Health::Warning => "is ready, with the limits above,",
        Health::Failed => "is not ready",
    };
    format!(
        "{}{}\n\n{} {conclusion} for mode {}.",
        as_table(&diagnosis.checks),
        tuning.unwrap_or_default(),
        diagnosis.node,
        diagnosis.mode
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uneven_cores_are_a_warning_where_kubelet_assigns_cpus() {
        let machine = |cores: &[u32]| {
            let place =
                |(cpu, core)| serde_json::json!({"cpu": cpu, "core": core, "socket": 0, "numa": 0, "uncore": 0});
            serde_json::from_value(serde_json::json!({"cpus": (0..).zip(cores).map(place).collect::<Vec<_>>()}))
                .unwrap()
        };
        assert_eq!(core_sizes(&machine(&[0, 0, 2]), CpuPolicy::Static).unwrap().result, Health::Warning);
        assert!(
            core_sizes(&machine(&[0, 0, 2]), CpuPolicy::None)
                .or(core_sizes(&machine(&[0, 0, 2, 2]), CpuPolicy::Static))
                .is_none()
        );
    }
}
