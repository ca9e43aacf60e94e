//! Lower bounds on the agent's cost: minimal BPF programs that do the switch probe's job, and aya's loader alone.

use std::fs;
use std::os::fd::AsRawFd;

use agent_common::Field;
use anyhow::{Context, Result};
use aya_obj::btf::BtfKind;
use aya_obj::generated::{bpf_cmd, bpf_map_type};
use pinwarden::probes::CgroupVersion;
use pinwarden::probes::btf::Btf;

use crate::peers::{SwitchProgram, bpf, field};
use crate::report::real;

const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";

// BPF opcodes.
const LOAD: u8 = 0x79;
const STORE: u8 = 0x7b;
const STORE_HALF: u8 = 0x63;
const COPY: u8 = 0xbf;
const SET: u8 = 0xb7;
const SET_WIDE: u8 = 0x18;
const ADD: u8 = 0x07;
const SKIP_IF_EQUAL: u8 = 0x15;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

// BPF helper IDs.
const LOOK_UP: i32 = 1;
const CLOCK: i32 = 5;
const THIS_CPU: i32 = 8;

/// The frame pointer, `r10`.
const STACK: u8 = 10;
/// `BPF_PSEUDO_MAP_FD`: as the source register of `SET_WIDE`, it marks the operand as a map's descriptor.
const MAP: u8 = 1;

/// A minimal `sched_switch` program, assembled here so that no compiler adds instructions.
#[derive(Clone, Copy, PartialEq)]
pub enum Floor {
    /// Stores the incoming task's cgroup ID in the CPU's entry of an array.
    LookUp,
    /// Stores the cgroup ID and a timestamp, as timing an offence needs.
    Timed,
}

/// Encodes one BPF instruction.
fn instruction(opcode: u8, target: u8, source: u8, offset: i16, operand: i32) -> [u8; 8] {
    let ([low, high], [first, second, third, fourth]) = (offset.to_le_bytes(), operand.to_le_bytes());
    [opcode, source << 4 | target, low, high, first, second, third, fourth]
}

impl Floor {
    /// Assembles this program and loads it into the kernel.
    pub fn load(self) -> Result<SwitchProgram> {
        let entries = bpf(bpf_cmd::BPF_MAP_CREATE, |create| {
            create.__bindgen_anon_1.map_type = bpf_map_type::BPF_MAP_TYPE_ARRAY as u32;
            create.__bindgen_anon_1.key_size = 4;
            create.__bindgen_anon_1.value_size = 64;
            create.__bindgen_anon_1.max_entries = agent_engine::cpuset::CPU_LIMIT;
        })?;
        // The incoming task is the third argument.
        let mut code = vec![instruction(LOAD, 6, 1, 16, 0)];
        code.extend(path_to_cgroup_id()?.into_iter().map(|offset| instruction(LOAD, 6, 6, offset, 0)));
        let mut keep = vec![instruction(STORE, 0, 6, 0, 0)];
        if self == Self::Timed {
            code.extend([instruction(CALL, 0, 0, 0, CLOCK), instruction(COPY, 7, 0, 0, 0)]);
            keep.push(instruction(STORE, 0, 7, 8, 0));
        }
        code.extend([
            instruction(CALL, 0, 0, 0, THIS_CPU),
            instruction(STORE_HALF, STACK, 0, -4, 0),
            instruction(COPY, 2, STACK, 0, 0),
            instruction(ADD, 2, 0, 0, -4),
            instruction(SET_WIDE, 1, MAP, 0, entries.as_raw_fd()),
            [0; 8],
            instruction(CALL, 0, 0, 0, LOOK_UP),
            instruction(SKIP_IF_EQUAL, 0, 0, keep.len().try_into()?, 0),
        ]);
        code.extend(keep.into_iter().chain([instruction(SET, 0, 0, 0, 0), instruction(EXIT, 0, 0, 0, 0)]));
        let hook = aya::Btf::from_sys_fs()?.id_by_type_name_kind("btf_trace_sched_switch", BtfKind::Typedef)?;
        SwitchProgram::typed(&code, hook)
    }
}

/// The offset of each pointer that leads from a task to its cgroup's ID, and then that of the ID.
fn path_to_cgroup_id() -> Result<Vec<i16>> {
    let in_set: &[_] = match lab_tools::cgroup::hierarchy() {
        CgroupVersion::V1 => &[Field::SetControllers, Field::StateCgroup],
        CgroupVersion::V2 => &[Field::SetDefault],
    };
    let bytes = fs::read(KERNEL_BTF).context(KERNEL_BTF)?;
    let btf = Btf::parse(&bytes).context(KERNEL_BTF)?;
    let offset = |field: Field| {
        let (structure, paths) = field.location();
        Ok(btf.offset(structure, paths[0]).with_context(|| format!("this kernel has no {field:?}"))?.try_into()?)
    };
    [&[Field::TaskCgroups], in_set, &[Field::CgroupNode, Field::NodeId]].concat().into_iter().map(offset).collect()
}

/// How much creating aya's loader adds to a fresh process's peak memory. It always parses all of the kernel's BTF.
pub fn loader_mib() -> Result<f64> {
    let output = lab_tools::workload::this_program()?.arg("loader").output()?;
    let kib = String::from_utf8_lossy(&output.stdout).trim().parse().with_context(|| format!("{output:?}"))?;
    Ok(real(kib) / 1024.0)
}

/// The child process of `loader_mib`: creates a loader, and prints the growth of peak memory in KiB.
pub fn make_loader() -> Result<()> {
    let kib = |name| field(&fs::read_to_string("/proc/self/status")?, name).with_context(|| format!("no {name}"));
    let before = kib("VmRSS")?;
    drop(aya::EbpfLoader::new());
    println!("{}", kib("VmHWM")?.saturating_sub(before));
    Ok(())
}
