//! Loads the embedded programs for this kernel, and attaches each one that it takes.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;

use agent_common::{CGROUP_V1, Constants, Field, MAX_OWNERS, PLACEHOLDER, Task};
use agent_engine::cpuset::CpuSet;
use agent_engine::text::Text;
use agent_engine::view::{Source, SourceState};
use aya::maps::{Map, MapData};
use aya::programs::{Program, ProgramError};
use aya::{Ebpf, EbpfLoader, Endianness};
use rustix::thread::{CapabilitySet, capabilities};

use super::btf::Btf;
use super::sys::{self, Mapped, Plain, Table};
use super::{Hierarchy, ProbeSetup, WriteProbe};
use crate::input::{self, InputError, SizeLimit};

static OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/probes.o"));

/// A distribution's kernel has about 6 MiB.
const BTF_LIMIT: SizeLimit = SizeLimit::mib(64);
const HASH_MAPS: [&str; 5] = ["OWNERS", "FOLLOWED", "STARTING", "RUNS_0", "RUNS_1"];
const TASK_ITERATOR: &str = "pw_running";

/// Each program, its hook in the kernel, and the source that it feeds.
const PROGRAMS: [(&str, &str, Source); 8] = [
    ("pw_switch", "sched_switch", Source::SchedulerProbes),
    (TASK_ITERATOR, "task", Source::SchedulerProbes),
    ("pw_migrate", "sched_migrate_task", Source::MigrationProbes),
    ("pw_write", "cgroup_file_write", Source::WriteProbes),
    ("pw_rmdir", "cgroup_rmdir", Source::LifecycleProbes),
    ("pw_mkdir", "cgroup_mkdir", Source::LifecycleProbes),
    ("pw_attach", "cgroup_attach_task", Source::LifecycleProbes),
    ("pw_exec", "sched_process_exec", Source::LifecycleProbes),
];

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error(
        "the probes need the kernel's BTF ({0}): use a kernel built with CONFIG_DEBUG_INFO_BTF=y and mount its sysfs"
    )]
    NoBtf(InputError),
    #[error(
        "not permitted to load the probes: run as root or with CAP_BPF and CAP_PERFMON, and let any seccomp or \
         SELinux policy allow bpf()"
    )]
    NotPermitted,
    #[error("cannot count this machine's CPUs ({0}): point --sys-root at its sysfs")]
    NoCpus(InputError),
    #[error("cannot load the probes ({0}): they need Linux 6.1 or later")]
    Load(Text),
}

impl ProbeError {
    fn load(error: &(dyn Error + 'static)) -> Self {
        let denied = |cause: &io::Error| cause.kind() == io::ErrorKind::PermissionDenied;
        if causes(error).any(|cause| cause.downcast_ref().is_some_and(denied)) {
            return Self::NotPermitted;
        }
        Self::Load(brief(error))
    }
}

pub struct Programs {
    ebpf: Ebpf,
    /// Why each source that is down is so.
    failures: BTreeMap<Source, Text>,
    /// The words in a bitmap of all possible CPUs.
    pub row_words: u32,
}

impl Programs {
    pub fn attach(setup: &ProbeSetup, entries: u32) -> Result<Self, ProbeError> {
        let programs = Self::load_and_attach(setup, entries);
        sys::release_free_heap();
        programs
    }

    fn load_and_attach(setup: &ProbeSetup, entries: u32) -> Result<Self, ProbeError> {
        if !privileged() {
            return Err(ProbeError::NotPermitted);
        }
        // The loader parses a copy of the BTF for relocations, which the probes do not have; drop that first.
        let mut loader = EbpfLoader::new();
        loader.btf(None);

        let path = setup.sys_root.join("kernel/btf/vmlinux");
        let unreadable = |cause: &dyn Error| ProbeError::NoBtf(InputError::invalid(&path, cause));
        let bytes = input::read_bytes(&path, BTF_LIMIT).map_err(ProbeError::NoBtf)?;
        let (mut constants, failures) = offsets(&Btf::parse(&bytes).map_err(|error| unreadable(&error))?);
        let btf = aya::Btf::parse(&bytes, Endianness::default()).map_err(|error| unreadable(&error))?;
        drop(bytes);

        let possible = read_cpus(&setup.sys_root.join("devices/system/cpu/possible")).map_err(ProbeError::NoCpus)?;
        let cpus = possible.iter().last().map_or(1, |cpu| cpu.number() + 1);
        let row_words = cpus.div_ceil(u64::BITS);
        constants[CGROUP_V1] = (setup.hierarchy == Hierarchy::V1).into();
        for map in HASH_MAPS {
            loader.map_max_entries(map, entries);
        }
        let ebpf = loader
            .override_global("ROW_WORDS", &row_words, true)
            .map_max_entries("SLOTS", cpus)
            .map_max_entries("OWNED_CPUS", MAX_OWNERS * row_words)
            .load(&with_constants(OBJECT, &constants))
            .map_err(|error| ProbeError::load(&error))?;

        let mut programs = Self { ebpf, failures, row_words };
        if setup.write_probe == WriteProbe::Off {
            programs.failures.insert(Source::WriteProbes, "turned off with --write-probe".into());
        }
        for (name, hook, source) in PROGRAMS {
            if programs.failures.contains_key(&source) {
                continue;
            }
            let program = programs.ebpf.program_mut(name).ok_or(ProgramError::NotLoaded);
            if let Err(error) = program.and_then(|program| attach_one(program, hook, &btf)) {
                tracing::debug!("{name}: {error}");
                programs.failures.insert(source, format!("cannot attach to {hook}: {}", brief(&error)).into());
            }
        }
        Ok(programs)
    }

