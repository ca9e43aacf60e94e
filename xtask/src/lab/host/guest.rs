//! The ways to boot the node.

/// Each has 12 CPUs: siblings 0-1, 2-3 and so on, and NUMA nodes 0-5 and 6-11.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Guest {
    Default,
    CgroupV1,
    Isolcpus,
    /// With containerd 2 in place of 1.6.
    Nri,
    /// The same with the cgroupfs driver, which kubelet learns from containerd.
    NriCgroupfs,
    /// Tuned for pollers on CPUs 6-11. The guest's boot script turns the fair server off.
    Realtime,
    /// The same tuning on Linux 6.1, where attaching fexit waits for every CPU too.
    OldTuned,
    /// As Talos is with Secure Boot.
    LockedDown,
    /// As a node of kind is: the boot script starts systemd in PID and cgroup namespaces of its own.
    Nested,
}

#[derive(Clone, Copy)]
pub enum KernelBuild {
    /// Debian's cloud kernel of this series.
    Cloud(&'static str),
    Realtime,
}

impl Guest {
    pub fn description(self) -> &'static str {
        match self {
            Self::Default => "Linux 6.12, cgroup v2",
            Self::CgroupV1 => "Linux 6.1, cgroup v1",
            Self::Isolcpus => "Linux 6.12, cgroup v2, isolcpus",
            Self::Nri => "Linux 6.12, cgroup v2, containerd 2",
            Self::NriCgroupfs => "Linux 6.12, cgroup v2, containerd 2, the cgroupfs driver",
            Self::Realtime => "Linux 6.12 rt, cgroup v2, tuned for pollers",
            Self::OldTuned => "Linux 6.1, cgroup v2, tuned for pollers",
            Self::LockedDown => "Linux 6.12, cgroup v2, lockdown=confidentiality",
            Self::Nested => "Linux 6.12, cgroup v2, nested in namespaces",
        }
    }

    pub fn has_nri(self) -> bool {
        matches!(self, Self::Nri | Self::NriCgroupfs)
    }

    pub fn kernel(self) -> KernelBuild {
        match self {
            Self::CgroupV1 | Self::OldTuned => KernelBuild::Cloud("6.1"),
            Self::Realtime => KernelBuild::Realtime,
            _ => KernelBuild::Cloud("6.12"),
        }
    }

    pub fn kernel_arguments(self) -> &'static str {
        match self {
            Self::Default | Self::Nri => "",
            Self::NriCgroupfs => "lab_guest=cgroupfs",
            Self::CgroupV1 => "systemd.unified_cgroup_hierarchy=0",
            Self::Isolcpus => "isolcpus=6-11",
            Self::Realtime | Self::OldTuned => {
                "isolcpus=managed_irq,domain,6-11 nohz_full=6-11 rcu_nocbs=6-11 irqaffinity=0-5 nosoftlockup \
                 sysctl.kernel.sched_rt_runtime_us=-1 lab_guest=tuned"
            }
            Self::LockedDown => "lockdown=confidentiality",
            Self::Nested => "lab_guest=nested",
        }
    }
}
