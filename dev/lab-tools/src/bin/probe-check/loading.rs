//! Checks what the probes need in order to load, and the errors when something is missing.

use std::collections::BTreeMap;
use std::process::Command;
use std::{fs, io};

use agent_common::Field;
use agent_engine::view::{Source, SourceState};
use anyhow::{Context, Result, ensure};
use lab_tools::cgroup::probe_setup;
use lab_tools::workload::{placed, this_program};
use pinwarden::probes::btf::Btf;
use pinwarden::probes::{ProbeSetup, Probes};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use crate::rig::Rig;

crate::checks![
    every_offset_agrees_with_bpftool,
    two_capabilities_are_enough_in_a_cgroup_namespace,
    no_btf_is_one_sentence,
    a_missing_hook_takes_down_only_its_source,
];

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Confinement {
    Minimal,
    Unprivileged,
}

/// Attaches the probes with a container's capabilities and cgroup namespace. Prints the sources down, or the error.
pub fn attach_confined(confinement: Confinement) -> Result<()> {
    // SAFETY: a new cgroup namespace changes nothing that this process holds.
    ensure!(unsafe { libc::unshare(libc::CLONE_NEWCGROUP) } == 0, io::Error::last_os_error());
    let kept = match confinement {
        Confinement::Minimal => CapabilitySet::BPF | CapabilitySet::PERFMON,
        Confinement::Unprivileged => CapabilitySet::empty(),
    };
    set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() })?;
    match Probes::attach(&probe_setup()) {
        Ok(mut probes) => println!("down: {:?}, gap: {:?}", sources_down(&probes), probes.collect().gap),
        Err(error) => println!("{error}"),
    }
    Ok(())
}

/// Prints this kernel's BTF, patched so that the ring buffer's lock is a `spinlock_t`, which sleeps on `PREEMPT_RT`.
pub fn print_btf_with_sleeping_ring() -> Result<()> {
    /// The position of each occurrence of `wanted` in `bytes`.
    fn find(bytes: &[u8], wanted: &[u8]) -> Vec<usize> {
        bytes.windows(wanted.len()).enumerate().filter(|(_, found)| *found == wanted).map(|(at, _)| at).collect()
    }
    let mut bytes = fs::read("/sys/kernel/btf/vmlinux")?;
    let btf = aya::Btf::parse(&bytes, aya::Endianness::default())?;
    let typedef = |name| btf.id_by_type_name_kind(name, aya_obj::btf::BtfKind::Typedef).map(u32::to_le_bytes);
    let word = |at: usize| bytes[at..].first_chunk().map_or(0, |word| u32::from_le_bytes(*word) as usize);
    let strings = word(4) + word(16);
    let name = *find(&bytes[strings..], b"\0spinlock\0").first().context("no such name")? + 1;
    // A member begins with its name and its type.
    let member = [u32::try_from(name)?.to_le_bytes(), typedef("raw_spinlock_t")?].concat();
    for at in find(&bytes[..strings], &member) {
        bytes[at + 4..at + 8].copy_from_slice(&typedef("spinlock_t")?);
    }
    Ok(io::Write::write_all(&mut io::stdout(), &bytes)?)
}

/// The probe sources that are down, other than those that this kernel is known to refuse.
fn sources_down(probes: &Probes) -> Vec<(Source, SourceState)> {
    // Linux 6.1 has no tracepoint for the senders of IPIs, and Debian gives CAP_PERFMON no kprobe.
    let is_known =
        |why: &str| ["came in Linux 6.5", "a kprobe needs CAP_SYS_ADMIN"].iter().any(|known| why.contains(known));
    let is_fault = |state: &SourceState| matches!(state, SourceState::Down(why) if !is_known(why.raw()));
    probes.sources().into_iter().filter(|(_, state)| is_fault(state)).collect()
}

/// Checks that `CAP_BPF` and `CAP_PERFMON` suffice in a cgroup namespace, and that the error without them names both.
fn two_capabilities_are_enough_in_a_cgroup_namespace(rig: &mut Rig) -> Result<()> {
    let cgroup = rig.top.child("agent")?;
    for (confinement, expected) in [("minimal", "down: [], gap: None"), ("unprivileged", "CAP_BPF and CAP_PERFMON")] {
        let output = placed(this_program()?.args(["attach", confinement]), &cgroup, rig.shared)?.output()?;
        let output_text = String::from_utf8_lossy(&output.stdout);
        ensure!(output_text.contains(expected) && output_text.lines().count() == 1, "{confinement}: {output:?}");
    }
    Ok(())
}

