//! Loads the embedded programs for this kernel, and attaches each one that it takes.

use std::collections::BTreeMap;
use std::error::Error;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use agent_common::{CGROUP_V1, HAS_TYPED_CURRENT, MAX_OWNERS, MAY_READ_KERNEL, PID_NAMESPACE, QUEUE_EVENTS, USES_RING};
use agent_engine::cpuset::CpuSet;
use agent_engine::text::Text;
use agent_engine::view::{Source, SourceState};
use aya::maps::{Map, MapData, RingBuf};
use aya::programs::{Program, ProgramError};
use aya::{BtfError, Ebpf, EbpfLoader, Endianness};
use rustix::thread::{CapabilitySet, capabilities};

use super::btf::Btf;
use super::link::{AttachBudget, Link, STILL_ATTACHING};
use super::object::{fitted, offsets};
use super::programs::{
    FUNCTION_NAME, INTERRUPT_PROGRAMS, IPI_FUNCTION, ONE_TASK, OWNER_THREADS, PROGRAMS, ProgramInfo, RUNNING_TASKS,
    SET_AFFINITY, X86_INTERRUPT_PROGRAMS, unseen_without,
};
use super::setup::ProbeSetup;
use super::support::KernelSupport;
use super::sys::{self, Mapped, Plain, Table};
use super::tasks::TaskQueries;
use crate::sources::cgroups::CgroupVersion;
use crate::sources::read_value;
use cli_common::input::{self, InputError, SizeLimit};

/// A distribution's kernel has about 6 MiB.
const BTF_LIMIT: SizeLimit = SizeLimit::mib(64);
const FIRST_ATTACH_BUDGET: AttachBudget = AttachBudget(Duration::from_secs(20));
const HASH_MAPS: [&str; 5] = ["OWNERS", "FOLLOWED", "STARTING", "RUNS_0", "RUNS_1"];

static PRIMED_LOADER: Mutex<Option<EbpfLoader<'static>>> = Mutex::new(None);

pub(super) type Logger = aya_log::EbpfLogger<&'static dyn tracing::log::Log>;

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error(
        "the probes need the kernel's BTF ({0}): use a kernel built with CONFIG_DEBUG_INFO_BTF=y and mount its sysfs"
    )]
    NoBtf(InputError),
    #[error(
        "not permitted to load the probes: run as root or with CAP_BPF and CAP_PERFMON, and let any seccomp or \
         SELinux policy allow bpf(). A kernel before 5.11 also needs CAP_SYS_RESOURCE, or no RLIMIT_MEMLOCK"
    )]
    NotPermitted,
    #[error("cannot count this machine's CPUs ({0}): point --sys-root at its sysfs")]
    NoCpus(InputError),
    #[error("cannot load the probes: {0}")]
    Load(Text),
}

