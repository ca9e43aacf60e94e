//! A short core on each kernel, kubelet, runtime, cgroup driver and cgroup version, in as few nodes as cover them.

use agent_engine::status::FindingKind::{CpusetDrift, Escape, Intrusion, Overlap};
use agent_engine::status::Verdict;
use agent_engine::view::{Source, SourceState};
use anyhow::{Result, ensure};

use super::writers::names_a_writer;
use super::{ALL_CPUS, ensure_all_held, intrude, owner, watch, write_cpuset_as};
use crate::host::guest::{Cgroups, Containerd, Driver, KernelBuild, Parts};
use crate::lab::scenarios::admission::with_random_options;
use crate::lab::{Guest, Lab, Pod, Scenario, wait_until};

pub const NEWEST: KernelBuild = KernelBuild::FromSuite { suite: "trixie-backports", series: "7" };

macro_rules! rows {
    ($($minor:literal: $kubelet:expr, $kernel:expr, $cgroups:ident, $driver:ident, $containerd:ident;)*) => {
        pub const SCENARIOS: &[Scenario] = &[
            Scenario::new("matrix-5.10-core", core).on(Guest::OLDEST),
            Scenario::new("matrix-5.10-sources", what_5_10_lacks).on(Guest::OLDEST),
            Scenario::new("matrix-5.10-v1-core", core).on(row(None, KernelBuild::OLDEST, Cgroups::V1, Driver::Systemd, Containerd::V1_7)),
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
    31: Some("1.31.4"), KernelBuild::Cloud("6.12"), V2, Cgroupfs, V1_7;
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

/// Proves that on Linux 5.10 a promise is verified, and that each source which is down names what the kernel lacks.
fn what_5_10_lacks(lab: &Lab) -> Result<()> {
    lab.run(&owner(""))?;
    let check = lab.pinwarden("check --duration 1s")?;
    ensure!(check.code == 0 && check.stdout.contains("held"), "{check:?}");
    let doctor = lab.pinwarden("doctor")?;
    std::fs::write(lab.logs().join("doctor.txt"), &doctor.stdout)?;
    ensure!(doctor.code == 0, "{doctor:?}");

    lab.start_agent("")?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    let mut down = lab.status()?.sources;
    down.retain(|_, state| *state != SourceState::Up);
    for (source, lacking) in [(Source::IpiProbes, "csd_queue_cpu"), (Source::WorkProbes, "bpf_task_pt_regs")] {
        let state = down.remove(&source);
        ensure!(matches!(&state, Some(SourceState::Down(why)) if why.raw().contains(lacking)), "{source}: {state:?}");
    }
    ensure!(down.is_empty(), "{down:?}");
    lab.stop_agent()
}
