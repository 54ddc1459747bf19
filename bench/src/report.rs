//! The results, as Markdown tables or as JSON.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::iter::once;

use comfy_table::Table;
use comfy_table::presets::ASCII_MARKDOWN;
use serde::Serialize;

use self::Value::{OverPeer, Plain};
use crate::delay::{Delays, Pace};
use crate::machine::Machine;
use crate::stats::Spread;
use crate::window::{Figures, GIB};

/// One figure that is summarised over the runs.
pub struct Column<T> {
    /// Its name in JSON.
    key: &'static str,
    heading: &'static str,
    decimals: usize,
    value: Value<T>,
}

enum Value<T> {
    Plain(fn(&T) -> f64),
    /// Divided by the peer's figure from the same round, which had the most similar conditions.
    OverPeer(fn(&T) -> f64),
}

const fn column<T>(
    key: &'static str,
    heading: &'static str,
    decimals: usize,
    value: Value<T>,
) -> Column<T> {
    Column { key, heading, decimals, value }
}

/// The outcome of one run.
pub trait Run: Sized + 'static {
    const COLUMNS: &[Column<Self>];
}

impl Run for Figures {
    const COLUMNS: &[Column<Self>] = &[
        column("mibPerSecond", "MiB/s", 0, Plain(|run| run.mib_per_second)),
        column("speedRatio", "x follower", 2, OverPeer(|run| run.mib_per_second)),
        column("cpuSecondsPerGib", "CPU s/GiB", 2, Plain(|run| run.cpu_seconds_per_gib)),
        column("cpuRatio", "x follower", 2, OverPeer(|run| run.cpu_seconds_per_gib)),
        column(
            "sourceCpuSecondsPerGib",
            "Source s/GiB",
            2,
            Plain(|run| run.source_cpu_seconds_per_gib),
        ),
        column(
            "machineCpuSecondsPerGib",
            "Machine s/GiB",
            2,
            Plain(|run| run.machine_cpu_seconds_per_gib),
        ),
        column("peakHeapMib", "Heap MiB", 0, Plain(|run| run.peak_heap_mib)),
    ];
}

impl Run for Delays {
    const COLUMNS: &[Column<Self>] = &[
        column("p50Ms", "p50 ms", 2, Plain(|run| run.p50_ms)),
        column("p50Ratio", "x source", 2, OverPeer(|run| run.p50_ms)),
        column("p99Ms", "p99 ms", 2, Plain(|run| run.p99_ms)),
        column("p99Ratio", "x source", 2, OverPeer(|run| run.p99_ms)),
        column("maxMs", "max ms", 1, Plain(|run| run.max_ms)),
    ];
}

/// All runs of one contender.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row<T> {
    name: String,
    summary: BTreeMap<&'static str, Spread>,
    runs: Vec<T>,
}

/// Contenders under the same load. The first is the peer that the others are compared with.
#[derive(Serialize)]
pub struct Comparison<T>(Vec<Row<T>>);

impl<T: Run> Comparison<T> {
    /// Takes each contender's name and runs, in the order of the rounds.
    pub fn new(contenders: Vec<(String, Vec<T>)>) -> Self {
        let mut rows: Vec<Row<T>> = Vec::new();
        for (name, runs) in contenders {
            let peer = rows.first().map_or(&runs, |peer| &peer.runs);
            let spread = |column: &Column<T>| match column.value {
                Plain(value) => Spread::of(runs.iter().map(value)),
                OverPeer(value) => {
                    Spread::of(runs.iter().zip(peer).map(|(run, peer)| value(run) / value(peer)))
                }
            };
            let summary = T::COLUMNS.iter().map(|column| (column.key, spread(column))).collect();
            rows.push(Row { name, summary, runs });
        }
        Self(rows)
    }
}

impl<T: Run> Display for Comparison<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut table = Table::new();
        table.load_style(ASCII_MARKDOWN);
        table.set_header(once("").chain(T::COLUMNS.iter().map(|column| column.heading)));
        for row in &self.0 {
            let cells =
                T::COLUMNS.iter().map(|column| row.summary[column.key].format(column.decimals));
            table.add_row(once(row.name.clone()).chain(cells));
        }
        table.fmt(out)
    }
}

/// One run on one line, for progress messages.
pub fn describe<T: Run>(run: &T) -> String {
    let parts = T::COLUMNS.iter().filter_map(|column| match column.value {
        Plain(value) => Some(format!("{} {:.*}", column.heading, column.decimals, value(run))),
        OverPeer(_) => None,
    });
    parts.collect::<Vec<_>>().join(", ")
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CopyReport {
    pub workload: &'static str,
    pub records: u64,
    pub log_bytes: u64,
    /// The round before the measured ones. On the first workload it shows a follower's cold JVM.
    pub warm_up: Comparison<Figures>,
    pub results: Comparison<Figures>,
}

#[derive(Serialize)]
pub struct DelayReport {
    #[serde(flatten)]
    pub pace: Pace,
    pub results: Comparison<Delays>,
}

#[derive(Serialize)]
pub struct Report {
    pub machine: Machine,
    pub kafka: &'static str,
    pub tls: bool,
    pub runs: u32,
    pub copies: Vec<CopyReport>,
    pub delay: Option<DelayReport>,
}

impl Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { machine, kafka, runs, .. } = self;
        let over = if self.tls { " over TLS" } else { "" };
        writeln!(out, "{machine}, Kafka {kafka}{over}. Median (range) of {runs} run(s).")?;
        for CopyReport { workload, records, log_bytes, results, .. } in &self.copies {
            let gib = *log_bytes as f64 / GIB;
            writeln!(
                out,
                "\nCopying {workload}: {records} records, {gib:.2} GiB of log\n\n{results}"
            )?;
        }
        if let Some(DelayReport { pace: Pace { records_per_second, records }, results }) =
            &self.delay
        {
            writeln!(
                out,
                "\nDelay: {records} records, {records_per_second} a second\n\n{results}"
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_pair_runs_of_the_same_round() {
        let runs = |figures: [f64; 3]| {
            figures.map(|ms| Delays { p50_ms: ms, p99_ms: ms, max_ms: ms }).to_vec()
        };
        let contenders =
            vec![("peer".into(), runs([1.0, 2.0, 4.0])), ("other".into(), runs([8.0, 4.0, 4.0]))];
        let Comparison(rows) = Comparison::new(contenders);
        assert_eq!(rows[1].summary["p50Ratio"], Spread { median: 2.0, min: 1.0, max: 8.0 });
        assert_eq!(rows[1].summary["p50Ms"], Spread { median: 4.0, min: 4.0, max: 8.0 });
    }
}
