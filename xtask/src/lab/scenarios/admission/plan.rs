//! `pinwarden plan`'s forecast of kubelet, against what kubelet then does with the same resize.

use agent_engine::status::Verdict;
use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::lab::{Lab, Pod, wait_until};

/// Proves that `plan` forecasts `infeasible` for a resize that kubelet then refuses.
pub fn refused(lab: &Lab) -> Result<()> {
    plan_and_resize(lab, "infeasible", |status| {
        let mut conditions = status["conditions"].as_array().into_iter().flatten();
        conditions.any(|condition| condition["type"] == "PodResizePending" && condition["reason"] == "Infeasible")
    })
}

/// Proves that `plan` forecasts a resize that kubelet reports as applied without changing the CPUs.
pub fn claimed(lab: &Lab) -> Result<()> {
    plan_and_resize(lab, "applied", |status| status["containerStatuses"][0]["resources"]["requests"]["cpu"] == "4")
}

/// Checks that `plan` gives `forecast` for growing to 4 CPUs, then resizes and waits until the pod's status agrees.
fn plan_and_resize(lab: &Lab, forecast: &str, came_true: fn(&Value) -> bool) -> Result<()> {
    lab.start_agent("")?;
    let owner = lab.run(&Pod::exclusive("owner", 2, ""))?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    let ask = |cpus: u32| lab.pinwarden_json::<Value>(&format!("plan default/owner --container app --cpus {cpus}"));
    wait_until("the agent has measured the noise", || Ok(ask(4)?["quietness"]["5"]["noise"].is_number()))?;

    let (growth, shrink) = (ask(4)?, ask(1)?);
    ensure!(growth["outcome"] == "applied" && growth["cpus"] == json!({"app": "2-5"}), "{growth}");
    ensure!(
        growth["this_node"]["outcome"] == forecast && growth["this_node"]["cpus"] == json!({"app": "2-3"}),
        "{growth}"
    );
    ensure!(shrink["outcome"] == "infeasible" && shrink["reason"] == "below_baseline", "{shrink}");
    std::fs::write(lab.logs().join("plan.txt"), lab.pinwarden("plan default/owner --cpus 4")?.stdout)?;
    ensure!(lab.pinwarden("plan default/absent --cpus 4")?.code == 2, "a pod that is not there got a plan");

    lab.resize("owner", 4)?;
    wait_until("kubelet has done as forecast", || Ok(came_true(&lab.pod("owner")?["status"])))?;
    let promise = &lab.checkpoint()?["entries"][&owner.pod_uid]["app"];
    ensure!(promise == "2-3", "kubelet moved the promise to {promise}");
    Ok(())
}