    pub fn sources(&self) -> BTreeMap<Source, SourceState> {
        let state = |source| match self.failures.get(&source) {
            Some(cause) => SourceState::Down(format!("{cause}; {}", unseen_without(source)).into()),
            None => SourceState::Up,
        };
        PROGRAMS.iter().map(|&(.., source)| (source, state(source))).collect()
    }

    /// The runs that the kernel has skipped so far, by source.
    pub fn recursion_misses(&self) -> BTreeMap<Source, u64> {
        let mut misses = BTreeMap::new();
        for (name, _, source) in PROGRAMS {
            if let Some(Ok(fd)) = self.ebpf.program(name).map(Program::fd) {
                *misses.entry(source).or_default() += sys::recursion_misses(fd.as_fd()).unwrap_or(0);
            }
        }
        misses
    }

    /// The tasks that are on a CPU. It visits every thread, so it is for rare occasions.
    pub fn running_tasks(&mut self) -> io::Result<Vec<Task>> {
        let mut bytes = Vec::new();
        if let Some(Program::Iter(iterator)) = self.ebpf.program_mut(TASK_ITERATOR)
            && !self.failures.contains_key(&Source::SchedulerProbes)
        {
            let link = iterator.attach().and_then(|link| iterator.take_link(link)).map_err(io::Error::other)?;
            link.into_file().map_err(io::Error::other)?.read_to_end(&mut bytes)?;
        }
        Ok(bytes.chunks(size_of::<Task>()).filter_map(sys::from_bytes).collect())
    }

    pub fn logger(&mut self) -> Result<super::events::Logger, ProbeError> {
        aya_log::EbpfLogger::init(&mut self.ebpf).map_err(|error| ProbeError::load(&error))
    }

    pub fn ring(&mut self, name: &str) -> Result<aya::maps::RingBuf<MapData>, ProbeError> {
        Map::RingBuf(self.map(name)?).try_into().map_err(|error| ProbeError::load(&error))
    }

    pub fn mapped<T: Plain>(&mut self, name: &str) -> Result<Mapped<T>, ProbeError> {
        // Programs that are loaded keep their maps, and so does a mapping.
        Mapped::new(&self.map(name)?).map_err(|error| ProbeError::load(&error))
    }

    pub fn table<K: Plain + Copy, V: Plain + Copy>(&mut self, name: &str) -> Result<Table<K, V>, ProbeError> {
        Table::new(self.map(name)?).map_err(|error| ProbeError::load(&error))
    }

