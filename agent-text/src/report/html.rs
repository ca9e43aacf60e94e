//! The report as one page that needs no network. The template escapes every value.

use agent_engine::journal::{NOT_COVERED, PromiseReport};
use agent_engine::report::{Answer, Loss, NodeReport};
use agent_engine::stalls::Period;
use agent_engine::status::Verdict;
use agent_engine::text::Text;
use agent_engine::time::{Duration, Timestamp, between, format_duration};
use askama::Template;

use super::{Fleet, case_cause, case_size, incident_text, percent};
use crate::Zone;
use crate::cpu_map::CpuMap;
use crate::findings::cpus;

/// A timeline has this many columns, each with the worst verdict of its time, so that a short fault still shows.
const COLUMNS: u32 = 200;
const INCIDENTS_SHOWN: usize = 5;
const STALLS_SHOWN: usize = 3;
const RESIZES_SHOWN: usize = 5;

#[derive(Template)]
#[template(path = "report.html", whitespace = "minimize")]
struct Page<'a> {
    answer: String,
    is_bad: bool,
    facts: Vec<String>,
    /// Container, node, size and cause.
    cases: Vec<[String; 4]>,
    silent: &'a [(Text, Text)],
    nodes: Vec<Node>,
    not_covered: [&'static str; 4],
}

struct Node {
    name: String,
    axis: [String; 2],
    rows: Vec<Row>,
    map: Option<String>,
}

struct Row {
    name: String,
    cpus: String,
    held: String,
    /// Each part's verdict, start and width, in percent.
    parts: Vec<(Verdict, f64, f64)>,
    /// Each mark's symbol and place, in percent.
    marks: Vec<(char, f64)>,
    account: String,
    notes: Vec<String>,
}

impl Fleet<'_> {
    /// The report as one self-contained HTML page.
    pub fn html(&self) -> Result<String, askama::Error> {
        let mut nodes: Vec<_> = self.nodes.iter().filter(|node| !node.report.promises.is_empty()).collect();
        nodes.sort_by_key(|node| node.report.incidents.is_empty());
        let cases = self.summary.worst.iter().map(|case| {
            let node = case.node.as_ref().map(ToString::to_string).unwrap_or_default();
            [case.subject.to_string(), node, case_size(case), case_cause(case, self.zone)]
        });
        let page = Page {
            answer: self.answer(),
            is_bad: self.summary.answer == Answer::No,
            facts: self.facts(),
            cases: cases.collect(),
            silent: self.silent,
            nodes: nodes.into_iter().map(|node| Node::new(node, self.zone)).collect(),
            not_covered: NOT_COVERED,
        };
        page.render()
    }
}

impl Node {
    /// Prepares one node's section of the HTML report.
    fn new(node: &NodeReport, zone: &Zone) -> Self {
        let first = node.report.promises.iter().map(|promise| promise.from).min().unwrap_or(node.report.from);
        let period = Period { from: first.max(node.report.from), to: node.report.to };
        let map = node.machine.as_ref().filter(|machine| !machine.shared.is_empty()).map(|machine| {
            let mut map = CpuMap::new(&machine.shared, &machine.reserved);
            let mut others = &(&machine.topology.online() - &machine.shared) - &machine.reserved;
            for promise in node.report.promises.iter().filter(|promise| promise.to.is_none()) {
                map.own(&promise.subject, &promise.cpus);
                others -= &promise.cpus;
            }
            map.own("other pods", &others);
            map.draw(&machine.topology)
        });
        Self {
            name: node.node.as_ref().map_or("This node".into(), ToString::to_string),
            axis: [period.from, period.to].map(|time| zone.dated(time)),
            rows: node.rows().map(|(promise, loss)| Row::new(node, promise, loss, period, zone)).collect(),
            map,
        }
    }
}

