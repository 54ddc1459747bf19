//! Draws tables as SVG: a bar for each median, from zero on a linear scale, and a line for its range.

use super::table::Table;
use crate::figure::Figure;

const WIDTH: f64 = 900.0;
const MARGIN: f64 = 20.0;
const NAMES_WIDTH: f64 = 200.0;
const PANELS: usize = 2;
const PANEL_WIDTH: f64 = (WIDTH - 2.0 * MARGIN - NAMES_WIDTH) / PANELS as f64;
/// The rest of a panel is for the number after the longest bar.
const BAR_WIDTH_MAX: f64 = PANEL_WIDTH - 70.0;
const LINE: f64 = 22.0;

const INK: &str = "#1f2328";
const FAINT_INK: &str = "#59636e";
const OURS: &str = "#0969da";
const THEIRS: &str = "#afb8c1";

pub fn draw(tables: &[Table], footnotes: &[String]) -> String {
    let (mut body, mut y) = (String::new(), MARGIN + LINE / 2.0);
    for table in tables {
        let drawn = table.figures().into_iter().filter_map(|it| Some((it, it.caption?)));
        let drawn: Vec<_> = drawn.take(PANELS).collect();
        if drawn.is_empty() {
            continue;
        }
        body += &text(MARGIN, y, INK, r#" font-weight="bold""#, &table.title);
        for (row, line) in table.rows.iter().zip(2..) {
            body += &text(MARGIN, y + f64::from(line) * LINE, INK, "", &row.name);
        }
        for (index, (figure, caption)) in drawn.into_iter().enumerate() {
            let x = MARGIN + NAMES_WIDTH + index as f64 * PANEL_WIDTH;
            body += &text(x, y + LINE, FAINT_INK, "", caption);
            body += &bars(table, figure, x, y + 2.0 * LINE);
        }
        y += (table.rows.len() as f64 + 2.6) * LINE;
    }
    for footnote in footnotes {
        body += &text(MARGIN, y, FAINT_INK, r#" font-size="11""#, footnote);
        y += 0.75 * LINE;
    }
    // The background keeps the text readable on a dark page.
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{y:.0}\" \
         viewBox=\"0 0 {WIDTH} {y:.0}\" font-family=\"sans-serif\" font-size=\"13\">\n\
         <rect width=\"100%\" height=\"100%\" rx=\"6\" fill=\"#fff\"/>\n{body}</svg>\n"
    )
}

/// `top` is the baseline of the first row.
fn bars(table: &Table, figure: Figure, x: f64, top: f64) -> String {
    let spreads = || table.rows.iter().map(|row| row.spread(figure));
    let longest = spreads().flatten().map(|spread| spread.max).fold(f64::MIN_POSITIVE, f64::max);
    let length = |value: f64| (value / longest * BAR_WIDTH_MAX).max(1.0);
    let mut svg = String::new();
    for ((row, spread), line) in table.rows.iter().zip(spreads()).zip(0..) {
        let Some(spread) = spread else { continue };
        let y = top + f64::from(line) * LINE;
        let colour = if row.is_kmirror() { OURS } else { THEIRS };
        let (from, to) = (x + length(spread.min), x + length(spread.max));
        svg += &format!(
            "<rect x=\"{x}\" y=\"{:.1}\" width=\"{:.1}\" height=\"15\" fill=\"{colour}\"/>\n\
             <path d=\"M{from:.1} {:.1}H{to:.1}\" stroke=\"{INK}\"/>\n",
            y - 12.0,
            length(spread.median),
            y - 4.5,
        );
        svg += &text(to + 6.0, y, INK, "", &format!("{:.*}", figure.decimals, spread.median));
    }
    svg
}

fn text(x: f64, y: f64, colour: &str, attributes: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" fill=\"{colour}\"{attributes}>{words}</text>\n")
}