impl ProbeError {
    /// The error for a probe that could not be loaded.
    fn load(error: &(dyn Error + 'static)) -> Self {
        if is_denied(error) {
            return Self::NotPermitted;
        }
        Self::Load(brief(error))
    }
}

pub(super) struct Programs {
    /// By the program's name. An iterator has none.
    links: BTreeMap<&'static str, Link>,
    /// The programs that had not attached yet when they were last tried.
    awaited: Vec<&'static str>,
    /// Attaches are waited for only as the probes first load, before anything is judged.
    pub(super) attach_budget: AttachBudget,
    sys_root: PathBuf,
    ebpf: Ebpf,
    btf_path: PathBuf,
    /// The kernel's BTF, kept only while programs are being loaded, since it takes megabytes.
    btf: Option<aya::Btf>,
    /// The sources that can never work on this node, and why.
    unsupported: BTreeMap<Source, Text>,
    /// The sources that failed when they were last tried, and why.
    failures: BTreeMap<Source, Text>,
    tasks: Option<Arc<TaskQueries>>,
    pub(super) support: KernelSupport,
    /// The words in a bitmap of all possible CPUs.
    pub row_words: u32,
}

impl Programs {
    /// Makes the maps, and fits the programs to this kernel.
    pub(super) fn prepare(setup: &ProbeSetup, entries: u32) -> Result<Self, ProbeError> {
        if !privileged() {
            return Err(ProbeError::NotPermitted);
        }
        let primed = PRIMED_LOADER.lock().unwrap_or_else(PoisonError::into_inner).take();
        let mut loader = primed.unwrap_or_else(new_loader);

        let btf_path = setup.sys_root.join("kernel/btf/vmlinux");
        let bytes = input::read_bytes(&btf_path, BTF_LIMIT).map_err(ProbeError::NoBtf)?;
        let btf = Btf::parse(&bytes).map_err(|error| ProbeError::NoBtf(InputError::invalid(&btf_path, error)))?;
        let support = KernelSupport::find(&btf).map_err(|error| ProbeError::Load(error.to_string().into()))?;
        let (mut constants, mut unsupported) = offsets(&btf);
        drop(btf);
        drop(bytes);
        constants[CGROUP_V1] = (setup.hierarchy == CgroupVersion::V1).into();
        constants[USES_RING] = support.uses_ring.into();
        constants[MAY_READ_KERNEL] = support.may_read_kernel.into();
        constants[HAS_TYPED_CURRENT] = support.has_typed_current.into();
        constants[PID_NAMESPACE] = support.nested_in.filter(|_| support.may_read_kernel).unwrap_or(0);
        unsupported.extend(support.pid_mismatch(&setup.proc_root).map(|why| (Source::LifecycleProbes, why.into())));

        if !support.may_read_kernel {
            unsupported.insert(Source::AffinityProbes, "the kernel's lockdown forbids kprobes".into());
        }
        if !support.has_task_registers {
            unsupported
                .insert(Source::WorkProbes, "this kernel has no bpf_task_pt_regs, which came in Linux 5.15".into());
        }

        let possible = read_cpus(&setup.sys_root.join("devices/system/cpu/possible")).map_err(ProbeError::NoCpus)?;
        let cpus = possible.iter().last().map_or(1, |cpu| cpu.number() + 1);
        let row_words = cpus.div_ceil(u64::BITS);
        for map in HASH_MAPS {
            loader.map_max_entries(map, entries);
        }
        let ebpf = loader
            .override_global("ROW_WORDS", &row_words, true)
            .map_max_entries("SLOTS", cpus)
            .map_max_entries("STALLS", cpus)
            .map_max_entries("OWNED_CPUS", MAX_OWNERS * row_words)
            .map_max_entries("QUEUE", if support.uses_ring { 1 } else { QUEUE_EVENTS })
            .load(&fitted(&constants))
            .map_err(|error| ProbeError::load(&error))?;
        Ok(Self {
            links: BTreeMap::default(),
            awaited: Vec::new(),
            attach_budget: FIRST_ATTACH_BUDGET,
            sys_root: setup.sys_root.clone(),
            ebpf,
            btf_path,
            btf: None,
            unsupported,
            failures: BTreeMap::default(),
            tasks: None,
            support,
            row_words,
        })
    }

    /// Attaches the programs that are not attached yet, but for those that name writers.
    pub(super) fn attach_missing(&mut self) {
        self.failures.clear();
        self.awaited.clear();
        for program in PROGRAMS.into_iter().filter(|program| program.source != Source::WriteProbes) {
            if !self.failures.contains_key(&program.source)
                && let Err(why) = self.attach(program)
            {
                self.failures.insert(program.source, why);
            }
        }
        let descriptor = |program: ProgramInfo| self.ebpf.program(program.name)?.fd().ok()?.try_clone().ok();
        let queries =
            || Some(Arc::new(TaskQueries { running: descriptor(RUNNING_TASKS)?, one: descriptor(ONE_TASK)? }));
        self.tasks = self.tasks.take().or_else(queries);
    }

    /// Whether a source is down that another try might bring up.
    pub(super) fn has_failures(&self) -> bool {
        self.failures.keys().any(|source| !self.unsupported.contains_key(source))
    }

    /// Gives back the memory that loading took.
    pub(super) fn finish_loading(&mut self) {
        self.btf = None;
        sys::release_memory();
    }

