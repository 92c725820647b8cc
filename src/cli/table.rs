//! Prints rows as aligned columns.

use super::say;
use crate::problem::without_controls;

pub fn print<const N: usize>(headers: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> anyhow::Result<()> {
    let rows = rows.into_iter().map(|row| row.map(|cell| without_controls(&cell)));
    let rows: Vec<_> = [headers.map(String::from)].into_iter().chain(rows).collect();
    // A longer cell does not widen its column. It only shifts the rest of its own row.
    const MAX_WIDTH: usize = 60;
    let widths: [_; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count().min(MAX_WIDTH)).max().unwrap_or(0));
    for row in &rows {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        say(line.trim_end())?;
    }
    Ok(())
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
