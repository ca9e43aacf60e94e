//! What `--realtime` adds to the soak: a poller that never yields, stalls of it, and the shield.

use agent_engine::status::Status;
use anyhow::{Context, Result, ensure};

use crate::lab::host::pollers::pollers_image;
use crate::lab::scenarios::stalls::steps::{Injection, stalls};
use crate::lab::scenarios::watch::pollers::{OSLAT, is_polling, poller_pod};
use crate::lab::{Lab, Running, wait_until};

pub const FLAGS: &str = "--mode repair --shield host,workqueues,irqs";

pub struct Poller(Running);

impl Poller {
    pub fn start(lab: &Lab) -> Result<Self> {
        lab.import_image(&pollers_image()?)?;
        let poller = lab.run(&poller_pod("owner", &OSLAT.replace("--duration 1h", "--duration 100d")))?;
        wait_until("the poller polls", || is_polling(lab, &poller))?;
        Ok(Self(poller))
    }

    /// Takes its CPU from the root cgroup, which the shield cannot narrow. The agent must list that, with the culprit.
    pub fn stall(&self, lab: &Lab) -> Result<()> {
        let cpu = self.0.cpus.iter().last().context("no CPUs")?;
        let job = format!(
            "echo $$ > /sys/fs/cgroup/cgroup.procs; exec lab-guest disturb task --cpu {cpu} --millis 50 --times 1"
        );
        let injection: Injection = serde_json::from_str(&lab.sh(&format!("sh -c '{job}'"))?)?;
        wait_until("the stall is listed", || {
            let listed = stalls(lab, "--since 5m")?;
            Ok(listed
                .iter()
                .any(|stall| injection.covers(stall) && stall.culprit.task.comm == Some("lab-guest".into())))
        })
    }

    pub fn ensure_shielded(&self, lab: &Lab, status: &Status) -> Result<()> {
        ensure!(is_polling(lab, &self.0)?, "the poller has gone");
        wait_until("the host is off every promised CPU", || {
            let host = lab.effective("/sys/fs/cgroup/system.slice")?;
            Ok(status.containers.iter().all(|owner| !owner.promise.intersects(&host)))
        })
    }
}
