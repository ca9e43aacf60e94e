//! Kubelet's settings, in the forms that are known.
//!
//! A reader takes the parts that it knows out of a document. If what is left still seems to hold a setting, the whole
//! document is refused, so nothing is half read.

mod bottlerocket;
mod flags;
mod installers;
mod layers;
mod leftovers;
mod openshift;
#[cfg(test)]
mod tests;
mod text;

use serde_json::{Map, Value};

pub(super) use self::installers::Installer;
use self::layers::{Layer, Precedence};
pub(super) use self::layers::{Layers, Merged};
pub(super) use self::leftovers::{FETCH, refuse_settings_in};
pub(super) use self::text::{is_not_yaml, may_contain_documents};
use crate::cpuset::CpuSet;

/// Kubelet's fields that decide which CPUs a pod gets, or whether kubelet starts with the others.
const FIELDS: [&str; 12] = [
    "cpuManagerPolicy",
    "cpuManagerPolicyOptions",
    "kubeReserved",
    "memoryManagerPolicy",
    "reservedSystemCPUs",
    "systemReserved",
    "topologyManagerPolicy",
    "topologyManagerPolicyOptions",
    "topologyManagerScope",
    "featureGates",
    "kubeReservedCgroup",
    "systemReservedCgroup",
];
/// Those that make a document kubelet's by themselves. Many other programs have `featureGates`.
const TELLING_FIELDS: &[&str] = FIELDS.split_at(9).0;
/// The most levels of files within files.
const NESTING_LIMIT: usize = 4;

/// What one document says of the node.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Reading {
    layers: Vec<Layer>,
    installer: Option<Installer>,
    /// Whether it is a whole `KubeletConfiguration`, in which a setting that is left out has its default.
    is_whole: bool,
    /// Whether nodeadm applies it, which sets the cgroups of the reservations unless they are cleared.
    is_for_nodeadm: bool,
    /// The kind of node that it says it is for.
    role: Option<Role>,
    hotplug: Hotplug,
    /// What bears on CPUs and is not modelled.
    unmodelled: Vec<String>,
}

/// Two documents of one `family` that differ in `name` are for different nodes.
#[derive(Clone, Debug, PartialEq)]
struct Role {
    family: String,
    name: String,
}

impl Role {
    /// The pool of nodes that an installer's document is for, if it says.
    fn of(document: &Value) -> Option<Self> {
        let (family, name) = match document["kind"].as_str() {
            None => ("Talos", document["machine"]["type"].as_str()?),
            Some(kind @ ("EC2NodeClass" | "NodePool")) => (kind, document["metadata"]["name"].as_str()?),
            // OpenShift's other pools inherit what is for workers.
            Some("MachineConfig" | "KubeletConfig" | "PerformanceProfile") => {
                let selectors = [
                    &document["metadata"]["labels"],
                    &document["spec"]["machineConfigPoolSelector"],
                    &document["spec"]["nodeSelector"],
                ];
                (
                    "OpenShift",
                    if selectors.iter().any(|selector| selector.to_string().contains("master")) {
                        "master"
                    } else {
                        "worker"
                    },
                )
            }
            Some(_) => return None,
        };
        Some(Self { family: family.into(), name: name.into() })
    }
}

/// The CPUs that the node's configuration takes offline.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Hotplug {
    pub offline: CpuSet,
    pub is_smt_off: bool,
}

/// Where a document comes from.
#[derive(Clone, Copy)]
struct Source<'a> {
    path: &'a str,
    nesting: usize,
}

