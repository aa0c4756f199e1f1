//! The padded columns of Kafka's listings.

use std::io::{self, Write};

/// What stands in a cell that has no value.
pub const MISSING: &str = "-";

pub fn or_missing(value: Option<impl ToString>) -> String {
    value.map_or(MISSING.to_owned(), |value| value.to_string())
}

/// Prints the titles and `rows`. Each column has its least width and grows to fit its cells, or
/// with a width of 0 is not padded.
pub fn write(
    out: &mut dyn Write,
    columns: &[(&str, usize)],
    rows: impl IntoIterator<Item = Vec<String>>,
) -> io::Result<()> {
    let titles = columns.iter().map(|(title, _)| title.to_string()).collect();
    let rows: Vec<Vec<String>> = [titles].into_iter().chain(rows).collect();
    let widths = columns.iter().enumerate().map(|(place, &(_, least))| match least {
        0 => 0,
        _ => rows.iter().map(|row| row[place].chars().count()).fold(least, usize::max),
    });
    let widths: Vec<usize> = widths.collect();
    for row in &rows {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}"));
        writeln!(out, "{}", cells.collect::<Vec<_>>().join(" "))?;
    }
    Ok(())
}

/// The columns, or the cells of a row, that are `shown`.
pub fn only<T, const N: usize>(all: [T; N], shown: [bool; N]) -> Vec<T> {
    all.into_iter().zip(shown).filter_map(|(item, is_shown)| is_shown.then_some(item)).collect()
}
