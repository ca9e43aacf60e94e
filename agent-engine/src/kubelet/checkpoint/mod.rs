//! Kubelet's `cpu_manager_state`, formats v1 to v4.
//!
//! The file has no version field, so the format is told from its shape and from which checksum fits. A shape that
//! is not known is an error: read leniently, it would say that nothing is pinned.

mod encode;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::value::RawValue;
use strum::Display;

pub use self::encode::{encode_v2, encode_v4};
use super::checksum::{self, TYPE_NAME};
use super::go_json::{Fields, StateError};
use crate::cpuset::CpuSet;
use crate::ids::{ContainerId, PodUid};
use crate::model::{Assignment, Assignments};
use crate::text::Text;

/// Each pod's containers, as unparsed JSON: a map for each pod would take twenty times the size of its text.
type Table<'a> = BTreeMap<String, &'a RawValue>;

/// One pod's CPU lists by container, exactly as written since the checksum covers that text.
fn containers_of(entry: &RawValue) -> Result<BTreeMap<String, String>, StateError> {
    serde_json::from_str(entry.get()).map_err(odd_entries)
}

/// The error for a checkpoint whose `entries` have an unknown shape.
fn odd_entries(_: serde_json::Error) -> StateError {
    StateError::unknown("entries does not map containers to CPU lists")
}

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
    /// The assignments, whose `modified` time the caller must fill in.
    pub assignments: Assignments,
    /// The entries of v1, which names no pods.
    pub by_container_id: BTreeMap<ContainerId, CpuSet>,
    /// A field that no known format has. A wrong checksum may then be a newer kubelet's right one.
    pub unknown_field: Option<Text>,
}

/// Decodes a checkpoint. A wrong checksum is no error here: see [`Checkpoint::checksum`].
pub fn decode(text: &str) -> Result<Checkpoint, StateError> {
    let (mut containers, mut by_container_id) = (BTreeMap::<_, BTreeMap<_, _>>::new(), BTreeMap::new());
    let mut checkpoint = decode_each(text, |pod, name, entry| match pod {
        Some(pod) => drop(containers.entry(pod.clone()).or_default().insert(name.into(), entry)),
        None => drop(by_container_id.insert(name.into(), entry.cpus)),
    })?;
    (checkpoint.assignments.containers, checkpoint.by_container_id) = (containers, by_container_id);
    Ok(checkpoint)
}

/// Decodes a checkpoint as [`decode`] does, but passes each container's entry to `each`, in order, instead of storing
/// it. For format v1 the pod is `None`, and the name is the container's ID.
pub fn decode_each(text: &str, each: impl FnMut(Option<&PodUid>, &str, Assignment)) -> Result<Checkpoint, StateError> {
    let mut outer = Fields::parse(text)?;
    let stored = outer.take::<u64>("checksum")?.unwrap_or(0);
    let data = outer.take::<String>("data")?.unwrap_or_default();
    let data_sum = outer.take::<u64>("dataChecksum")?.unwrap_or(0);

    if data.is_empty() && data_sum == 0 {
        let body = Body::take_from(&mut outer)?;
        let (format, checksum) = body.verify(stored);
        return body.finish(format, checksum, &[outer], each);
    }
    // In v4 the outer fields are only a copy for downgrades, which kubelet does not check.
    for copy in ["policyName", "defaultCpuSet", "entries"] {
        outer.take::<&RawValue>(copy)?;
    }
    let mut inner = Fields::parse(&data)?;
    let checksum = if data_sum == checksum::of_string(&data) { Checksum::Valid } else { Checksum::Invalid };
    let mut body = Body::take_from(&mut inner)?;
    if !body.flat.is_empty() {
        return Err(StateError::unknown("the entries in data name no containers"));
    }
    body.baselines = take_baselines(&mut inner)?;
    body.finish(Format::V4, checksum, &[inner, outer], each)
}

/// A checkpoint's fields before verification. `flat` has the entries of v1, and `nested` those of later formats.
#[derive(Default)]
struct Body<'a> {
    policy: String,
    shared: String,
    flat: BTreeMap<String, String>,
    nested: Table<'a>,
    pins_something: bool,
    pod_sets: Option<BTreeMap<PodUid, CpuSet>>,
    baselines: BTreeMap<(String, String), String>,
}