/// Checks that missing BTF gives a one-line error that names the kernel option and the file.
fn no_btf_is_one_sentence(_: &mut Rig) -> Result<()> {
    let sys_root = tempfile::tempdir()?;
    let setup = ProbeSetup { sys_root: sys_root.path().into(), ..probe_setup() };
    let output_text = Probes::attach(&setup).err().context("it attached")?.to_string();
    ensure!(
        output_text.contains("CONFIG_DEBUG_INFO_BTF")
            && output_text.contains("kernel/btf/vmlinux")
            && !output_text.contains('\n'),
        output_text
    );
    Ok(())
}

/// Checks that only the write probes go down when their hook is missing, by misspelling its name in a copy of the BTF.
fn a_missing_hook_takes_down_only_its_source(_: &mut Rig) -> Result<()> {
    let sys_root = tempfile::tempdir()?;
    fs::create_dir_all(sys_root.path().join("kernel/btf"))?;
    for dir in ["devices", "bus"] {
        std::os::unix::fs::symlink(format!("/sys/{dir}"), sys_root.path().join(dir))?;
    }
    let mut btf = fs::read("/sys/kernel/btf/vmlinux")?;
    let name = b"\0cgroup_file_write\0";
    let at = btf.windows(name.len()).rposition(|bytes| bytes == name).context("no such function")?;
    btf[at + 1] = b'x';
    fs::write(sys_root.path().join("kernel/btf/vmlinux"), btf)?;

    let down = sources_down(&Probes::attach(&ProbeSetup { sys_root: sys_root.path().into(), ..probe_setup() })?);
    let explained =
        matches!(&down[..], [(Source::WriteProbes, SourceState::Down(why))] if why.raw().contains("who wrote"));
    ensure!(explained, "{down:?}");
    Ok(())
}

/// Checks that each kernel field's offset, as the agent finds it in BTF, is the one that bpftool gives.
fn every_offset_agrees_with_bpftool(_: &mut Rig) -> Result<()> {
    const VMLINUX: &str = "/sys/kernel/btf/vmlinux";
    let dump = Command::new("bpftool").args(["btf", "dump", "file", VMLINUX]).output().context("cannot run bpftool")?;
    let dump = String::from_utf8(dump.stdout)?;
    // A type is `[ID] KIND 'NAME' …`, and each member a line `'NAME' type_id=ID bits_offset=BITS`.
    let types: BTreeMap<&str, &str> = dump.split("\n[").filter_map(|text| text.split_once("] ")).collect();
    let bytes = fs::read(VMLINUX)?;
    let btf = Btf::parse(&bytes)?;
    for field in Field::ALL {
        let (structure, paths) = field.location();
        let heading = format!("STRUCT '{structure}' ");
        let text = types.values().find(|text| text.starts_with(&heading)).context(heading)?;
        let theirs: Vec<_> = paths.iter().map(|path| dumped_bits(&types, text, path).map(|bits| bits / 8)).collect();
        let ours: Vec<_> = paths.iter().map(|path| btf.offset(structure, path)).collect();
        // The fair server came with Linux 6.12.
        let is_found = ours.iter().any(Option::is_some) || matches!(field, Field::RunQueueFairServer);
        ensure!(ours == theirs && is_found, "{field:?}: {ours:?}, but bpftool has {theirs:?}");
    }
    Ok(())
}

/// The bit offset of the member at the dotted `path` in `structure`, according to bpftool's dump.
fn dumped_bits(types: &BTreeMap<&str, &str>, structure: &str, path: &str) -> Option<u32> {
    let (first, rest) = path.split_once('.').unwrap_or((path, ""));
    structure.lines().skip(1).find_map(|member| {
        let value = |key| member.split_whitespace().find_map(|word| word.strip_prefix(key));
        let within = |path| dumped_bits(types, types.get(value("type_id=")?)?, path);
        let inner = match member.split('\'').nth(1)? {
            "(anon)" => within(path)?,
            name if name != first => return None,
            _ if rest.is_empty() => 0,
            _ => within(rest)?,
        };
        Some(value("bits_offset=")?.parse::<u32>().ok()? + inner)
    })
}