impl<'a> Source<'a> {
    /// The name of the file being read, without its directory.
    fn name(self) -> &'a str {
        self.path.rsplit(['/', '\\']).next().unwrap_or_default()
    }

    /// The source for a file that is embedded in this one.
    fn inner(self, path: &str) -> Result<Source<'_>, String> {
        if self.nesting == NESTING_LIMIT {
            return Err(format!("files are nested deeper than the limit of {NESTING_LIMIT}"));
        }
        Ok(Source { path, nesting: self.nesting + 1 })
    }

    /// Whether the file is in a directory of drop-ins.
    fn is_in_drop_in_directory(self) -> bool {
        self.path.rsplit(['/', '\\']).nth(1).is_some_and(|dir| dir.rsplit('.').next() == Some("d"))
    }

    /// The place among drop-ins, which kubelet, systemd and k3s all apply in order of name.
    fn precedence(self) -> Precedence {
        let name = self.name();

        let is_numbered = name.split_once('-').is_some_and(|(number, _)| number.parse::<u32>().is_ok());
        let is_conf = name.rsplit('.').next() == Some("conf") && name != "kubelet.conf";
        if self.is_in_drop_in_directory() || is_numbered || is_conf {
            Precedence::DropIn(name.into())
        } else {
            Precedence::Main
        }
    }
}

impl Reading {
    /// Reads kubelet's settings from a document of the file at `path`. Fails if it seems to hold some in a form that is
    /// not known.
    pub(super) fn of(document: Value, path: &str) -> Result<Self, String> {
        let mut reading = Self { role: Role::of(&document), ..Self::default() };
        reading.add_document(document, Source { path, nesting: 0 })?;
        Ok(reading)
    }

    /// Reads kubelet's settings from a scenario's own `kubelet` key.
    pub(super) fn of_scenario(mut settings: Value) -> Result<Self, String> {
        if settings.get("kubeletconfig").is_some() || settings.get("kind").is_some() {
            return Self::of(settings, "");
        }
        let mut reading = Self::default();
        reading.add_fields(&mut settings, Precedence::Main)?;
        leftovers::refuse_settings_in(&settings).map(|()| reading)
    }

    /// Lists, for a note to the user, what the document sets that bears on CPUs: the names of kubelet's settings, any
    /// offline CPUs, and whether SMT is off.
    pub(super) fn names(&self) -> Vec<String> {
        let fields = self.layers.iter().flat_map(Layer::fields).filter(|(name, value)| {
            TELLING_FIELDS.contains(&name.as_str()) && (!name.ends_with("Reserved") || value.get("cpu").is_some())
        });
        let mut names: Vec<_> = fields.map(|(name, _)| name).collect();
        names.sort();
        names.dedup();
        names.extend((!self.hotplug.offline.is_empty()).then(|| format!("CPUs {} offline", self.hotplug.offline)));
        names.extend(self.hotplug.is_smt_off.then(|| "SMT off".into()));
        names
    }

    /// Whether the document sets any of kubelet's settings, or is a whole configuration that leaves them at their
    /// defaults.
    pub(super) fn configures_kubelet(&self) -> bool {
        self.is_whole || !Self { hotplug: Hotplug::default(), ..self.clone() }.names().is_empty()
    }

    /// Whether the document makes no difference to CPU allocation by itself.
    pub(super) fn is_idle(&self) -> bool {
        !self.is_whole && self.unmodelled.is_empty() && self.names().is_empty()
    }

    /// Reads kubelet's settings from one YAML or JSON document, in whichever known form it has.
    fn add_document(&mut self, mut document: Value, source: Source) -> Result<(), String> {
        let is_telling = |key: &String| TELLING_FIELDS.iter().any(|field| is_spelling_of(key, field));
        let is_bare = document.as_object().is_some_and(|all| !all.contains_key("kind") && all.keys().any(is_telling));
        let is_conf = source.name().rsplit('.').next() == Some("conf");
        let precedence = if is_conf { source.precedence() } else { Precedence::Main };
        self.is_for_nodeadm |= document["kind"] == "NodeConfig";
        match (&document, document["kind"].as_str()) {
            (Value::String(text), _) => return self.add_text(text, source),
            (_, Some("KubeletConfiguration")) if source.is_in_drop_in_directory() && !is_conf => {
                return Err("kubelet ignores a drop-in whose name does not end in .conf".into());
            }
            (_, Some("KubeletConfiguration")) => {
                self.is_whole = true;
                return self.add_fields(&mut document, precedence);
            }
            (_, Some("PerformanceProfile")) => self.add_performance_profile(&mut document)?,
            (_, Some("MachineConfig")) => self.add_machine_config(&mut document, source)?,
            _ if is_bare => self.add_fields(&mut document, precedence)?,
            _ => self.add_installers(&mut document, source)?,
        }
        self.check_leftovers(&document)
    }

