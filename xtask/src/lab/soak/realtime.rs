//! What `--realtime` adds to the soak: a poller that never yields, stalls of it, and the shield.

use agent_engine::status::Status;
use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::lab::scenarios::stalls::steps::{Injection, stalls};
use crate::lab::scenarios::watch::pollers::is_polling;
use crate::lab::{APP, Container, Lab, Pod, Running, wait_until};

pub const FLAGS: &str = "--mode repair --shield host,workqueues,irqs";

pub struct Poller(Running);

impl Poller {
    /// Starts a pod with a `SCHED_FIFO` busy loop, and waits until it polls.
    pub fn start(lab: &Lab) -> Result<Self> {
        // Not oslat, which has no spin hint: under emulation a pod can take minutes to start beside it.
        let container = Container::new(APP, 2)
            .work("--threads 1 --spread --fifo 1")
            .set("securityContext", json!({"capabilities": {"add": ["SYS_NICE"]}}));
        let poller = lab.run(&Pod::new("owner", [container]))?;
        wait_until("the poller polls", || is_polling(lab, &poller))?;
        Ok(Self(poller))
    }

    /// Stalls the poller from the root cgroup, which the shield cannot narrow. The agent must list the stall's culprit.
    pub fn stall(&self, lab: &Lab) -> Result<()> {
        let cpu = self.0.cpus.first().context("no CPUs")?;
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

    /// Checks that the poller still runs, and waits until `system.slice` is off every promised CPU.
    pub fn ensure_shielded(&self, lab: &Lab, status: &Status) -> Result<()> {
        ensure!(is_polling(lab, &self.0)?, "the poller has gone");
        wait_until("the host is off every promised CPU", || {
            let host = lab.effective("/sys/fs/cgroup/system.slice")?;
            Ok(status.containers.iter().all(|owner| !owner.promise.intersects(&host)))
        })
    }
}
