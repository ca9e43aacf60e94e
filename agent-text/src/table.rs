//! Lines up text in columns.

/// A cell longer than this overflows in its own row instead of widening the whole column.
const WIDEST_COLUMN: usize = 100;

/// Aligns `rows` in columns, and returns one line for each row.
pub fn table<const COLUMNS: usize>(rows: impl IntoIterator<Item = [String; COLUMNS]>) -> Vec<String> {
    let rows: Vec<_> = rows.into_iter().collect();
    table_lines(rows.iter().cloned()).collect()
}

/// Aligns rows in columns as [`table`] does, but lazily, for more rows than should be held at once. It goes through
/// them twice.
pub fn table_lines<const COLUMNS: usize>(
    rows: impl Iterator<Item = [String; COLUMNS]> + Clone,
) -> impl Iterator<Item = String> {
    let mut widths = [0; COLUMNS];
    for row in rows.clone() {
        for (widest, cell) in widths.iter_mut().zip(row) {
            *widest = Some(cell.chars().count()).filter(|&width| width <= WIDEST_COLUMN).unwrap_or(0).max(*widest);
        }
    }
    let pad = |(cell, width): (&String, usize)| format!("{cell:width$}");
    rows.map(move |row| row.iter().zip(widths).map(pad).collect::<Vec<_>>().join("  ").trim_end().into())
}
