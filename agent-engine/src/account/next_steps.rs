//! What the person on call should do about each cause of lost time.

use crate::model::{Culprit, CulpritClass, Mechanism};

/// The advice to give a user whose container lost time to `culprit`.
pub(crate) fn next_step(culprit: &Culprit) -> &'static str {
    culprit.mechanism.map_or_else(|| for_class(culprit.class), for_mechanism)
}

/// The advice for time lost through a particular kernel mechanism.
fn for_mechanism(mechanism: Mechanism) -> &'static str {
    match mechanism {
        Mechanism::CfsQuota => {
            "Lift the quota: kubelet does so for exclusive CPUs from 1.33, and for every pod with cpuCFSQuota: false."
        }
        Mechanism::RealTime => {
            "Set kernel.sched_rt_runtime_us=-1 once nothing else needs these CPUs, or run the poller under SCHED_OTHER."
        }
        Mechanism::Deadline | Mechanism::Yield => "Give the SCHED_DEADLINE thread more runtime for each period.",
        Mechanism::FairServer => {
            "Keep normal tasks off these CPUs, or lower the runtime in /sys/kernel/debug/sched/fair_server/cpuN/."
        }
        Mechanism::ForcedIdle => "Look for core scheduling, a sched_ext scheduler, or a CFS quota above the pod.",
        Mechanism::Exec => {
            "Use an HTTP or gRPC probe in place of an exec probe, and keep `kubectl exec` off the pinned threads' CPUs with taskset."
        }
        Mechanism::Stacked => "Pin each busy thread to a CPU of its own; isolated CPUs are not load-balanced.",
        Mechanism::Oversubscribed => "Give the pod more CPUs, or have it run fewer threads.",
        Mechanism::Tick => {
            "Leave one runnable thread on the CPU; the tracepoint timer:tick_stop says what keeps the tick."
        }
        Mechanism::Nmi => "Set kernel.nmi_watchdog=0, and stop any perf that samples these CPUs.",
        Mechanism::Smi => "Use the firmware's low-latency profile, and measure the SMIs with hwlatdetect.",
        Mechanism::Reclaim => "Raise the container's memory limit or memory.high, or have it use less.",
        Mechanism::MajorFaults => "Lock the workload's memory with mlockall, and leave room for its page cache.",
        Mechanism::Rps => {
            "Take these CPUs out of each /sys/class/net/*/queues/rx-*/rps_cpus, those of veth devices too."
        }
        Mechanism::Other => for_class(CulpritClass::Other),
    }
}

/// The advice for time lost to a class of culprit, when no mechanism is known.
fn for_class(class: CulpritClass) -> &'static str {
    match class {
        CulpritClass::Container | CulpritClass::Sandbox => {
            "Put that container back on its own CPUs; `pinwarden status` has the finding."
        }
        CulpritClass::Host => "Keep that process off these CPUs with AllowedCPUs, or use --shield host.",
        CulpritClass::Kernel => "Stop whoever queues that work, or use --shield workqueues if it is unbound.",
        CulpritClass::Interrupt | CulpritClass::Softirq => {
            "Move the interrupt with its smp_affinity, or use --shield irqs; `pinwarden stalls --trace 30s` times it."
        }
        CulpritClass::Ipi => "`pinwarden stalls` lists who sends them, and `--trace 30s` times them.",
        CulpritClass::Frozen => "Find what freezes the cgroup: a checkpoint, a backup hook or `runc pause`.",
        CulpritClass::Stopped => "Find what sends SIGSTOP or attaches a debugger; SIGCONT resumes it.",
        CulpritClass::Steal => {
            "Pin the virtual CPUs to dedicated cores on the hypervisor, or move to a dedicated host."
        }
        CulpritClass::Unexplained => {
            "Check for sources that are down with `pinwarden doctor`, then trace the CPUs with `perf sched record`."
        }
        CulpritClass::Other => "Read it with the newer pinwarden that recorded it.",
        CulpritClass::Unlisted
        | CulpritClass::Throttling
        | CulpritClass::Own
        | CulpritClass::Memory
        | CulpritClass::Firmware => "`pinwarden stalls` lists the longest of them.",
    }
}
