//! The steps that these scenarios and the soak share.

use std::collections::BTreeMap;
use std::time::Duration;

use agent_engine::cpuset::{Cpu, CpuSet};
use anyhow::{Context, Result, ensure};

use crate::lab::scenarios::enforce::nri::steps::telling;
use crate::lab::{APP, Container, Lab, Pod, Running};

/// Far longer than a start takes, so that a start which waits for a stopping container shows.
pub const GRACE: Duration = Duration::from_mins(4);

const SETTINGS: &str = "cat /sys/devices/virtual/workqueue/cpumask /proc/irq/default_smp_affinity
    systemctl show -p AllowedCPUs system.slice init.scope kubepods-burstable.slice kubepods-besteffort.slice
    ls /opt/nri/plugins 2> /dev/null || true; pgrep -x pinwarden-nri || true";
/// Prints a line for each user thread, with its ID, and its mask.
const MASKS: &str = "for thread in $(cat $(find /sys/fs/cgroup/*.s* -name cgroup.threads -not -path '*/kubepods*' \
    -not -path '*/pinwarden*')); do echo /proc/$thread/status; done | xargs grep -s Cpus_allowed_list || true";

/// A Guaranteed pod that prints its first CPUs, and ignores SIGTERM for all of a long grace period.
pub fn slow_to_stop(name: &str, cpu: &str) -> Pod {
    Pod::new(name, [telling(Container::new(APP, cpu))]).spec("terminationGracePeriodSeconds", GRACE.as_secs().into())
}

/// Pins the container's first thread to `cpu`, and returns that thread's ID.
pub fn pin(lab: &Lab, container: &Running, cpu: Cpu) -> Result<String> {
    let thread = lab.sh(&format!("cat $(find {} -name cgroup.threads) | head -n 1", container.cgroup))?;
    lab.sh(&format!("taskset -pc {cpu} {thread}")).map(|_| thread)
}

/// The affinity mask of a thread in the guest.
pub fn mask_of(lab: &Lab, thread: &str) -> Result<CpuSet> {
    let status = lab.read(&format!("/proc/{thread}/status"))?;
    Ok(status
        .lines()
        .find_map(|line| line.strip_prefix("Cpus_allowed_list:"))
        .context("it has no mask")?
        .trim()
        .parse()?)
}

/// The host's masks and settings, before anything of ours has changed them.
pub struct AsFound {
    settings: String,
    masks: BTreeMap<String, String>,
}

impl AsFound {
    /// Records the node's settings and threads' masks, to compare after `release`.
    pub fn read(lab: &Lab) -> Result<Self> {
        let masks = lab.sh(MASKS)?;
        let masks =
            masks.lines().filter_map(|line| line.split_once(':')).map(|(thread, mask)| (thread.into(), mask.into()));
        Ok(Self { settings: lab.sh(SETTINGS)?, masks: masks.collect() })
    }

    /// Fails unless each setting, and each thread that is still there, is as found, and every cgroup has every CPU
    /// or is kubelet's to narrow. Returns how many threads were compared.
    pub fn ensure_restored(&self, lab: &Lab) -> Result<usize> {
        let now = Self::read(lab)?;
        ensure!(now.settings == self.settings, "the settings were\n{}\nand are\n{}", self.settings, now.settings);
        let both: Vec<_> =
            self.masks.iter().filter_map(|(thread, was)| Some((thread, was, now.masks.get(thread)?))).collect();
        let changed: Vec<_> = both.iter().filter(|(_, was, is)| was != is).collect();
        ensure!(changed.is_empty() && both.len() > 10, "of {} threads, these changed: {changed:#?}", both.len());
        let spared = if lab.checkpoint()?["policyName"] == "static" { "--exclude-dir=kubepods.slice" } else { "" };
        let narrow =
            lab.try_sh(&format!("grep -rvx {spared} --include=cpuset.cpus.effective 0-11 /sys/fs/cgroup"))?.stdout;
        ensure!(narrow.is_empty(), "these cgroups are still narrowed:\n{narrow}");
        Ok(both.len())
    }
}