impl Row {
    /// Prepares one promise's row of the HTML report, with its timeline.
    fn new(node: &NodeReport, promise: &PromiseReport, loss: &Loss, period: Period, zone: &Zone) -> Self {
        let resizes = || loss.resizes.iter().filter_map(|resize| Some((resize.stages.first()?.at, resize)));
        let mut marks: Vec<_> = (node.incidents_of(promise).map(|incident| ('✕', incident.opened)))
            .chain(loss.stalls.iter().map(|stall| ('▼', stall.at)))
            .chain(resizes().map(|(at, _)| ('◆', at)))
            .map(|(symbol, at)| (symbol, column(period, at)))
            .collect();
        marks.dedup();

        let mut incidents: Vec<_> = node.incidents_of(promise).collect();
        incidents.sort_by_key(|incident| std::cmp::Reverse(incident.length(period.to)));
        let mut notes: Vec<_> =
            incidents.iter().take(INCIDENTS_SHOWN).map(|one| format!("✕ {}", incident_text(one, zone))).collect();
        notes.extend((incidents.len() > INCIDENTS_SHOWN).then(|| format!("✕ {} incidents in all", incidents.len())));
        notes.extend(loss.stalls.iter().take(STALLS_SHOWN).map(|stall| {
            format!("▼ {} lost at {}: {}", format_duration(stall.length), zone.dated(stall.at), stall.culprit)
        }));
        if loss.stalled.count > STALLS_SHOWN as u64 {
            notes.push(format!(
                "▼ {} stalls in all, which took {}",
                loss.stalled.count,
                format_duration(loss.stalled.time)
            ));
        }
        notes.extend(resizes().rev().take(RESIZES_SHOWN).map(|(at, resize)| {
            format!("◆ resize from {} to {} CPUs at {}: {}", resize.from, resize.to, zone.dated(at), resize.state)
        }));
        notes.extend(promise.unknown_because.iter().map(|why| format!("unknown: {why}")));

        let account = loss.account;
        let share = |part: Duration| 100.0 * part.div_duration_f64(account.promised);
        Self {
            name: promise.subject.to_string(),
            cpus: cpus(&promise.cpus),
            held: promise.seconds.held_share().map_or("–".into(), percent),
            parts: parts(promise, period),
            marks: marks.into_iter().map(|(symbol, column)| (symbol, place(column))).collect(),
            account: if account.promised.is_zero() {
                "not measured".into()
            } else {
                format!(
                    "{:.1}% / {:.1}% / {}",
                    share(account.used),
                    share(account.idle),
                    format_duration(account.taken)
                )
            },
            notes,
        }
    }
}

/// The promise's timeline, as runs of columns with one verdict.
fn parts(promise: &PromiseReport, period: Period) -> Vec<(Verdict, f64, f64)> {
    let mut columns = [None; COLUMNS as usize];
    for stretch in &promise.timeline {
        let (first, last) = (column(period, stretch.from) as usize, column(period, stretch.to) as usize);
        for verdict in columns.iter_mut().take(last + 1).skip(first) {
            *verdict = Verdict::worst(verdict.iter().copied().chain([stretch.verdict]));
        }
    }
    let (mut parts, mut start) = (Vec::new(), 0);
    for run in columns.chunk_by(PartialEq::eq) {
        let width = u32::try_from(run.len()).unwrap_or(COLUMNS);
        parts.extend(run[0].map(|verdict| (verdict, place(start), place(width))));
        start += width;
    }
    parts
}

/// The column of the timeline in which `time` falls.
fn column(period: Period, time: Timestamp) -> u32 {
    let column =
        (between(period.from, time).as_micros() * u128::from(COLUMNS)).checked_div(period.length().as_micros());
    column.and_then(|column| u32::try_from(column).ok()).unwrap_or(COLUMNS).min(COLUMNS - 1)
}

/// Converts a number of columns to a percentage of the timeline's width.
fn place(columns: u32) -> f64 {
    f64::from(columns) * 100.0 / f64::from(COLUMNS)
}
