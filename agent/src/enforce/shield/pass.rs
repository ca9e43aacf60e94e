//! One pass of the shield: read each setting, store what will change, and then change it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use agent_engine::cpuset::CpuSet;
use agent_engine::enforce::{Knob, Shield, ShieldCpus, ShieldPart, ShieldStep, ShieldStore};
use agent_engine::text::Text;

use super::host_threads::HostThreads;
use super::knobs::{HOST_UNITS, Knobs};
use crate::clock;
use crate::sources::{irqs, optional};
use crate::store_file::{lock_file, remove, replace};
use cli_common::input::{InputError, SizeLimit, read_text};

pub(super) const STORE: &str = "shield.json";
const LOCK: &str = "shield.lock";
const STORE_LIMIT: SizeLimit = SizeLimit::mib(16);

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Goal {
    pub promised: CpuSet,
    pub online: CpuSet,
    /// Host units that contain pods. Narrowing one would take the promised CPUs from their owners too.
    pub units_with_pods: BTreeSet<Text>,
    pub has_crio: bool,
}

/// What a pass could not achieve.
#[derive(Debug, Default)]
pub(super) struct Shortfall {
    pub contested: Vec<Knob>,
    /// What can still run on a promised CPU, and why.
    pub incomplete: Vec<String>,
}

/// The shield's state and its file. Locked by one process at a time: an agent, or `release`.
pub(super) struct StoredShield<'a> {
    pub shield: Shield,
    saved: ShieldStore,
    dir: &'a Path,
    /// Interrupts that the kernel refused to move, each with the affinity requested, which is not retried.
    refused: BTreeMap<Knob, CpuSet>,
    /// In a dry run, the writes already logged; otherwise `None`.
    dry_run_writes: Option<BTreeMap<Knob, CpuSet>>,
    has_read_masks: bool,
    _lock: Option<std::fs::File>,
}

impl<'a> StoredShield<'a> {
    /// Locks and loads the shield's store in `dir`.
    pub(super) fn open(dir: &'a Path) -> Result<Self, InputError> {
        let lock = lock_file(
            &dir.join(LOCK),
            "held by `pinwarden release` or by an agent with --shield; stop that agent, or restart it in observe",
        )?;
        let path = dir.join(STORE);
        let damaged = |cause| {
            InputError::invalid(
                &path,
                format!("{cause}; delete it to take the present settings for the operator's, or reboot first"),
            )
        };
        let text = optional(read_text(&path, STORE_LIMIT))?;
        let saved =
            text.map(|text| ShieldStore::decode(text.as_bytes()).map_err(damaged)).transpose()?.unwrap_or_default();
        let shield = Shield::resume(saved.clone(), clock::reading().boot);
        Ok(Self {
            shield,
            saved,
            dir,
            refused: BTreeMap::new(),
            dry_run_writes: None,
            has_read_masks: false,
            _lock: Some(lock),
        })
    }

    /// A shield that only logs its writes, with no lock and no store.
    pub(super) fn dry_run(dir: &'a Path) -> Self {
        Self {
            shield: Shield::default(),
            saved: ShieldStore::default(),
            dir,
            refused: BTreeMap::default(),
            dry_run_writes: Some(BTreeMap::new()),
            has_read_masks: false,
            _lock: None,
        }
    }

