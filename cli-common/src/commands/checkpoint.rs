//! `checkpoint`: decodes and verifies a `cpu_manager_state`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use agent_engine::cpuset::CpuSet;
use agent_engine::ids::{ContainerId, ContainerName, PodUid};
use agent_engine::kubelet::checkpoint::{self, Checkpoint, Checksum, Format};
use agent_engine::kubelet::{FileRefusal, StateError, file_refusals};
use agent_engine::text::Text;
use agent_engine::view::Assignments;
use agent_text::{cpus, table_lines};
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
    /// Why kubelet would refuse to start with this checkpoint, even with a valid checksum.
    refusals: Vec<FileRefusal>,
}

/// One container's assignment. In format v1 the pod is empty and the container's ID stands for its name.
#[derive(Serialize)]
struct Row {
    pod: PodUid,
    container: ContainerName,
    /// The CPU list as text, to save memory: a `CpuSet` takes a bit for every CPU below its highest.
    cpus: Box<str>,
    baseline: Option<Box<str>>,
}

impl Args {
    /// Prints the decoded checkpoint. Exits 1 if its checksum is invalid.
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let text = input::read_argument(&self.file, STATE_FILE_LIMIT)?;
        let decoded = Decoded::read(&text).map_err(|cause| {
            InputError::invalid(
                input::argument_name(&self.file),
                format_args!("{cause}; expected a copy of kubelet's cpu_manager_state"),
            )
        })?;
        drop(text);
        self.output.show(&decoded, as_text)?;
        Ok(if decoded.checksum == Checksum::Invalid { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

impl Decoded {
    /// Decodes the text of a checkpoint, and finds why kubelet would refuse it.
    fn read(text: &str) -> Result<Self, StateError> {
        let (mut rows, mut assigned) = (Vec::new(), CpuSet::new());
        let mut checkpoint = checkpoint::decode_each(text, |pod, container, entry| {
            let list = |cpus: &CpuSet| cpus.to_string().into();
            let (cpus, baseline) = (list(&entry.cpus), entry.baseline.as_ref().map(list));
            rows.push(Row { pod: pod.cloned().unwrap_or_default(), container: container.into(), cpus, baseline });
            assigned |= &entry.cpus;
        })?;
        // One entry with every assigned CPU is enough, since no refusal depends on which container has which.
        checkpoint.by_container_id.extend((!rows.is_empty()).then(|| (ContainerId::default(), assigned)));
        let refusals = file_refusals(&checkpoint);
        let Checkpoint { format, checksum, policy, assignments: Assignments { shared, pod_sets, .. }, .. } = checkpoint;
        Ok(Self { format, checksum, policy, shared, assignments: rows, pod_sets, refusals })
    }
}

/// Formats the checkpoint's header, kubelet's refusals and the table of assignments.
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
    let or_none = |list: &str| if list.is_empty() { cpus(&CpuSet::new()) } else { list.to_owned() };
    let containers = decoded.assignments.iter().map(|row| {
        [
            row.pod.to_string(),
            row.container.to_string(),
            or_none(&row.cpus),
            row.baseline.as_deref().map_or("-".into(), or_none),
        ]
    });
    let mut text = lines.join("\n");
    if decoded.pod_sets.is_empty() && decoded.assignments.is_empty() {
        return text + "\nNo container has exclusive CPUs.";
    }
    let heading = ["POD", "CONTAINER", "CPUS", "BASELINE"].map(String::from);
    for line in table_lines([heading].into_iter().chain(pods).chain(containers)) {
        text.extend(["\n", &line]);
    }
    text
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_wrong_checksum_is_shown_with_the_content_and_names_stay_text() {
        let file = r#"{"policyName":"static","defaultCpuSet":"3,0","entries":{"p":{"\u001b[2J":"2,1"}},"checksum":1}"#;
        let decoded = Decoded::read(file).unwrap();
        let row = json!({"pod": "p", "container": "\x1b[2J", "cpus": "1-2", "baseline": null});
        assert_eq!(
            json!(decoded),
            json!({"format": "v2", "checksum": "invalid", "policy": "static", "shared": "0,3", "assignments": [row], "refusals": []})
        );
        let text = as_text(&decoded);
        assert!(text.contains("would refuse") && !text.contains('\x1b'), "{text}");
    }
}
