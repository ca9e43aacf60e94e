//! Kubelet's `cpu_manager_state`, formats v1 to v4.
//!
//! The file has no version field, so the format is told from its shape and from which checksum fits. A shape that
//! is not known is an error: read leniently, it would say that nothing is pinned.

mod encode;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;
use strum::Display;

pub use self::encode::{encode_v2, encode_v4};
use super::checksum::{self, TYPE_NAME};
use super::go_json::{Fields, StateError};
use crate::cpuset::CpuSet;
use crate::ids::{ContainerId, PodUid};
use crate::model::{Assignment, Assignments};
use crate::text::Text;

/// Pod, then container, then CPU list exactly as written, which is what the checksum covers.
type Table = BTreeMap<String, BTreeMap<String, String>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Format {
    V1,
    V2,
    V3,
    V4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Checksum {
    Valid,
    Invalid,
    /// Left out or zero, which kubelet accepts in v1 and v2 only; in later formats that is `Invalid`.
    Absent,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    pub format: Format,
    pub checksum: Checksum,
    pub policy: Text,
    /// `modified` is for the caller to fill in.
    pub assignments: Assignments,
    /// The entries of v1, which names no pods.
    pub by_container_id: BTreeMap<ContainerId, CpuSet>,
    /// A field that no known format has. A wrong checksum may then be a newer kubelet's right one.
    pub unknown_field: Option<Text>,
}

/// Decodes a checkpoint. A wrong checksum is no error here: see [`Checkpoint::checksum`].
pub fn decode(text: &str) -> Result<Checkpoint, StateError> {
    let mut outer = Fields::parse(text)?;
    let stored = outer.take::<u64>("checksum")?.unwrap_or(0);
    let data = outer.take::<String>("data")?.unwrap_or_default();
    let data_sum = outer.take::<u64>("dataChecksum")?.unwrap_or(0);

    if data.is_empty() && data_sum == 0 {
        let body = Body::take_from(&mut outer)?;
        let (format, checksum) = body.verify(stored);
        return body.finish(format, checksum, &[outer]);
    }
    // These are a copy for downgrades, which kubelet does not check.
    for copy in ["policyName", "defaultCpuSet", "entries"] {
        outer.take::<Value>(copy)?;
    }
    let mut inner = Fields::parse(&data)?;
    let checksum = if data_sum == checksum::of_string(&data) { Checksum::Valid } else { Checksum::Invalid };
    let mut body = Body::take_from(&mut inner)?;
    if !body.flat.is_empty() {
        return Err(StateError::unknown("the entries in data name no containers"));
    }
    body.baselines = take_baselines(&mut inner)?;
    body.finish(Format::V4, checksum, &[inner, outer])
}

#[derive(Default)]
struct Body {
    policy: String,
    shared: String,
    flat: BTreeMap<String, String>,
    nested: Table,
    pod_sets: Option<BTreeMap<PodUid, CpuSet>>,
    baselines: Table,
}

impl Body {
    fn take_from(fields: &mut Fields) -> Result<Self, StateError> {
        let mut body =
            Self { policy: fields.require("policyName")?, shared: fields.require("defaultCpuSet")?, ..Self::default() };
        let entries = fields.take::<Value>("entries")?.unwrap_or_default();
        let odd_entries = |_| StateError::unknown("entries does not map containers to CPU lists");
        if entries.as_object().is_some_and(|entries| entries.values().any(Value::is_string)) {
            body.flat = serde_json::from_value(entries).map_err(odd_entries)?;
        } else {
            body.nested = serde_json::from_value::<Option<_>>(entries).map_err(odd_entries)?.unwrap_or_default();
        }
        for (pod, entry) in fields.take::<BTreeMap<String, Value>>("podEntries")?.into_iter().flatten() {
            let list: String = Fields::of(entry)?.require("cpuSet")?;
            let cpus = cpus_of(&list, &pod)?;
            body.pod_sets.get_or_insert_default().insert(pod.into(), cpus);
        }
        Ok(body)
    }

    /// Finds the format, among those that have this shape, whose checksum is `stored`.
    fn verify(&self, stored: u64) -> (Format, Checksum) {
        let shapes: &[Format] = match (&self.pod_sets, self.flat.is_empty(), self.nested.is_empty()) {
            (Some(_), true, _) => &[Format::V3],
            (_, false, _) => &[Format::V1],
            (None, true, false) => &[Format::V2, Format::V3],
            (None, true, true) => &[Format::V2, Format::V3, Format::V1],
        };
        match shapes.iter().find(|&&format| self.sums_to(format, stored)) {
            Some(&format) => (format, Checksum::Valid),
            None if stored == 0 && shapes[0] != Format::V3 => (shapes[0], Checksum::Absent),
            None => (shapes[0], Checksum::Invalid),
        }
    }

    fn sums_to(&self, format: Format, stored: u64) -> bool {
        let tables = match format {
            Format::V1 => checksum::flat_entries(&self.flat),
            Format::V2 | Format::V4 => checksum::nested_entries(&self.nested),
            Format::V3 => {
                let sets = self.pod_sets.iter().flatten().map(|(pod, cpus)| (pod.raw(), cpus));
                format!("{} {}", checksum::nested_entries(&self.nested), checksum::pod_entries(sets))
            }
        };
        // Kubelet also accepts the sum under the type's versioned name.
        let names = [TYPE_NAME.to_owned(), format!("{TYPE_NAME}{}", format.to_string().to_uppercase())];
        names.iter().any(|name| checksum::of_struct(name, &self.policy, &self.shared, &tables) == stored)
    }

    fn finish(self, format: Format, checksum: Checksum, leftovers: &[Fields]) -> Result<Checkpoint, StateError> {
        let unknown = || leftovers.iter().flat_map(Fields::remaining);
        let pins_nothing = self.flat.is_empty() && self.nested.values().all(BTreeMap::is_empty);
        // Kubelet ignores fields that it does not know, and so do we, unless the assignments may have moved there.
        let telling = unknown().find(|(name, value)| {
            name.ends_with("version") || (pins_nothing && (checksum == Checksum::Absent || could_hold_entries(value)))
        });
        if let Some((name, _)) = telling {
            return Err(StateError::unknown(format!("it has the field \"{}\"", Text::excerpt(name))));
        }

        let mut assignments = Assignments {
            shared: cpus_of(&self.shared, "defaultCpuSet")?,
            pod_sets: self.pod_sets.unwrap_or_default(),
            ..Assignments::default()
        };
        for (pod, containers) in &self.nested {
            for (name, list) in containers {
                let baseline = self.baselines.get(pod).and_then(|baselines| baselines.get(name));
                let entry = Assignment {
                    cpus: cpus_of(list, name)?,
                    baseline: baseline.map(|list| cpus_of(list, name)).transpose()?,
                };
                assignments.containers.entry(pod.as_str().into()).or_default().insert(name.as_str().into(), entry);
            }
        }
        let by_id = self.flat.iter().map(|(id, list)| Ok((id.as_str().into(), cpus_of(list, id)?)));
        Ok(Checkpoint {
            format,
            checksum,
            policy: self.policy.into(),
            assignments,
            by_container_id: by_id.collect::<Result<_, StateError>>()?,
            unknown_field: unknown().next().map(|(name, _)| Text::excerpt(name)),
        })
    }
}

fn take_baselines(fields: &mut Fields) -> Result<Table, StateError> {
    let mut table = Table::new();
    for (pod, containers) in
        fields.take::<BTreeMap<String, BTreeMap<String, Value>>>("baselines")?.into_iter().flatten()
    {
        let lists = containers.into_iter().map(|(name, entry)| Ok((name, Fields::of(entry)?.require("baseline")?)));
        table.insert(pod, lists.collect::<Result<_, StateError>>()?);
    }
    Ok(table)
}

fn could_hold_entries(value: &Value) -> bool {
    match value {
        Value::Object(fields) => !fields.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::String(text) => text.contains('{'),
        Value::Null | Value::Bool(_) | Value::Number(_) => false,
    }
}

fn cpus_of(list: &str, owner: &str) -> Result<CpuSet, StateError> {
    list.parse().map_err(|error| StateError::damaged(format!("{}: {error}", Text::excerpt(owner))))
}
