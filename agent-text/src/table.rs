//! Lines up text in columns.

/// A cell longer than this overflows in its own row instead of widening the whole column.
const WIDEST_COLUMN: usize = 100;

/// Aligns `rows` in columns, and returns one line for each row.
pub fn table<const COLUMNS: usize>(rows: impl IntoIterator<Item = [String; COLUMNS]>) -> Vec<String> {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths: [usize; COLUMNS] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).filter(|&width| width <= WIDEST_COLUMN).max().unwrap_or(0)
    });
    let pad = |(cell, width): (&String, usize)| format!("{cell:width$}");
    rows.iter().map(|row| row.iter().zip(widths).map(pad).collect::<Vec<_>>().join("  ").trim_end().into()).collect()
}
