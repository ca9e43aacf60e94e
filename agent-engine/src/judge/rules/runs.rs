//! Checks where threads ran: classifies each run as `escape`, `intrusion`, settling time or noise.

use serde::{Deserialize, Serialize};

use crate::cpuset::{Cpu, CpuSet};
use crate::ids::{CgroupPath, ContainerId, ContainerKey};
use crate::judge::context::{NamedContainer, Owner, RuleContext};
use crate::judge::evidence::{Evidence, Root, RuleOutput};
use crate::model::FindingKind::{Escape, Intrusion};
use crate::model::{Cause, Tally};
use crate::status::{ForeignClass, NoiseKind};
use crate::text::Text;
use crate::time::{Duration, Timestamp, after};
use crate::view::{Container, Join, Lifecycle, Occupant, Run};

/// The kernel reports that a process joined a cgroup only after it has moved the process to the cgroup's CPUs.
const JOIN_LAG: Duration = Duration::from_secs(2);

/// Recent cgroup joins, and the runs that cannot be classified yet.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(in crate::judge) struct RunLog {
    joins: Vec<(Timestamp, Join)>,
    /// Runs that a join or a write, not yet reported, may explain.
    unexplained: Vec<(Timestamp, Run)>,
}

/// Time to add to an owner's account.
pub(in crate::judge) struct Charge {
    pub owner: ContainerKey,
    pub cpu: Cpu,
    pub tally: Tally,
    pub account: Account,
}

pub(in crate::judge) enum Account {
    Escaped,
    Intruded,
    Noise { class: ForeignClass, kind: NoiseKind, name: Text },
}

/// How a container came to run where it should not.
enum OffenceReason<'a> {
    /// The container's cpuset is catching up with a change of promise.
    Settling,
    /// A wrong cpuset, set by these writers, allowed the run.
    Cpuset(Vec<Cause>),
    /// The container's cpuset did not allow the run, as with worker threads that the kernel creates.
    DespiteCpuset,
    /// The task was moved to this cgroup, by this process if known.
    MovedTo(&'a CgroupPath, Option<&'a Cause>),
}

/// Turns runs into evidence and into time charged to owners.
struct RunClassifier<'s, 'a> {
    context: &'s RuleContext<'a>,
    output: &'s mut RuleOutput,
    charges: Vec<Charge>,
}

impl RunLog {
    /// Drops the runs on a wrong CPU that await an explanation, when a view is not judged: its cgroup moves are lost.
    pub(crate) fn skip(&mut self) {
        self.unexplained.clear();
    }

    /// Classifies each run on a wrong CPU as an escape, an intrusion or noise, and returns the time to charge to
    /// owners.
    pub(crate) fn check(&mut self, context: &RuleContext, output: &mut RuleOutput) -> Vec<Charge> {
        let (activity, now) = (&context.view.activity, context.now);
        self.joins.retain(|(at, _)| after(*at, JOIN_LAG) > activity.from);
        self.joins.extend(activity.joins.iter().map(|join| (now, join.clone())));
        let mut classifier = RunClassifier { context, output, charges: Vec::new() };
        for run in &activity.runs {
            if !classifier.classify(run) {
                self.unexplained.push((now, run.clone()));
            }
        }
        if activity.gap.is_some() {
            // The join that explains these runs may have been lost in the gap, and the verdict is `unknown` already.
            self.unexplained.clear();
        }
        self.unexplained.retain(|(seen, run)| {
            let Some(id) = container_of(context, &run.occupant) else { return false };
            if self.joins.iter().any(|(_, join)| join.pid == run.pid && join.container == *id) {
                classifier.charge_noise(
                    run,
                    ForeignClass::Sandbox,
                    NoiseKind::Sandbox,
                    &"processes joining containers".into(),
                );
            } else if after(*seen, JOIN_LAG) > now {
                classifier.mark_unexplained(run, id);
                return true;
            } else if let Some(member) = context.member(id) {
                // Counters and cpusets are not read at one instant, so a run can belong to the cpuset before or after.
                let changed = member.change.changed.is_some_and(|at| after(at, JOIN_LAG) > *seen);
                let changing = changed || member.change.reach.contains(run.cpu);
                classifier.charge_offence(
                    run,
                    member,
                    &if changing { OffenceReason::Cpuset(member.change.blame()) } else { OffenceReason::DespiteCpuset },
                );
            }
            false
        });
        classifier.charges
    }
}

