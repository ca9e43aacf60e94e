//! Gathers the documents of a scenario's files into one set of settings and one list of steps. Each is used, refused, or
//! listed as left out.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use super::input::{File, Location, SIZE_LIMIT, STEP_LIMIT, ScenarioError};
use super::pods::Request;
use super::start::{Start, is_snapshot};
use super::workloads::{Classification, Owners, is_unscheduled, text};
use super::wrappers::KubeletFields;
use super::{lscpu, yaml};
use crate::text::Text;

const OWN_KEYS: [&str; 8] =
    ["topology", "distances", "rules", "kubelet", "allocatable", "assigned", "quietness", "steps"];
const KUBELET: &str = "kubelet";

/// What has been collected from a scenario's documents.
#[derive(Default)]
pub(super) struct Parts {
    pub settings: Map<String, Value>,
    /// The file that gave each setting.
    pub origins: BTreeMap<String, Option<Text>>,
    pub start: Option<Start>,
    pub steps: Vec<(Location, Request)>,
    /// One manifest for each pod or workload.
    pub templates: Vec<Value>,
    pub left_out: Vec<Text>,
    pub notes: Vec<Text>,
    kubelet: KubeletFields,
    nodes: BTreeSet<String>,
}

/// Parses all the files, and sorts their documents into settings, a starting state and steps.
pub(super) fn read(files: &[File]) -> Result<Parts, ScenarioError> {
    let (mut documents, mut parts, mut owners) = (Vec::new(), Parts::default(), Owners::default());
    for file in files {
        let whole = Location::of(file);
        let parsed = documents_in(&file.text).map_err(|error| error.in_file(file.name.as_ref()))?;
        parts.left_out.extend(parsed.is_empty().then(|| whole.format_note("it is empty")));
        let several = parsed.len() > 1;
        for (number, document) in (1..).zip(parsed) {
            let place = if several { whole.then(format_args!("document {number}")) } else { whole.clone() };
            let before = documents.len();
            flatten(&place, document, &mut documents)?;
            parts.left_out.extend((documents.len() == before).then(|| place.format_note("it is an empty list")));
        }
    }
    // First pass: owner references and the starting state, which affect every pod regardless of document order.
    let mut rest = Vec::new();
    for (place, document) in documents {
        owners.note(&document);
        match Start::read(&document) {
            Some(_) if parts.start.is_some() => {
                return Err(place.error("an earlier checkpoint or snapshot is the starting state; give only one"));
            }
            Some(start) => parts.start = Some(start.map_err(|problem| place.error(problem))?),
            None => rest.push((place, document)),
        }
    }
    // Unscheduled pods go last, so that they do not take the CPUs of running ones.
    rest.sort_by_key(|(_, document)| is_unscheduled(document));
    for (place, document) in rest {
        parts.add(&place, document, &owners)?;
    }
    parts.note_assumed_settings();
    if parts.origins.contains_key(KUBELET) {
        parts.settings.insert(KUBELET.into(), std::mem::take(&mut parts.kubelet.0).into());
    }
    if parts.nodes.len() > 1 {
        parts.notes.push(
            format!(
                "the pods are from {} nodes, and are all put on one; choose one with --field-selector spec.nodeName=",
                parts.nodes.len()
            )
            .into(),
        );
    }
    if parts.settings.is_empty() && parts.steps.is_empty() && parts.start.is_none() {
        let first = parts
            .left_out
            .first()
            .filter(|_| files.iter().any(|file| !file.text.trim().is_empty()))
            .map(|first| format!(" ({})", first.raw()))
            .unwrap_or_default();
        let error = ScenarioError::new(format_args!(
            "there is no scenario here: expected `steps`, or manifests of pods or workloads{first}"
        ));
        return Err(error.in_file(files.first().filter(|_| files.len() == 1).and_then(|file| file.name.as_ref())));
    }
    Ok(parts)
}

