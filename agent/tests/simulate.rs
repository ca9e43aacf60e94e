//! `pinwarden simulate` as a user runs it.

use std::io::{Seek, Write};
use std::process::{Command, Output};

use serde_json::{Value, json};

const EXAMPLE: &str = include_str!("../../examples/resize.yaml");

/// Runs `pinwarden simulate` with `scenario` on standard input.
fn simulate(scenario: &str, format: &str) -> std::io::Result<Output> {
    let mut input = tempfile::tempfile()?;
    input.write_all(scenario.as_bytes())?;
    input.rewind()?;
    Command::new(env!("CARGO_BIN_EXE_pinwarden")).args(["simulate", "-", "--output", format]).stdin(input).output()
}

#[test]
fn a_refusal_is_an_answer_and_keeps_its_field_names() {
    let output = simulate(EXAMPLE, "json").unwrap();
    assert_eq!(output.status.code(), Some(0));
    let step = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["steps"][1];
    let expected = json!({
        "outcome": "infeasible", "reason": "topology_affinity", "cpus": {"l1": "4-5"}, "shared": "0-1",
        "exact": true, "retried": [], "would_fit_without": ["batch"],
    });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&step[field], value, "{field}");
    }
}

#[test]
fn names_stay_text() {
    let output = simulate(&EXAMPLE.replace("pod: du", r#"pod: "d\e[2Ju""#), "text").unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains(r"d\u{1b}[2Ju/l1") && !text.contains('\x1b'), "{text}");
}

#[test]
fn a_late_error_prints_no_partial_result() {
    let output = simulate(&format!("{EXAMPLE}  - remove: {{pod: typo}}\n"), "json").unwrap();
    assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0));
    assert!(String::from_utf8(output.stderr).unwrap().contains("standard input: steps[5]: pod typo"));
}