    /// Whether a slow attach has finished since it was last looked at.
    pub(super) fn has_late_outcome(&self) -> bool {
        self.awaited.iter().any(|name| self.links.get(name).is_none_or(|link| link.outcome().is_some()))
    }

    /// Loads the program and has it attached, unless that is done. It is an error if the attach has not returned yet.
    pub(super) fn attach(&mut self, program: ProgramInfo) -> Result<(), Text> {
        if !self.links.contains_key(program.name) {
            let link = match program {
                RUNNING_TASKS | ONE_TASK | FUNCTION_NAME | OWNER_THREADS => return self.loaded(program).map(drop),
                SET_AFFINITY => {
                    let kprobes = self.sys_root.join("bus/event_source/devices/kprobe/type");
                    let source = move || read_value(&kprobes).map_err(io::Error::other);
                    self.open_link(program, move |loaded| sys::attach_kprobe(loaded.as_fd(), source()?, program.hook))?
                }
                _ => self.open_link(program, |loaded| sys::attach_tracing(loaded.as_fd()))?,
            };
            self.links.insert(program.name, link);
        }
        let mut why = match self.links[program.name].outcome() {
            Some(Ok(_)) => return Ok(()),
            Some(Err(error)) if program == SET_AFFINITY && is_denied(error) => {
                // Debian's and Ubuntu's kernel.perf_event_paranoid above 2 refuses perf events to CAP_PERFMON.
                format!("{}: on this kernel a kprobe needs CAP_SYS_ADMIN", refusal(program, error)).into()
            }
            Some(Err(error)) => refusal(program, error),
            None => {
                self.awaited.push(program.name);
                return Err(STILL_ATTACHING.into());
            }
        };
        self.links.remove(program.name);
        // A kprobe's refusal is final, since each try can patch the kernel's code.
        if program == SET_AFFINITY {
            why = self.unsupported.entry(program.source).or_insert(why).clone();
        }
        Err(why)
    }

    /// Loads the program if needed, starts to attach it by `attach`, and waits for that while the budget lasts.
    pub(super) fn open_link(
        &mut self,
        program: ProgramInfo,
        attach: impl FnOnce(OwnedFd) -> io::Result<OwnedFd> + Send + 'static,
    ) -> Result<Link, Text> {
        let mut budget = self.attach_budget;
        let link = Link::open(self.loaded(program)?, attach, &mut budget);
        self.attach_budget = budget;
        Ok(link)
    }

    /// Loads a raw tracepoint program if needed, and starts to attach it to `info.hook` without waiting. The caller
    /// keeps the link, so one program can serve several hooks.
    pub(super) fn attach_raw(&mut self, info: ProgramInfo) -> Result<Link, Text> {
        let Some(Program::RawTracePoint(program)) = self.ebpf.program_mut(info.name) else {
            return Err(refusal(info, &ProgramError::UnexpectedProgramType));
        };
        if program.fd().is_err() {
            program.load().map_err(|error| refusal(info, &error))?;
        }
        let loaded = program.fd().map_err(|error| refusal(info, &error))?;
        let attach = move |loaded: OwnedFd| sys::attach_raw(loaded.as_fd(), info.hook);
        Ok(Link::open(loaded.as_fd(), attach, &mut AttachBudget::default()))
    }

    /// The descriptor of a program, if it is loaded.
    pub(super) fn descriptor(&self, info: ProgramInfo) -> Option<BorrowedFd<'_>> {
        self.ebpf.program(info.name)?.fd().ok().map(AsFd::as_fd)
    }

