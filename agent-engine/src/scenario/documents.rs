//! Gathers the documents of a scenario's files into one set of settings and one list of steps. Each is used, refused, or
//! listed as left out.

use std::collections::BTreeSet;

use serde_json::Value;

use super::forms::{self, Layers, Reading};
use super::injection::Injectors;
use super::input::{File, Location, SIZE_LIMIT, STEP_LIMIT, ScenarioError};
use super::lscpu::{self, Listing};
use super::pods::Request;
use super::setup::{Basis, Given};
use super::start::{Start, is_snapshot};
use super::workloads::{Classification, Owners, is_unscheduled, text};
use super::yaml;
use crate::text::Text;

const OWN_KEYS: [&str; 8] =
    ["topology", "distances", "rules", "kubelet", "allocatable", "assigned", "quietness", "steps"];
const KUBELET: &str = "kubelet";
const TOPOLOGY: &str = "topology";

/// What has been collected from a scenario's documents.
#[derive(Default)]
pub(super) struct Parts {
    pub given: Given,
    pub steps: Vec<(Location, Request)>,
    /// One manifest for each pod or workload.
    pub templates: Vec<Value>,
    pub left_out: Vec<Text>,
    pub notes: Vec<Text>,
    pub injectors: Injectors,
    layers: Layers,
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
        parts.injectors.note(&document);
        match Start::read(&document) {
            Some(_) if parts.given.start.is_some() => {
                return Err(place.error("an earlier checkpoint or snapshot is the starting state; give only one"));
            }
            Some(start) => {
                parts.given.start = Some(start.map_err(|problem| place.error(problem))?);
                parts.given.origins.insert("checkpoint".into(), place.file);
            }
            None => rest.push((place, document)),
        }
    }
    // Unscheduled pods go last, so that they do not take the CPUs of running ones.
    rest.sort_by_key(|(_, document)| is_unscheduled(document));
    for (place, document) in rest {
        parts.add(&place, document, &owners)?;
    }
    parts.check_topology_files(files)?;
    parts.given.kubelet = parts.layers.merge()?;
    parts.note_assumed_settings();
    if parts.nodes.len() > 1 {
        parts.notes.push(
            format!(
                "the pods are from {} nodes, and are all put on one; choose one with --field-selector spec.nodeName=",
                parts.nodes.len()
            )
            .into(),
        );
    }
    if parts.given.origins.is_empty() && parts.steps.is_empty() {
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

/// Parses one file's YAML or JSON documents. Text in another syntax, such as `lscpu`'s, becomes a string.
fn documents_in(text: &str) -> Result<Vec<Value>, ScenarioError> {
    if text.len() > SIZE_LIMIT {
        let snapshot = serde_json::from_str(text).ok().filter(is_snapshot);
        let too_large = || ScenarioError::new(format_args!("larger than the limit of {} MiB", SIZE_LIMIT >> 20));
        return snapshot.map(|snapshot| vec![snapshot]).ok_or_else(too_large);
    }
    if forms::may_contain_documents(text) {
        return Ok(vec![text.into()]);
    }
    let lines: Vec<&str> = text.split_inclusive('\n').collect();
    let mut converted = String::new();
    for chunk in lines.split_inclusive(|line| line.trim_end() == "---") {
        let (body, separator) =
            chunk.split_at(chunk.len() - usize::from(chunk.last().is_some_and(|line| line.trim_end() == "---")));
        let (count, body) = (body.len(), body.concat());
        if lscpu::is_text(&body) || forms::is_not_yaml(&body) {
            // As many lines as before, so that later errors have the right numbers.
            converted.extend([Value::from(body).to_string(), "\n".repeat(count)]);
        } else {
            converted.push_str(&lscpu::mend_json(&body).unwrap_or(body));
        }
        converted.extend(separator.iter().copied());
    }
    yaml::refuse_no_break_spaces(&converted)?;
    yaml::parse(&converted).map_err(|error| {
        let is_meant_as_yaml =
            text.contains("apiVersion") || text.contains("steps:") || text.trim_start().starts_with('{');
        match forms::refuse_settings_in(&text.into()) {
            Err(refusal) if !is_meant_as_yaml => ScenarioError::new(format_args!("{refusal} (as YAML: {error})")),
            _ => error,
        }
    })
}

/// Whether the document is in `simulate`'s own scenario format, allowing for a typo in a key.
fn is_scenario(document: &Value) -> bool {
    let is_own = |key: &String| OWN_KEYS.iter().any(|own| strsim::damerau_levenshtein(key, own) <= 1);
    document.as_object().is_some_and(|fields| {
        let has_own_list = ["steps", TOPOLOGY, "assigned"].iter().any(|key| document[key].is_array());
        has_own_list || fields.keys().all(is_own)
    })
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
        if let Some(listing) = lscpu::read(&document) {
            let Listing { rows, guesses } = listing.map_err(|problem| place.error(problem))?;
            self.given.guesses.extend(guesses);
            return self.set(place, TOPOLOGY.into(), rows);
        }
        if document["kind"].is_string() && document.get("steps").is_none() {
            return self.add_object(place, &document, owners);
        }
        if let Some(fields) = document.as_object().filter(|_| is_scenario(&document)) {
            self.given.basis = self.given.basis.max(Basis::Scenario);
            return fields.clone().into_iter().try_for_each(|(key, value)| self.set(place, key, value));
        }
        let is_prose = document.as_str().is_some_and(|text| !forms::is_not_yaml(text)) || document.is_number();
        let is_steps = document[0].get("admit").is_some();
        if self.add_settings(place, document)? {
            return Ok(());
        } else if is_prose || is_steps {
            return Err(place
                .error("expected a mapping: a manifest, kubelet's settings, or keys such as `topology` and `steps`"));
        }
        self.left_out.push(place.format_note("it gives none of kubelet's settings for CPUs"));
        Ok(())
    }

    /// Adds an admission for each pod of a Kubernetes object, or reads kubelet's settings from an object that is no
    /// workload. Otherwise records why the object is left out.
    fn add_object(&mut self, place: &Location, object: &Value, owners: &Owners) -> Result<(), ScenarioError> {
        let name = format!("{} {}", text(&object["kind"]), text(&object["metadata"]["name"]));
        let place = place.then(Text::excerpt(name.trim_end()).raw());
        let reason = match owners.classify(object).map_err(|problem| place.error(problem))? {
            Classification::Pods { count: None, .. }
                if self.given.start.as_mut().is_some_and(|start| start.adopt(object)) =>
            {
                "is in the starting state"
            }
            Classification::Pods { template, count } => {
                let within = format!("{}: {}", place.within, if count.is_some() { "spec.template" } else { "" });
                let pod = Request::admit(&within, &template, &self.injectors)
                    .map_err(|error| error.in_file(place.file.as_ref()))?;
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
                if let Some(start) = &mut self.given.start {
                    start.adopt(object);
                }
                reason
            }
            Classification::Other if self.add_settings(&place, object.clone())? => return Ok(()),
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

    /// Reads kubelet's settings from `document`, and returns whether it has any.
    fn add_settings(&mut self, place: &Location, document: Value) -> Result<bool, ScenarioError> {
        let path = place.file.as_ref().map_or("", Text::raw);
        let reading = Reading::of(document, path).map_err(|problem| place.error(problem))?;
        let (names, is_idle) = (reading.names(), reading.is_idle());
        self.notes.extend((!names.is_empty()).then(|| place.format_note(&format!("it gives {}", names.join(", ")))));
        if reading.configures_kubelet() {
            self.given.origins.insert(KUBELET.into(), place.file.clone());
            self.given.basis = Basis::Files;
        }
        // Even an idle one can replace an earlier list of flags.
        self.layers.add(place, reading);
        Ok(!is_idle)
    }

    /// Fails if a file was meant to give the topology and does not, so that this machine's is not taken in its place.
    fn check_topology_files(&self, files: &[File]) -> Result<(), ScenarioError> {
        let has_snapshot = self.given.start.as_ref().is_some_and(|start| start.checkpoint_policy.is_none());
        let has_topology = has_snapshot || self.given.settings.contains_key(TOPOLOGY);
        for file in files.iter().filter(|_| files.len() > 1) {
            let name = file.name.as_ref().and_then(|path| path.raw().rsplit('/').next()).unwrap_or_default();
            let is_named_so = name.to_lowercase().contains("lscpu") || file.text.contains("lscpu: ");
            if file.text.trim().is_empty() && (is_named_so || !has_topology) {
                return Err(Location::of(file).error("the file is empty"));
            } else if is_named_so && !has_topology {
                return Err(Location::of(file).error("expected the output of `lscpu -p`"));
            }
        }
        Ok(())
    }

    /// Notes what was assumed of kubelet. The author of a scenario is taken to know its defaults.
    fn note_assumed_settings(&mut self) {
        let Given { start, kubelet, basis, .. } = &self.given;
        let has_snapshot = start.as_ref().is_some_and(|start| start.view.kubelet.is_some());
        if has_snapshot || kubelet.fields.contains_key("cpuManagerPolicy") {
            return;
        }
        self.notes.extend(match basis {
            Basis::Files => {
                Some("no file gives cpuManagerPolicy, so it is kubelet's default, none, which pins nothing".into())
            }
            Basis::Nothing if start.is_none() => Some(
                format!(
                    "no file gives kubelet's settings, so the policy is taken for static, with nothing reserved; {}",
                    forms::FETCH
                )
                .into(),
            ),
            _ => None,
        });
    }

    /// Records one top-level scenario key. `steps` are appended, and `kubelet` is merged later. Any other key fails if
    /// an earlier document gave it another value.
    fn set(&mut self, place: &Location, key: String, value: Value) -> Result<(), ScenarioError> {
        self.given.origins.insert(key.clone(), place.file.clone());
        match (key.as_str(), value) {
            (KUBELET, value) => {
                self.layers
                    .add(place, Reading::of_scenario(value).map_err(|problem| place.then(KUBELET).error(problem))?);
                if self.layers.has_whole_file() {
                    self.given.basis = Basis::Files;
                }
            }
            ("steps", Value::Array(steps)) => {
                for (index, step) in steps.into_iter().enumerate() {
                    let place = place.then(format_args!("steps[{index}]"));
                    self.push(
                        &place,
                        Request::read(&place.within, step, &self.injectors)
                            .map_err(|error| error.in_file(place.file.as_ref()))?,
                    )?;
                }
                self.given.settings.insert(key, Value::Null);
            }
            ("steps", value) if !value.is_null() => return Err(place.error("steps: expected a list")),
            (_, value) if self.given.settings.get(&key).is_some_and(|earlier| *earlier != value) => {
                return Err(place.then(&key).error("an earlier document gives this differently"));
            }
            (_, value) => drop(self.given.settings.insert(key, value)),
        }
        Ok(())
    }
}
