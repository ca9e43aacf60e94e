//! Steps of the guest's wall clock. It only ever goes an hour ahead and back again, since the lab's certificates are
//! not valid before the lab began.

use std::time::Instant;

use agent_engine::status::{FindingKind, Verdict};
use agent_engine::time::Timestamp;
use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::journal::{drift, mend, report};
use super::steps::{list, wait_for_event};
use crate::lab::{Lab, Pod, wait_until};

/// One clock step, in seconds.
const HOUR: f64 = 3600.0;
/// The greatest age of a recent timestamp, in seconds: far more than the guest's latency, far less than a step.
const SLACK: f64 = 120.0;
const AHEAD: &str = "touch /run/clock-ahead; date -s '+1 hour'";
const CORRECT: &str = "if rm /run/clock-ahead 2> /dev/null; then date -s '-1 hour'; fi";

/// Proves that `report` stays accurate when the wall clock is stepped while the agent is stopped.
pub fn between_runs(lab: &Lab) -> Result<()> {
    let began = Instant::now();
    lab.undo_later(CORRECT);
    lab.sh(AHEAD)?;
    let owner = lab.run(&Pod::exclusive("owner", 2, ""))?;
    lab.start_agent("")?;
    wait_for_time_counted(lab, "held")?;
    ensure_report_is_accurate(lab, began, &[])?;
    lab.stop_agent()?;

    lab.sh(CORRECT)?;
    ensure_report_is_accurate(lab, began, &[-HOUR])?;
    lab.start_agent("")?;
    drift(lab, &owner)?;
    wait_for_time_counted(lab, "broken")?;
    mend(lab, &owner)?;
    ensure_report_is_accurate(lab, began, &[-HOUR])?;
    lab.stop_agent()?;

    lab.sh(AHEAD)?;
    lab.start_agent("")?;
    wait_for_time_counted(lab, "held")?;
    ensure_report_is_accurate(lab, began, &[-HOUR, HOUR])
}

/// Proves that `report`, findings and Events keep correct times when the wall clock is stepped under a running agent.
pub fn under_the_agent(lab: &Lab) -> Result<()> {
    let began = Instant::now();
    lab.undo_later(CORRECT);
    lab.sh(AHEAD)?;
    let owner = lab.run(&Pod::exclusive("owner", 2, ""))?;
    lab.start_agent("")?;
    wait_for_time_counted(lab, "held")?;
    drift(lab, &owner)?;

    lab.sh(CORRECT)?;
    wait_for_time_counted(lab, "broken")?;
    ensure_report_is_accurate(lab, began, &[-HOUR])?;
    let before_the_agent = seconds(&report(lab)?, "unknown");
    let since = lab.wait_for_finding("owner", FindingKind::CpusetDrift)?.since;
    ensure_recent(lab, "the finding", &since.to_string().into())?;
    ensure_recent(lab, "explain", &lab.pinwarden_json::<Value>("explain default/owner")?["at"])?;
    ensure_recent(lab, "the incident", &report(lab)?["incidents"][0]["opened"])?;
    mend(lab, &owner)?;
    wait_for_event(lab, &owner, "CPUIncidentEnded", &format!("opened at {since:.0}"))?;
    let ended = lab.get(&["events", "--field-selector=reason=CPUIncidentEnded"])?;
    ensure_recent(lab, "the Event", &ended["items"][0]["lastTimestamp"])?;

    lab.sh(AHEAD)?;
    wait_for_time_counted(lab, "held")?;
    ensure_report_is_accurate(lab, began, &[-HOUR, HOUR])?;
    ensure_recent(lab, "status", &lab.status()?.at.to_string().into())?;
    let unknown = seconds(&report(lab)?, "unknown") - before_the_agent;
    ensure!(unknown < 10.0, "{unknown} s are unknown, though the agent ran throughout");
    lab.ensure_no_violation_but(&[FindingKind::CpusetDrift, FindingKind::Escape])
}

/// The seconds that the report's first promise has spent with `verdict`.
fn seconds(report: &Value, verdict: &str) -> f64 {
    report["promises"][0]["seconds"][verdict].as_f64().unwrap_or_default()
}

/// Waits until the owner has `verdict`, and `report` counts two more seconds of it.
fn wait_for_time_counted(lab: &Lab, verdict: &str) -> Result<()> {
    lab.wait_for_verdict("owner", serde_json::from_value::<Verdict>(verdict.into())?)?;
    let before = seconds(&report(lab)?, verdict);
    wait_until(
        &format!("`report` counts more time as {verdict}"),
        || Ok(seconds(&report(lab)?, verdict) > before + 2.0),
    )
}

/// Checks that `report` covers the promise's whole life, counts no more time than passed, and lists the clock `steps`.
fn ensure_report_is_accurate(lab: &Lab, began: Instant, steps: &[f64]) -> Result<()> {
    let report = report(lab)?;
    let counted: f64 = ["held", "settling", "broken", "unknown"].iter().map(|verdict| seconds(&report, verdict)).sum();
    let life = time(&report["to"])? - time(&report["promises"][0]["from"])?;
    let is_whole = list(&report["promises"]).len() == 1 && (life - counted).abs() < 0.1;
    ensure!(is_whole && seconds(&report, "held") > 2.0 && counted <= began.elapsed().as_secs_f64(), "{report:#}");

    let reported: Vec<_> = list(&report["clock_steps"]).iter().filter_map(|step| step["seconds"].as_f64()).collect();
    let has_every_step = reported.len() == steps.len()
        && reported.iter().zip(steps).all(|(reported, step)| (reported - step).abs() < 2.0);
    ensure!(has_every_step, "the steps were {steps:?}, and `report` has {reported:?}");
    let text = lab.pinwarden("report")?.stdout;
    ensure!(text.matches("The clock was stepped").count() == steps.len(), "{text}");
    Ok(std::fs::write(lab.logs().join("report.txt"), text)?)
}

/// Fails unless `stamp` is within the last `SLACK` seconds of the guest's clock.
fn ensure_recent(lab: &Lab, what: &str, stamp: &Value) -> Result<()> {
    let age = lab.sh("date +%s.%N")?.parse::<f64>()? - time(stamp)?;
    ensure!((0.0..SLACK).contains(&age), "{what} is dated {stamp}, which is {age:.0} s ago");
    Ok(())
}

/// Parses a JSON timestamp into Unix seconds.
fn time(stamp: &Value) -> Result<f64> {
    let stamp: Timestamp = stamp.as_str().with_context(|| format!("{stamp} is no time"))?.parse()?;
    Ok(stamp.as_duration().as_secs_f64())
}