    /// Takes kubelet's fields out of `settings`.
    fn add_fields(&mut self, settings: &mut Value, precedence: Precedence) -> Result<(), String> {
        let Some(all) = settings.as_object_mut() else {
            return if settings.is_null() { Ok(()) } else { Err("expected a mapping of kubelet's settings".into()) };
        };
        // Kubelet ignores a misspelt field, which its author would not expect.
        for key in all.keys().filter(|key| !FIELDS.contains(&key.as_str())) {
            let undashed = key.replace(['_', '-'], "");
            if let Some(meant) = FIELDS.iter().find(|field| is_spelling_of(&undashed, field)) {
                return Err(format!("{key}: kubelet spells this {meant}"));
            }
        }
        if all.remove("systemPartition").is_some_and(|partition| !partition.is_null()) {
            self.unmodelled.push("systemPartition".into());
        }
        all.remove("enforceNodeAllocatable");
        let fields: Map<_, _> = FIELDS.iter().filter_map(|field| all.remove_entry(*field)).collect();
        self.layers.push(Layer::File { precedence, fields });
        Ok(())
    }

    /// Reads the kernel's arguments that change which CPUs there are.
    fn add_kernel_arguments(&mut self, arguments: &Value) {
        let arguments = arguments.as_array().into_iter().flatten().filter_map(Value::as_str);
        for argument in arguments.flat_map(str::split_whitespace) {
            self.hotplug.is_smt_off |= argument.split('=').next() == Some("nosmt");
            self.unmodelled.extend((argument != "nosmt").then(|| leftovers::kernel_argument_in(argument)).flatten());
        }
    }

    /// Checks the unread part of a document: fails if it still has kubelet settings, and notes kernel arguments that
    /// are not modelled.
    fn check_leftovers(&mut self, rest: &Value) -> Result<(), String> {
        self.unmodelled.extend(leftovers::kernel_arguments_in(rest));
        leftovers::refuse_settings_in(rest)
    }
}

/// Whether `key` is `field`, but for case or a plural.
fn is_spelling_of(key: &str, field: &str) -> bool {
    key.trim_end_matches(['s', 'S']).eq_ignore_ascii_case(field.trim_end_matches('s'))
}

/// A JSON value as text, with no quotes around a string.
fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

/// Removes from a JSON value all that is at `path`, and returns each with its last key. Steps are separated by `/`, and
/// `*` is every item or field.
fn take_all(value: &mut Value, path: &str) -> Vec<(String, Value)> {
    let (step, rest) = path.split_once('/').map_or((path, None), |(step, rest)| (step, Some(rest)));
    let Some(rest) = rest else {
        return match value {
            Value::Object(fields) if step == "*" => std::mem::take(fields).into_iter().collect(),
            Value::Object(fields) => fields.remove_entry(step).into_iter().collect(),
            Value::Array(items) if step == "*" => items.drain(..).map(|item| (String::new(), item)).collect(),
            _ => Vec::new(),
        };
    };
    let children: Vec<_> = match value {
        Value::Object(fields) => {
            fields.iter_mut().filter(|(key, _)| step == "*" || *key == step).map(|(_, child)| child).collect()
        }
        Value::Array(items) if step == "*" => items.iter_mut().collect(),
        _ => Vec::new(),
    };
    children.into_iter().flat_map(|child| take_all(child, rest)).collect()
}

/// Removes and returns the one value at `path` in a JSON value; null if there is none.
fn take(value: &mut Value, path: &str) -> Value {
    take_all(value, path).pop().unwrap_or_default().1
}
