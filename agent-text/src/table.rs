//! Lines up text in columns.

/// A longer cell sticks out of its own row, and does not pad all the others.
const WIDEST_COLUMN: usize = 100;

/// One line for each row.
pub fn table<const COLUMNS: usize>(rows: impl IntoIterator<Item = [String; COLUMNS]>) -> Vec<String> {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths: [usize; COLUMNS] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).filter(|&width| width <= WIDEST_COLUMN).max().unwrap_or(0)
    });
    let pad = |(cell, width): (&String, usize)| format!("{cell:width$}");
    rows.iter().map(|row| row.iter().zip(widths).map(pad).collect::<Vec<_>>().join("  ").trim_end().into()).collect()
}
