//! Merges kubelet's configuration as kubelet does: its file, then each drop-in, then its flags.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use serde_json::{Map, Value};

use super::config::{KubeletConfig, Options, go_duration};
use crate::quantity::Quantity;
use crate::text::Text;
use crate::time::Duration;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingsError {
    #[error("not a KubeletConfiguration")]
    WrongKind,
    #[error("{name}: cannot use \"{value}\": {cause}")]
    BadValue { name: &'static str, value: Text, cause: Text },
}

/// How a flag's value is written, and how it combines with the configuration file.
#[derive(Clone, Copy)]
enum Shape {
    Scalar,
    /// A boolean flag, whose value can only follow `=`.
    Switch,
    /// `a=1,b=2`, which takes the place of the file's whole map.
    Pairs,
    /// `a=1,b=2`, merged into the file's map.
    Gates,
}

const FLAGS: [(&str, &str, Shape); 12] = [
    ("cpu-manager-policy", "cpuManagerPolicy", Shape::Scalar),
    ("cpu-manager-policy-options", "cpuManagerPolicyOptions", Shape::Pairs),
    ("cpu-manager-reconcile-period", "cpuManagerReconcilePeriod", Shape::Scalar),
    ("topology-manager-policy", "topologyManagerPolicy", Shape::Scalar),
    ("topology-manager-scope", "topologyManagerScope", Shape::Scalar),
    ("topology-manager-policy-options", "topologyManagerPolicyOptions", Shape::Pairs),
    ("memory-manager-policy", "memoryManagerPolicy", Shape::Scalar),
    ("reserved-cpus", "reservedSystemCPUs", Shape::Scalar),
    ("kube-reserved", "kubeReserved", Shape::Pairs),
    ("system-reserved", "systemReserved", Shape::Pairs),
    ("cpu-cfs-quota", "cpuCFSQuota", Shape::Switch),
    ("feature-gates", "featureGates", Shape::Gates),
];

pub(crate) const FLAG_NAMES: [&str; FLAGS.len()] = {
    let (mut names, mut index) = ([""; FLAGS.len()], 0);
    while index < FLAGS.len() {
        names[index] = FLAGS[index].0;
        index += 1;
    }
    names
};

/// Kubelet's command line, without the program's name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Flags(pub Vec<String>);

impl Flags {
    /// The last value given for `--name`.
    pub fn value(&self, name: &str) -> Option<&str> {
        self.values(name).pop().filter(|value| !value.is_empty())
    }

    /// Every value given for `--name`, after `=` or as the next argument.
    pub fn values(&self, name: &str) -> Vec<&str> {
        self.occurrences(name).filter_map(|(attached, next)| attached.or(next)).collect()
    }

    /// For each use of `--name`: the value after its `=`, and the next argument.
    fn occurrences(&self, name: &str) -> impl Iterator<Item = (Option<&str>, Option<&str>)> {
        self.0.iter().enumerate().filter_map(move |(index, argument)| {
            let flag = argument.strip_prefix("--")?;
            let (written, attached) = flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
            (written.replace('_', "-") == name).then(|| (attached, self.0.get(index + 1).map(String::as_str)))
        })
    }
}

/// The fields of a `KubeletConfiguration`, as merged so far.
#[derive(Clone, Debug, Default)]
pub struct Settings(Value);

impl Settings {
    /// Applies a configuration file or drop-in as a JSON merge patch.
    pub fn add_file(&mut self, document: Value) -> Result<(), SettingsError> {
        // A file written for pinwarden may lack `kind`; a kubeconfig given by mistake has another.
        let is_known = |(_, field, _): &(_, &str, _)| document.get(field).is_some();
        let fits =
            document.get("kind").map_or_else(|| FLAGS.iter().any(is_known), |kind| kind == "KubeletConfiguration");
        if !fits {
            return Err(SettingsError::WrongKind);
        }
        self.patch(document);
        Ok(())
    }

    /// Merges fields into kubelet's settings, without checking that they are a `KubeletConfiguration`.
    pub(crate) fn patch(&mut self, fields: Value) {
        merge(&mut self.0, fields);
    }

    /// Applies the command-line flags, which override the files.
    pub fn add_flags(&mut self, flags: &Flags) {
        for (flag, field, shape) in FLAGS {
            let values = match shape {
                Shape::Switch => flags.occurrences(flag).map(|(attached, _)| attached.unwrap_or("true")).collect(),
                _ => flags.values(flag),
            };
            let Some(&last) = values.last() else { continue };
            let pairs = values.iter().flat_map(|list| list.split(',')).filter_map(|pair| pair.split_once('='));
            let pairs = Value::Object(pairs.map(|(name, value)| (name.trim().into(), value.trim().into())).collect());
            match shape {
                Shape::Scalar | Shape::Switch => self.0[field] = last.into(),
                Shape::Pairs => self.0[field] = pairs,
                Shape::Gates => merge(&mut self.0[field], pairs),
            }
        }
    }

    /// The merged fields, unparsed.
    pub(crate) fn fields(&self) -> Option<&Map<String, Value>> {
        self.0.as_object()
    }

    /// Parses the merged fields, with kubelet's defaults for those that are not set.
    pub fn config(&self) -> Result<KubeletConfig, SettingsError> {
        let defaults = KubeletConfig::default();
        let reserved = |name| parse::<Quantity>(name, &self.0[name]["cpu"]).map(Option::unwrap_or_default);
        let gates = self.entries("featureGates")?.into_iter().map(|(gate, value)| {
            Ok((gate, parse("featureGates", &value.raw().into())?.is_some_and(|Switch(is_on)| is_on)))
        });
        let period = self.field("cpuManagerReconcilePeriod")?.map(|Period(period)| period);
        Ok(KubeletConfig {
            version: None,
            cpu_policy: self.choice("cpuManagerPolicy", &["none", "static"])?.unwrap_or_default(),
            cpu_policy_options: Options(self.entries("cpuManagerPolicyOptions")?),
            reconcile_period: period.filter(|period| !period.is_zero()).unwrap_or(defaults.reconcile_period),
            topology_policy: self
                .choice("topologyManagerPolicy", &["none", "best-effort", "restricted", "single-numa-node"])?
                .unwrap_or_default(),
            topology_scope: self.choice("topologyManagerScope", &["container", "pod"])?.unwrap_or_default(),
            topology_policy_options: Options(self.entries("topologyManagerPolicyOptions")?),
            memory_policy: self.choice("memoryManagerPolicy", &["None", "Static"])?.unwrap_or_default(),
            reserved_cpus: self.field("reservedSystemCPUs")?.unwrap_or_default(),
            reserved_amount: reserved("kubeReserved")? + reserved("systemReserved")?,
            cfs_quota: self.field("cpuCFSQuota")?.map_or(defaults.cfs_quota, |Switch(is_on)| is_on),
            feature_gates: gates.collect::<Result<_, SettingsError>>()?,
            workload_partitioning: false,
            follows_min_cpus: false,
        })
    }

    /// Parses the scalar field `name`; `None` if it is not set.
    fn field<T: FromStr<Err: Display>>(&self, name: &'static str) -> Result<Option<T>, SettingsError> {
        parse(name, &self.0[name])
    }

    /// Parses a field that must be one of `choices`. The error suggests the right spelling.
    fn choice<T: FromStr<Err: Display>>(
        &self,
        name: &'static str,
        choices: &[&str],
    ) -> Result<Option<T>, SettingsError> {
        self.field(name).map_err(|_| {
            let (written, letters) = (plain(&self.0[name]), |text: &str| {
                text.to_lowercase().replace(|letter: char| !letter.is_alphabetic(), "")
            });
            match choices.iter().find(|choice| letters(choice) == letters(&written)) {
                Some(meant) => bad_value(name, &written, format_args!("kubelet spells this {meant}")),
                None => bad_value(name, &written, format_args!("write one of {}", choices.join(", "))),
            }
        })
    }

    /// Reads a map-valued field, with its values as text.
    fn entries(&self, name: &'static str) -> Result<BTreeMap<Text, Text>, SettingsError> {
        match &self.0[name] {
            Value::Null => Ok(BTreeMap::new()),
            Value::Object(map) => {
                Ok(map.iter().map(|(key, value)| (key.as_str().into(), plain(value).into())).collect())
            }
            other => Err(bad_value(name, &plain(other), "expected a map")),
        }
    }
}

/// Applies a JSON merge patch, in which `null` deletes a field.
fn merge(target: &mut Value, patch: Value) {
    let Value::Object(fields) = patch else {
        *target = patch;
        return;
    };
    let mut merged = if let Value::Object(existing) = target.take() { existing } else { Map::new() };
    for (name, value) in fields {
        if value.is_null() {
            merged.remove(&name);
        } else {
            merge(merged.entry(name).or_insert(Value::Null), value);
        }
    }
    *target = Value::Object(merged);
}

/// A scalar as it would be written in a flag.
fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// Parses a scalar setting. As in Go, an empty value counts as not set.
fn parse<T: FromStr<Err: Display>>(name: &'static str, value: &Value) -> Result<Option<T>, SettingsError> {
    let text = plain(value);
    if value.is_null() || text.is_empty() {
        return Ok(None);
    }
    text.parse().map(Some).map_err(|cause| bad_value(name, &text, cause))
}

/// The error for a kubelet setting whose value cannot be parsed.
fn bad_value(name: &'static str, value: &str, cause: impl Display) -> SettingsError {
    SettingsError::BadValue { name, value: Text::excerpt(value), cause: cause.to_string().into() }
}

/// A boolean, in any of Go's spellings.
struct Switch(bool);

impl FromStr for Switch {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "1" | "t" | "true" => Ok(Self(true)),
            "0" | "f" | "false" => Ok(Self(false)),
            _ => Err("expected true or false"),
        }
    }
}