impl<'a> Body<'a> {
    /// Takes the policy, the shared pool, and the container and pod entries out of `fields`.
    fn take_from(fields: &mut Fields<'a>) -> Result<Self, StateError> {
        let mut body =
            Self { policy: fields.require("policyName")?, shared: fields.require("defaultCpuSet")?, ..Self::default() };

        let entries = fields.take::<&RawValue>("entries")?.map_or("{}", RawValue::get);
        body.nested = serde_json::from_str(entries).map_err(odd_entries)?;
        if body.nested.values().any(|entry| entry.get().starts_with('"')) {
            (body.flat, body.nested) = (serde_json::from_str(entries).map_err(odd_entries)?, Table::new());
        }
        body.pins_something = !body.flat.is_empty();
        for entry in body.nested.values() {
            body.pins_something |= !containers_of(entry)?.is_empty();
        }
        for (pod, entry) in fields.take::<BTreeMap<String, &RawValue>>("podEntries")?.into_iter().flatten() {
            let list: String = Fields::of(entry)?.require("cpuSet")?;
            let cpus = parse_cpus(&list, &pod)?;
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
        match shapes.iter().find(|&&format| self.checksum_matches(format, stored)) {
            Some(&format) => (format, Checksum::Valid),
            None if stored == 0 && shapes[0] != Format::V3 => (shapes[0], Checksum::Absent),
            None => (shapes[0], Checksum::Invalid),
        }
    }

    /// Whether `stored` is this body's checksum in `format`.
    fn checksum_matches(&self, format: Format, stored: u64) -> bool {
        // Each entry has been parsed once already.
        let nested = self.nested.iter().map(|(pod, entry)| (pod, containers_of(entry).unwrap_or_default()));
        let (nested, sets) = (checksum::nested_entries(nested), self.pod_sets.iter().flatten());
        let tables = std::fmt::from_fn(|out| match format {
            Format::V1 => out.write_str(&checksum::flat_entries(&self.flat)),
            Format::V2 | Format::V4 => write!(out, "{nested}"),
            Format::V3 => {
                write!(out, "{nested} {}", checksum::pod_entries(sets.clone().map(|(pod, cpus)| (pod.raw(), cpus))))
            }
        });
        // Kubelet also accepts the sum under the type's versioned name.
        let names = [TYPE_NAME.to_owned(), format!("{TYPE_NAME}{}", format.to_string().to_uppercase())];
        names.iter().any(|name| checksum::of_struct(name, &self.policy, &self.shared, &tables) == stored)
    }

    /// Parses the CPU lists and builds the [`Checkpoint`]. Fails if an unknown field in `leftovers` may hide entries.
    fn finish(
        self,
        format: Format,
        checksum: Checksum,
        leftovers: &[Fields],
        mut each: impl FnMut(Option<&PodUid>, &str, Assignment),
    ) -> Result<Checkpoint, StateError> {
        let unknown = || leftovers.iter().flat_map(Fields::remaining);
        let pins_nothing = !self.pins_something;
        // Kubelet ignores fields that it does not know, and so do we, unless the assignments may have moved there.
        let suspicious_field = unknown().find(|(name, value)| {
            name.ends_with("version") || (pins_nothing && (checksum == Checksum::Absent || could_hold_entries(value)))
        });
        if let Some((name, _)) = suspicious_field {
            return Err(StateError::unknown(format!("it has the field \"{}\"", Text::excerpt(name))));
        }

        let assignments = Assignments {
            shared: parse_cpus(&self.shared, "defaultCpuSet")?,
            pod_sets: self.pod_sets.unwrap_or_default(),
            ..Assignments::default()
        };
        for (pod, containers) in self.nested {
            let uid = pod.as_str().into();
            for (name, list) in containers_of(containers)? {
                let baseline = self.baselines.get(&(pod.clone(), name.clone())).map(|list| parse_cpus(list, &name));
                each(
                    Some(&uid),
                    &name,
                    Assignment { cpus: parse_cpus(&list, &name)?, baseline: baseline.transpose()? },
                );
            }
        }
        for (id, list) in self.flat {
            each(None, &id, Assignment { cpus: parse_cpus(&list, &id)?, baseline: None });
        }
        Ok(Checkpoint {
            format,
            checksum,
            policy: self.policy.into(),
            assignments,
            by_container_id: BTreeMap::new(),
            unknown_field: unknown().next().map(|(name, _)| Text::excerpt(name)),
        })
    }
}

/// Takes the `baselines` of v4, as CPU lists by pod and container.
fn take_baselines(fields: &mut Fields) -> Result<BTreeMap<(String, String), String>, StateError> {
    let mut baselines = BTreeMap::new();
    for (pod, containers) in fields.take::<BTreeMap<String, &RawValue>>("baselines")?.into_iter().flatten() {
        let containers: BTreeMap<String, &RawValue> = serde_json::from_str(containers.get())
            .map_err(|_| StateError::unknown("baselines does not map pods to containers"))?;
        for (name, entry) in containers {
            baselines.insert((pod.clone(), name), Fields::of(entry)?.require("baseline")?);
        }
    }
    Ok(baselines)
}

/// Whether a JSON value could hide assignments: a non-empty object or array, or a string that may embed an object.
fn could_hold_entries(json: &str) -> bool {
    match json.strip_prefix(['{', '[']) {
        Some(inside) => inside.trim().len() > 1,
        None => serde_json::from_str::<String>(json).is_ok_and(|text| text.contains('{')),
    }
}

/// Parses a CPU list, naming `owner` in the error.
fn parse_cpus(list: &str, owner: &str) -> Result<CpuSet, StateError> {
    list.parse().map_err(|error| StateError::damaged(format!("{}: {error}", Text::excerpt(owner))))
}