impl RunClassifier<'_, '_> {
    /// Classifies a task's run on a wrong CPU as an escape, an intrusion or noise. Returns false if it cannot be
    /// classified yet.
    fn classify(&mut self, run: &Run) -> bool {
        match &run.occupant {
            Occupant::KernelThread => {
                self.charge_noise(run, ForeignClass::Kernel, NoiseKind::KernelThread, &thread_family(&run.comm));
            }
            Occupant::Host(cgroup) => {
                self.charge_noise(run, ForeignClass::Host, NoiseKind::Unit, &unit(cgroup, &run.comm));
            }
            Occupant::Helper(_) => {
                if let Some(id) = container_of(self.context, &run.occupant) {
                    return self.classify_container(run, id);
                }
                self.charge_noise(run, ForeignClass::Sandbox, NoiseKind::Sandbox, &"runtime helpers".into());
            }
            Occupant::Container(id) => return self.classify_container(run, id),
            Occupant::Stray { home, now_in, mover } => match self.context.member(home) {
                Some(member) => self.charge_offence(run, member, &OffenceReason::MovedTo(now_in, mover.as_ref())),
                None => self.charge_noise(run, ForeignClass::Sandbox, NoiseKind::Sandbox, &"sandboxes".into()),
            },
        }
        true
    }

    /// Classifies a run by a task of container `id`. Returns false if it cannot be classified yet.
    fn classify_container(&mut self, run: &Run, id: &ContainerId) -> bool {
        let from = self.context.view.activity.from;
        let member = self.context.member(id);
        let may_use = |member: &NamedContainer| {
            member.promise.is_some_and(|promise| promise.contains(run.cpu))
                || member.extra_cpus(self.context).contains(run.cpu)
        };
        if member.is_some_and(may_use) {
            return true;
        }
        if self.context.view.containers.get(id).is_some_and(|container| was_starting(container, from)) {
            self.charge_noise(run, ForeignClass::Sandbox, NoiseKind::Sandbox, &"starting containers".into());
            return true;
        }
        let Some(member) = member else {
            self.charge_noise(run, ForeignClass::Sandbox, NoiseKind::Sandbox, &"sandboxes".into());
            return true;
        };
        let change = member.change;
        let lapse = change.lapses.iter().chain(&change.last_lapse).find(|lapse| lapse.cpus.contains(run.cpu));
        // A task that is exiting keeps its old CPUs for a while after its cpuset has changed.
        let could_lag =
            change.reach.contains(run.cpu) || change.changed.is_some_and(|at| after(at, self.context.settle) > from);
        let reason = if let Some(lapse) = lapse.filter(|_| !member.container.effective.contains(run.cpu)) {
            OffenceReason::Cpuset(change.causes(lapse.cause.as_ref()))
        } else if could_lag && member.settling(self.context, from).contains(run.cpu) {
            OffenceReason::Settling
        } else if change.reach.contains(run.cpu) && !change.awaits_writer {
            OffenceReason::Cpuset(change.blame())
        } else {
            return false;
        };
        self.charge_offence(run, member, &reason);
        true
    }

    /// Marks the owners that an unexplained run affects as settling: neither broken nor held until it is explained.
    fn mark_unexplained(&mut self, run: &Run, id: &ContainerId) {
        let context = self.context;
        let own = context.member(id).and_then(|member| context.as_owner(member));
        for owner in own.into_iter().chain(context.owners_of(run.cpu)) {
            self.output.mark_settling(&owner.key, || {
                format!("task {} ran on CPU {}, and why is not known yet", run.comm, run.cpu)
            });
        }
    }

    /// Charges the run as noise to each owner of its CPU.
    fn charge_noise(&mut self, run: &Run, class: ForeignClass, kind: NoiseKind, name: &Text) {
        for owner in self.context.owners_of(run.cpu) {
            self.charge(owner, run, Account::Noise { class, kind, name: name.clone() });
        }
    }

    /// Adds the run's time to one of the owner's accounts.
    fn charge(&mut self, owner: &Owner, run: &Run, account: Account) {
        self.charges.push(Charge { owner: owner.key.clone(), cpu: run.cpu, tally: run.tally, account });
    }

