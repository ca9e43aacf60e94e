//! A node's CPU map, verdicts and findings.

use agent_engine::kubelet::config::CpuPolicy;
use agent_engine::status::{Authority, ContainerStatus, ResizeState, StallStatus, Status, Verdict};
use agent_engine::text::Text;
use agent_engine::time::format_duration;
use agent_engine::view::{Mode, SourceState};
use strum::IntoEnumIterator;

use crate::cpu_map::CpuMap;
use crate::findings::{blindness, cpus, stories};
use crate::stalls::brief_stall;
use crate::table::table;

/// The text that `status` prints.
pub fn status_text(status: &Status) -> String {
    let policy = status.policy.map_or("unknown".into(), |policy| policy.to_string());
    let mut lines: Vec<String> = blindness(&status.blind).collect();
    lines.push(format!("{} at {:.0}, mode {}, kubelet policy {policy}", status.node, status.at, status.mode));
    lines.push(summary(status));

    // With no assignments to go by, a map would show every CPU as nobody's.
    if !status.topology.cpus.is_empty() && (!status.shared.is_empty() || !status.containers.is_empty()) {
        let mut map = CpuMap::new(&status.shared, &status.reserved);
        status.containers.iter().for_each(|container| map.own(&container.subject, &container.promise));
        lines.push(format!("\n{}", map.draw(&status.topology).trim_end()));
    }
    if !status.containers.is_empty() {
        let header = ["CONTAINER", "VERDICT", "AUTHORITY", "PROMISE", "EFFECTIVE", "LOST", "WORST STALL", "NOTE"]
            .map(String::from);
        let rows = Verdict::WORST_FIRST.into_iter().flat_map(|verdict| with_verdict(status, verdict)).map(row);
        lines.push(String::new());
        lines.extend(table([header].into_iter().chain(rows)));
    }
    lines.extend(stories(&status.findings, &status.incidents_opened, status.at, &crate::Zone::UTC));

    // One cause, such as missing privileges, can take down several sources. It is shown once.
    let is_shown = |reason: &Text| {
        status.blind_sources.iter().any(|source| status.sources.get(source) == Some(&SourceState::Down(reason.clone())))
    };
    let down = status.sources.iter().filter_map(|(source, state)| match state {
        SourceState::Down(reason) if !is_shown(reason) => Some([format!("  {source}"), reason.to_string()]),
        _ => None,
    });
    let down = table(down);
    if !down.is_empty() {
        lines.push("\nSources that are down".into());
        lines.extend(down);
    }
    lines.join("\n")
}

/// The containers that have this verdict.
fn with_verdict(status: &Status, verdict: Verdict) -> impl Iterator<Item = &ContainerStatus> {
    status.containers.iter().filter(move |container| container.verdict == verdict)
}

/// One line that counts the promises by verdict, or says why there are none.
fn summary(status: &Status) -> String {
    if !status.containers.is_empty() {
        let counts = Verdict::WORST_FIRST.map(|verdict| (with_verdict(status, verdict).count(), verdict));
        let counts = counts.iter().filter(|(count, _)| *count > 0).map(|(count, verdict)| format!("{count} {verdict}"));
        return format!("Promises: {}", counts.collect::<Vec<_>>().join(", "));
    }
    let is_here = |authority: Authority| authority.source().is_some_and(|source| status.sources.contains_key(&source));
    if !status.blind.is_empty() {
        "It is not known which containers have exclusive CPUs."
    } else if status.policy == Some(CpuPolicy::None) && status.mode != Mode::Manage && !Authority::iter().any(is_here) {
        "Under policy none kubelet promises no exclusive CPUs, and no other allocator was found, so nothing was verified."
    } else {
        "No running container has exclusive CPUs, so nothing was verified."
    }
    .into()
}

/// A container's row in the table that `status` prints.
fn row(container: &ContainerStatus) -> [String; 8] {
    let unfinished =
        container.resizes.last().filter(|resize| !matches!(resize.state, ResizeState::Done | ResizeState::Replaced));
    let resize = unfinished.map(|resize| format!("resize {} → {} {}", resize.from, resize.to, resize.state));
    let notes: Vec<String> = container.reason.iter().map(ToString::to_string).chain(resize).collect();
    [
        container.subject.to_string(),
        container.verdict.to_string(),
        container.authority.map_or("-".into(), |authority| authority.to_string()),
        cpus(&container.promise),
        cpus(&container.effective),
        container.stalls.as_ref().map_or("-".into(), |stalls| format_duration(stalls.lost())),
        container.stalls.as_ref().and_then(StallStatus::longest).map_or("-".into(), brief_stall),
        notes.join("; "),
    ]
}

#[cfg(test)]
mod tests {
    use agent_engine::view::Source;

    use super::*;
    use crate::samples::{finding, held};

    #[test]
    fn one_cause_is_one_story_however_many_pods_it_hits() {
        let mut status = held();
        status.findings = vec![finding("noise", "du-7", None), finding("escape", "du-7", Some(1))];
        status.findings.extend((0..40).map(|pod| finding("cpuset_drift", &format!("du-{pod}"), Some(1))));
        let expected = r#"
Incident since 2026-01-05T03:02:11Z, 6 min 4 s so far
  cause          tuned\u{1b}[2J (pid 812, /system.slice/tuned.service) wrote "0-7"
  cpuset_drift   ran/du-0/l1: evidence of cpuset_drift
                 ran/du-1/l1: evidence of cpuset_drift
                 ran/du-2/l1: evidence of cpuset_drift
                 and 37 more, in --output json
  escape         ran/du-7/l1: evidence of escape
  next step      mend cpuset_drift

Advisories
  noise          ran/du-7/l1: evidence of noise
  next step      mend noise"#;
        assert!(status_text(&status).ends_with(expected), "{}", status_text(&status));
        assert!(status_text(&held()).contains("1 held") && !status_text(&held()).contains("Incident"));
    }

    #[test]
    fn blindness_comes_first_and_is_never_shown_as_nothing_pinned() {
        let sources = [(Source::Checkpoint, "torn"), (Source::Pods, "away")];
        let sources = sources.map(|(source, reason)| (source, SourceState::Down(reason.into()))).into();
        let text = status_text(&Status {
            blind: vec!["checkpoint: torn".into()],
            blind_sources: [Source::Checkpoint].into(),
            sources,
            ..Status::default()
        });
        assert!(
            text.starts_with("CANNOT VERIFY: checkpoint: torn\n") && text.ends_with("down\n  pods  away"),
            "{text}"
        );
        assert!(!text.contains("No running container"));
        assert!(status_text(&Status::default()).contains("No running container"));
    }
}