    fn map(&mut self, name: &str) -> Result<MapData, ProbeError> {
        match self.ebpf.take_map(name) {
            Some(Map::Array(map) | Map::HashMap(map) | Map::RingBuf(map)) => Ok(map),
            _ => Err(ProbeError::Load(format!("no map {name}").into())),
        }
    }
}

pub fn read_cpus(path: &Path) -> Result<CpuSet, InputError> {
    input::read_text(path, SizeLimit::kib(64))?.trim().parse().map_err(|error| InputError::invalid(path, error))
}

fn privileged() -> bool {
    capabilities(None).is_ok_and(|sets| {
        sets.effective.contains(CapabilitySet::SYS_ADMIN)
            || sets.effective.contains(CapabilitySet::BPF | CapabilitySet::PERFMON)
    })
}

fn attach_one(program: &mut Program, hook: &str, btf: &aya::Btf) -> Result<(), ProgramError> {
    match program {
        Program::BtfTracePoint(program) => program.load(hook, btf).and_then(|()| program.attach().map(drop)),
        Program::FExit(program) => program.load(hook, btf).and_then(|()| program.attach().map(drop)),
        Program::Iter(program) => program.load(hook, btf),
        _ => Err(ProgramError::UnexpectedProgramType),
    }
}

/// Fills in the probes' placeholders. Instructions are eight bytes, and so aligned in the object.
fn with_constants(object: &[u8], constants: &Constants) -> Vec<u8> {
    const MOVE_IMMEDIATE: u8 = 0xb7;
    let mut object = object.to_vec();
    for instruction in object.as_chunks_mut::<8>().0 {
        if let [MOVE_IMMEDIATE, _, 0, 0, operand @ ..] = instruction
            && let Some(index) = (u32::from_le_bytes(*operand) as usize).checked_sub(PLACEHOLDER)
            && let Some(constant) = constants.get(index)
        {
            *operand = constant.to_le_bytes();
        }
    }
    object
}

/// The offsets, and the sources that must do without one.
fn offsets(btf: &Btf) -> (Constants, BTreeMap<Source, Text>) {
    let (mut offsets, mut failures) = ([0; _], BTreeMap::new());
    for &field in Field::ALL {
        let (structure, paths) = field.location();
        match paths.iter().find_map(|path| btf.offset(structure, path)) {
            Some(offset) => offsets[field as usize] = offset,
            None => failures.extend(
                readers_of(field)
                    .iter()
                    .map(|&source| (source, format!("this kernel has no {structure}.{}", paths[0]).into())),
            ),
        }
    }
    (offsets, failures)
}

fn readers_of(field: Field) -> &'static [Source] {
    use Source::{LifecycleProbes, MigrationProbes, SchedulerProbes, WriteProbes};
    match field {
        Field::TaskOnCpu | Field::TaskFlags => &[SchedulerProbes],
        Field::TaskCpu => &[SchedulerProbes, MigrationProbes],
        Field::TaskParent | Field::TaskFs | Field::FsRoot => &[LifecycleProbes],
        Field::NodeName | Field::NodePrivate | Field::FileNode => &[WriteProbes],
        Field::CgroupRoot | Field::RootId | Field::RootControllers | Field::NodeParent => {
            &[WriteProbes, LifecycleProbes]
        }
        _ => &[SchedulerProbes, MigrationProbes, WriteProbes, LifecycleProbes],
    }
}

fn unseen_without(source: Source) -> &'static str {
    match source {
        Source::SchedulerProbes => "who runs on which CPU is not seen",
        Source::MigrationProbes => "migrations are not counted",
        Source::WriteProbes => "a changed cpuset is still found, but not who wrote it",
        _ => "new cgroups are found late, and tasks moved between cgroups not at all",
    }
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// The innermost cause, with the verifier's objection if it had one.
fn brief(error: &(dyn Error + 'static)) -> Text {
    let cause = causes(error).last().unwrap_or(error).to_string();
    let Some(ProgramError::LoadError { verifier_log, .. }) = error.downcast_ref() else { return cause.into() };
    let log = verifier_log.to_string();
    let is_statistics =
        |line: &&str| ["processed ", "verification time", "stack depth"].iter().any(|start| line.starts_with(start));
    match log.lines().rev().find(|line| !line.is_empty() && !is_statistics(line)) {
        Some(objection) => format!("{cause}: {objection}").into(),
        None => cause.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_constant_has_a_placeholder_and_none_is_left() {
        let filled = with_constants(OBJECT, &[0; _]);
        for index in 0..=CGROUP_V1 {
            let operand = u32::try_from(PLACEHOLDER + index).unwrap().to_le_bytes();
            let occurs =
                |object: &[u8]| object.as_chunks::<8>().0.iter().any(|instruction| instruction[4..] == operand);
            assert!(occurs(OBJECT) && !occurs(&filled), "constant {index}");
        }
    }

    #[test]
    fn the_object_has_every_program_and_map() {
        let object = aya_obj::Object::parse(&with_constants(OBJECT, &[0; _])).unwrap();
        assert_eq!(object.programs.len(), PROGRAMS.len());
        assert!(PROGRAMS.iter().all(|(name, ..)| object.programs.contains_key(*name)));
        assert!(HASH_MAPS.iter().all(|name| object.maps.contains_key(*name)));
    }
}
