//! Scenarios as people write them, and as they get them wrong.

use crate::alloc::tests::{brief, try_run, two_nodes};

const EXAMPLE: &str = include_str!("../../../examples/resize.yaml");
const POD: &str = "apiVersion: v1\nkind: Pod\nmetadata: {name: y, labels: {version: 1}}\nspec:\n  containers:\n  \
                   - {name: c, image: app, resources: {limits: {cpu: 2, memory: 1Gi}}}\n";

/// Runs a scenario on the two-node machine, and summarises each step in one line.
fn briefs(text: &str) -> Vec<String> {
    try_run(&two_nodes(), text).unwrap().iter().map(brief).collect()
}

#[test]
fn the_example_tells_its_story() {
    let expected = [
        "applied l1=4-5",
        "infeasible topology_affinity l1=4-5",
        "applied",
        "applied l1=4-7",
        "infeasible below_baseline l1=4-7",
    ];
    assert_eq!(briefs(EXAMPLE), expected);
}

#[test]
fn every_spelling_reads_the_same() {
    let short = |cpu: &str| format!("steps:\n  - admit: {{pod: y, containers: [{{name: c, cpu: {cpu}}}]}}\n");
    let json = r#"{"steps": [{"admit": {"pod": "y", "containers": [{"name": "c", "cpu": 2.0}]}}]}"#;
    for text in [
        short("2"),
        short("'2'"),
        short("2.0"),
        short("2000m"),
        format!("# a comment\n---\n{}...\n---\n", short("2")).replace('\n', "\r\n"),
        json.replace(' ', "\n\t"),
        format!("{{\"rules\": \"1.36\"}}\n{json}"),
        POD.to_owned(),
        format!("apiVersion: v1\nkind: Service\n---\n{POD}"),
        format!("steps:\n- admit:\n    {}", POD.replace('\n', "\n    ")),
    ] {
        assert_eq!(briefs(&text), ["applied c=0-1"], "{text}");
    }
}

#[test]
fn an_error_names_its_place() {
    let held = |pod: &str, cpus: &str| format!("{{pod: {pod}, container: c{cpus}, cpus: '{cpus}'}}");
    let row = "{cpu: 0, core: 0, socket: 0, numa: 0}";
    let doubling = |level: usize| format!("a{}: &a{0} [*a{level}, *a{level}]\n", level + 1);
    for (text, expected) in [
        ("# nothing".to_owned(), "no scenario"),
        ("stpes: []".to_owned(), "unknown field `stpes`"),
        ("steps: [".to_owned(), "line 1"),
        (r#"{"steps": [], "steps": []}"#.to_owned(), "duplicate"),
        ("rules: '1.99'".to_owned(), "rules: \"1.99\""),
        ("rules: '1.36'\n---\nrules: '1.38'".to_owned(), "document 2: rules"),
        (
            "steps: [{admit: {pod: a, containers: [{name: c, cpus: 2}]}}]".to_owned(),
            "steps[0].admit.containers[0].cpus",
        ),
        ("steps: [{admit: {pod: a, containers: [{name: c, cpu: two}]}}]".to_owned(), "containers[0].cpu: \"two\""),
        ("steps: [{admit: {pod: a, containers: [{name: c}]}}]".to_owned(), "containers[0]: missing field `cpu`"),
        ("steps: [{evict: {pod: a}}]".to_owned(), "steps[0].evict: unknown step"),
        ("steps: [{remove: {pod: \"a\\e[2J\"}}]".to_owned(), "steps[0]: pod a\\u{1b}[2J is not in"),
        (format!("{POD}---\n{POD}"), "document 2: Pod y: pod y is on the node already"),
        ("kubelet: {reservedSystemCpus: '0'}".to_owned(), "kubelet spells this reservedSystemCPUs"),
        ("kubelet: {reservedSystemCPUs: '12'}".to_owned(), "kubelet: reservedSystemCPUs: CPUs 12"),
        ("kubelet: {cpuManagerPolicyOptions: {full-pcpus-only: yes}}".to_owned(), "not true or false"),
        (
            "kubelet: {cpuManagerPolicyOptions: {full-pcpus-only: t, distribute-cpus-across-cores: t}}".to_owned(),
            "distribute-cpus-across-cores cannot be combined with full-pcpus-only",
        ),
        (
            format!("assigned: [{}, {}]", held("a", "1-2"), held("b", "2-3")),
            "assigned[1]: CPUs 2 are assigned to pod a",
        ),
        (
            format!("assigned: [{}, {}]", held("a", "1-2"), held("a", "2-3")),
            "assigned[1]: CPUs 2 are assigned to pod a",
        ),
        (format!("assigned: [{}]", held("a", "11-12")), "assigned[0]: CPUs 12 are not in the topology"),
        (format!("topology: [{row}, {row}]"), "topology[1]: CPU 0 is listed twice"),
        (format!("steps: [{}]", "{remove: {pod: a}},".repeat(10_001)), "limit of 10000"),
        ("#".repeat(5 << 20), "limit of 4 MiB"),
        (format!("a0: &a0 x\n{}", (0..40).map(doubling).collect::<String>()), "aliases"),
        (format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(1_000)), "aliases"),
    ] {
        let error = try_run(&two_nodes(), &text).unwrap_err().to_string();
        assert!(error.contains(expected), "{error:?} lacks {expected:?}");
    }
}
