//! Turns what the probes recorded of a stall into names.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;

use agent_common::Comm;
use agent_common::stalls::{CulpritKind, SendKey, SendKind, SendTotal, StallRecord};
use agent_engine::account::Mechanism;
use agent_engine::cgroup_path::CgroupKind;
use agent_engine::cpuset::Cpu;
use agent_engine::ids::{CgroupId, Pid};
use agent_engine::stalls::{Culprit, CulpritClass, Sent, SentKind, Task};
use agent_engine::text::Text;

use crate::node::cgroups::Cgroups;
use crate::probes::comm_text;
use crate::sources::irqs;

/// Work can wait this long, in nanoseconds, behind a task of higher priority and still be matched to its sender.
const SENT_WITHIN: u64 = 5_000_000_000;
const SENDS_KEPT: usize = 1024;
/// The scheduler's kick to an idle CPU, which delays nobody.
pub(super) const IDLE_KICK: &str = "nohz_csd_func";
/// The names of the softirqs, by vector.
const SOFTIRQS: [&str; 10] =
    ["HI", "TIMER", "NET_TX", "NET_RX", "BLOCK", "IRQ_POLL", "TASKLET", "SCHED", "HRTIMER", "RCU"];

/// The latest sends, since work is queued before it runs.
#[derive(Default)]
pub(super) struct RecentSends(VecDeque<(SendKey, SendTotal)>);

impl RecentSends {
    /// Remembers the latest IPIs and work items sent to promised CPUs, so that a stall can name its sender.
    pub(super) fn add(&mut self, sends: &[(SendKey, SendTotal)]) {
        self.0.extend(sends);
        self.0.drain(..self.0.len().saturating_sub(SENDS_KEPT));
    }

    /// The task that last sent a stall's IPI or work function to its CPU before the stall ended.
    fn cause_of(&self, cpu: Cpu, stall: &StallRecord) -> Option<&(SendKey, SendTotal)> {
        let matching = self.0.iter().filter(|(key, total)| {
            (key.cpu, key.function) == (cpu.number(), stall.culprit.function)
                && total.first_at <= stall.ended
                && total.last_at.saturating_add(SENT_WITHIN) >= stall.began
        });
        matching.max_by_key(|(_, total)| (total.last_at.min(stall.ended), total.count))
    }
}

pub(super) struct Culprits<'a> {
    pub cgroups: &'a Cgroups,
    pub functions: &'a BTreeMap<u64, Text>,
    pub sends: &'a RecentSends,
    pub sys_root: &'a Path,
}