    /// Loads the program unless it is loaded. That changes nothing in the kernel's code.
    pub(super) fn loaded(&mut self, info: ProgramInfo) -> Result<BorrowedFd<'_>, Text> {
        if let Some(why) = self.unsupported.get(&info.source) {
            return Err(why.clone());
        }
        let program = self.ebpf.program_mut(info.name).ok_or_else(|| refusal(info, &ProgramError::NotLoaded))?;
        if program.fd().is_err() {
            let btf = match &mut self.btf {
                Some(btf) => btf,
                none => none.insert(parse_btf(&self.btf_path).map_err(|error| refusal(info, &error))?),
            };
            match load_one(program, info.hook, btf) {
                Err(ProgramError::Btf(BtfError::UnknownBtfTypeName { .. })) if info.source == Source::IpiProbes => {
                    let why =
                        Text::from(format!("this kernel has no tracepoint {}, which came in Linux 6.5", info.hook));
                    self.unsupported.insert(info.source, why.clone());
                    return Err(why);
                }
                loaded => loaded.map_err(|error| refusal(info, &error))?,
            }
        }
        program.fd().map(AsFd::as_fd).map_err(|error| refusal(info, &error))
    }

    /// Whether the probes of `source` are all attached, or why not.
    pub(super) fn state(&self, source: Source) -> SourceState {
        match self.failures.get(&source) {
            Some(cause) => SourceState::Down(format!("{cause}; {}", unseen_without(source)).into()),
            None => SourceState::Up,
        }
    }

    /// How often the kernel has skipped the probes for recursion, by source, leaving out the IPI and work probes.
    pub(super) fn recursion_misses(&self) -> io::Result<BTreeMap<Source, u64>> {
        let mut misses = BTreeMap::new();
        // A skipped IPI or work probe only leaves a count of sends one short, so it is not a loss.
        let matters = |program: &ProgramInfo| !matches!(program.source, Source::IpiProbes | Source::WorkProbes);
        for ProgramInfo { name, source, .. } in PROGRAMS.into_iter().filter(matters) {
            if let Some(Ok(fd)) = self.ebpf.program(name).map(Program::fd) {
                *misses.entry(source).or_default() += sys::recursion_misses(fd.as_fd())?;
            }
        }
        Ok(misses)
    }

    /// The iterators for task queries, or `None` while they are not loaded.
    pub(super) fn tasks(&self) -> Option<Arc<TaskQueries>> {
        self.tasks.clone()
    }

    /// Opens the reader of the probes' log messages.
    pub(super) fn logger(&mut self) -> Result<Logger, ProbeError> {
        aya_log::EbpfLogger::init(&mut self.ebpf).map_err(|error| ProbeError::load(&error))
    }

    /// Takes the named BPF ring buffer.
    pub(super) fn ring(&mut self, name: &str) -> Result<RingBuf<MapData>, ProbeError> {
        Map::RingBuf(self.take_map(name)?).try_into().map_err(|error| ProbeError::load(&error))
    }

    /// Maps the named BPF array into this process's memory.
    pub(super) fn mapped<T: Plain>(&self, name: &str) -> Result<Mapped<T>, ProbeError> {
        let Some(Map::Array(map)) = self.ebpf.map(name) else { return Err(no_map(name)) };
        Mapped::new(map).map_err(|error| ProbeError::load(&error))
    }

    /// Takes the named BPF hash map.
    pub(super) fn table<K: Plain + Copy, V: Plain + Copy>(&mut self, name: &str) -> Result<Table<K, V>, ProbeError> {
        Table::new(self.take_map(name)?).map_err(|error| ProbeError::load(&error))
    }

    /// Takes a map from the object. The caller must keep it open: programs loaded later refer to its descriptor.
    pub(super) fn take_map(&mut self, name: &str) -> Result<MapData, ProbeError> {
        match self.ebpf.take_map(name) {
            Some(Map::HashMap(map) | Map::RingBuf(map) | Map::Queue(map)) => Ok(map),
            _ => Err(no_map(name)),
        }
    }
}

/// The error for a map that the probes' object lacks.
fn no_map(name: &str) -> ProbeError {
    ProbeError::Load(format!("no map {name}").into())
}

