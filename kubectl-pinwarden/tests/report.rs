//! The fleet's report, from simulated agents whose pods and processes have hostile names.

#[expect(dead_code, reason = "no agent here gives a status")]
mod cluster;
#[path = "cluster/week.rs"]
#[allow(clippy::unwrap_used, clippy::expect_used, reason = "a failure here is a failure of the test")]
mod week;

use std::time::Duration;

use serde_json::Value;

use self::cluster::{Agent, Cluster};

const HOSTILE: &str = "</pre></table>\"'><script>document.title='run'</script><img src=x onerror=alert(1)><!--";

fn fleet() -> Cluster {
    let agent = Agent::Answering(week::report(2, HOSTILE), Duration::ZERO);
    Cluster::start(vec![agent.clone(), agent, Agent::Absent])
}

#[test]
fn the_page_shows_hostile_names_as_text_in_chromium() {
    let page = tempfile::Builder::new().suffix(".html").tempfile().unwrap();
    std::fs::write(&page, fleet().run("report --output html").stdout).unwrap();
    let document = week::open_in_browser(page.path(), "--dump-dom");
    assert!(
        ["<script", "<img", "<!--", "http:", "https:"].iter().all(|markup| !document.contains(markup)),
        "{document}"
    );
    assert!(document.contains("<title>Exclusive CPUs: No: 2 of 4 promises were broken.</title>"), "{document}");
    assert!(
        document.contains("ran/&lt;/pre&gt;&lt;/table&gt;\"'&gt;&lt;script&gt;")
            && document.contains("n2: it has no agent")
    );
    assert_eq!(["<section>", "<pre>", "class=\"bar\""].map(|part| document.matches(part).count()), [2, 2, 4]);
}

#[test]
fn each_format_has_every_node_and_a_silent_one_exits_3() {
    let cluster = fleet();
    let [text, sheet, json] = ["text", "csv", "json"].map(|format| cluster.run(&format!("report -o {format}")));
    assert_eq!([&text, &sheet, &json].map(|output| output.status.code()), [Some(3); 3]);
    assert!(
        text.stdout.starts_with(b"No: 2 of 4 promises were broken.\nHeld for 99.969% of the watched time; 100% of")
    );
    assert_eq!(String::from_utf8(sheet.stdout).unwrap().lines().count(), 6);
    let json: Value = serde_json::from_slice(&json.stdout).unwrap();
    assert!(json["summary"]["answer"] == "no" && json["items"][1]["result"]["promises"][1]["cpus"] == "4-5", "{json}");
}

#[test]
fn an_agent_that_cannot_limit_its_report_is_left_out_of_a_tenants() {
    let text = String::from_utf8(fleet().run("report -n other").stdout).unwrap();
    assert!(text.contains("n0 is unknown: its agent is too old") && !text.contains("ran/"), "{text}");
}
