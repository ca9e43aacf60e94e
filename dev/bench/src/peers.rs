//! The programs that the agent's probes are compared with, and the kernel's statistics on all of them.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::process::{Command, Stdio};
use std::{fs, io, mem};

use agent_engine::ids::Pid;
use anyhow::{Context, Result, ensure};
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_type};
use lab_tools::workload::{Process, wait_for};

/// The bpftrace script that someone would write to get the agent's data: run time by cgroup and CPU.
const TIME_BY_CGROUP: &str = "tracepoint:sched:sched_switch {
    $now = nsecs; $since = @since[cpu];
    if ($since) { @time[cgroup, cpu] = sum($now - $since); }
    @since[cpu] = $now;
}";

/// Starts bpftrace with `TIME_BY_CGROUP`.
pub fn bpftrace() -> Result<Process> {
    tracer("bpftrace", &["-e", TIME_BY_CGROUP], 1)
}

/// Starts `runqlat` from libbpf-tools.
pub fn runqlat() -> Result<Process> {
    tracer("runqlat", &[], 3)
}

/// Starts `cpudist`, which times each turn of every task, as the agent does for a misplaced one.
pub fn cpudist() -> Result<Process> {
    tracer("cpudist", &[], 1)
}

/// Starts a tracer and waits until `probes` of its programs have run. A private mount namespace holds its tracefs.
fn tracer(program: &str, arguments: &[&str], probes: usize) -> Result<Process> {
    let script = r#"[ -d /sys/kernel/debug/tracing ] || mount -t debugfs debugfs /sys/kernel/debug; exec "$@""#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script, "sh", program]).args(arguments);
    let mut process = Process::start(command.stdout(Stdio::null()).stderr(Stdio::null()))?;
    wait_for(program, || {
        ensure!(process.0.try_wait()?.is_none(), "{program} does not run: install bpftrace and libbpf-tools");
        let programs = descriptors(process.pid(), "prog_id")?;
        let running = programs.values().filter(|info| field(info, "run_cnt") > Some(0)).count();
        // A new process makes runqlat's last probe fire.
        Command::new("true").status()?;
        Ok((running >= probes).then_some(()))
    })?;
    Ok(process)
}

/// A `sched_switch` program whose descriptor this process holds, so that it can be attached and detached quickly.
pub struct SwitchProgram {
    program: OwnedFd,
    /// The raw tracepoint's name; `None` if the program was bound to its tracepoint at load time.
    hook: Option<&'static CStr>,
}

impl SwitchProgram {
    /// Loads a program that only returns 0.
    pub fn empty() -> Result<Self> {
        const RETURN_ZERO: [[u8; 8]; 2] = [[0xb7, 0, 0, 0, 0, 0, 0, 0], [0x95, 0, 0, 0, 0, 0, 0, 0]];
        let instructions = RETURN_ZERO;
        let program = bpf(bpf_cmd::BPF_PROG_LOAD, |load| {
            load.__bindgen_anon_3.prog_type = bpf_prog_type::BPF_PROG_TYPE_RAW_TRACEPOINT as u32;
            load.__bindgen_anon_3.insns = instructions.as_ptr() as u64;
            load.__bindgen_anon_3.insn_cnt = 2;
            load.__bindgen_anon_3.license = c"GPL".as_ptr() as u64;
        })?;
        Ok(Self { program, hook: Some(c"sched_switch") })
    }

    /// Loads a `tp_btf` program, which may dereference its arguments. `hook` is the BTF ID of the tracepoint's type.
    pub fn typed(instructions: &[[u8; 8]], hook: u32) -> Result<Self> {
        let count = instructions.len().try_into()?;
        let program = bpf(bpf_cmd::BPF_PROG_LOAD, |load| {
            load.__bindgen_anon_3.prog_type = bpf_prog_type::BPF_PROG_TYPE_TRACING as u32;
            load.__bindgen_anon_3.expected_attach_type = bpf_attach_type::BPF_TRACE_RAW_TP as u32;
            load.__bindgen_anon_3.attach_btf_id = hook;
            load.__bindgen_anon_3.insns = instructions.as_ptr() as u64;
            load.__bindgen_anon_3.insn_cnt = count;
            load.__bindgen_anon_3.license = c"GPL".as_ptr() as u64;
        })?;
        Ok(Self { program, hook: None })
    }

    /// Opens a running agent's switch probe. The probe keeps its maps, as last written, after the agent exits.
    pub fn of_agent(agent: Pid) -> Result<Self> {
        let own = descriptors(agent, "prog_id")?;
        let mut loaded = aya::programs::loaded_programs().flatten();
        let found = loaded.find(|info| own.contains_key(&info.id().into()) && info.name() == b"pw_switch");
        Ok(Self {
            program: found.context("the agent has no switch probe")?.fd()?.as_fd().try_clone_to_owned()?,
            hook: None,
        })
    }

    /// Attaches the program until the returned descriptor is closed.
    pub fn attach(&self) -> Result<OwnedFd> {
        bpf(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, |open| {
            open.raw_tracepoint.name = self.hook.map_or(0, |hook| hook.as_ptr() as u64);
            open.raw_tracepoint.prog_fd = self.program.as_raw_fd().cast_unsigned();
        })
    }

    /// The program's total run time in nanoseconds, and its run count.
    pub fn time(&self) -> Result<(u64, u64)> {
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", self.program.as_raw_fd()))?;
        field(&info, "run_time_ns").zip(field(&info, "run_cnt")).context("the kernel keeps no statistics")
    }
}

/// Calls `bpf(2)` with a command that only reads its attributes and returns a descriptor.
pub fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> Result<OwnedFd> {
    // SAFETY: the attributes are all integers, the kernel checks each address in them, and the descriptor is new.
    unsafe {
        let mut attributes: bpf_attr = mem::zeroed();
        fill(&mut attributes);
        match libc::syscall(libc::SYS_bpf, command as u32, &raw const attributes, size_of::<bpf_attr>()) {
            ..0 => Err(io::Error::last_os_error()).context("cannot load or attach a program"),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor.try_into()?)),
        }
    }
}

/// The `fdinfo` of a process's BPF programs or maps, keyed by the field `id`: `prog_id` or `map_id`.
pub fn descriptors(pid: Pid, id: &str) -> Result<BTreeMap<u64, String>> {
    let infos =
        fs::read_dir(format!("/proc/{pid}/fdinfo"))?.filter_map(|entry| fs::read_to_string(entry.ok()?.path()).ok());
    // Skip BPF links, whose `fdinfo` has a `prog_id` too.
    Ok(infos.filter(|info| !info.contains("link_id")).filter_map(|info| Some((field(&info, id)?, info))).collect())
}

/// The total run time in nanoseconds of a process's BPF programs, and the run count of the busiest one.
pub fn program_time(pid: Pid) -> Result<(u64, u64)> {
    let programs = descriptors(pid, "prog_id")?;
    let each = |name| programs.values().filter_map(move |info| field(info, name));
    Ok((each("run_time_ns").sum(), each("run_cnt").max().context("it has no programs")?))
}

/// Parses the number on the line `name: number` of a procfs file.
pub fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next()?.parse().ok())
}