impl Culprits<'_> {
    /// Classifies and names the culprit of a stall on `cpu`.
    pub(super) fn of(&self, cpu: Cpu, stall: &StallRecord) -> Culprit {
        let raw = &stall.culprit;
        let mut culprit = Culprit::default();
        let throttled = |mechanism| Culprit {
            task: self.cgroups.task(raw.comm, raw.number, raw.cgroup),
            ..Culprit::by(CulpritClass::Throttling, mechanism)
        };
        (culprit.class, culprit.name) = match CulpritKind::from_raw(raw.kind) {
            Some(CulpritKind::Process) => {
                culprit.task = self.cgroups.task(raw.comm, raw.number, raw.cgroup);
                (self.class_of_process(CgroupId(raw.cgroup), &culprit.task), None)
            }
            Some(CulpritKind::KernelThread) => {
                culprit.task = self.cgroups.task(raw.comm, raw.number, 0);
                self.kernel_thread(comm_text(raw.comm).raw())
            }
            Some(CulpritKind::Device) => numbered_line(irqs::name(self.sys_root, raw.number)),
            Some(CulpritKind::Timer) => (CulpritClass::Interrupt, Some("timer".into())),
            Some(CulpritKind::Ipi) => (CulpritClass::Ipi, None),
            Some(CulpritKind::Softirq) => {
                (CulpritClass::Softirq, SOFTIRQS.get(raw.number as usize).map(|&name| name.into()))
            }
            Some(CulpritKind::CfsQuota) => return throttled(Mechanism::CfsQuota),
            Some(CulpritKind::RealTime) => return throttled(Mechanism::RealTime),
            Some(CulpritKind::Deadline | CulpritKind::DeadlineYield) => return throttled(Mechanism::Deadline),
            Some(CulpritKind::FairServer) => return throttled(Mechanism::FairServer),
            Some(CulpritKind::ForcedIdle) => return throttled(Mechanism::ForcedIdle),
            None => (CulpritClass::Unlisted, None),
        };
        if raw.function != 0 {
            culprit.function = self.functions.get(&raw.function).cloned();
            culprit.sender = self.sends.cause_of(cpu, stall).and_then(|(key, total)| self.sender(key, total));
        }
        culprit
    }

    /// Names the function and the sender of a count of IPIs or work items.
    pub(super) fn sent(&self, key: &SendKey, total: &SendTotal) -> Sent {
        let kind = match key.kind {
            kind if kind == SendKind::Ipi as u32 => SentKind::Ipi,
            kind if kind == SendKind::Work as u32 => SentKind::Work,
            _ => SentKind::Other,
        };
        Sent {
            kind,
            function: self.functions.get(&key.function).cloned(),
            sender: self.sender(key, total),
            count: total.count,
        }
    }

    /// Names the task that sent an IPI or queued work; `None` if an interrupt did.
    fn sender(&self, key: &SendKey, total: &SendTotal) -> Option<Task> {
        (key.cgroup != 0).then(|| self.cgroups.task(key.comm, total.tgid.try_into().unwrap_or(0), key.cgroup))
    }

    /// Classifies a user process that caused a stall as a container's, a sandbox's or the host's.
    fn class_of_process(&self, cgroup: CgroupId, task: &Task) -> CulpritClass {
        match self.cgroups.tree.get(cgroup).map(|cgroup| &cgroup.kind) {
            _ if task.pod.is_some() => CulpritClass::Container,
            Some(CgroupKind::Container { .. } | CgroupKind::Pod(_) | CgroupKind::Helper(_)) => CulpritClass::Sandbox,
            Some(CgroupKind::Host) | None => CulpritClass::Host,
        }
    }

    /// Classifies a kernel thread by its name, since a real-time kernel handles interrupts and softirqs in threads.
    fn kernel_thread(&self, comm: &str) -> (CulpritClass, Option<Text>) {
        match comm.split_once('/') {
            Some(("irq", rest)) => {
                let line = rest.split('-').next().and_then(|line| line.parse().ok());
                (CulpritClass::Interrupt, line.map(|line| irqs::name(self.sys_root, line)))
            }
            Some(("ksoftirqd" | "ktimers", _)) => (CulpritClass::Softirq, None),
            _ => (CulpritClass::Kernel, None),
        }
    }
}

impl Cgroups {
    /// Names a task that the probes saw. Zero stands for an ID that is not known.
    pub(in crate::node) fn task(&self, comm: Comm, pid: u32, cgroup: u64) -> Task {
        let Self { tree, containers, .. } = self;
        Task {
            comm: Some(comm_text(comm)),
            pid: (pid != 0).then_some(Pid(pid)),
            cgroup: (cgroup != 0).then(|| tree.path(CgroupId(cgroup))),
            pod: tree.container(CgroupId(cgroup)).and_then(|id| containers.get(id)?.container.subject().cloned()),
        }
    }
}

/// Classifies a numbered interrupt line by its name. On arm64 the timer and IPIs have such lines, like devices.
fn numbered_line(name: Text) -> (CulpritClass, Option<Text>) {
    match name.raw().split_once(' ') {
        Some((_, "arch_timer")) => (CulpritClass::Interrupt, Some("timer".into())),
        Some((_, "IPI")) => (CulpritClass::Ipi, None),
        _ => (CulpritClass::Interrupt, Some(name)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arm64s_timer_and_ipis_are_named_as_on_x86() {
        let expected = [
            (CulpritClass::Interrupt, Some("timer".into())),
            (CulpritClass::Ipi, None),
            (CulpritClass::Interrupt, Some("24 nvme0q1".into())),
        ];
        assert_eq!(["11 arch_timer", "2 IPI", "24 nvme0q1"].map(|name| numbered_line(name.into())), expected);
    }
}
