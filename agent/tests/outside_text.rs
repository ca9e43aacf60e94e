//! Untrusted names and values can neither inject terminal escapes nor flood the output of commands that read a file.

use std::io::{Seek, Write};
use std::process::Command;

use serde_json::{Map, Value, json};

const HELD: &str = include_str!("snapshots/held.json");
const INVISIBLE_CHARACTERS: &str = "a\u{7f}\u{9b}\u{202e}\u{ad}\u{e0041}";

/// Runs `pinwarden` with `input` on standard input, and returns its standard output and standard error together.
fn run(arguments: &[&str], input: &Value) -> anyhow::Result<String> {
    let mut file = tempfile::tempfile()?;
    // YAML allows these characters only as escapes.
    file.write_all(input.to_string().replace('\u{7f}', r"\u007f").replace('\u{9b}', r"\u009b").as_bytes())?;
    file.rewind()?;
    let output = Command::new(env!("CARGO_BIN_EXE_pinwarden")).args(arguments).stdin(file).output()?;
    Ok(String::from_utf8([output.stdout, output.stderr].concat())?)
}

/// A kubelet checkpoint with `name` as its policy and as one pod and container.
fn checkpoint(name: &str) -> Value {
    let mut entries: Map<_, _> = (1..100).map(|cpu| (format!("p{cpu}"), json!({"c": cpu.to_string()}))).collect();
    entries.insert(name.into(), json!({name: "100"}));
    json!({"policyName": name, "defaultCpuSet": "0", "entries": entries})
}

/// The `HELD` snapshot with one field of its view set to `value`.
fn snapshot(key: &str, value: &str) -> Value {
    let mut snapshot: Value = serde_json::from_str(HELD).unwrap_or_default();
    snapshot["view"][key] = value.into();
    snapshot
}

/// A `simulate` scenario that admits one pod, with `name` for the pod and its container.
fn scenario(name: &str) -> Value {
    let cpu = |cpu| json!({"cpu": cpu, "core": cpu, "socket": 0, "numa": 0, "uncore": 0});
    let admit = json!({"pod": name, "containers": [{"name": name, "cpu": "1"}]});
    json!({"topology": [cpu(0), cpu(1)], "steps": [{"admit": admit}]})
}

#[test]
fn json_has_escapes_for_what_is_not_seen() {
    for (command, input) in [
        ("checkpoint", checkpoint(INVISIBLE_CHARACTERS)),
        ("replay", snapshot("node", INVISIBLE_CHARACTERS)),
        ("simulate", scenario(INVISIBLE_CHARACTERS)),
    ] {
        let output = run(&[command, "-", "--output", "json"], &input).unwrap();
        assert!(output.contains(r"a\u007f\u009b\u202e\u00ad\udb40\udc41"), "{command}: {output}");
        assert!(!output.contains(|character| INVISIBLE_CHARACTERS[1..].contains(character)), "{command}: {output}");
    }
}

#[test]
fn text_cuts_what_is_long() {
    for long in ["x".repeat(60_000), "x ".repeat(30_000), "\u{202e}".repeat(20_000)] {
        for (arguments, input) in [
            (["checkpoint", "-"], checkpoint(&long)),
            (["checkpoint", "-"], json!({"policyName": "static", "defaultCpuSet": long})),
            (["replay", "-"], snapshot("node", &long)),
            (["replay", "-"], snapshot("containers", &long)),
            (["simulate", "-"], scenario(&long)),
            (["simulate", "-"], json!({&long: 1})),
            (["simulate", "-"], json!({"rules": long, "steps": long})),
            (["simulate", &long], Value::Null),
            (["explain", &long], Value::Null),
        ] {
            let output = run(&arguments, &input).unwrap();
            assert!(output.len() < 6000, "{} printed {} bytes", arguments[0], output.len());
            let quotes_nothing = output.len() < 200;
            assert!((quotes_nothing || output.contains('…')) && !output.contains('\u{202e}'), "{output}");
        }
    }
}

#[test]
fn the_longest_name_that_kubernetes_allows_is_shown_whole() {
    let name = "x".repeat(253);
    assert!(run(&["checkpoint", "-"], &checkpoint(&name)).unwrap().contains(&name));
}
