//! How `replay`, `simulate` and `checkpoint` scale with the size of their input.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use agent_engine::judge::Snapshot;
use agent_engine::status::FindingKind;
use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use crate::agent::Agent;
use crate::command::millis;
use crate::node::SimulatedNode;
use crate::report::{Report, in_turns, ratios, real};

const ROUNDS: usize = 41;

/// Times `replay` with 250 promises held, with all 250 drifted, and with 25 held. Every pod is an owner.
pub fn replay(binary: &Path, report: &mut Report) -> Result<()> {
    let snapshot = |owners: u32, cpus| Agent::start(&SimulatedNode::new(binary, owners, cpus)?.node)?.snapshot();
    let (held, tenth) = (snapshot(250, 668)?, snapshot(25, 68)?);
    let mut widened = held.clone();
    let containers = widened["view"]["containers"].as_object_mut().context("the snapshot has no containers")?;
    for container in containers.values_mut() {
        (container["configured"], container["effective"]) = ("0-667".into(), "0-667".into());
    }
    let dir = tempfile::tempdir()?;
    let save = |name: &str, snapshot: &Value| -> Result<_> {
        let (path, text) = (dir.path().join(name).display().to_string(), snapshot.to_string());
        fs::write(&path, &text)?;
        Ok((path, Snapshot::parse(&text)?))
    };
    let [widened, held, tenth] = [save("widened", &widened)?, save("held", &held)?, save("tenth", &tenth)?];
    let drifts = widened.1.replay().findings.iter().filter(|finding| finding.kind == FindingKind::CpusetDrift).count();
    ensure!(drifts == 250, "the widened node has {drifts} drifts");

    let command = |path: &str, status| millis(binary, &["replay", path], status);
    let times = in_turns(ROUNDS, [&|| command(&widened.0, 1), &|| command(&held.0, 0), &|| command(&tenth.0, 0)])?;
    report.add("mass_drift_vs_held", &ratios(&times[0], &times[1]));
    report.add("ten_times_replay", &ratios(&times[1], &times[2]));
    let judgement = |snapshot: &Snapshot| {
        let start = Instant::now();
        std::hint::black_box(snapshot.replay());
        Ok(1e3 * start.elapsed().as_secs_f64())
    };
    let times = in_turns(ROUNDS, [&|| judgement(&widened.1), &|| judgement(&held.1), &|| judgement(&tenth.1)])?;
    report.add("mass_drift_judgement_vs_held", &ratios(&times[0], &times[1]));
    report.add("mass_drift_judgement_ms", &times[0]);
    report.add("ten_times_judgement", &ratios(&times[1], &times[2]));
    Ok(())
}

/// Times `simulate` on full nodes of 200 and 2,000 pods, where every pod is admitted, waits to grow, and is removed.
pub fn deferred_resizes(binary: &Path, report: &mut Report) -> Result<()> {
    let dir = tempfile::tempdir()?;
    let scenario = |pods: u32| -> Result<_> {
        let each = |action: &'static str, cpu: &'static str| {
            (0..pods).map(
                move |pod| json!({action: {"pod": format!("pod-{pod}"), "containers": [{"name": "app", "cpu": cpu}]}}),
            )
        };
        let removals = (0..pods).map(|pod| json!({"remove": {"pod": format!("pod-{pod}")}}));
        let steps: Vec<_> = each("admit", "10m").chain(each("resize", "1500m")).chain(removals).collect();
        let path = dir.path().join(format!("{pods}.json"));
        let topology: Vec<_> = (0..32).map(|cpu| json!({"cpu": cpu, "core": cpu, "socket": 0, "numa": 0})).collect();
        let allocatable = json!({"cpu": format!("{}m", 10 * pods)});
        let kubelet = json!({"reservedSystemCPUs": "0"});
        fs::write(
            &path,
            json!({"topology": topology, "kubelet": kubelet, "allocatable": allocatable, "steps": steps}).to_string(),
        )?;
        Ok(path.display().to_string())
    };
    let (usual, large) = (scenario(200)?, scenario(2000)?);
    let times =
        in_turns(11, [&|| millis(binary, &["simulate", &large], 0), &|| millis(binary, &["simulate", &usual], 0)])?;
    report.add("ten_times_deferred_resizes", &ratios(&times[0], &times[1]));
    report.add("large_deferred_resizes_ms", &times[0]);
    Ok(())
}

/// Measures the peak memory of `checkpoint` on a file with 250,000 entries.
pub fn large_checkpoint(binary: &Path, report: &mut Report) -> Result<()> {
    let entry = |pod: u32| (format!("{pod:036}"), json!({"app": (1 + pod % 8191).to_string()}));
    let entries: Map<_, _> = (0..250_000).map(entry).collect();
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, json!({"policyName": "static", "defaultCpuSet": "0", "entries": entries}).to_string())?;
    // A child inherits its parent's peak memory, so a fresh process must start the command.
    let mut timed = Command::new("/usr/bin/time");
    timed.args(["--format=%M"]).arg(binary).arg("checkpoint").arg(file.path()).stdout(Stdio::null());
    let output = timed.output().context("cannot run GNU time")?;
    let kib: f64 = String::from_utf8_lossy(&output.stderr).trim().parse().with_context(|| format!("{output:?}"))?;
    report.add("checkpoint_file_mib", &[real(fs::metadata(&file)?.len()) / f64::from(1 << 20)]);
    report.add("checkpoint_peak_mib", &[kib / 1024.0]);
    Ok(())
}
