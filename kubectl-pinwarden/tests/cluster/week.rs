//! A simulated agent's report of one week, and a browser to open the page with.

use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

const WEEK: [&str; 5] = [
    "2026-01-05T00:00:00Z",
    "2026-01-07T02:14:07Z",
    "2026-01-07T02:20:11Z",
    "2026-01-09T12:00:00Z",
    "2026-01-12T00:00:00Z",
];

/// The answer of a node of 128 CPUs whose pods and processes are called `name`. Each promise had three stalls, and every
/// tenth an incident and a resize.
pub fn report(promises: u32, name: &str) -> String {
    let [from, opened, closed, later, to] = WEEK;
    let (mut rows, mut losses, mut incidents) = (Vec::new(), Vec::new(), Vec::new());
    for nth in 0..promises {
        let about = |mut fields: Value| {
            (fields["namespace"], fields["pod"], fields["container"]) =
                ("ran".into(), format!("{name}-{nth}").into(), "l1".into());
            fields
        };
        let (broken, cpus) = (if nth % 10 == 0 { 364 } else { 0 }, format!("{}-{}", 2 + 2 * nth, 3 + 2 * nth));
        let stretch = |from, to, verdict| json!({"from": from, "to": to, "verdict": verdict});
        let (mut timeline, mut resizes) = (vec![stretch(from, to, "held")], Vec::new());
        if broken > 0 {
            timeline =
                vec![stretch(from, opened, "held"), stretch(opened, closed, "broken"), stretch(closed, to, "held")];
            resizes.push(json!({"from": 1, "to": 2, "state": "done", "stages": [{"stage": "requested", "at": later}]}));
            let finding = about(json!({
                "kind": "cpuset_drift", "severity": "violation", "cpus": cpus, "since": opened, "message": name, "next_step": name,
                "cause": {"pid": 812, "comm": name, "cgroup": "/system.slice/tuned.service"},
            }));
            incidents.push(json!({"id": nth, "opened": opened, "closed": closed, "findings": [finding]}));
        }
        let seconds = json!({"held": 604_800 - broken, "settling": 0, "broken": broken, "unknown": 0});
        rows.push(about(json!({"cpus": cpus, "from": from, "to": null, "seconds": seconds, "timeline": timeline})));
        let stalls = [opened, later, "2026-01-11T04:00:00Z"].map(|at| {
            json!({"at": at, "cpu": 2, "seconds": 0.004, "culprit": {"class": "host", "comm": name, "pid": 7, "cgroup": "/cron.service"}})
        });
        losses.push(about(json!({
            "from": from, "watched_seconds": 604_800, "lost_seconds": 0.012, "worst": stalls[0], "stalls": stalls, "resizes": resizes,
            "stalled": {"seconds": 0.012, "count": 3, "longest_seconds": 0.004},
            "account": {"promised_seconds": 1_209_600, "used_seconds": 1_000_000, "idle_seconds": 209_599, "taken_seconds": 1},
        })));
    }
    let place =
        |cpu: u32| json!({"cpu": cpu, "core": cpu & !1, "socket": cpu / 64, "numa": cpu / 64, "uncore": cpu / 64});
    let shared = format!("0-1,{}-127", 2 + 2 * promises);
    let result = json!({
        "node": null, "from": from, "to": to, "last_record": to, "promises": rows, "losses": losses, "incidents": incidents,
        "exemptions": [], "writes": [], "damaged_records": 0,
        "machine": {"topology": {"cpus": (0..128).map(place).collect::<Value>()}, "reserved": "0-1", "shared": shared},
    });
    json!({"text": "", "result": result}).to_string()
}

/// Opens a local page in Chromium with one more flag, and returns what that prints.
pub fn open_in_browser(page: &Path, flag: &str) -> String {
    let (profile, mut chromium) = (tempfile::tempdir().unwrap(), Command::new("chromium"));
    chromium.args("--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking".split(' '));
    chromium.args(["--disable-component-update", "--disable-sync", "--window-size=1200,900", flag]);
    // Chromium does not start as root with its sandbox.
    chromium.args(
        (std::os::unix::fs::MetadataExt::uid(&profile.path().metadata().unwrap()) == 0).then_some("--no-sandbox"),
    );
    let output =
        chromium.arg(format!("--user-data-dir={}", profile.path().display())).arg(page).stdin(Stdio::null()).output();
    let output = output.expect("chromium is missing; `cargo xtask setup` installs it");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
