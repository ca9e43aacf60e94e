//! Where each installer keeps kubelet's settings, and what it adds to them.

use serde_json::Value;

use super::layers::Precedence;
use super::{Reading, Source, take, take_all};
use crate::quantity::Quantity;

/// An installer that reserves CPU unless told otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub(in crate::scenario) enum Installer {
    /// Its images and Bottlerocket's set `kubeReserved.cpu` by the number of CPUs.
    #[strum(to_string = "EKS")]
    Eks,
    /// Sets `systemReserved.cpu`, unless `systemReserved` has any entry.
    Talos,
    /// Sets `systemReserved.cpu`: to 500m, or in newer versions by the number of CPUs.
    OpenShift,
    /// Sets both, by the number of CPUs and differently in each version.
    Harvester,
}

impl Installer {
    /// Whether the installer still reserves CPU by itself, given these merged kubelet settings.
    pub(super) fn reserves_beside(self, settings: &Value) -> bool {
        let lacks = |field: &str| settings[field]["cpu"].is_null();
        match self {
            Self::Eks => lacks("kubeReserved"),
            Self::Talos => settings["systemReserved"].as_object().is_none_or(serde_json::Map::is_empty),
            Self::OpenShift => lacks("systemReserved"),
            Self::Harvester => lacks("kubeReserved") || lacks("systemReserved"),
        }
    }

    /// The least and the most CPU that the installer reserves on a node of `cpus`.
    pub(in crate::scenario) fn reservation(self, cpus: usize) -> [Quantity; 2] {
        let cpus = cpus as u64;
        let tapered = 60 + 10 * (cpus.clamp(1, 2) - 1) + 5 * (cpus.clamp(2, 4) - 2) + cpus.saturating_sub(4) * 5 / 2;
        match self {
            Self::Eks => [tapered; 2],
            Self::Talos => [50; 2],
            Self::OpenShift => [500, (60 + 12 * cpus.saturating_sub(1)).max(500)],
            Self::Harvester => [490, 2 * (tapered + 400)],
        }
        .map(Quantity::from_milli)
    }
}

/// What stands at a path.
#[derive(Clone, Copy)]
enum Part {
    /// The fields of a `KubeletConfiguration`, as a mapping or as YAML in a string.
    Fields,
    /// The same, but all that kubelet runs with.
    AllFields,
    /// The same, but they win over the form's other fields.
    LastFields,
    /// Flags, as a mapping, a list or a command line.
    Flags,
    /// k3s's list, which a later file replaces or, with a `+`, extends.
    KubeletArg,
    /// A file or a script, as text.
    File,
    /// A file with its `path` and `content`.
    NamedFile,
    KernelArguments,
    BottlerocketSettings,
    /// What bears on CPUs in a way that is not modelled.
    Unmodelled,
}

struct Form {
    /// Empty if its documents have no `kind`.
    kinds: &'static [&'static str],
    /// The paths of its groups of nodes, if it has several.
    groups: &'static [&'static str],
    parts: &'static [(&'static str, Part)],
    installer: Option<Installer>,
}

/// Describes an installer's file: the `kind`s that identify it, and the paths at which it has kubelet's settings.
const fn form(kinds: &'static [&'static str], parts: &'static [(&'static str, Part)]) -> Form {
    Form { kinds, groups: &[], parts, installer: None }
}

impl Form {
    /// Sets the installer that this form of file belongs to.
    const fn of(self, installer: Installer) -> Self {
        Self { installer: Some(installer), ..self }
    }

    /// Sets the paths of the node groups, each of which has its own kubelet settings.
    const fn for_each(self, groups: &'static [&'static str]) -> Self {
        Self { groups, ..self }
    }
}

const FORMS: &[Form] = {
    use Installer::{Eks, Harvester, OpenShift, Talos};
    use Part::{
        AllFields, BottlerocketSettings, Fields, File, Flags, KernelArguments, KubeletArg, LastFields, NamedFile,
        Unmodelled,
    };
    const K3S: &[(&str, Part)] = &[("kubelet-arg", KubeletArg), ("kubelet-arg+", KubeletArg)];
    const JUJU: &[(&str, Part)] = &[("kubelet-extra-args", Flags), ("kubelet-extra-config", Fields)];
    &[
        // Kubelet's /configz.
        form(&[], &[("kubeletconfig", AllFields)]),
        form(&["ConfigMap"], &[("data/*", File)]),
        // kubeadm.
        form(
            &["InitConfiguration", "JoinConfiguration"],
            &[("nodeRegistration/kubeletExtraArgs", Flags), ("patches", Unmodelled)],
        ),
        form(&["KubeletConfig"], &[("spec/kubeletConfig", Fields), ("spec/autoSizingReserved", Unmodelled)])
            .of(OpenShift),
        // nodeadm.
        form(&["NodeConfig"], &[("spec/kubelet/config", Fields), ("spec/kubelet/flags", Flags)]).of(Eks),
        // Karpenter.
        form(&["EC2NodeClass", "AWSNodeTemplate"], &[("spec/userData", File), ("spec/kubelet", LastFields)]).of(Eks),
        form(&["NodePool"], &[("spec/template/spec/kubelet", LastFields)]).of(Eks),
        form(&["Provisioner"], &[("spec/kubeletConfiguration", LastFields)]).of(Eks),
        // eksctl.
        form(
            &["ClusterConfig"],
            &[
                ("kubeletExtraConfig", Fields),
                ("overrideBootstrapCommand", File),
                ("preBootstrapCommands/*", File),
                ("bottlerocket/settings/kubernetes", BottlerocketSettings),
            ],
        )
        .for_each(&["nodeGroups/*", "managedNodeGroups/*"])
        .of(Eks),
        form(&[], &[("settings/kubernetes", BottlerocketSettings)]).of(Eks),
        // k3s and RKE2, and Rancher's object for them.
        form(&[], K3S),
        form(&["Cluster"], K3S)
            .for_each(&["spec/rkeConfig/machineGlobalConfig", "spec/rkeConfig/machineSelectorConfig/*/config"]),
        // RKE.
        form(
            &[],
            &[
                ("services/kubelet/extra_args", Flags),
                ("rancher_kubernetes_engine_config/services/kubelet/extra_args", Flags),
            ],
        ),
        form(&[], &[("os/write_files/*", NamedFile), ("stages/*/*/files/*", NamedFile)]).of(Harvester),
        form(
            &[],
            &[
                ("machine/kubelet/extraConfig", Fields),
                ("machine/kubelet/extraArgs", Flags),
                ("machine/install/extraKernelArgs", KernelArguments),
            ],
        )
        .of(Talos),
        form(&["KubeletConfig"], &[("config", Fields), ("extraArgs", Flags)]).of(Talos),
        // Juju: what `juju config` prints, a charm's options, a bundle, and a file for `--config`.
        form(&[], &[("settings/kubelet-extra-args/value", Flags), ("settings/kubelet-extra-config/value", Fields)]),
        form(&[], JUJU),
        form(&[], JUJU).for_each(&["applications/*/options", "services/*/options"]),
        form(&[], &[("*/kubelet-extra-args", Flags), ("*/kubelet-extra-config", Fields)]),
    ]
};