    /// Charges and reports a misplaced run: as an escape of `member`, and as an intrusion on the CPU's owners.
    fn charge_offence(&mut self, run: &Run, member: &NamedContainer, reason: &OffenceReason) {
        let context = self.context;
        if member.promise.is_some_and(|promise| promise.contains(run.cpu)) {
            return;
        }
        if let Some(owner) = context.as_owner(member).filter(|owner| !owner.promise.is_empty()) {
            self.charge(owner, run, Account::Escaped);
            self.report(owner, run, member, reason);
        }
        for victim in context.owners_of(run.cpu).filter(|owner| owner.key != member.key) {
            self.charge(victim, run, Account::Intruded);
            self.report(victim, run, member, reason);
        }
    }

    /// Adds `escape` or `intrusion` evidence for `owner`, or only marks it settling if a cpuset is catching up.
    fn report(&mut self, owner: &Owner, run: &Run, offender: &NamedContainer, reason: &OffenceReason) {
        let task = &run.comm;
        let (how, causes) = match reason {
            _ if !owner.is_judged() => return,
            OffenceReason::Settling => {
                return self
                    .output
                    .mark_settling(&owner.key, || format!("{} has just run on CPU {}", offender.subject, run.cpu));
            }
            OffenceReason::Cpuset(causes) => (String::new(), causes.clone()),
            OffenceReason::DespiteCpuset => {
                (format!(", though its cpuset is {}", offender.container.effective), Vec::new())
            }
            OffenceReason::MovedTo(cgroup, mover) => {
                (format!(", after being moved to cgroup {cgroup}"), mover.iter().copied().cloned().collect())
            }
        };
        let (kind, message) = if owner.key == offender.key {
            (Escape, format!("its task {task} ran outside its promise {}{how}", owner.promise))
        } else {
            (Intrusion, format!("task {task} of {} ran on its promise{how}", offender.subject))
        };
        let evidence = Evidence::new(kind, &owner.subject, CpuSet::from(run.cpu), message);
        let mut evidence = evidence.timed(run.tally).caused_by(causes).traced_to(&offender.key);
        if self.context.assignments.is_some_and(|assignments| assignments.due(&offender.key).contains(run.cpu)) {
            evidence = evidence.rooted(Root::Checkpoint);
        }
        self.output.add(evidence);
    }
}

/// The container in whose cgroup a task ran, if any. `None` for a task that was moved out of its container.
fn container_of<'a>(context: &'a RuleContext, occupant: &'a Occupant) -> Option<&'a ContainerId> {
    match occupant {
        Occupant::Container(id) => Some(id),
        // gVisor can run its sandbox in the pod's own cgroup.
        Occupant::Helper(cgroup) => {
            let mut sandboxes = context.members.iter().filter(|member| !member.container.stands_for.is_empty());
            sandboxes.find(|member| member.container.cgroup == *cgroup).map(|member| member.id)
        }
        _ => None,
    }
}

/// Whether the runtime was still setting the container up at `at`. One that exited before it started always was.
fn was_starting(container: &Container, at: Timestamp) -> bool {
    match container.started {
        Some(started) => started > at,
        None => container.lifecycle == Lifecycle::Starting || container.created.is_some(),
    }
}

/// The systemd unit that a cgroup belongs to. Outside any unit, the cgroup's path, or `comm` in the root cgroup.
fn unit(cgroup: &CgroupPath, comm: &Text) -> Text {
    let is_unit = |name: &&str| name.rsplit_once('.').is_some_and(|(_, suffix)| matches!(suffix, "service" | "scope"));
    match cgroup.raw().rsplit('/').find(is_unit) {
        Some(name) => name.into(),
        None if cgroup.raw() == "/" => comm.clone(),
        None => cgroup.raw().into(),
    }
}

/// The name under which a kernel thread's noise is counted, such as `kworker` for `kworker/3:1`. Threaded interrupt
/// handlers keep their whole name, which says whose they are.
fn thread_family(comm: &Text) -> Text {
    match comm.raw().split_once('/') {
        Some((family, _)) if family != "irq" => family.into(),
        _ => comm.clone(),
    }
}
