//! Journals, stores and snapshots from earlier releases load without loss. Each is written again and compared,
//! because `#[serde(default)]` would let a renamed field load and silently lose its value.

use agent_engine::enforce::{ShieldStore, Store};
use agent_engine::journal::Line;
use agent_engine::judge::Snapshot;
use agent_engine::stalls::WatchRecords;
use serde_json::Value;

use crate::compare::{Keep, assert_kept};
use crate::release;

/// Parses a stored line and drops its checksum, which any new key would change.
fn without_checksum(line: &str) -> Value {
    let mut record: Value = serde_json::from_str(line).unwrap();
    record.as_object_mut().unwrap().remove("sum").unwrap();
    record
}

#[test]
fn a_snapshot_keeps_every_key_and_value() {
    let older = ["held", "widened-neighbour"].map(|name| format!("agent/tests/snapshots/{name}.json"));
    for file in release::files("snapshots", ".json").into_iter().chain(older.map(|file| release::in_checkout(&file))) {
        let rewritten = serde_json::to_value(Snapshot::parse(&release::text(&file)).unwrap()).unwrap();
        assert_kept(Keep::Everything, &release::json(&file), &rewritten, &file);
    }
}

#[test]
fn a_journal_keeps_every_key_and_value() {
    let in_state_dirs = |name| ["repair", "manage"].map(|dir| release::files(dir, name)).concat();
    for file in ["journal.jsonl", "journal.pulse"].into_iter().flat_map(in_state_dirs) {
        for (index, line) in release::text(&file).lines().enumerate() {
            let rewritten = Line::parse(line.as_bytes()).unwrap().sealed();
            assert_kept(Keep::Everything, &without_checksum(line), &without_checksum(&rewritten), (&file, index + 1));
        }
    }
}

#[test]
fn a_store_keeps_every_key_and_value() {
    for file in release::files("manage", "assignments.json") {
        let line = release::text(&file);
        let rewritten = Store::decode(line.as_bytes()).unwrap().encode();
        assert_kept(Keep::Everything, &without_checksum(&line), &without_checksum(&rewritten), &file);
    }
}

#[test]
fn a_stall_journal_keeps_every_key_and_value() {
    for file in ["repair/stalls", "manage/stalls"].into_iter().flat_map(|dir| release::files_of_any(dir, ".jsonl")) {
        for (index, line) in release::text(&file).lines().enumerate() {
            let mut records = WatchRecords::default();
            records.read(line.as_bytes());
            let (stored, mut rewritten) =
                (without_checksum(line), without_checksum(&records.iter().next().unwrap().line()));
            // A later version only adds keys.
            rewritten["v"] = stored["v"].clone();
            assert_kept(Keep::Everything, &stored, &rewritten, (&file, index + 1));
        }
    }
}

#[test]
fn a_shield_store_keeps_every_key_and_value() {
    for file in release::files_of_any("repair", "shield.json") {
        let line = release::text(&file);
        let rewritten = ShieldStore::decode(line.as_bytes()).unwrap().encode();
        assert_kept(Keep::Everything, &without_checksum(&line), &without_checksum(&rewritten), &file);
    }
}

/// Calls the library with the release's own period, because `pinwarden report` takes its period from the clock.
#[test]
fn a_journal_gives_the_same_report() {
    for file in ["repair", "manage"].into_iter().flat_map(|dir| release::files(dir, "report.json")) {
        let released = release::json(&file);
        let [from, to] = ["from", "to"].map(|key| released[key].as_str().unwrap().parse().unwrap());
        let report = pinwarden::journal::read(file.parent().unwrap()).unwrap().report(from, to);
        assert_kept(Keep::Results, &released, &serde_json::to_value(report).unwrap(), &file);
    }
}
