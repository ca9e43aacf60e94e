//! Kubelet's checksums: 32-bit FNV-1a over the text that Go's `spew` prints for the value.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fmt::{self, Display, Write};

use crate::cpuset::CpuSet;

/// The Go type's name, which is part of the text.
pub(super) const TYPE_NAME: &str = "CPUManagerCheckpoint";

/// Kubelet's checksum of a Go string.
pub(super) fn of_string(data: &str) -> u64 {
    fnv1a(format_args!("(string){data}"))
}

/// Kubelet's checksum of a v1 to v3 checkpoint.
/// `tables` is the output of [`flat_entries`], or of [`nested_entries`] and optionally [`pod_entries`].
pub(super) fn of_struct(type_name: &str, policy: &str, shared: &str, tables: impl Display) -> u64 {
    fnv1a(format_args!(
        "(*state.{type_name}){{PolicyName:(string){policy} DefaultCPUSet:(string){shared} {tables} \
         Checksum:(checksum.Checksum)0}}"
    ))
}

/// The `Entries` field of v1, as `spew` prints it.
pub(super) fn flat_entries(entries: &BTreeMap<String, String>) -> String {
    format!("Entries:(map[string]string){}", go_map(entries.iter()))
}

/// The `Entries` field of v2 and v3, as `spew` prints it. It is formatted as it is hashed, since it can be megabytes.
pub(super) fn nested_entries<'a>(
    entries: impl Iterator<Item = (&'a String, impl Borrow<BTreeMap<String, String>>)> + Clone,
) -> impl Display {
    let pods = entries.map(|(pod, containers)| (pod, go_map(containers.borrow().iter()).to_string()));
    fmt::from_fn(move |out| write!(out, "Entries:(map[string]map[string]string){}", go_map(pods.clone())))
}

/// The `PodEntries` field of v3, as `spew` prints it.
pub(super) fn pod_entries<'a>(sets: impl Iterator<Item = (&'a str, &'a CpuSet)> + Clone) -> String {
    let pods = sets.map(|(pod, cpus)| {
        let cpus: Vec<_> = cpus.iter().collect();
        let elements = go_map(cpus.iter().map(|cpu| (cpu, "{}")));
        (pod, format!("{{CPUSet:(cpuset.CPUSet){{elems:(map[int]struct {{}}){elements}}}}}"))
    });
    format!("PodEntries:(state.PodCPUAssignments){}", go_map(pods))
}

/// Formats sorted pairs as Go prints a map: `map[a:1 b:2]`.
fn go_map(sorted: impl Iterator<Item = (impl Display, impl Display)> + Clone) -> impl Display {
    fmt::from_fn(move |out| {
        out.write_str("map[")?;
        for (place, (key, value)) in sorted.clone().enumerate() {
            write!(out, "{}{key}:{value}", if place == 0 { "" } else { " " })?;
        }
        out.write_str("]")
    })
}

/// The 32-bit FNV-1a hash, widened because kubelet stores it in a 64-bit field.
fn fnv1a(text: fmt::Arguments) -> u64 {
    struct Hash(u32);

    impl Write for Hash {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.0 = text.bytes().fold(self.0, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
            Ok(())
        }
    }

    let mut hash = Hash(0x811c_9dc5);
    hash.write_fmt(text).expect("hashing cannot fail");
    hash.0.into()
}
