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

/// What someone would type to learn what the agent knows: time by cgroup and CPU.
const TIME_BY_CGROUP: &str = "tracepoint:sched:sched_switch {
    $now = nsecs; $since = @since[cpu];
    if ($since) { @time[cgroup, cpu] = sum($now - $since); }
    @since[cpu] = $now;
}";

pub fn bpftrace() -> Result<Process> {
    tracer("bpftrace", &["-e", TIME_BY_CGROUP], 1)
}

pub fn runqlat() -> Result<Process> {
    tracer("runqlat", &[], 3)
}

/// It times each turn of each task, which is the agent's work for an offence.
pub fn cpudist() -> Result<Process> {
    tracer("cpudist", &[], 1)
}

/// Starts a tracer in a mount namespace of its own, so that tracefs can be mounted for it alone.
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

/// A program for `sched_switch` that this process holds, so that it can be attached and detached in a moment.
pub struct SwitchProgram {
    program: OwnedFd,
    /// `None` if it was loaded for the tracepoint.
    hook: Option<&'static CStr>,
}

impl SwitchProgram {
    /// `return 0`.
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

    /// One that may follow the pointers of the tracepoint whose type has this ID.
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

    /// It keeps its maps, as the agent last wrote them, when the agent is gone.
    pub fn of_agent(agent: Pid) -> Result<Self> {
        let own = descriptors(agent, "prog_id")?;
        let mut loaded = aya::programs::loaded_programs().flatten();
        let found = loaded.find(|info| own.contains_key(&info.id().into()) && info.name() == b"pw_switch");
        Ok(Self {
            program: found.context("the agent has no switch probe")?.fd()?.as_fd().try_clone_to_owned()?,
            hook: None,
        })
    }

    /// Until the descriptor is closed.
    pub fn attach(&self) -> Result<OwnedFd> {
        bpf(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, |open| {
            open.raw_tracepoint.name = self.hook.map_or(0, |hook| hook.as_ptr() as u64);
            open.raw_tracepoint.prog_fd = self.program.as_raw_fd().cast_unsigned();
        })
    }

    /// Its nanoseconds and its runs.
    pub fn time(&self) -> Result<(u64, u64)> {
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", self.program.as_raw_fd()))?;
        field(&info, "run_time_ns").zip(field(&info, "run_cnt")).context("the kernel keeps no statistics")
    }
}

/// A command that only reads its attributes, and returns a descriptor.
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

/// The `fdinfo` of a process's programs or maps, by the ID that the field `id` has.
pub fn descriptors(pid: Pid, id: &str) -> Result<BTreeMap<u64, String>> {
    let infos =
        fs::read_dir(format!("/proc/{pid}/fdinfo"))?.filter_map(|entry| fs::read_to_string(entry.ok()?.path()).ok());
    // A link names its program too.
    Ok(infos.filter(|info| !info.contains("link_id")).filter_map(|info| Some((field(&info, id)?, info))).collect())
}

/// The nanoseconds that all of a process's programs have taken, and the runs of the busiest.
pub fn program_time(pid: Pid) -> Result<(u64, u64)> {
    let programs = descriptors(pid, "prog_id")?;
    let each = |name| programs.values().filter_map(move |info| field(info, name));
    Ok((each("run_time_ns").sum(), each("run_cnt").max().context("it has no programs")?))
}

/// The number on the line `name: number`.
pub fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next()?.parse().ok())
}
