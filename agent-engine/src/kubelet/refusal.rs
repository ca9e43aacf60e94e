//! The rules by which kubelet refuses a well-formed checkpoint when it starts.

use serde::Serialize;

use super::checkpoint::{Checkpoint, Checksum, Format};
use super::config::{CpuPolicy, KubeletConfig};
use crate::cpuset::CpuSet;
use crate::model::Assignments;
use crate::text::Text;

/// Why kubelet would not start with this checkpoint, written under `policy`. Rules that need `config` are skipped
/// without it.
///
/// Kubelet writes each step of a change separately, so a sound file breaks these rules for an instant. Only a reason
/// that lasts is a fault.
pub fn refusal(
    assignments: &Assignments,
    policy: CpuPolicy,
    config: Option<&KubeletConfig>,
    online: &CpuSet,
) -> Option<String> {
    if let Some(configured) = config.map(|config| config.cpu_policy).filter(|&configured| configured != policy) {
        return Some(format!("it was written under policy {policy}, and kubelet is configured with {configured}"));
    }
    if policy == CpuPolicy::None {
        return None;
    }
    let (shared, assigned) = (&assignments.shared, assignments.assigned());
    if shared.is_empty() {
        return contradiction(shared, &assigned);
    }
    let listed = shared | &assigned;
    let reason = |cpus: CpuSet, problem: &str| (!cpus.is_empty()).then(|| format!("{problem}: {cpus}"));
    contradiction(shared, &assigned).or_else(|| reason(&listed - online, "it lists CPUs that are not online")).or_else(
        || {
            // Without the configuration, a CPU that is left out may be strictly reserved.
            let config = config?;
            let (reserved, unlisted) = (&config.reserved_cpus, online - &listed);
            if !config.keeps_reserved_cpus_apart() {
                return reason(reserved - shared, "reserved CPUs are missing from the shared pool")
                    .or_else(|| reason(unlisted, "it leaves out online CPUs"));
            }
            // With no list, kubelet picked the reserved CPUs itself, and only their number is certain.
            let picked_by_kubelet = reserved.is_empty() && unlisted.len() == config.reserved_amount.rounded_up();
            reason(reserved & shared, "strictly reserved CPUs are in the shared pool")
                .or_else(|| reason(&unlisted - reserved, "it leaves out online CPUs").filter(|_| !picked_by_kubelet))
        },
    )
}

/// Why the shared pool and the assigned CPUs cannot both be right, if they cannot.
fn contradiction(shared: &CpuSet, assigned: &CpuSet) -> Option<String> {
    let both = assigned & shared;
    if shared.is_empty() && !assigned.is_empty() {
        return Some("the shared pool is empty while CPUs are assigned".to_owned());
    }
    (!both.is_empty()).then(|| format!("assigned CPUs are also in the shared pool: {both}"))
}

/// A reason for which kubelet would not start with a file, though its checksum is right.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct FileRefusal {
    /// Which kubelets, such as `from 1.37 on`.
    pub versions: &'static str,
    pub reason: Text,
}

/// Why kubelet would not start with this checkpoint, by the rules that need neither topology nor configuration. Empty
/// if the checksum is wrong, which the caller must check itself.
pub fn file_refusals(checkpoint: &Checkpoint) -> Vec<FileRefusal> {
    const ALL: &str = "of any version";
    let Checkpoint { format, checksum, policy, assignments, by_container_id, .. } = checkpoint;
    let assigned = &assignments.assigned() | &by_container_id.values().collect();
    let by_policy = match policy.raw().parse() {
        Ok(CpuPolicy::None) => None,
        Ok(CpuPolicy::Static) => contradiction(&assignments.shared, &assigned),
        Err(_) => Some(format!("it has no CPU policy \"{}\"", Text::excerpt(policy.raw()).raw())),
    };
    let by_format = match format {
        // With no checksum and no entries, nothing tells it from v2.
        Format::V1 if *checksum == Checksum::Valid || !by_container_id.is_empty() => {
            Some(("from 1.37 on", "it no longer reads format v1"))
        }
        Format::V3 => Some(("before 1.36", "it does not read format v3")),
        _ => None,
    };
    let reasons = by_policy
        .map(|reason| (ALL, reason))
        .into_iter()
        .chain(by_format.map(|(versions, reason)| (versions, reason.into())));
    reasons
        .filter(|_| *checksum != Checksum::Invalid)
        .map(|(versions, reason)| FileRefusal { versions, reason: reason.into() })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubelet::config::Options;
    use crate::model::Assignment;
    use crate::quantity::Quantity;

    /// Assignments with this shared pool, and one container on the CPUs `entry`.
    fn assignments(shared: &str, entry: &str) -> Assignments {
        let entry = Assignment { cpus: entry.parse().unwrap(), baseline: None };
        let containers = [("pod".into(), [("app".into(), entry)].into())].into();
        Assignments { shared: shared.parse().unwrap(), containers, ..Assignments::default() }
    }

    #[test]
    fn each_rule_fires_and_its_twin_does_not() {
        let plain = KubeletConfig {
            cpu_policy: CpuPolicy::Static,
            reserved_cpus: "0".parse().unwrap(),
            ..KubeletConfig::default()
        };
        let cpu_policy_options = Options([("strict-cpu-reservation".into(), "true".into())].into());
        let strict = KubeletConfig { cpu_policy_options, ..plain.clone() };
        let by_amount = KubeletConfig {
            reserved_cpus: CpuSet::new(),
            reserved_amount: Quantity::from_milli(500),
            ..strict.clone()
        };
        let partitioned = KubeletConfig { workload_partitioning: true, ..plain.clone() };
        for (shared, entry, config, expected) in [
            ("1-5", "6-7", Some(&partitioned), None),
            ("0-5", "6-7", Some(&partitioned), Some("strictly reserved")),
            ("2-5", "6-7", Some(&partitioned), Some("leaves out online CPUs: 1")),
            ("0-5", "6-7", Some(&plain), None),
            ("0-5", "6-7", Some(&KubeletConfig::default()), Some("configured with none")),
            ("", "", Some(&plain), None),
            ("", "6-7", None, Some("shared pool is empty")),
            ("0-6", "6-7", None, Some("also in the shared pool: 6")),
            ("0-5", "6-8", None, Some("not online: 8")),
            ("1-7", "0", Some(&plain), Some("missing from the shared pool: 0")),
            ("0-4", "6-7", Some(&plain), Some("leaves out online CPUs: 5")),
            ("1-5", "6-7", None, None),
            ("1-5", "6-7", Some(&strict), None),
            ("0-5", "6-7", Some(&strict), Some("strictly reserved")),
            ("1-5", "6-7", Some(&by_amount), None),
            ("2-5", "6-7", Some(&by_amount), Some("leaves out")),
        ] {
            let reason = refusal(&assignments(shared, entry), CpuPolicy::Static, config, &"0-7".parse().unwrap());
            assert_eq!(reason.is_some(), expected.is_some(), "{shared} {entry}: {reason:?}");
            assert!(reason.unwrap_or_default().contains(expected.unwrap_or_default()), "{shared} {entry}");
        }
    }

    #[test]
    fn policy_none_checks_no_cpus() {
        assert_eq!(refusal(&assignments("0", "0"), CpuPolicy::None, None, &CpuSet::new()), None);
    }
}
