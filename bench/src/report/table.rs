//! Contenders under the same load, and how kmirror stands beside them and beside its targets.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::iter::once;

use comfy_table::presets::ASCII_MARKDOWN;
use serde::{Serialize, Serializer};
use serde_json::json;

use super::stats::Spread;
use crate::figure::{Figure, Reading};

/// All runs of one contender, in the order of the rounds.
pub struct Row {
    pub name: String,
    runs: Vec<Reading>,
}

impl Row {
    pub fn is_kmirror(&self) -> bool {
        self.name.starts_with("kmirror")
    }

    pub fn spread(&self, figure: Figure) -> Option<Spread> {
        self.values(figure).map(Spread::of)
    }

    fn values(&self, figure: Figure) -> Option<Vec<f64>> {
        self.runs.iter().map(|run| figure.of(run)).collect()
    }
}

impl Serialize for Row {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let by_key = |run: &Reading| -> BTreeMap<_, _> {
            run.iter().map(|(figure, value)| (figure.key, *value)).collect()
        };
        let summary: BTreeMap<_, _> =
            self.runs[0].iter().map(|&(figure, _)| (figure.key, self.spread(figure))).collect();
        let runs: Vec<_> = self.runs.iter().map(by_key).collect();
        json!({ "name": self.name, "summary": summary, "runs": runs }).serialize(serializer)
    }
}

/// What the median of a result should be.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

/// A figure of kmirror's, over a peer's or by itself.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Verdict {
    contender: String,
    #[serde(serialize_with = "key")]
    figure: Figure,
    peer: Option<String>,
    /// Whether the value is the peer's figure over ours.
    times_less: bool,
    value: Spread,
    target: Option<Target>,
    met: Option<bool>,
}

fn key<S: Serializer>(figure: &Figure, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(figure.key)
}

impl Verdict {
    fn cells(&self) -> [String; 6] {
        let (unit, decimals) = match self.peer {
            None => ("", self.figure.decimals),
            Some(_) if self.times_less => (" times less", 2),
            Some(_) => (" times", 2),
        };
        let target = self.target.map(|target| match target {
            Target::AtLeast(bound) => format!("at least {bound}"),
            Target::AtMost(bound) => format!("at most {bound}"),
        });
        [
            self.contender.clone(),
            self.figure.heading.to_owned(),
            self.value.format(decimals) + unit,
            self.peer.clone().unwrap_or_default(),
            target.unwrap_or_default(),
            self.met.map_or("", |met| if met { "met" } else { "MISSED" }).to_owned(),
        ]
    }
}

#[derive(Serialize)]
pub struct Table {
    pub title: String,
    pub rows: Vec<Row>,
    verdicts: Vec<Verdict>,
}

impl Table {
    pub fn new(title: String, rows: Vec<(String, Vec<Reading>)>) -> Self {
        let rows = rows.into_iter().map(|(name, runs)| Row { name, runs }).collect();
        Self { title, rows, verdicts: Vec::new() }
    }

    /// Adds kmirror's `figure` over `peer`'s, if that peer took part.
    pub fn times(self, figure: Figure, peer: &str, target: Option<Target>) -> Self {
        self.judge(figure, Some(peer), false, target)
    }

    /// Adds `peer`'s `figure` over kmirror's, if that peer took part.
    pub fn times_less(self, figure: Figure, peer: &str, at_least: Option<f64>) -> Self {
        self.judge(figure, Some(peer), true, at_least.map(Target::AtLeast))
    }

    /// Adds kmirror's `figure` itself.
    pub fn limit(self, figure: Figure, at_most: f64) -> Self {
        self.judge(figure, None, false, Some(Target::AtMost(at_most)))
    }

    /// A ratio pairs runs of the same round, which had the most similar conditions.
    fn judge(
        mut self,
        figure: Figure,
        peer: Option<&str>,
        times_less: bool,
        target: Option<Target>,
    ) -> Self {
        let verdict = |row: &Row| {
            let mut values = row.values(figure)?;
            if let Some(peer) = peer {
                let theirs = self.rows.iter().find(|row| row.name == peer)?.values(figure)?;
                for (ours, theirs) in values.iter_mut().zip(theirs) {
                    *ours = if times_less { theirs / *ours } else { *ours / theirs };
                }
            }
            let value = Spread::of(values);
            let met = target.map(|target| match target {
                Target::AtLeast(bound) => value.median >= bound,
                Target::AtMost(bound) => value.median <= bound,
            });
            let (contender, peer) = (row.name.clone(), peer.map(str::to_owned));
            Some(Verdict { contender, figure, peer, times_less, value, target, met })
        };
        let ours = self.rows.iter().filter(|row| row.is_kmirror() && Some(&*row.name) != peer);
        self.verdicts.extend(ours.filter_map(verdict));
        self
    }

    /// Every figure that some row has, in the order of the row that has the most.
    pub fn figures(&self) -> Vec<Figure> {
        let mut readings: Vec<_> = self.rows.iter().map(|row| &row.runs[0]).collect();
        readings.sort_by_key(|reading| std::cmp::Reverse(reading.len()));
        let mut figures = Vec::new();
        for (figure, _) in readings.into_iter().flatten() {
            if !figures.contains(figure) {
                figures.push(*figure);
            }
        }
        figures
    }
}

impl Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let figures = self.figures();
        let mut table = markdown(once("").chain(figures.iter().map(|figure| figure.heading)));
        for row in &self.rows {
            let cells = figures.iter().map(|&figure| {
                row.spread(figure).map(|spread| spread.format(figure.decimals)).unwrap_or_default()
            });
            table.add_row(once(row.name.clone()).chain(cells));
        }
        write!(out, "{}\n\n{table}", self.title)?;
        if !self.verdicts.is_empty() {
            let mut table = markdown(["", "Figure", "Result", "Beside", "Target", ""].into_iter());
            table.add_rows(self.verdicts.iter().map(Verdict::cells));
            write!(out, "\n\n{table}")?;
        }
        Ok(())
    }
}

fn markdown<'a>(headings: impl Iterator<Item = &'a str>) -> comfy_table::Table {
    let mut table = comfy_table::Table::new();
    table.load_style(ASCII_MARKDOWN);
    table.set_header(headings);
    table
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::figure::CPU;

    #[test]
    fn ratios_pair_runs_of_the_same_round() {
        let runs = |values: [f64; 3]| values.map(|value| vec![(CPU, value)]).to_vec();
        let rows =
            vec![("peer".into(), runs([1.0, 2.0, 4.0])), ("kmirror".into(), runs([8.0, 4.0, 4.0]))];
        let table = Table::new(String::new(), rows)
            .times(CPU, "peer", Some(Target::AtMost(2.0)))
            .times_less(CPU, "peer", Some(3.0))
            .times(CPU, "absent", None)
            .limit(CPU, 3.0);
        let results: Vec<_> =
            table.verdicts.iter().map(|it| (it.value.format(2), it.met)).collect();
        let expected =
            [("2.00 (1.00-8.00)", true), ("0.50 (0.12-1.00)", false), ("4.00 (4.00-8.00)", false)];
        assert_eq!(results, expected.map(|(value, met)| (value.to_owned(), Some(met))));
    }
}
