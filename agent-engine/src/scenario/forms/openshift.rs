//! What OpenShift's operators make of a `PerformanceProfile` and a `MachineConfig`.

use std::io::Read;

use data_url::DataUrl;
use serde_json::{Value, json};

use super::layers::Precedence;
use super::text::parse_yaml;
use super::{Installer, Reading, Source, plain, take, take_all};
use crate::cpuset::CpuSet;
use crate::scenario::input::SIZE_LIMIT;

const SNIPPET_ANNOTATION: &str = "kubeletconfig.experimental";
const DRA_ANNOTATION: &str = "performance.openshift.io/dra-resource-management";
const PARTITIONING_FILE: &str = "/etc/kubernetes/openshift-workload-pinning";

impl Reading {
    /// Reads an OpenShift `PerformanceProfile` as the kubelet settings that it leads to.
    pub(super) fn add_performance_profile(&mut self, profile: &mut Value) -> Result<(), String> {
        let annotations = take(profile, "metadata/annotations");
        let snippet = parse_yaml(annotations[SNIPPET_ANNOTATION].as_str().unwrap_or_default())
            .map_err(|error| format!("{SNIPPET_ANNOTATION}: {error}"))?;
        let mut settings = snippet.into_iter().find(Value::is_object).unwrap_or_else(|| json!({}));
        let has_shared_cpus = profile["spec"]["workloadHints"]["mixedCpus"] == true;
        let mut cpus = |name: &str| match take(profile, &format!("spec/cpu/{name}")) {
            Value::Null => Ok(CpuSet::new()),
            list => plain(&list).parse::<CpuSet>().map_err(|error| format!("spec.cpu.{name}: {error}")),
        };
        let (mut reserved, shared) = (&cpus("reserved")? | &cpus("ovsDpdk")?, cpus("shared")?);
        if has_shared_cpus {
            reserved = &reserved | &shared;
        }
        self.hotplug.offline = cpus("offlined")?;
        // Kubelet is told nothing of the isolated CPUs.
        let others = take_all(profile, "spec/cpu/*").into_iter().map(|(name, _)| name);
        let others = others.filter(|name| !["isolated", "balanceIsolated"].contains(&name.as_str()));
        self.unmodelled.extend(others.map(|name| format!("spec.cpu.{name}")));
        self.add_kernel_arguments(&take(profile, "spec/additionalKernelArgs"));

        let policy = Some(take(profile, "spec/numa/topologyPolicy")).filter(|policy| !policy.is_null());
        let policy = policy.unwrap_or("best-effort".into());
        if policy == "single-numa-node" {
            let mut options = settings["cpuManagerPolicyOptions"].as_object().cloned().unwrap_or_default();
            options.entry("full-pcpus-only").or_insert("true".into());
            settings["cpuManagerPolicyOptions"] = options.into();
        }
        if policy == "single-numa-node" || policy == "restricted" {
            settings["memoryManagerPolicy"] = "Static".into();
        }
        (settings["cpuManagerPolicy"], settings["topologyManagerPolicy"]) = ("static".into(), policy);
        if !reserved.is_empty() {
            settings["reservedSystemCPUs"] = reserved.to_string().into();
        }
        if plain(&annotations[DRA_ANNOTATION]).eq_ignore_ascii_case("true") {
            settings = json!({"cpuManagerPolicy": "none"});
        }
        self.installer = Some(Installer::OpenShift);
        self.add_fields(&mut settings, Precedence::Main)
    }

    /// Reads kubelet's files and units, and the kernel's arguments, from an OpenShift `MachineConfig`.
    pub(super) fn add_machine_config(&mut self, config: &mut Value, source: Source) -> Result<(), String> {
        self.add_kernel_arguments(&take(config, "spec/kernelArguments"));
        let units = ["spec/config/systemd/units/*/dropins/*", "spec/config/systemd/units/*"];
        for (_, unit) in units.into_iter().flat_map(|path| take_all(config, path)).collect::<Vec<_>>() {
            let name = plain(&unit["name"]);
            self.add_embedded(unit["contents"].as_str().unwrap_or_default(), source.inner(&name)?)
                .map_err(|problem| format!("{name}: {problem}"))?;
        }
        for (_, file) in take_all(config, "spec/config/storage/files/*") {
            let path = plain(&file["path"]);
            self.unmodelled.extend((path == PARTITIONING_FILE).then(|| "workload partitioning".into()));
            match contents(&file["contents"]) {
                Ok(text) => self.add_embedded(&text, source.inner(&path)?),
                Err(problem) if path.contains("kubelet") => Err(problem),
                // Nothing says that it is kubelet's.
                Err(_) => Ok(()),
            }
            .map_err(|problem| format!("{path}: {problem}"))?;
        }
        self.installer = Some(Installer::OpenShift);
        Ok(())
    }
}

/// Decodes a file that Ignition holds as a data URL.
fn contents(contents: &Value) -> Result<String, String> {
    let Some(source) = contents["source"].as_str() else { return Ok(String::new()) };
    let url = DataUrl::process(source).map_err(|_| "its contents are elsewhere; give that file in its place")?;
    let mut bytes = url.decode_to_vec().map_err(|error| error.to_string())?.0;
    if contents["compression"] == "gzip" {
        let packed = std::mem::take(&mut bytes);
        let mut unpacked = flate2::read::GzDecoder::new(&*packed).take(SIZE_LIMIT as u64 + 1);
        unpacked.read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    }
    if bytes.len() > SIZE_LIMIT {
        return Err(format!("larger than the limit of {} MiB", SIZE_LIMIT >> 20));
    }
    String::from_utf8(bytes).map_err(|error| error.to_string())
}
