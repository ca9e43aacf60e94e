//! Merges what all the files say, as kubelet does: its file, then each drop-in, then its flags.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use super::{Hotplug, Installer, Reading, plain};
use crate::kubelet::settings::{Flags, Settings};
use crate::scenario::input::{Location, ScenarioError};

/// The name of the list that is the command line itself.
pub(super) const COMMAND: &str = "ExecStart";
/// kubeadm's unit puts this variable last on the command line.
const LAST_VARIABLE: &str = "KUBELET_EXTRA_ARGS";
const NODEADM_CGROUPS: &str = "kubelet refuses reservedSystemCPUs beside nodeadm's kubeReservedCgroup and \
                               systemReservedCgroup, unless both are set to \"\"";
const ONE_KIND: &str = "give the settings of one kind of node";

/// Which of two values wins. Two that differ at the same precedence describe two kinds of node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Precedence {
    Main,
    DropIn(String),
    Last,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Layer {
    File {
        precedence: Precedence,
        fields: Map<String, Value>,
    },
    /// A variable or an installer's list, which replaces an earlier one of the same name unless it `extends` it.
    Flags {
        name: String,
        precedence: Precedence,
        extends: bool,
        flags: Vec<String>,
        /// Whether it has `--config` or `--config-dir`.
        names_file: bool,
        /// The variables that it expands.
        variables: Vec<String>,
    },
}

impl Layer {
    /// The `KubeletConfiguration` fields that this file or list of flags sets.
    pub(super) fn fields(&self) -> Map<String, Value> {
        match self {
            Self::File { fields, .. } => fields.clone().into_iter().filter(|(_, value)| !value.is_null()).collect(),
            Self::Flags { flags, .. } => fields_of(flags),
        }
    }
}

/// The `KubeletConfiguration` fields that these command-line flags set.
fn fields_of(flags: &[String]) -> Map<String, Value> {
    let mut settings = Settings::default();
    settings.add_flags(&Flags(flags.to_vec()));
    settings.fields().cloned().unwrap_or_default()
}

/// The readings of all documents.
#[derive(Default)]
pub(in crate::scenario) struct Layers(Vec<(Location, Reading)>);

#[derive(Clone, Debug, Default)]
pub(in crate::scenario) struct Merged {
    pub fields: Map<String, Value>,
    /// The installer whose own reservation adds to that in `fields`.
    pub reserving: Option<Installer>,
    pub is_openshift: bool,
    pub hotplug: Hotplug,
    /// Why no prediction from these settings is exact.
    pub doubts: Vec<String>,
}

impl Layers {
    /// Adds the kubelet settings that were read from one document.
    pub(in crate::scenario) fn add(&mut self, place: &Location, reading: Reading) {
        self.0.push((place.clone(), reading));
    }

    /// Whether any document is all of a kubelet's configuration file, and not a fragment.
    pub(in crate::scenario) fn has_whole_file(&self) -> bool {
        self.0.iter().any(|(_, reading)| reading.is_whole)
    }

    /// Each file and list of flags for kubelet, with where it was read.
    fn layers(&self) -> impl Iterator<Item = (&Location, &Layer)> {
        self.0.iter().flat_map(|(place, reading)| reading.layers.iter().map(move |layer| (place, layer)))
    }

