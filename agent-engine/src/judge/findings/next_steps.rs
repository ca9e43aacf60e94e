//! What the person on call should do next, for each kind of finding.

use crate::judge::context::RuleContext;
use crate::model::{Cause, FindingKind, Mode};
use crate::status::Finding;

/// The advice to show with a finding, given the node's mode and allocator.
pub(super) fn next_step(finding: &Finding, context: &RuleContext) -> String {
    let (kind, cause) = (finding.kind, finding.cause.as_ref());
    let blame = |cause: &Cause| format!("Stop {} in {} from doing it again. ", cause.comm, cause.cgroup);
    if is_written_back(finding, context) {
        let (culprit, mode) =
            (cause.filter(|cause| cause.pid.0 != 1).map(blame).unwrap_or_default(), context.view.mode);
        return format!("{culprit}`{mode}` writes the cpuset back by itself; if the fault stays, its log says why.");
    }
    let by_other = context.terms(&finding.subject.key()).is_some();
    let step = match kind {
        FindingKind::Overlap if context.follows_kubelets_rules() && context.view.has_other_allocator() => {
            "Leave one allocator on the node: kubelet's policy must be none beside another."
        }
        FindingKind::CpusetDrift if by_other => {
            "Write the promise back to the container's cpuset.cpus, or restart its allocator, which rewrites every cpuset."
        }
        FindingKind::Overlap | FindingKind::Intrusion if by_other => {
            "Put the other container back on its own CPUs, or restart it. If it started while the allocator was away, restart the allocator."
        }
        FindingKind::PromiseMoved if by_other => {
            "Restart the workload if it pins its own threads, and look in its allocator's log for why it dealt again."
        }
        FindingKind::Throttled if by_other => {
            "Raise or remove its CPU limit: kubelet lifts the quota only for its own promises."
        }
        _ => usual_step(kind),
    };
    match cause {
        Some(cause) if cause.pid.0 == 1 && kind != FindingKind::RepairContested => {
            format!(
                "systemd wrote this: correct AllowedCPUs on the container's scope with `systemctl set-property --runtime`. {step}"
            )
        }
        Some(cause) if kind != FindingKind::RepairContested => format!("{}{step}", blame(cause)),
        _ => step.to_owned(),
    }
}

/// The advice for a kind of finding, where kubelet or `manage` made the promise.
pub fn usual_step(kind: FindingKind) -> &'static str {
    match kind {
        FindingKind::CpusetDrift => {
            "Write the promise back to the container's cpuset.cpus, or restart kubelet, which rewrites every cpuset; kubelet will not mend it unasked."
        }
        FindingKind::Overlap | FindingKind::Intrusion => {
            "Put the other container back on its own CPUs, or restart it. Kubelet never updates an ephemeral container: delete its pod."
        }
        FindingKind::Escape => {
            "Mend the cpuset if it has drifted. Otherwise move the task back into its container's cgroup, or restart the container."
        }
        FindingKind::SizeMismatch => {
            "Recreate the pod, or resize it back: this kubelet reports a resize of exclusive CPUs without changing them."
        }
        FindingKind::Unpinned => {
            "Recreate the pod so that it is admitted again, and check that the node has enough free CPUs."
        }
        FindingKind::StartedUnplaced => {
            "Restart the container: it has its CPUs now, but a program that read them as it started is using the wrong ones."
        }
        FindingKind::BaselineLost => {
            "Restart the workload if it pinned threads to the CPUs that it lost, and report the resize as a fault."
        }
        FindingKind::PromiseMoved => {
            "Restart the workload if it pins its own threads, and find out why kubelet lost its checkpoint."
        }
        FindingKind::Misaligned => "Recreate the pod so that it is admitted under the node's present policy.",
        FindingKind::CpuOffline => {
            "Bring the CPU back online before kubelet restarts, or drain the node and delete cpu_manager_state."
        }
        FindingKind::Noise => {
            "Keep the source on the reserved CPUs: AllowedCPUs for a unit, smp_affinity for an interrupt, the workqueue cpumask for kworkers. --shield does all three."
        }
        FindingKind::ThreadPinsLost => {
            "Have the workload pin its threads again, or restart it; the kernel does not restore a mask."
        }
        FindingKind::KernelWorkStarved => {
            "Let the work run: allow real-time throttling or the fair server, run stalld, or have the poller sleep now and then. Until then, whoever waits for that work hangs."
        }
        FindingKind::IdleCpus => "Have the workload set its threads' masks to use every promised CPU, or restart it.",
        FindingKind::Throttled => {
            "Lift the quota: kubelet does so for exclusive CPUs from 1.33, and for every pod with cpuCFSQuota: false."
        }
        FindingKind::RemoteMemory => {
            "Bind its memory to its CPUs' node, with kubelet's memory manager or, under `manage`, pinwarden.io/bind-memory, and recreate the pod."
        }
        FindingKind::RemoteDevice => "Recreate the pod under the topology policy single-numa-node or restricted.",
        FindingKind::BusySibling => "Give it whole cores: ask for an even number of CPUs, or set full-pcpus-only.",
        FindingKind::ShieldContested => "Stop the other writer, or leave that part out of --shield.",
        FindingKind::ShieldIncomplete => {
            "Give each a CPU that is not promised. A managed interrupt moves only with isolcpus=managed_irq, or fewer queues."
        }
        FindingKind::Stranded => {
            "If it is an init container, give it no more CPUs than the pod's app containers. Otherwise find out why it is not running."
        }
        FindingKind::LooksPinned => "Change that field and recreate the pod.",
        FindingKind::CheckpointInvalid => {
            "Mend the cause before kubelet restarts, or drain the node, delete cpu_manager_state and restart kubelet."
        }
        FindingKind::ResizeRefused => {
            "Remove the obstacle or resize the pod back; `pinwarden plan` shows what would fit."
        }
        FindingKind::NoRoom => {
            "Free CPUs on this node, or delete the pod so that it is scheduled again; `kubectl pinwarden fit` shows where it fits."
        }
        FindingKind::ReservedMismatch => {
            "Reserve the same CPUs in both: kubelet's reservedSystemCPUs, and --reserved-cpus."
        }
        FindingKind::TopologyUnpublished => {
            "Mend the cause, or turn --publish-topology off. To take over from another publisher, stop it and delete its object."
        }
        FindingKind::RepairContested => "Stop the other writer, or exempt the pod if the other writer is right.",
        FindingKind::StoreRebuilt => {
            "Check the promises with `pinwarden status`, and the disk that holds the state directory."
        }
        FindingKind::Other => "Read it with the newer pinwarden that raised it.",
    }
}

/// Whether the finding comes from a wrong cpuset that `repair` or `manage` will rewrite.
fn is_written_back(finding: &Finding, context: &RuleContext) -> bool {
    let key = finding.subject.key();
    let is_about_cpuset = match finding.kind {
        FindingKind::CpusetDrift | FindingKind::Overlap => true,
        FindingKind::Escape | FindingKind::Intrusion => {
            finding.cause.as_ref().is_some_and(|cause| cause.value.is_some())
        }
        _ => false,
    };
    let consents = context.view.mode == Mode::Manage || context.pod(&key).is_some_and(|pod| !pod.refuses_repair());
    is_about_cpuset
        && context.view.enforcer.is_some()
        && consents
        && context.terms(&key).is_none_or(|terms| terms.is_complete)
        && !context.has_notice(&key, FindingKind::RepairContested)
}