/// Parses one file's YAML or JSON documents, converting `lscpu` tables into a `topology`.
fn documents_in(text: &str) -> Result<Vec<Value>, ScenarioError> {
    if text.len() > SIZE_LIMIT {
        let snapshot = serde_json::from_str(text).ok().filter(is_snapshot);
        let too_large = || ScenarioError::new(format_args!("larger than the limit of {} MiB", SIZE_LIMIT >> 20));
        return snapshot.map(|snapshot| vec![snapshot]).ok_or_else(too_large);
    }
    yaml::refuse_no_break_spaces(text)?;
    let lines: Vec<&str> = text.split_inclusive('\n').collect();
    let mut converted = String::new();
    for chunk in lines.split_inclusive(|line| line.trim_end() == "---") {
        let (body, separator) =
            chunk.split_at(chunk.len() - usize::from(chunk.last().is_some_and(|line| line.trim_end() == "---")));
        match lscpu::from_table(&body.concat()).transpose().map_err(ScenarioError::new)? {
            // As many lines as before, so that later errors have the right numbers.
            Some(rows) => converted.extend([format!("topology: {rows}"), "\n".repeat(body.len())]),
            None => converted.extend(body.iter().copied()),
        }
        converted.extend(separator.iter().copied());
    }
    yaml::parse(&converted)
}

/// Appends `document` to `into`, expanding Kubernetes `List` objects recursively.
fn flatten(place: &Location, mut document: Value, into: &mut Vec<(Location, Value)>) -> Result<(), ScenarioError> {
    let kind = text(&document["kind"]);
    match kind.strip_suffix("List").filter(|_| kind == "List" || document.get("items").is_some()) {
        Some(item_kind) => {
            let items = match document["items"].take() {
                Value::Array(items) => items,
                Value::Null => Vec::new(),
                _ => return Err(place.error("items: expected a list")),
            };
            for (index, mut item) in items.into_iter().enumerate() {
                // The API server leaves the kind out of a list's items.
                if let Some(fields) = item.as_object_mut().filter(|_| !item_kind.is_empty()) {
                    fields.entry("kind").or_insert(item_kind.into());
                }
                flatten(&place.then(format_args!("items[{index}]")), item, into)?;
            }
        }
        None => into.push((place.clone(), document)),
    }
    Ok(())
}

impl Parts {
    /// Adds one document according to its type: kubelet settings, Kubernetes object, `lscpu` output or scenario keys.
    fn add(&mut self, place: &Location, document: Value, owners: &Owners) -> Result<(), ScenarioError> {
        let Some(fields) = document.as_object() else {
            if self.search(place, &document)? {
                return Ok(());
            }
            return Err(place
                .error("expected a mapping: a manifest, kubelet's settings, or keys such as `topology` and `steps`"));
        };
        let is_object = document["kind"].is_string() && !fields.contains_key("steps");
        if document["kind"] == "KubeletConfiguration" {
            self.set(place, KUBELET.into(), document)
        } else if is_object {
            self.add_object(place, &document, owners)
        } else if let Some(rows) = lscpu::from_json(&document) {
            if fields.contains_key("lscpu") {
                self.notes
                    .push(place.format_note("lscpu's summary has no map of caches, so each socket is taken for one"));
            }
            self.set(place, "topology".into(), rows.map_err(|problem| place.error(problem))?)
        } else if !OWN_KEYS.iter().any(|key| fields.contains_key(*key)) && self.search(place, &document)? {
            Ok(())
        } else {
            fields.clone().into_iter().try_for_each(|(key, value)| self.set(place, key, value))
        }
    }

