//! Kubelet's checksums: 32-bit FNV-1a over the text that Go's `spew` prints for the value.

use std::collections::BTreeMap;

use crate::cpuset::CpuSet;

/// The Go type's name, which is part of the text.
pub(super) const TYPE_NAME: &str = "CPUManagerCheckpoint";

/// Kubelet's checksum of a Go string.
pub(super) fn of_string(data: &str) -> u64 {
    fnv1a(&format!("(string){data}"))
}

/// Kubelet's checksum of a v1 to v3 checkpoint.
/// `tables` is the output of [`flat_entries`], or of [`nested_entries`] and optionally [`pod_entries`].
pub(super) fn of_struct(type_name: &str, policy: &str, shared: &str, tables: &str) -> u64 {
    fnv1a(&format!(
        "(*state.{type_name}){{PolicyName:(string){policy} DefaultCPUSet:(string){shared} {tables} \
         Checksum:(checksum.Checksum)0}}"
    ))
}

/// The `Entries` field of v1, as `spew` prints it.
pub(super) fn flat_entries(entries: &BTreeMap<String, String>) -> String {
    format!("Entries:(map[string]string){}", go_map(entries))
}

/// The `Entries` field of v2 and v3, as `spew` prints it.
pub(super) fn nested_entries<'a>(
    entries: impl IntoIterator<Item = (&'a String, impl IntoIterator<Item = (&'a String, &'a String)>)>,
) -> String {
    let pods = entries.into_iter().map(|(pod, containers)| (pod, go_map(containers)));
    format!("Entries:(map[string]map[string]string){}", go_map(pods))
}

/// The `PodEntries` field of v3, as `spew` prints it.
pub(super) fn pod_entries<'a>(sets: impl Iterator<Item = (&'a str, &'a CpuSet)>) -> String {
    let pods = sets.map(|(pod, cpus)| {
        let elements = go_map(cpus.iter().map(|cpu| (cpu, "{}")));
        (pod, format!("{{CPUSet:(cpuset.CPUSet){{elems:(map[int]struct {{}}){elements}}}}}"))
    });
    format!("PodEntries:(state.PodCPUAssignments){}", go_map(pods))
}

/// Formats sorted pairs as Go prints a map: `map[a:1 b:2]`.
fn go_map(sorted: impl IntoIterator<Item = (impl std::fmt::Display, impl std::fmt::Display)>) -> String {
    let pairs = sorted.into_iter().fold(String::new(), |pairs, (key, value)| pairs + &format!(" {key}:{value}"));
    format!("map[{}]", pairs.strip_prefix(' ').unwrap_or_default())
}

/// The 32-bit FNV-1a hash, widened because kubelet stores it in a 64-bit field.
fn fnv1a(text: &str) -> u64 {
    text.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)).into()
}