impl Reading {
    /// Reads kubelet's settings from each installer's form that `document` matches, and removes them from it.
    pub(super) fn add_installers(&mut self, document: &mut Value, source: Source) -> Result<(), String> {
        let kind = document["kind"].as_str().map(String::from);
        let applies = |form: &&Form| kind.as_deref().map_or(form.kinds.is_empty(), |kind| form.kinds.contains(&kind));
        for form in FORMS.iter().filter(applies) {
            if form.groups.is_empty() {
                self.add_parts(form, document, source)?;
                continue;
            }
            let mut groups = Vec::new();
            for (_, mut group) in form.groups.iter().flat_map(|path| take_all(document, path)) {
                let mut reading = Self::default();
                reading.add_parts(form, &mut group, source)?;
                reading.check_leftovers(&group)?;
                groups.extend((!reading.is_idle() && !groups.contains(&reading)).then_some(reading));
            }
            if groups.len() > 1 {
                return Err("its groups of nodes have different settings; give those of one kind of node".into());
            }
            if let Some(group) = groups.pop() {
                *self = std::mem::take(self).with(group);
            }
        }
        Ok(())
    }

    /// Combines the kubelet settings that were read from two parts of a document.
    fn with(mut self, other: Self) -> Self {
        self.layers.extend(other.layers);
        self.unmodelled.extend(other.unmodelled);
        self.hotplug.offline = &self.hotplug.offline | &other.hotplug.offline;
        self.hotplug.is_smt_off |= other.hotplug.is_smt_off;
        self.is_for_nodeadm |= other.is_for_nodeadm;
        Self { installer: other.installer.or(self.installer), is_whole: self.is_whole || other.is_whole, ..self }
    }

    /// Reads kubelet's settings from each path at which this installer's form has them.
    fn add_parts(&mut self, form: &Form, document: &mut Value, source: Source) -> Result<(), String> {
        for &(path, part) in form.parts {
            for (key, value) in take_all(document, path).into_iter().filter(|(_, value)| !value.is_null()) {
                self.add_part(part, &key, value, source)
                    .map_err(|problem| format!("{}: {problem}", path.replace("/*", "").replace('/', ".")))?;
                self.installer = form.installer.or(self.installer);
            }
        }
        Ok(())
    }

    /// Reads one value of an installer's file as kubelet's fields, its flags or an embedded file, as `part` says.
    fn add_part(&mut self, part: Part, key: &str, mut value: Value, source: Source) -> Result<(), String> {
        match part {
            Part::Fields | Part::AllFields | Part::LastFields => {
                if let Value::String(text) = &value {
                    value = super::text::parse_yaml(text)?.pop().unwrap_or_default();
                }
                self.is_whole |= matches!(part, Part::AllFields);
                let precedence = if matches!(part, Part::LastFields) { Precedence::Last } else { Precedence::Main };
                self.add_fields(&mut value, precedence)
            }
            Part::Flags => self.add_installer_flags(key, &value, Precedence::Main),
            Part::KubeletArg => self.add_installer_flags(key, &value, source.precedence()),
            Part::File => self.add_embedded(value.as_str().unwrap_or_default(), source.inner(key)?),
            Part::NamedFile => {
                let [path, content] = ["path", "content"].map(|field| super::plain(&take(&mut value, field)));
                if value["encoding"].as_str().is_some_and(|name| !name.is_empty()) && path.contains("rancher") {
                    self.unmodelled.push(format!("the encoded file {path}"));
                }
                self.add_embedded(&content, source.inner(&path)?)
            }
            Part::KernelArguments => {
                self.add_kernel_arguments(&value);
                Ok(())
            }
            Part::BottlerocketSettings => self.add_bottlerocket_settings(&mut value),
            Part::Unmodelled => {
                self.unmodelled.extend((value != false).then(|| key.to_owned()));
                Ok(())
            }
        }
    }
}