    /// Adds an admission for each pod of a Kubernetes object, or records why the object is left out.
    fn add_object(&mut self, place: &Location, object: &Value, owners: &Owners) -> Result<(), ScenarioError> {
        let name = format!("{} {}", text(&object["kind"]), text(&object["metadata"]["name"]));
        let place = place.then(Text::excerpt(name.trim_end()).raw());
        let reason = match owners.classify(object).map_err(|problem| place.error(problem))? {
            Classification::Pods { count: None, .. }
                if self.start.as_mut().is_some_and(|start| start.adopt(object)) =>
            {
                "is in the starting state"
            }
            Classification::Pods { template, count } => {
                let within = format!("{}: {}", place.within, if count.is_some() { "spec.template" } else { "" });
                let pod = Request::admit(&within, &template).map_err(|error| error.in_file(place.file.as_ref()))?;
                match count {
                    Some(count) => (0..count).try_for_each(|replica| self.push(&place, pod.numbered(replica))),
                    None => self.push(&place, pod),
                }?;
                self.nodes.extend(template["spec"]["nodeName"].as_str().map(String::from));
                self.templates.push(template);
                return Ok(());
            }
            Classification::LeftOut(reason) => {
                // A finished pod tells the starting state that its CPUs are free.
                if let Some(start) = &mut self.start {
                    start.adopt(object);
                }
                reason
            }
            Classification::Other if self.search(&place, object)? => return Ok(()),
            Classification::Other if object["kind"] == "LimitRange" => {
                "is not applied; give the pods with the limits that it sets"
            }
            Classification::Other => "shows no pods, and none of kubelet's settings for CPUs",
        };
        self.left_out.push(format!("{} {reason}", place.format_note("").raw().trim_end_matches([':', ' '])).into());
        Ok(())
    }

    /// Appends a step, enforcing `STEP_LIMIT`.
    fn push(&mut self, place: &Location, request: Request) -> Result<(), ScenarioError> {
        if self.steps.len() >= STEP_LIMIT {
            return Err(place.error(format_args!("there are more steps than the limit of {STEP_LIMIT}")));
        }
        self.steps.push((place.clone(), request));
        Ok(())
    }

    /// Collects the kubelet settings embedded in `document`, and returns whether there were any.
    fn search(&mut self, place: &Location, document: &Value) -> Result<bool, ScenarioError> {
        let found = self.kubelet.search(document).map_err(|problem| place.error(problem))?;
        if !found.is_empty() {
            self.origins.insert(KUBELET.into(), place.file.clone());
            self.notes.push(place.format_note(&format!("it gives kubelet's {}", found.join(", "))));
        }
        Ok(!found.is_empty())
    }

    /// Notes the defaults assumed for kubelet. Only with manifests: an author of `steps` is taken to know the defaults.
    fn note_assumed_settings(&mut self) {
        if self.templates.is_empty() || self.start.as_ref().is_some_and(|start| start.view.kubelet.is_some()) {
            return;
        }
        for (fields, assumed) in [
            (
                &["cpuManagerPolicy"][..],
                "no file gives cpuManagerPolicy, so it is taken for static; kubelet's own default is none, which pins nothing",
            ),
            (
                &["reservedSystemCPUs", "kubeReserved", "systemReserved"],
                "no file reserves CPUs, so none is; under policy static, kubelet needs some",
            ),
        ] {
            self.notes.extend(fields.iter().all(|field| !self.kubelet.0.contains_key(*field)).then(|| assumed.into()));
        }
    }

    /// Records one top-level scenario key. Fails if an earlier document gave it another value.
    fn set(&mut self, place: &Location, key: String, value: Value) -> Result<(), ScenarioError> {
        self.origins.insert(key.clone(), place.file.clone());
        match (key.as_str(), value) {
            (KUBELET, value) => self.kubelet.take(&value).map_err(|problem| place.then(KUBELET).error(problem))?,
            ("steps", Value::Array(steps)) => {
                for (index, step) in steps.into_iter().enumerate() {
                    let place = place.then(format_args!("steps[{index}]"));
                    self.push(
                        &place,
                        Request::read(&place.within, step).map_err(|error| error.in_file(place.file.as_ref()))?,
                    )?;
                }
                self.settings.insert(key, Value::Null);
            }
            ("steps", value) if !value.is_null() => return Err(place.error("steps: expected a list")),
            (_, value) if self.settings.get(&key).is_some_and(|earlier| *earlier != value) => {
                return Err(place.then(&key).error("an earlier document gives this differently"));
            }
            (_, value) => drop(self.settings.insert(key, value)),
        }
        Ok(())
    }
}
