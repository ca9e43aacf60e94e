//! `checkpoint`: decodes and verifies a `cpu_manager_state`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use agent_engine::cpuset::CpuSet;
use agent_engine::ids::{ContainerName, PodUid};
use agent_engine::kubelet::checkpoint::{self, Checkpoint, Checksum, Format};
use agent_engine::kubelet::{FileRefusal, file_refusals};
use agent_engine::text::Text;
use agent_text::{cpus, table};
use serde::Serialize;

use crate::input::{self, InputError, STATE_FILE_LIMIT};
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// The checkpoint, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Decoded {
    format: Format,
    checksum: Checksum,
    policy: Text,
    shared: CpuSet,
    assignments: Vec<Row>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pod_sets: BTreeMap<PodUid, CpuSet>,
    /// Why kubelet would not start with it, though the checksum is right.
    refusals: Vec<FileRefusal>,
}

/// Format v1 has no pod, and the container's ID for its name.
#[derive(Serialize)]
struct Row {
    pod: PodUid,
    container: ContainerName,
    cpus: CpuSet,
    baseline: Option<CpuSet>,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let text = input::read_argument(&self.file, STATE_FILE_LIMIT)?;
        let checkpoint = checkpoint::decode(&text).map_err(|cause| {
            InputError::invalid(
                input::argument_name(&self.file),
                format_args!("{cause}; expected a copy of kubelet's cpu_manager_state"),
            )
        })?;
        let decoded = Decoded::from(checkpoint);
        self.output.show(&decoded, as_text)?;
        Ok(if decoded.checksum == Checksum::Invalid { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

impl From<Checkpoint> for Decoded {
    fn from(checkpoint: Checkpoint) -> Self {
        let refusals = file_refusals(&checkpoint);
        let Checkpoint { format, checksum, policy, assignments, by_container_id, .. } = checkpoint;
        let by_name = assignments.iter().map(|(key, entry)| Row {
            pod: key.pod,
            container: key.container,
            cpus: entry.cpus.clone(),
            baseline: entry.baseline.clone(),
        });
        let by_id = by_container_id.into_iter().map(|(id, cpus)| Row {
            pod: PodUid::default(),
            container: id.raw().into(),
            cpus,
            baseline: None,
        });
        let rows = by_name.chain(by_id).collect();
        Self {
            format,
            checksum,
            policy,
            shared: assignments.shared,
            assignments: rows,
            pod_sets: assignments.pod_sets,
            refusals,
        }
    }
}

fn as_text(decoded: &Decoded) -> String {
    let remark = match decoded.checksum {
        Checksum::Valid => "",
        Checksum::Invalid => ": kubelet would refuse this file, and what follows cannot be trusted",
        Checksum::Absent => ": kubelet accepts this file unchecked",
    };
    let mut lines = vec![
        format!("format    {}", decoded.format),
        format!("checksum  {}{remark}", decoded.checksum),
        format!("policy    {}", Text::excerpt(decoded.policy.raw())),
        format!("shared    {}\n", cpus(&decoded.shared)),
    ];
    for FileRefusal { versions, reason, .. } in &decoded.refusals {
        lines.push(format!("Kubelet {versions} would refuse to start with this file: {reason}."));
    }
    if !decoded.refusals.is_empty() {
        lines.push("Before such a kubelet starts, drain the node and delete the file.\n".into());
    }
    let pods = decoded.pod_sets.iter().map(|(pod, set)| [pod.to_string(), "(the pod)".into(), cpus(set), "-".into()]);
    let containers = decoded.assignments.iter().map(|row| {
        [
            row.pod.to_string(),
            row.container.to_string(),
            cpus(&row.cpus),
            row.baseline.as_ref().map_or("-".into(), cpus),
        ]
    });
    let mut rows: Vec<_> = pods.chain(containers).collect();
    if rows.is_empty() {
        lines.push("No container has exclusive CPUs.".into());
    } else {
        rows.insert(0, ["POD", "CONTAINER", "CPUS", "BASELINE"].map(String::from));
        lines.extend(table(rows));
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_wrong_checksum_is_shown_with_the_content_and_names_stay_text() {
        let file = r#"{"policyName":"static","defaultCpuSet":"3,0","entries":{"p":{"\u001b[2J":"2,1"}},"checksum":1}"#;
        let decoded = Decoded::from(checkpoint::decode(file).unwrap());
        let row = json!({"pod": "p", "container": "\x1b[2J", "cpus": "1-2", "baseline": null});
        assert_eq!(
            json!(decoded),
            json!({"format": "v2", "checksum": "invalid", "policy": "static", "shared": "0,3", "assignments": [row], "refusals": []})
        );
        let text = as_text(&decoded);
        assert!(text.contains("would refuse") && !text.contains('\x1b'), "{text}");
    }
}
