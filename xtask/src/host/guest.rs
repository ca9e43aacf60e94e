//! The ways to boot the node.

/// A kind of lab node. Each has 12 CPUs: siblings 0-1, 2-3 and so on, and NUMA nodes 0-5 and 6-11.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Guest {
    Default,
    CgroupV1,
    Isolcpus,
    /// With containerd 2 in place of 1.6.
    Nri,
    /// With containerd 2 and the cgroupfs driver, which kubelet learns from containerd.
    NriCgroupfs,
    /// Tuned for pollers on CPUs 6-11. The guest's boot script turns the fair server off.
    Realtime,
    /// Linux 6.1 with the tuning of `Realtime`. There too, attaching fexit waits for every CPU.
    OldTuned,
    /// Linux 5.10, the oldest that the probes run on, with the same tuning.
    OldestTuned,
    /// With kernel lockdown, like Talos under Secure Boot.
    LockedDown,
    /// Like a kind node: the boot script starts systemd in its own PID and cgroup namespaces.
    Nested,
    /// One row of the version matrix.
    Of(Parts),
    /// An arm64 machine with no runtime and no kubelet, since the lab has no arm64 build of them.
    Arm64,
}

/// What a node is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Parts {
    /// Kubelet's version; `None` for the same as the control plane.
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
    V1_7,
    V2,
}

impl Containerd {
    /// The Debian suite that has this version of containerd, unless it is on the root disk.
    pub fn suite(self) -> Option<&'static str> {
        match self {
            Self::V1_6 => None,
            Self::V1_7 => Some("trixie"),
            Self::V2 => Some("sid"),
        }
    }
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

impl KernelBuild {
    pub const OLDEST: Self = Self::FromSuite { suite: "bullseye-security", series: "5.10" };
}

impl Driver {
    /// The cgroup driver's name in kubelet's configuration.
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
    pub const OLDEST: Self = Self::Of(Parts { kernel: KernelBuild::OLDEST, ..Parts::USUAL });

    /// This guest's kubelet version, kernel, cgroup set-up and containerd version.
    pub fn parts(self) -> Parts {
        let (usual, old) = (Parts::USUAL, KernelBuild::Cloud("6.1"));
        match self {
            Self::Default | Self::Isolcpus | Self::LockedDown | Self::Nested | Self::Arm64 => usual,
            Self::CgroupV1 => Parts { kernel: old, cgroups: Cgroups::V1, ..usual },
            Self::Nri => Parts { containerd: Containerd::V2, ..usual },
            Self::NriCgroupfs => Parts { containerd: Containerd::V2, driver: Driver::Cgroupfs, ..usual },
            Self::Realtime => Parts { kernel: KernelBuild::Realtime, ..usual },
            Self::OldTuned => Parts { kernel: old, ..usual },
            Self::OldestTuned => Parts { kernel: KernelBuild::OLDEST, ..usual },
            Self::Of(parts) => parts,
        }
    }

    /// A one-line summary of this guest, for the lab's output.
    pub fn description(self) -> String {
        let Parts { kubelet, kernel, cgroups, driver, containerd } = self.parts();
        let kernel = match kernel {
            KernelBuild::Cloud(series) | KernelBuild::FromSuite { series, .. } => format!("Linux {series}"),
            KernelBuild::Realtime => "Linux 6.12 rt".into(),
        };
        let special = match self {
            Self::Isolcpus => Some("isolcpus"),
            Self::Realtime | Self::OldTuned | Self::OldestTuned => Some("tuned for pollers"),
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
            match containerd {
                Containerd::V1_6 => None,
                Containerd::V1_7 => Some("containerd 1.7"),
                Containerd::V2 => Some("containerd 2"),
            },
            (driver == Driver::Cgroupfs).then_some("the cgroupfs driver"),
            special,
        ];
        words.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    /// Whether this guest's containerd has NRI turned on.
    pub fn has_nri(self) -> bool {
        self.parts().containerd != Containerd::V1_6
    }

    /// Whether kubelet is before 1.32, and so keeps the last admitted pod's CPUs, even if it is gone, until the next.
    pub fn keeps_last_admission(self) -> bool {
        self.parts().kubelet.is_some_and(|release| release < "1.32")
    }

    pub fn has_cgroup_v1(self) -> bool {
        self.parts().cgroups == Cgroups::V1
    }

    /// The kernel command line that tunes this guest.
    pub fn kernel_arguments(self) -> String {
        let special = match self {
            Self::Isolcpus => "isolcpus=6-11",
            Self::Realtime | Self::OldTuned | Self::OldestTuned => {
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