/// Logs the full error of a failed load or attach, and returns a short message for users.
pub(super) fn refusal(program: ProgramInfo, error: &(dyn Error + 'static)) -> Text {
    tracing::debug!("{}: {error}", program.name);
    format!("cannot attach to {}: {}", program.hook, brief(error)).into()
}

/// Parses only the hooks' part of the kernel's BTF. Aya needs just their IDs, and would take 20 MiB for the whole.
fn parse_btf(path: &Path) -> Result<aya::Btf, InputError> {
    let hooks = [&PROGRAMS, INTERRUPT_PROGRAMS, X86_INTERRUPT_PROGRAMS, &[IPI_FUNCTION]].concat();
    let names =
        |program: ProgramInfo| ["", "btf_trace_", "bpf_iter_"].map(|prefix| format!("{prefix}{}", program.hook));
    let names: Vec<_> = hooks.into_iter().flat_map(names).collect();
    let outline = Btf::parse(&input::read_bytes(path, BTF_LIMIT)?).map(|btf| btf.outline(&names));
    let outline = outline.map_err(|error| InputError::invalid(path, error))?;
    aya::Btf::parse(&outline, Endianness::default()).map_err(|error| InputError::invalid(path, error))
}

/// Makes a loader, and frees the kernel's BTF that it parses for relocations which the probes do not have.
fn new_loader() -> EbpfLoader<'static> {
    sys::release_memory();
    let mut loader = EbpfLoader::new();
    loader.btf(None);
    sys::release_memory();
    loader
}

/// Makes the first loader while the process is still small, which lowers its peak of memory.
pub(crate) fn prime_loader() {
    *PRIMED_LOADER.lock().unwrap_or_else(PoisonError::into_inner) = Some(new_loader());
}

/// Reads a CPU list from sysfs.
pub(super) fn read_cpus(path: &Path) -> Result<CpuSet, InputError> {
    input::read_text(path, SizeLimit::kib(64))?.trim().parse().map_err(|error| InputError::invalid(path, error))
}

/// Whether the agent has the capabilities that loading the probes needs.
fn privileged() -> bool {
    capabilities(None).is_ok_and(|sets| {
        sets.effective.contains(CapabilitySet::SYS_ADMIN)
            || sets.effective.contains(CapabilitySet::BPF | CapabilitySet::PERFMON)
    })
}

/// Loads one program into the kernel, for `hook`.
fn load_one(program: &mut Program, hook: &str, btf: &aya::Btf) -> Result<(), ProgramError> {
    match program {
        Program::BtfTracePoint(program) => program.load(hook, btf),
        Program::FExit(program) => program.load(hook, btf),
        Program::Iter(program) => program.load(hook, btf),
        Program::KProbe(program) => program.load(),
        _ => Err(ProgramError::UnexpectedProgramType),
    }
}

/// The error and each of its sources.
fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// Whether the kernel refused for lack of permission.
fn is_denied(error: &(dyn Error + 'static)) -> bool {
    let denied = |cause: &io::Error| cause.kind() == io::ErrorKind::PermissionDenied;
    causes(error).any(|cause| cause.downcast_ref().is_some_and(denied))
}

/// A load error's innermost cause, with the verifier's objection if it had one.
fn brief(error: &(dyn Error + 'static)) -> Text {
    let cause = causes(error).last().unwrap_or(error).to_string();
    let Some(ProgramError::LoadError { verifier_log, .. }) = error.downcast_ref() else { return cause.into() };
    let log = verifier_log.to_string();
    let is_statistics = |line: &&str| {
        ["processed ", "verification time", "stack depth", "subprog "].iter().any(|start| line.starts_with(start))
    };
    match log.lines().rev().find(|line| !line.is_empty() && !is_statistics(line)) {
        Some(objection) => format!("{cause}: {objection}").into(),
        None => cause.into(),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_object_has_every_program_and_map() {
        let object = aya_obj::Object::parse(&fitted(&[0; _])).unwrap();
        let listed = [&PROGRAMS, INTERRUPT_PROGRAMS, X86_INTERRUPT_PROGRAMS, &[IPI_FUNCTION]].concat();
        let listed: BTreeSet<_> = listed.iter().map(|program| program.name).collect();
        assert_eq!(object.programs.keys().map(String::as_str).collect::<BTreeSet<_>>(), listed);
        assert!(HASH_MAPS.iter().all(|name| object.maps.contains_key(*name)));
    }
}