    /// Merges all the files and flags in kubelet's order. Fails if two of equal precedence disagree.
    pub(in crate::scenario) fn merge(&self) -> Result<Merged, ScenarioError> {
        let (mut settings, mut merged) = (Settings::default(), Merged::default());
        let mut files = BTreeMap::<_, Value>::new();
        for (place, layer) in self.layers() {
            if let Layer::File { precedence, fields } = layer {
                unite("", files.entry(precedence).or_default(), fields.clone().into())
                    .map_err(|problem| place.error(problem))?;
            }
        }
        for file in files.into_values() {
            settings.patch(file);
        }
        settings.add_flags(&self.flags()?);
        merged.fields = settings.fields().cloned().unwrap_or_default();

        let busy = || self.0.iter().filter(|(_, reading)| !reading.is_idle());
        let installer = busy().find_map(|(_, reading)| reading.installer);
        merged.reserving = installer.filter(|installer| installer.reserves_beside(&merged.fields.clone().into()));
        merged.is_openshift = installer == Some(Installer::OpenShift);
        for (place, Reading { hotplug, unmodelled, .. }) in busy() {
            merged.hotplug.offline = &merged.hotplug.offline | &hotplug.offline;
            merged.hotplug.is_smt_off |= hotplug.is_smt_off;
            let doubt = |what| place.format_note(&format!("{what} is not modelled")).raw().to_owned();
            merged.doubts.extend(unmodelled.iter().map(doubt));
        }
        let has_file = self.has_whole_file() || busy().any(|(_, reading)| reading.sets_fields());
        if !has_file && self.layers().any(|(_, layer)| matches!(layer, Layer::Flags { names_file: true, .. })) {
            merged.doubts.push("kubelet's flags name a configuration file, which is not given".into());
        }
        let is_cleared = |field: &str| merged.fields.get(field).is_some_and(|value| value == "");
        let keeps_cgroups = !is_cleared("kubeReservedCgroup") || !is_cleared("systemReservedCgroup");
        if keeps_cgroups
            && merged.fields.contains_key("reservedSystemCPUs")
            && busy().any(|(_, one)| one.is_for_nodeadm)
        {
            merged.doubts.push(NODEADM_CGROUPS.into());
        }
        let roles =
            || busy().filter_map(|(_, reading)| Some((reading.role.as_ref()?, (reading.names(), &reading.unmodelled))));
        let mut pairs = roles().flat_map(|one| roles().map(move |other| (one.clone(), other)));
        if let Some(((one, _), (other, _))) = pairs
            .find(|((one, said), (other, also))| one.family == other.family && one.name != other.name && said != also)
        {
            merged.doubts.push(format!("the files are for {} and for {}; {ONE_KIND}", one.name, other.name));
        }
        // OpenShift renders each such object into a whole file, and a pool gets only the last.
        let objects =
            busy().filter(|(_, reading)| reading.installer == Some(Installer::OpenShift) && reading.sets_fields());
        if objects.map(|(_, reading)| reading.names()).collect::<BTreeSet<_>>().len() > 1 {
            merged.doubts.push("several of OpenShift's objects configure kubelet, and a pool may get only one".into());
        }
        Ok(merged)
    }

    /// Kubelet's command line.
    fn flags(&self) -> Result<Flags, ScenarioError> {
        let mut lists: Vec<_> = self
            .layers()
            .filter_map(|(place, layer)| match layer {
                Layer::Flags { name, precedence, extends, flags, .. } => {
                    Some((name, precedence, *extends, flags, place))
                }
                Layer::File { .. } => None,
            })
            .collect();
        // A variable counts only if the command line, where that is given, expands it.
        let expanded: Vec<&String> = self
            .layers()
            .filter_map(|(_, layer)| match layer {
                Layer::Flags { name, variables, .. } if name == COMMAND => Some(variables),
                _ => None,
            })
            .flatten()
            .collect();
        let is_variable = |name: &str| !name.contains(|letter: char| letter.is_ascii_lowercase());
        lists.retain(|(name, ..)| expanded.is_empty() || !is_variable(name) || expanded.contains(name));
        lists.sort_by_key(|&(_, precedence, extends, ..)| (precedence, extends));
        let mut by_name = BTreeMap::<_, (&Precedence, Vec<String>, &Location)>::new();
        for (name, precedence, extends, flags, place) in lists {
            let (earlier, list, origin) = by_name.entry(name).or_insert((precedence, Vec::new(), place));
            if !extends && *earlier == precedence && !list.is_empty() {
                if flags.is_empty() || fields_of(list) == fields_of(flags) {
                    continue;
                }
                return Err(place.error(format_args!("{name} is given differently in another document; {ONE_KIND}")));
            }
            if !extends {
                list.clear();
            }
            list.extend(flags.iter().cloned());
            (*earlier, *origin) = (precedence, place);
        }
        let (last, others): (Vec<_>, Vec<_>) = by_name.into_iter().partition(|(name, _)| *name == LAST_VARIABLE);
        let mut united = Value::Null;
        for (_, (_, list, place)) in &others {
            unite("", &mut united, fields_of(list).into()).map_err(|problem| place.error(problem))?;
        }
        Ok(Flags(others.into_iter().chain(last).flat_map(|(_, (_, list, _))| list).collect()))
    }
}

impl Reading {
    /// Whether the document sets any field of kubelet's configuration file.
    fn sets_fields(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer, Layer::File { .. }) && !layer.fields().is_empty())
    }
}

/// Adds the settings `new` to `known`, which are at the path `name`. Fails if they differ in anything that bears on
/// CPUs.
fn unite(name: &str, known: &mut Value, new: Value) -> Result<(), String> {
    let is_other_resource = name.contains("Reserved.") && name.rsplit('.').next() != Some("cpu");
    match (known, new) {
        (known @ Value::Null, new) => *known = new,
        (Value::Object(known), Value::Object(new)) => {
            for (key, value) in new {
                unite(format!("{name}.{key}").trim_start_matches('.'), known.entry(key).or_insert(Value::Null), value)?;
            }
        }
        (known, new) if new.is_null() || is_other_resource || plain(known) == plain(&new) => {}
        (known, new) => return Err(format!("{name} is given differently, as {known} and as {new}; {ONE_KIND}")),
    }
    Ok(())
}
