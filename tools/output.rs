//! Lines, tables and JSON, with nothing in them that a terminal would obey.

use std::borrow::Cow;
use std::io::{self, Write};

use serde::Serialize;

fn escaped(text: &str, escape: impl Fn(char) -> String) -> Cow<'_, str> {
    if !text.contains(char::is_control) {
        return text.into();
    }
    let mut safe = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter.is_control() { safe += &escape(letter) } else { safe.push(letter) }
    }
    safe.into()
}

/// `text` with its control characters spelled out.
pub fn printable(text: &str) -> Cow<'_, str> {
    escaped(text, |letter| letter.escape_default().to_string())
}

/// The same JSON value. JSON itself lets DEL and the controls from U+0080 on stand in a string.
pub fn printable_json(json: &str) -> Cow<'_, str> {
    escaped(json, |letter| match letter {
        '\n' => letter.into(),
        _ => format!("\\u{:04x}", u32::from(letter)),
    })
}

/// A value, or `-` if it is unknown.
pub fn cell(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Tells of a failure on standard error.
pub fn complain(message: &str) {
    // If nobody listens there, the exit status still tells.
    let _ = writeln!(io::stderr(), "kmirror: {}", printable(message));
}

pub fn json(value: &impl Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable_json(&serde_json::to_string_pretty(value)?))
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
) -> Vec<String> {
    let rows: Vec<_> = std::iter::once(titles.map(String::from)).chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    // `format!` panics at a width past 65,535.
    let pad = |cell: &str, width| cell.to_owned() + &" ".repeat(width - cell.chars().count());
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| pad(cell, width)).collect();
        cells.join("  ").trim_end().into()
    };
    rows.iter().map(line).collect()
}

#[test]
fn a_cell_can_have_any_length() {
    let lines = table(["A", "B"], [["x".repeat(70_000), "y".into()]]);
    assert_eq!(Vec::from_iter(lines.iter().map(String::len)), [70_003; 2]);
}
