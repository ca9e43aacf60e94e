//! A short core on each kernel, kubelet, runtime, cgroup driver and cgroup version, in as few nodes as cover them.

use agent_engine::status::FindingKind::{CpusetDrift, Escape, Intrusion, Overlap};
use agent_engine::status::Verdict;
use anyhow::{Result, ensure};

use super::writers::names_a_writer;
use super::{ALL_CPUS, ensure_all_held, intrude, owner, watch, write_cpuset_as};
use crate::host::guest::{Cgroups, Containerd, Driver, KernelBuild, Parts};
use crate::lab::scenarios::admission::with_random_options;
use crate::lab::{Guest, Lab, Pod, Scenario, wait_until};

const OLDEST: KernelBuild = KernelBuild::FromSuite { suite: "bullseye-security", series: "5.10" };
pub const NEWEST: KernelBuild = KernelBuild::FromSuite { suite: "trixie-backports", series: "7" };

macro_rules! rows {
    ($($minor:literal: $kubelet:expr, $kernel:expr, $cgroups:ident, $driver:ident, $containerd:ident;)*) => {
        pub const SCENARIOS: &[Scenario] = &[
            Scenario::new("matrix-kernel-too-old", too_old).on(Guest::Of(Parts { kernel: OLDEST, ..Parts::USUAL })),
            $(
                Scenario::new(concat!("matrix-1.", $minor, "-core"), core)
                    .on(row($kubelet, $kernel, Cgroups::$cgroups, Driver::$driver, Containerd::$containerd)),
                Scenario::new(concat!("matrix-1.", $minor, "-admissions"), |lab| with_random_options(lab, $minor))
                    .on(row($kubelet, $kernel, Cgroups::$cgroups, Driver::$driver, Containerd::$containerd)),
            )*
        ];
    };
}

rows! {
    29: Some("1.29.4"), KernelBuild::Cloud("6.1"), V1, Cgroupfs, V1_6;
    30: Some("1.30.3"), KernelBuild::Cloud("6.1"), V2, Systemd, V1_6;
    31: Some("1.31.4"), KernelBuild::Cloud("6.12"), V2, Cgroupfs, V1_6;
    32: Some("1.32.3"), KernelBuild::Realtime, V2, Systemd, V2;
    33: Some("1.33.4"), NEWEST, V2, Cgroupfs, V2;
    34: None, NEWEST, V2, Systemd, V2;
}

/// The guest for one row of the matrix.
const fn row(
    kubelet: Option<&'static str>,
    kernel: KernelBuild,
    cgroups: Cgroups,
    driver: Driver,
    containerd: Containerd,
) -> Guest {
    Guest::Of(Parts { kubelet, kernel, cgroups, driver, containerd })
}

/// Proves that on this guest a promise is held, a drift and an intrusion are caught, and `repair` restores cpusets.
fn core(lab: &Lab) -> Result<()> {
    std::fs::write(
        lab.logs().join("versions.txt"),
        lab.sh("uname -r; kubelet --version; containerd --version")? + "\n",
    )?;
    let [owner, neighbour] = watch(lab, [owner(""), Pod::shared("neighbour", "")])?;
    lab.restart_kubelet()?;
    ensure_all_held(lab, &["owner"])?;
    names_a_writer(lab, &owner)?;

    write_cpuset_as(lab, "widener", &neighbour, ALL_CPUS)?;
    intrude(lab, &neighbour, owner.cpu()?, "--duty 20")?;
    let intrusion = lab.wait_for_finding("owner", Intrusion)?;
    ensure!(intrusion.message.raw().contains("neighbour"), "the intruder is not named: {intrusion:?}");
    lab.ensure_no_violation_but(&[CpusetDrift, Escape, Overlap, Intrusion])?;
    lab.sh("systemctl stop lab-intruder")?;
    lab.stop_agent()?;

    lab.start_agent("--mode repair")?;
    write_cpuset_as(lab, "tuner", &owner, ALL_CPUS)?;
    wait_until("both are put back", || {
        Ok(lab.effective(&owner.cgroup)? == owner.cpus && !lab.effective(&neighbour.cgroup)?.intersects(&owner.cpus))
    })?;
    lab.wait_for_verdict("owner", Verdict::Held).map(drop)
}

/// Proves that on Linux 5.10 `check`, `doctor` and the agent say that the kernel is too old, and verify nothing.
fn too_old(lab: &Lab) -> Result<()> {
    const WORDS: &str = "is too old for the probes: use 6.1 or later";
    lab.run(&owner(""))?;
    for (command, code) in [("check --duration 1s", 3), ("doctor", 1)] {
        let output = lab.pinwarden(command)?;
        std::fs::write(lab.logs().join(format!("{code}.txt")), &output.stdout)?;
        ensure!(output.code == code && output.stdout.contains(WORDS), "`{command}`: {output:?}");
    }
    lab.start_agent("")?;
    let reason = lab.wait_for_verdict("owner", Verdict::Unknown)?.reason.unwrap_or_default();
    ensure!(reason.raw().contains(WORDS), "{reason}");
    lab.stop_agent()
}
