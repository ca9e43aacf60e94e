use serde_json::json;

use super::*;
use crate::ids::ContainerKey;
use crate::kubelet::config::CpuPolicy;

const HEAD: &str = r#""policyName":"static","defaultCpuSet":"0-1""#;
const ENTRIES: &str = r#""entries":{"p":{"a":"2","b":"9-10"}}"#;
const POD_ENTRIES: &str = r#""podEntries":{"p":{"cpuSet":"2,9-10"}}"#;

/// Wraps `data` in a v4 checkpoint with a valid checksum.
fn v4(data: &str) -> String {
    json!({"data": data, "dataChecksum": checksum::of_string(data)}).to_string()
}

#[test]
fn the_format_is_told_from_shape_and_checksum() {
    use {Checksum::*, Format::*};
    for (text, format, checksum) in [
        // What every kubelet under policy none writes.
        (r#"{"policyName":"none","defaultCpuSet":"","checksum":1353318690}"#.to_owned(), V2, Valid),
        (r#"{"policyName":"none","defaultCpuSet":"","checksum":3242152201}"#.to_owned(), V1, Valid),
        (format!(r#"{{{HEAD},"entries":{{"f00d":"2-3"}},"checksum":840459271}}"#), V1, Valid),
        (format!(r#"{{{HEAD},{ENTRIES},"checksum":632662548}}"#), V2, Valid),
        (format!(r#"{{{HEAD},{ENTRIES},"checksum":589982624}}"#), V2, Valid),
        (format!(r#"{{{HEAD},{ENTRIES},"checksum":3070847858}}"#), V3, Valid),
        (format!(r#"{{{HEAD},{ENTRIES},{POD_ENTRIES},"checksum":2557470416}}"#), V3, Valid),
        (format!(r#"{{{HEAD},{ENTRIES},"checksum":632662548,"note":"ignored"}}"#), V2, Valid),
        (format!(r#"{{{HEAD},{ENTRIES},"checksum":7}}"#), V2, Invalid),
        (format!("{{{HEAD},{ENTRIES}}}"), V2, Absent),
        (format!("{{{HEAD},{ENTRIES},{POD_ENTRIES}}}"), V3, Invalid),
        (v4(&format!("{{{HEAD},{ENTRIES}}}")), V4, Valid),
        (v4(&format!(r#"{{{HEAD},"note":"ignored"}}"#)), V4, Valid),
        (v4(&format!(r#"{{{HEAD},"note":"ignored"}}"#)).replace("0-1", "0-2"), V4, Invalid),
        (v4(&format!("{{{HEAD},{ENTRIES}}}")).replace("9-10", "9-11"), V4, Invalid),
    ] {
        let checkpoint = decode(&text).unwrap();
        assert_eq!((checkpoint.format, checkpoint.checksum), (format, checksum), "{text}");
    }
}

#[test]
fn case_and_layout_make_no_difference() {
    let clean = format!(r#"{{{HEAD},{ENTRIES},"checksum":632662548}}"#);
    let indented = serde_json::to_string_pretty(&serde_json::from_str::<serde_json::Value>(&clean).unwrap()).unwrap();
    for variant in [indented.replace('\n', "\r\n"), clean.replace("CpuSet", "CPUSet").replace("entries", "Entries")] {
        assert_eq!(decode(&variant), decode(&clean));
    }
}

#[test]
fn a_foreign_or_future_shape_never_reads_as_nothing_pinned() {
    for text in [
        "{}".to_owned(),
        "[]".to_owned(),
        "null".to_owned(),
        r#"{"policyName":"None","machineState":{},"checksum":4236770233}"#.to_owned(),
        format!(r#"{{"version":5,{HEAD},{ENTRIES}}}"#),
        format!(r#"{{{HEAD},"assignments":{{"p":{{"a":"2"}}}}}}"#),
        format!(r#"{{{HEAD},"payload":"AAEC","checksum":0}}"#),
        format!(r#"{{{HEAD},"entries":{{"p":{{"a":{{"cpus":"2"}}}}}}}}"#),
        format!(r#"{{{HEAD},"entries":[]}}"#),
        format!(r#"{{{HEAD},"data":{{{ENTRIES}}}}}"#),
        v4(r#"{"entries":{}}"#),
        v4(&format!(r#"{{{HEAD},"claims":[{{"cpus":"2"}}]}}"#)),
    ] {
        assert!(matches!(decode(&text), Err(StateError::UnknownFormat(_))), "{text}");
    }
}

#[test]
fn a_torn_file_or_a_wild_cpu_list_is_damaged() {
    let whole = format!("{{{HEAD},{ENTRIES}}}");
    let torn = (0..whole.len()).map(|end| whole[..end].to_owned());
    for text in torn.chain([whole.replace("9-10", "0-4000000000"), format!(r#"{{{HEAD},"dataChecksum":1}}"#)]) {
        assert!(matches!(decode(&text), Err(StateError::Damaged(_))), "{text}");
    }
}

#[test]
fn encoding_gives_back_what_was_decoded() {
    let v2 = format!(r#"{{{HEAD},{ENTRIES},"checksum":632662548}}"#);
    assert_eq!(encode_v2(CpuPolicy::Static, &decode(&v2).unwrap().assignments), v2);

    let data = format!(r#"{{{HEAD},{ENTRIES},{POD_ENTRIES},"baselines":{{"p":{{"b":{{"baseline":"9"}}}}}}}}"#);
    let checkpoint = decode(&v4(&data)).unwrap();
    let grown = checkpoint.assignments.get(&ContainerKey { pod: "p".into(), container: "b".into() }).unwrap();
    assert_eq!(grown.baseline, "9".parse().ok());
    let encoded = encode_v4(CpuPolicy::Static, &checkpoint.assignments);
    assert!(encoded.starts_with(v2.trim_end_matches('}')) && encoded.contains(&json!(data).to_string()), "{encoded}");
    assert_eq!(decode(&encoded).unwrap(), checkpoint);
}
