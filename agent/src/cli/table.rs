//! Lines up text in columns.

/// One line for each row. It pads by hand, because `format!` panics on a width above 65535.
pub fn table<const COLUMNS: usize>(rows: impl IntoIterator<Item = [String; COLUMNS]>) -> Vec<String> {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths: [usize; COLUMNS] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let pad = |(cell, width): (&String, usize)| format!("{cell}{}", " ".repeat(width - cell.chars().count()));
    rows.iter().map(|row| row.iter().zip(widths).map(pad).collect::<Vec<_>>().join("  ").trim_end().into()).collect()
}
