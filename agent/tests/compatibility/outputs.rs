//! Commands give the exit status and the JSON that the release gave for the same input.
//!
//! Each line of a release's `outputs.jsonl` is a command that was run in its folder:
//!
//! | Key | Holds |
//! | --- | --- |
//! | `arguments` | The command line. `EMPTY` stands for an empty directory |
//! | `agent`, `journal` | The snapshot that an agent serves to it, and the directory with that agent's journal |
//! | `keys_only` | That the values depend on the time or the machine |
//! | `code`, `output` | What the release answered |

use std::fs;
use std::process::Command;
use std::time::Duration;

use serde_json::Value;

use crate::compare::{Keep, assert_kept};
use crate::release;
use crate::support::Agent;

#[test]
fn commands_answer_as_before() {
    for folder in release::folders() {
        for case in release::json_lines(&folder.join("outputs.jsonl")) {
            let path = |key: &str| case[key].as_str().map(|file| folder.join(file));
            let agent = path("agent").map(|snapshot| Agent::serve(&release::text(&snapshot), Duration::ZERO));
            if let Some((agent, journal)) = agent.as_ref().zip(path("journal")) {
                for file in ["journal.jsonl", "journal.pulse"] {
                    fs::copy(journal.join(file), agent.state_dir.path().join(file)).unwrap();
                }
            }
            let (arguments, empty) = (case["arguments"].as_str().unwrap(), tempfile::tempdir().unwrap());

            let mut command = Command::new(env!("CARGO_BIN_EXE_pinwarden"));
            command.current_dir(&folder).env_clear().env("PINWARDEN_OUTPUT", "json");
            command.args(arguments.split(' ').map(|word| word.replace("EMPTY", empty.path().to_str().unwrap())));
            command.envs(agent.as_ref().map(|agent| ("PINWARDEN_STATE_DIR", agent.state_dir.path())));
            let ended = command.output().unwrap();

            let what = (&folder, arguments, String::from_utf8_lossy(&ended.stderr));
            assert_eq!(case["code"], ended.status.code().unwrap(), "{what:?}");
            let keep = if case["keys_only"] == true { Keep::Keys } else { Keep::Results };
            assert_kept(keep, &case["output"], &serde_json::from_slice(&ended.stdout).unwrap(), what);
        }
    }
}

/// Checks only the output's keys: `pinwarden release` changes the node, so it runs only in the lab.
#[test]
fn release_keeps_its_keys() {
    let today = serde_json::to_value(pinwarden::enforce::Released::default()).unwrap();
    for file in release::files("manage", "release.json") {
        let Value::Object(released) = release::json(&file) else { panic!("{} is no object", file.display()) };
        for key in released.keys() {
            assert!(today.get(key).is_some(), "`release` has lost {key}");
        }
    }
}
