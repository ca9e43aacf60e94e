//! The tables of `lscpu -p` and `lscpu -e`, whose headings are the same in every locale.

use super::Cells;

struct Table {
    columns: Vec<String>,
    has_commas: bool,
    rows: Vec<Cells>,
}

impl Table {
    /// Starts an empty table if `line` is the heading of `lscpu`'s columns.
    fn headed_by(line: &str) -> Option<Self> {
        let has_commas = line.contains(',');
        let columns = split(line.strip_prefix('#').filter(|_| has_commas).map_or(line, str::trim_start), has_commas);
        let is_name =
            |name: &String| name.chars().all(|letter| letter.is_ascii_alphanumeric() || ":%".contains(letter));
        let is_heading = columns.iter().all(|name| is_name(name) && !name.ends_with(':'))
            && ["cpu", "core"].iter().all(|name| columns.iter().any(|column| column == name));
        is_heading.then_some(Self { columns, has_commas, rows: Vec::new() })
    }
}

/// Splits a line of `lscpu`'s table into cells.
fn split(line: &str, has_commas: bool) -> Vec<String> {
    let cells: Vec<_> = if has_commas { line.split(',').collect() } else { line.split_whitespace().collect() };
    cells.into_iter().map(str::to_lowercase).collect()
}

/// The cells of the table in `text`; `None` if it has none. A prompt or lscpu's summary may stand around it.
pub(super) fn cells(text: &str) -> Option<Result<Vec<Cells>, String>> {
    let (mut tables, mut stray) = (Vec::<Table>::new(), None);
    for (number, whole) in (1..).zip(text.lines()) {
        let line = whole.trim();
        if ["apiVersion:", "kind:", "steps:", "{"].iter().any(|start| whole.starts_with(start)) {
            return None;
        } else if let Some(table) = Table::headed_by(line) {
            tables.push(table);
            stray = None;
            continue;
        }
        let Some(table) = tables.last_mut().filter(|_| !line.is_empty() && !line.starts_with('#')) else { continue };
        let cells = split(line, table.has_commas);
        let is_row = line.starts_with(|first: char| first.is_ascii_digit() || first == ',');
        let is_offline =
            cells.iter().any(|cell| cell == "-") || cells.iter().skip(1).all(String::is_empty) && cells.len() > 2;
        let is_cut = is_row && cells.len() < table.columns.len() && !is_offline || line.starts_with(['.', '…']);
        if let Some(number) = stray.filter(|_| is_row).or(is_cut.then_some(number)) {
            return Some(Err(format!("line {number} is not a whole row of lscpu's table; give all of its output")));
        } else if is_row {
            table.rows.push(table.columns.iter().cloned().zip(cells).collect());
        } else {
            stray = stray.or(Some(number));
        }
    }
    let is_row = |line: &str| line.contains(',') && line.chars().all(|letter| letter.is_ascii_digit() || letter == ',');
    if tables.is_empty() && text.lines().next().is_some_and(|first| is_row(first.trim())) {
        return Some(Err("lscpu's rows need its comment that names the columns; give all of its output".into()));
    }
    // A comment in YAML can look like a heading.
    if stray.is_some() && tables.iter().all(|table| table.rows.is_empty()) {
        return None;
    }
    let count = tables.first()?.rows.len();
    if tables.iter().any(|table| table.rows.len() != count) {
        return Some(Err("it has lscpu's tables of several machines; give one".into()));
    }
    Some(Ok(tables.swap_remove(0).rows))
}
