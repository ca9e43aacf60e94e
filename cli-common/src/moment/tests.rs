//! Times as people copy them.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn now() -> Timestamp {
    "2026-01-05T03:00:00Z".parse().unwrap()
}

fn read(text: &str, zone: &str) -> Result<String, String> {
    parse::read(text, &parse_zone(zone)?.0, now()).map(|written| written.start.time(now()).to_string())
}

#[test]
fn one_moment_reads_the_same_in_every_form() {
    for text in [
        "02:14:07",
        "2:14:07",
        "02:14:07Z",
        "02:14:07 UTC",
        "03:14:07 CET",
        "3:14:07 AM cet",
        "21:14:07-05:00",
        "18:14:07 PST",
        "03:14:07 Europe/Berlin",
        "03:14:07 UTC+1",
        "07:44:07 +0530",
        "2026-01-05 02:14:07",
        "2026-01-05T03:14:07+01:00",
        "2026-01-05 03:14:07 +0100 CET",
        "2026-01-05T03:14:07[Europe/Berlin]",
        "2026-01-05 11:14:07 JST",
        "2026/01/05 02:14:07",
        "Mon Jan  5 03:14:07 CET 2026",
        "Mon, 05 Jan 2026 03:14:07 +0100",
        "1767579247",
        "@1767579247",
        "1767579247000",
        "1767579247000000000",
        "1767579247.0",
        "45m53s",
        "now-2753s",
        "https://grafana.example/d/x?orgId=1&from=1767579247000&to=1767579300000#panel",
        "https://grafana.example/d/x?from=2026-01-05T02:14:07.000Z&to=now&timezone=browser",
        "https://grafana.example/explore?panes=%7B%22a%22:%7B%22range%22:%7B%22from%22:%221767579247000%22%7D%7D%7D",
    ] {
        assert_eq!(read(text, "UTC").as_deref(), Ok("2026-01-05T02:14:07Z"), "{text}");
    }
    assert_eq!(read("03:14:07", "Europe/Berlin").unwrap(), "2026-01-05T02:14:07Z");
    assert_eq!(read("23:50", "UTC").unwrap(), "2026-01-04T23:50:00Z");
    assert_eq!(["2026-01-03", "20260103"].map(|text| read(text, "UTC").unwrap()), ["2026-01-03T00:00:00Z"; 2]);
}

#[test]
fn an_ambiguous_time_is_refused_with_the_reason() {
    for (text, reason) in [
        ("02:14 CST", "-06 and -05 and +08"),
        ("02:14 IST", "ambiguous"),
        ("2025-10-26 02:30 Europe/Berlin", "the clocks changed"),
        ("2025-03-30 02:30 Europe/Berlin", "the clocks changed"),
        ("01/05/2026 02:14", "either order"),
        ("14", "10 digits"),
        ("202601050214", "10 digits"),
        ("02:14 Mars/Olympus", "no time zone"),
        ("https://grafana.example/d/x?orgId=1", "no time range"),
        ("https://grafana.example/d/x?from=now/d&to=now", "not a fixed span"),
        ("25:00", "such as"),
        ("yesterday", "such as"),
        ("", "such as"),
    ] {
        assert!(read(text, "UTC").is_err_and(|why| why.contains(reason)), "{text}: {:?}", read(text, "UTC"));
    }
}

#[test]
fn a_link_gives_its_whole_range_to_either_flag() {
    let link = "https://grafana.example/d/x?from=1767579247000&to=1767579300000";
    let asked = Asked::read(link, None, None, &Zone::UTC).unwrap();
    assert_eq!(asked.when(now()).unwrap().period(now()).length().as_secs(), 53);
    assert_eq!(Asked::read("24h", None, Some(link), &Zone::UTC).unwrap(), asked);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn what_is_sent_to_an_agent_reads_back_the_same(
        text in "[0-9]{1,3}[smhd]|[12][0-9]{9}([0-9]{3})?|(2025-1[0-2]-[12][0-9] )?[01][0-9]:[0-5][0-9]( ?[+-]0[0-9]| Asia/Tokyo)?",
    ) {
        let asked = Asked::read(&text, None, None, &Zone::UTC).unwrap();
        let [(_, since), ..] = asked.parameters();
        prop_assert_eq!(Asked::read(&since.unwrap(), None, None, &Zone::UTC).unwrap(), asked);
    }
}
