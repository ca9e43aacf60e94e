//! The report as a spreadsheet, with a row for each promise.

use agent_engine::time::Duration;

use super::{Fleet, incident_text};

const HEADER: [&str; 21] = [
    "node",
    "namespace",
    "pod",
    "container",
    "cpus",
    "from",
    "to",
    "held_percent",
    "watched_percent",
    "held_seconds",
    "settling_seconds",
    "broken_seconds",
    "unknown_seconds",
    "exempt_seconds",
    "incidents",
    "stalls",
    "lost_seconds",
    "used_seconds",
    "idle_seconds",
    "taken_seconds",
    "cause",
];

impl Fleet<'_> {
    /// The report as CSV, a row for each promise. A node that did not answer has a row with only its name and the
    /// reason.
    pub fn csv(&self) -> Result<String, ::csv::Error> {
        let mut sheet = ::csv::WriterBuilder::new().quote_style(::csv::QuoteStyle::NonNumeric).from_writer(Vec::new());
        sheet.write_record(HEADER)?;
        let seconds = |span: Duration| format!("{:.6}", span.as_secs_f64());
        let percent =
            |share: Option<f64>| share.map(|share| super::percent(share).replace('%', "")).unwrap_or_default();
        for node in self.nodes {
            for (promise, loss) in node.rows() {
                let (subject, time, account) = (&promise.subject, promise.seconds, loss.account);
                let longest = node.incidents_of(promise).max_by_key(|incident| incident.length(node.report.to));
                let cause = longest
                    .map(|incident| incident_text(incident, self.zone))
                    .or(loss.culprit.as_ref().map(ToString::to_string));
                let mut row = vec![
                    node.node.as_ref().map(ToString::to_string).unwrap_or_default(),
                    subject.namespace.to_string(),
                    subject.pod.to_string(),
                    subject.container.to_string(),
                    // A spreadsheet takes a bare 2-3 for a date.
                    format!("[{}]", promise.cpus),
                    format!("{:.0}", self.zone.at(promise.from)),
                    promise.to.map(|to| format!("{:.0}", self.zone.at(to))).unwrap_or_default(),
                ];
                row.extend([time.held_share(), time.watched_share()].map(percent));
                row.extend([time.held, time.settling, time.broken, time.unknown, time.exempt].map(seconds));
                row.push(node.incidents_of(promise).count().to_string());
                let measured = [loss.lost, account.used, account.idle, account.taken].map(seconds);
                let was_watched = !loss.watched.is_zero() || !loss.lost.is_zero();
                let measured = [loss.stalled.count.to_string()].into_iter().chain(measured);
                row.extend(measured.map(|cell| if was_watched { cell } else { String::new() }));
                row.push(cause.unwrap_or_default());
                sheet.write_record(row.into_iter().map(as_text))?;
            }
        }
        for (node, why) in self.silent {
            let mut row = [const { String::new() }; HEADER.len()];
            (row[0], row[HEADER.len() - 1]) = (node.to_string(), format!("unknown: {why}"));
            sheet.write_record(row.map(as_text))?;
        }
        sheet.flush()?;
        Ok(String::from_utf8_lossy(sheet.get_ref()).into_owned())
    }
}

/// Escapes a CSV cell against spreadsheet formulas, with an apostrophe at its start or after a semicolon, which is the
/// separator in many locales.
fn as_text(cell: String) -> String {
    let starts_formula =
        |part: &str| part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    if !cell.split(';').any(starts_formula) {
        return cell;
    }
    cell.split(';')
        .map(|part| if starts_formula(part) { format!("'{part}") } else { part.into() })
        .collect::<Vec<_>>()
        .join(";")
}