/// A duration in Go's syntax.
struct Period(Duration);

impl FromStr for Period {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        go_duration(text).map(Self).ok_or("expected a span such as 10s")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kubelet::config::{CpuPolicy, TopologyPolicy};

    /// The configuration that results from these files and flags.
    fn merged(files: &[Value], flags: &str) -> Result<KubeletConfig, SettingsError> {
        let mut settings = Settings::default();
        files.iter().try_for_each(|file| settings.add_file(file.clone()))?;
        settings.add_flags(&Flags(flags.split_whitespace().map(String::from).collect()));
        settings.config()
    }

    #[test]
    fn drop_ins_patch_the_file_and_flags_win() {
        let file = json!({"cpuManagerPolicy": "none", "topologyManagerPolicy": "restricted", "reservedSystemCPUs": 0,
            "cpuManagerPolicyOptions": {"a": "true"}, "kubeReserved": {"cpu": "1"}, "systemReserved": {"cpu": "300m"},
            "featureGates": {"Kept": true, "Overridden": true}, "cpuCFSQuota": false});
        let drop_in = json!({"topologyManagerPolicy": null, "cpuManagerPolicyOptions": {"b": "true"}});
        let flags = "--cpu_manager_policy static --kube-reserved=memory=1Gi --cpu-cfs-quota \
                     --feature-gates=Overridden=false --feature-gates New=true --cpu-manager-reconcile-period=1m0.5s";
        let config = merged(&[file, drop_in], flags).unwrap();
        assert_eq!((config.cpu_policy, config.topology_policy), (CpuPolicy::Static, TopologyPolicy::None));
        assert!(config.cpu_policy_options.is_on("a") && config.cpu_policy_options.is_on("b") && config.cfs_quota);
        assert_eq!((config.reserved_cpus.to_string(), config.reserved_amount), ("0".into(), Quantity::from_milli(300)));
        assert_eq!(["Kept", "Overridden", "New"].map(|gate| config.gate_is_on(gate)), [true, false, true]);
        assert_eq!(config.reconcile_period, Duration::from_millis(60_500));
    }

    #[test]
    fn kubeadms_zero_values_mean_the_defaults() {
        let file = json!({"kind": "KubeletConfiguration", "cpuManagerReconcilePeriod": "0s", "cpuManagerPolicy": ""});
        assert_eq!(merged(&[file], "--v=2"), Ok(KubeletConfig::default()));
    }

    #[test]
    fn a_bad_file_is_refused_with_the_field_at_fault() {
        for (file, expected) in [
            (json!({"kind": "Config", "clusters": []}), "not a KubeletConfiguration"),
            (json!("text"), "not a KubeletConfiguration"),
            (json!({"reservedSystemCPUs": "0-4000000000"}), "reservedSystemCPUs: "),
            (json!({"cpuManagerPolicy": "dynamic"}), "cpuManagerPolicy: "),
            (json!({"featureGates": ["A"]}), "featureGates: "),
        ] {
            assert!(merged(&[file], "").unwrap_err().to_string().starts_with(expected), "{expected}");
        }
    }
}
