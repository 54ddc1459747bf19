//! Tables and JSON on standard output.

use std::io::{self, Write};

use serde::Serialize;

/// `text` without control characters, which a terminal would obey.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(
            |letter| {
                if letter.is_control() {
                    letter.escape_default().to_string()
                } else {
                    letter.into()
                }
            },
        )
        .collect()
}

/// A value, or `-` if it is unknown.
pub fn cell(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn json(value: &impl Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)
}

pub fn lines(lines: impl IntoIterator<Item = String>) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    lines.into_iter().try_for_each(|line| writeln!(out, "{}", printable(&line)))?;
    out.flush()
}

/// Columns that line up, as Kafka's tools print them.
pub fn table<const N: usize>(
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows: Vec<_> = std::iter::once(titles.map(String::from)).chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    lines(rows.iter().map(|row| {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().into()
    }))
}