    /// Keeps the settings of `parts` off the promised CPUs, and restores any other setting that was narrowed.
    pub(super) fn pass(&mut self, knobs: &Knobs, parts: &[ShieldPart], goal: &Goal) -> Result<Shortfall, InputError> {
        let mut shortfall = Shortfall::default();
        let lines = if parts.contains(&ShieldPart::Irqs) { irqs::lines(&knobs.node.proc_root)? } else { Vec::new() };
        let mut shielded = knobs.candidates(&lines, &goal.units_with_pods, goal.has_crio);
        shielded.extend(self.shield.narrowed().filter(|knob| matches!(knob, Knob::Irq(_))).cloned());
        shielded.retain(|knob| parts.contains(&knob.part()));

        let (mut writes, nothing, now) = (Vec::new(), CpuSet::new(), clock::now());
        for knob in self.shield.narrowed().cloned().collect::<BTreeSet<_>>().union(&shielded) {
            let promised = if shielded.contains(knob) { &goal.promised } else { &nothing };
            let step = knobs.avoided(knob).and_then(|avoided| {
                let cpus = ShieldCpus { promised, online: &goal.online, avoided: &avoided };
                Ok(knobs.read(knob)?.map(|current| self.shield.decide(knob, &current, cpus, now)))
            });
            match step {
                Ok(Some(ShieldStep::Write(cpus))) if self.refused.get(knob) == Some(&cpus) => self.shield.failed(knob),
                Ok(Some(ShieldStep::Write(cpus))) => writes.push((knob.clone(), cpus)),
                Ok(Some(ShieldStep::Contested)) => shortfall.contested.push(knob.clone()),
                Ok(Some(ShieldStep::NoOtherCpu)) if !matches!(knob, Knob::Irq(_)) => {
                    shortfall.incomplete.push(format!("{knob}, which may use only promised CPUs"));
                }
                Ok(Some(_)) => {}
                Ok(None) => {
                    self.shield.forget(knob);
                    let is_expected = *knob == Knob::Workqueues || *knob == Knob::Unit(HOST_UNITS[0].into());
                    shortfall.incomplete.extend(
                        (is_expected && !promised.is_empty())
                            .then(|| format!("{knob}, for which this node has no setting")),
                    );
                }
                Err(error) => shortfall.incomplete.push(format!("{knob} ({error})")),
            }
        }
        if parts.contains(&ShieldPart::Host) && !goal.promised.is_empty() {
            shortfall.incomplete.extend(goal.units_with_pods.iter().map(|unit| format!("{unit}, which holds pods")));
        }
        // An affinity change may take effect only at the next interrupt, or at irqbalance's next round.
        let is_moving = |knob: &Knob| writes.iter().any(|(written, _)| written == knob);
        let settled: Vec<u32> = lines.into_iter().filter(|&line| !is_moving(&Knob::Irq(line))).collect();
        self.write(knobs, writes, &mut shortfall)?;
        if self.dry_run_writes.is_none() && !self.shield.awaits(&Knob::Irqbalance) {
            shortfall.incomplete.extend(unmoved(knobs, &settled, &goal.promised)?);
        }
        Ok(shortfall)
    }

    /// Saves the store and then applies `writes`, adding failures to `shortfall`. A dry run only logs them.
    fn write(
        &mut self,
        knobs: &Knobs,
        writes: Vec<(Knob, CpuSet)>,
        shortfall: &mut Shortfall,
    ) -> Result<(), InputError> {
        if let Some(dry_run_writes) = &mut self.dry_run_writes {
            for (knob, cpus) in writes {
                self.shield.failed(&knob);
                if dry_run_writes.insert(knob.clone(), cpus.clone()).as_ref() != Some(&cpus) {
                    tracing::info!("the shield would keep {knob} on CPUs {cpus}");
                }
            }
            return Ok(());
        }
        let threads = self.store_masks(knobs, &writes);
        let mut threads = threads.inspect_err(|_| writes.iter().for_each(|(knob, _)| self.shield.failed(knob)))?;
        for (knob, cpus) in writes {
            let written = knobs.write(&knob, &cpus);
            // Even after a failure, since systemd may have written the cpuset.
            if let Some(Err(error)) = threads.remove(&knob).map(|threads| threads.restore()) {
                shortfall.incomplete.push(format!("the threads of {knob} ({error})"));
            }
            match (written, &knob) {
                (Ok(()), Knob::Irq(_)) => self.shield.wrote(&knob, clock::now()),
                (Ok(()), _) => {
                    tracing::info!("the shield lets {knob} use CPUs {cpus}");
                    self.shield.wrote(&knob, clock::now());
                }
                (Err(error), Knob::Irq(_)) if is_managed_irq_error(&error) => {
                    self.shield.failed(&knob);
                    self.refused.insert(knob, cpus);
                }
                (Err(error), _) => {
                    self.shield.failed(&knob);
                    shortfall.incomplete.push(format!("{knob} ({error})"));
                }
            }
        }
        for (knob, threads) in threads {
            shortfall
                .incomplete
                .extend(threads.restore().err().map(|error| format!("the threads of {knob} ({error})")));
        }
        self.save()
    }

