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
    /// One row of the matrix.
    Of(Parts),
    /// With no runtime and no kubelet, of which there is no build here.
    Arm64,
}

/// What a node is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Parts {
    /// The release, unless it is the control plane's.
    pub kubelet: Option<&'static str>,
    pub kernel: KernelBuild,
    pub cgroups: Cgroups,
    pub driver: Driver,
    pub containerd: Containerd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cgroups {
    V1,
    V2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Driver {
    Systemd,
    Cgroupfs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Containerd {
    V1_6,
    V2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KernelBuild {
    /// Debian 12's cloud kernel of this series, which is on the root disk.
    Cloud(&'static str),
    Realtime,
    /// The newest cloud kernel of a series in another of Debian's suites.
    FromSuite {
        suite: &'static str,
        series: &'static str,
    },
}

impl Driver {
    pub fn name(self) -> &'static str {
        match self {
            Self::Systemd => "systemd",
            Self::Cgroupfs => "cgroupfs",
        }
    }
}

impl Parts {
    pub const USUAL: Self = Self {
        kubelet: None,
        kernel: KernelBuild::Cloud("6.12"),
        cgroups: Cgroups::V2,
        driver: Driver::Systemd,
        containerd: Containerd::V1_6,
    };
}

impl Guest {
    pub fn parts(self) -> Parts {
        let (usual, old) = (Parts::USUAL, KernelBuild::Cloud("6.1"));
        match self {
            Self::Default | Self::Isolcpus | Self::LockedDown | Self::Nested | Self::Arm64 => usual,
            Self::CgroupV1 => Parts { kernel: old, cgroups: Cgroups::V1, ..usual },
            Self::Nri => Parts { containerd: Containerd::V2, ..usual },
            Self::NriCgroupfs => Parts { containerd: Containerd::V2, driver: Driver::Cgroupfs, ..usual },
            Self::Realtime => Parts { kernel: KernelBuild::Realtime, ..usual },
            Self::OldTuned => Parts { kernel: old, ..usual },
            Self::Of(parts) => parts,
        }
    }

    pub fn description(self) -> String {
        let Parts { kubelet, kernel, cgroups, driver, .. } = self.parts();
        let kernel = match kernel {
            KernelBuild::Cloud(series) | KernelBuild::FromSuite { series, .. } => format!("Linux {series}"),
            KernelBuild::Realtime => "Linux 6.12 rt".into(),
        };
        let special = match self {
            Self::Isolcpus => Some("isolcpus"),
            Self::Realtime | Self::OldTuned => Some("tuned for pollers"),
            Self::LockedDown => Some("lockdown=confidentiality"),
            Self::Nested => Some("nested in namespaces"),
            Self::Arm64 => Some("arm64"),
            _ => None,
        };
        let kubelet = kubelet.map(|release| format!("kubelet {release}"));
        let words = [
            Some(kernel.as_str()),
            Some(if cgroups == Cgroups::V1 { "cgroup v1" } else { "cgroup v2" }),
            kubelet.as_deref(),
            self.has_nri().then_some("containerd 2"),
            (driver == Driver::Cgroupfs).then_some("the cgroupfs driver"),
            special,
        ];
        words.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    pub fn has_nri(self) -> bool {
        self.parts().containerd == Containerd::V2
    }

    /// Before 1.32, kubelet keeps the CPUs of the pod that it last admitted until it admits another, even if that is gone.
    pub fn keeps_last_admission(self) -> bool {
        self.parts().kubelet.is_some_and(|release| release < "1.32")
    }

    pub fn has_cgroup_v1(self) -> bool {
        self.parts().cgroups == Cgroups::V1
    }

    pub fn kernel_arguments(self) -> String {
        let special = match self {
            Self::Isolcpus => "isolcpus=6-11",
            Self::Realtime | Self::OldTuned => {
                "isolcpus=managed_irq,domain,6-11 nohz_full=6-11 rcu_nocbs=6-11 irqaffinity=0-5 nosoftlockup \
                 sysctl.kernel.sched_rt_runtime_us=-1 lab_guest=tuned"
            }
            Self::LockedDown => "lockdown=confidentiality",
            Self::Nested => "lab_guest=nested",
            _ if self.parts().driver == Driver::Cgroupfs => "lab_guest=cgroupfs",
            _ => "",
        };
        format!("{special} systemd.unified_cgroup_hierarchy={}", u8::from(!self.has_cgroup_v1()))
    }
}
