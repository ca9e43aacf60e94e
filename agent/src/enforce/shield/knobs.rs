//! Reads and writes the settings that the shield narrows.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use agent_engine::cpu_mask;
use agent_engine::cpuset::CpuSet;
use agent_engine::enforce::Knob;
use agent_engine::text::Text;

use crate::config::NodeFlags;

use crate::sources::irqbalance::Irqbalance;
use crate::sources::{irqs, optional, read_mask, read_value, topology};
use crate::systemd::{self, Property, Systemd, SystemdReply};
use cli_common::input::InputError;

/// Where systemd keeps everything but pods and virtual machines.
pub(super) const HOST_UNITS: [&str; 3] = ["system.slice", "user.slice", "init.scope"];

/// Access to the shield's settings (knobs): unit cpusets, the workqueue mask, IRQ affinities and irqbalance.
pub(super) struct Knobs<'a> {
    pub node: &'a NodeFlags,
    pub systemd: &'a Path,
    pub irqbalance: Option<Irqbalance>,
    possible: CpuSet,
    isolated: CpuSet,
}

impl<'a> Knobs<'a> {
    /// Reads the possible and the isolated CPUs, and looks for a running irqbalance.
    pub(super) fn find(node: &'a NodeFlags, systemd: &'a Path) -> Result<Self, InputError> {
        let possible = read_value(&node.sys_root.join("devices/system/cpu/possible"))?;
        let isolated = topology::isolated_or_tickless(&node.sys_root)?;
        Ok(Self { node, systemd, irqbalance: Irqbalance::find(&node.proc_root)?, possible, isolated })
    }

    /// Every setting that the shield could narrow on a node with these interrupt lines.
    pub(super) fn candidates(
        &self,
        irq_lines: &[u32],
        units_with_pods: &BTreeSet<Text>,
        has_crio: bool,
    ) -> BTreeSet<Knob> {
        // Where irqbalance runs, leave IRQ affinities to it.
        let irqs = irq_lines.iter().filter(|_| self.irqbalance.is_none()).map(|&line| Knob::Irq(line));
        let units =
            HOST_UNITS.map(Text::from).into_iter().filter(|unit| !units_with_pods.contains(unit)).map(Knob::Unit);
        // CRI-O stores the inverse of the default affinity in irqbalance's file, where a narrowing would outlive us.
        let new_irqs = (!has_crio).then_some(Knob::NewIrqs);
        [Knob::Workqueues, Knob::Irqbalance].into_iter().chain(new_irqs).chain(irqs).chain(units).collect()
    }

    /// The CPUs that `knob` allows, or `None` if this node has no such setting.
    pub(super) fn read(&self, knob: &Knob) -> Result<Option<CpuSet>, InputError> {
        let Some(file) = self.file(knob) else {
            return self.irqbalance.as_ref().map(|daemon| Ok(&self.possible - &daemon.banned()?)).transpose();
        };
        optional(match knob {
            // From Linux 6.8 `cpumask` shows the effective mask, which a cpuset partition narrows.
            Knob::Workqueues => {
                optional(read_mask(&file.with_file_name("cpumask_requested")))?.map_or_else(|| read_mask(&file), Ok)
            }
            Knob::NewIrqs => read_mask(&file),
            Knob::Unit(_) => {
                read_value(&file).map(|cpus: CpuSet| if cpus.is_empty() { self.possible.clone() } else { cpus })
            }
            Knob::Irq(_) | Knob::Irqbalance => read_value(&file),
        })
    }

    /// The isolated CPUs that a narrowing of `knob` should leave out: for an interrupt, all but those that it is on.
    /// The kernel moves it to the allowed CPU with the fewest interrupts, often an isolated one, and never back.
    pub(super) fn avoided(&self, knob: &Knob) -> Result<CpuSet, InputError> {
        match knob {
            Knob::Irq(line) if !self.isolated.is_empty() => {
                Ok(&self.isolated - &optional(irqs::delivered_to(&self.node.proc_root, *line))?.unwrap_or_default())
            }
            _ => Ok(CpuSet::new()),
        }
    }

    /// Sets the CPUs that `knob` allows.
    pub(super) fn write(&self, knob: &Knob, cpus: &CpuSet) -> Result<(), InputError> {
        let Some(file) = self.file(knob) else {
            return self.irqbalance.iter().try_for_each(|daemon| daemon.ban(&(&self.possible - cpus)));
        };
        // Update systemd first, or its next reload would undo the write.
        if let Knob::Unit(unit) = knob {
            self.set_allowed_cpus(unit, cpus)?;
        }
        let value =
            if matches!(knob, Knob::Workqueues | Knob::NewIrqs) { cpu_mask::format(cpus) } else { cpus.to_string() };
        fs::write(&file, value).map_err(|error| InputError::io(&file, error))
    }

    /// Sets the unit's `AllowedCPUs`. All CPUs are sent as an empty set, which to systemd means no limit, as before the
    /// shield. The cgroup file cannot be reset that way: the kernel refuses to empty a cpuset that has tasks.
    fn set_allowed_cpus(&self, unit: &Text, cpus: &CpuSet) -> Result<(), InputError> {
        let allowed = if *cpus == self.possible { &CpuSet::new() } else { cpus };
        let reply = Systemd::connect(self.systemd).and_then(|mut systemd| {
            systemd.set(unit.raw(), &[Property::AllowedCpus(allowed)]).and_then(|reply| systemd.flush().map(|_| reply))
        });
        match reply {
            Ok(SystemdReply::Done | SystemdReply::NoSuchUnit) => {}
            Ok(SystemdReply::Refused(why)) => systemd::note_refusal(&why),
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => systemd::note_refusal(&error),
            Err(error) => return Err(InputError::io(self.systemd, error)),
        }
        Ok(())
    }

    /// The file behind `knob`, or `None` for irqbalance, which is set through a socket.
    fn file(&self, knob: &Knob) -> Option<PathBuf> {
        let NodeFlags { cgroup_root, proc_root, sys_root, .. } = self.node;
        match knob {
            Knob::Unit(unit) => Some(cgroup_root.join(unit.raw()).join("cpuset.cpus")),
            Knob::Workqueues => Some(sys_root.join(irqs::WORKQUEUE_MASK)),
            Knob::NewIrqs => Some(proc_root.join("irq/default_smp_affinity")),
            Knob::Irq(line) => Some(irqs::affinity_file(proc_root, *line)),
            Knob::Irqbalance => None,
        }
    }
}