    /// Reads the masks of the threads in each unit that is about to be written, and saves the store with them.
    ///
    /// The first time it takes every narrowed unit, in case the last agent stopped between a write and the masks.
    fn store_masks(
        &mut self,
        knobs: &Knobs,
        writes: &[(Knob, CpuSet)],
    ) -> Result<BTreeMap<Knob, HostThreads>, InputError> {
        let is_first = !self.has_read_masks;
        let is_wanted = |knob: &&Knob| is_first || writes.iter().any(|(written, _)| written == *knob);
        let mut all = BTreeMap::new();
        for knob in self.shield.narrowed().filter(is_wanted).cloned().collect::<Vec<_>>() {
            let Knob::Unit(unit) = &knob else { continue };
            let threads = HostThreads::read(knobs.node, unit, self.shield.masks(&knob).to_vec())?;
            self.shield.set_masks(&knob, threads.found().to_vec());
            all.insert(knob, threads);
        }
        self.save()?;
        self.has_read_masks = true;
        Ok(all)
    }

    /// Writes the store if it changed, or removes the file if the store is empty.
    fn save(&mut self) -> Result<(), InputError> {
        let (store, path) = (self.shield.store(), self.dir.join(STORE));
        if store != self.saved {
            if store.is_empty() { remove(&path) } else { replace(&path, &store.encode()) }?;
            self.saved = store;
        }
        Ok(())
    }
}

/// Whether the write failed because the IRQ is kernel-managed. The errno depends on the kernel version.
fn is_managed_irq_error(error: &InputError) -> bool {
    matches!(&error.problem, cli_common::input::Problem::Io(cause) if matches!(cause.raw_os_error(), Some(libc::EIO | libc::EPERM | libc::EACCES)))
}

/// Describes each interrupt that is both allowed on and delivered to a promised CPU.
fn unmoved(knobs: &Knobs, lines: &[u32], promised: &CpuSet) -> Result<Vec<String>, InputError> {
    let mut unmoved = Vec::new();
    for &line in lines.iter().filter(|_| !promised.is_empty()) {
        let allowed = &knobs.read(&Knob::Irq(line))?.unwrap_or_default() & promised;
        if !allowed.is_empty() {
            let cpus = &optional(irqs::delivered_to(&knobs.node.proc_root, line))?.unwrap_or_default() & &allowed;
            unmoved.extend(
                (!cpus.is_empty())
                    .then(|| format!("interrupt {} on CPU {cpus}", irqs::name(&knobs.node.sys_root, line))),
            );
        }
    }
    Ok(unmoved)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::enforce::test_node::TestNode;

    #[test]
    fn the_masks_of_every_narrowed_unit_are_read_until_they_have_been_saved_once() {
        let node = TestNode::with(&[]);
        node.0.write("sys/devices/system/cpu/possible", "0-7");
        node.0.write("proc/.keep", "");
        let (flags, dir, unit) = (node.flags(), node.path("state"), Knob::Unit("system.slice".into()));
        let (knobs, online) = (Knobs::find(&flags, &dir).unwrap(), "0-7".parse().unwrap());
        let mut stored = StoredShield::open(&dir).unwrap();
        let cpus = ShieldCpus { promised: &"2-3".parse().unwrap(), online: &online, avoided: &CpuSet::new() };
        stored.shield.decide(&unit, &online, cpus, clock::now());
        let mut units_read = || stored.store_masks(&knobs, &[]).map(|all| all.into_keys().collect::<Vec<_>>());

        node.0.write("state/shield.json.new/in-the-way", "");
        assert!(units_read().unwrap_err().to_string().contains(STORE));
        std::fs::remove_dir_all(dir.join("shield.json.new")).unwrap();
        assert_eq!(units_read().unwrap(), [unit]);
        assert_eq!(units_read().unwrap(), []);
    }
}
