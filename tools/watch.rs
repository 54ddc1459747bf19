//! `kmirror describe --watch`: how fast the copies catch up, and when they will have.

use std::collections::{HashMap, VecDeque};
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use kmirror_engine::admin::{DescribeMirrors, Description, Totals};
use kmirror_engine::{CallError, Wait};
use serde::Serialize;
use serde_json::json;

use crate::arguments::Describe;
use crate::output::{self, cell};
use crate::{describe, remote};

/// A mirror with more partitions is summed by topic, and one with more topics shows those that lag most.
const ROWS_MAX: usize = 16;
/// Rates are averages over this long.
const WINDOW: Duration = Duration::from_secs(30);
/// Thousands of partitions make for long answers, which must not take up the node.
const PAUSE_FACTOR: u32 = 4;
const PAUSE_MIN: Duration = Duration::from_millis(50);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

/// A mirror, one of its topics, or one partition.
#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
struct Subject {
    mirror: String,
    topic: Option<String>,
    partition: Option<i32>,
}

#[derive(Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Pace {
    /// The share that is gone of the greatest lag since the watch began.
    share_done: Option<f64>,
    offsets_per_second: Option<f64>,
    /// Unknown unless the lag shrinks.
    seconds_left: Option<f64>,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    subject: Subject,
    #[serde(flatten)]
    totals: Totals,
    #[serde(flatten)]
    pace: Pace,
}

/// What has been seen of one subject.
#[derive(Default)]
struct Trail {
    partitions: usize,
    peak_lag: i64,
    /// Times, each with the end of the copy and the lag.
    marks: VecDeque<(Instant, i64, i64)>,
}

impl Trail {
    fn advance(&mut self, totals: &Totals, now: Instant) -> Pace {
        let Some((end, lag)) = totals.destination_offset.zip(totals.lag) else {
            self.marks.clear();
            return Pace::default();
        };
        // A new partition or a cut moves the end, and that is no copying.
        if std::mem::replace(&mut self.partitions, totals.partitions()) != self.partitions
            || self.marks.back().is_some_and(|last| last.1 > end)
        {
            self.marks.clear();
        }
        while self.marks.get(1).is_some_and(|next| now >= next.0 + WINDOW) {
            self.marks.pop_front();
        }
        let rates = self.marks.front().map(|&(at, first_end, first_lag)| {
            let seconds = (now - at).as_secs_f64();
            ((end - first_end) as f64 / seconds, (first_lag - lag) as f64 / seconds)
        });
        self.marks.push_back((now, end, lag));
        self.peak_lag = self.peak_lag.max(lag);
        let gain = rates.map(|(_, gain)| gain).filter(|&gain| gain > 0.0);
        Pace {
            share_done: Some(1.0 - lag as f64 / self.peak_lag.max(1) as f64),
            offsets_per_second: rates.map(|(rate, _)| rate),
            seconds_left: if lag == 0 { Some(0.0) } else { gain.map(|gain| lag as f64 / gain) },
        }
    }
}

/// Each mirror's total, followed by its topics or partitions.
fn measure(trails: &mut HashMap<Subject, Trail>, all: &[Description], now: Instant) -> Vec<Row> {
    let (mut before, mut rows) = (std::mem::take(trails), Vec::new());
    for mirror in all.chunk_by(|one, other| one.mirror == other.mirror) {
        let is_large = mirror.len() > ROWS_MAX;
        let parts = mirror.chunk_by(|one, other| is_large && one.topic == other.topic);
        let parts = parts.filter(|part| part[0].partition.is_some());
        let parts = parts
            .map(|part| (part[0].topic.clone(), part[0].partition.filter(|_| !is_large), part));
        for (topic, partition, part) in [(None, None, mirror)].into_iter().chain(parts) {
            let subject = Subject { mirror: mirror[0].mirror.clone(), topic, partition };
            let (mut trail, totals) =
                (before.remove(&subject).unwrap_or_default(), Totals::of(part));
            let pace = trail.advance(&totals, now);
            trails.insert(subject.clone(), trail);
            rows.push(Row { subject, totals, pace });
        }
    }
    rows
}

/// Goes on until it is interrupted. Only a first call that fails, or a refusal, ends it.
pub fn watch(Describe { mirror, interval_ms, target, .. }: Describe) -> anyhow::Result<()> {
    let (client, call) = (remote::connect(&target).wait()?, DescribeMirrors { mirror });
    let (mut trails, is_terminal) = (HashMap::new(), io::stdout().is_terminal());
    loop {
        let started = Instant::now();
        let answer = match remote::ask_briefly(&client, &call) {
            Err(error) if matches!(error.downcast_ref(), Some(CallError::Refused(_))) => {
                return Err(error);
            }
            answer => answer.map_err(|error| error.to_string()),
        };
        let pause = Duration::from_millis(interval_ms).saturating_sub(started.elapsed());
        let pause = pause.max(PAUSE_FACTOR * started.elapsed() * u32::from(answer.is_ok()));
        let rows = answer.as_ref().map(|all| measure(&mut trails, all, Instant::now()));
        if rows.is_err() {
            trails.values_mut().for_each(|trail| trail.marks.clear());
        }
        let time = format!("{:.0}", Timestamp::now());
        if target.json {
            let line =
                json!({ "time": time, "rows": rows.as_ref().ok(), "error": rows.as_ref().err() });
            writeln!(io::stdout(), "{}", output::printable_json(&line.to_string()))?;
        } else {
            let lines = match rows {
                Ok(rows) => screen(&rows, answer.as_deref().unwrap_or_default()),
                Err(error) => vec![format!("Nothing is known: {error} (retrying)")],
            };
            write!(io::stdout(), "{}", if is_terminal { CLEAR_SCREEN } else { "" })?;
            output::lines([vec![time], lines, vec![String::new()]].concat())?;
        }
        std::thread::sleep(pause.max(PAUSE_MIN));
    }
}

fn screen(rows: &[Row], all: &[Description]) -> Vec<String> {
    let (mut shown, mut left_out) = (Vec::new(), 0);
    for mirror in rows.chunk_by(|one, other| one.subject.mirror == other.subject.mirror) {
        let mut parts = Vec::from_iter(&mirror[1..]);
        if parts.len() > ROWS_MAX {
            let lag =
                |it: &Totals| it.lag.unwrap_or(if it.is_failed_over() { -1 } else { i64::MAX });
            parts.sort_by_key(|row| std::cmp::Reverse(lag(&row.totals)));
            left_out += parts.drain(ROWS_MAX..).count();
        }
        let total = (mirror.len() != 2).then_some(&mirror[0]);
        shown.extend(parts.into_iter().chain(total));
    }
    let titles = ["MIRROR", "TOPIC", "PARTITION", "LAG", "DONE", "OFFSETS/S", "TIME-LEFT", "STATE"];
    let rest =
        (left_out > 0).then(|| format!("and {left_out} more that lag less; --json has them"));
    let table = output::table(titles, shown.into_iter().map(cells));
    table.into_iter().chain(rest).chain(describe::footer(all)).collect()
}

fn cells(Row { subject, totals, pace }: &Row) -> [String; 8] {
    let left = match pace.seconds_left {
        Some(0.0) => "caught up".into(),
        Some(seconds) => format!("{:#}", SignedDuration::from_secs(seconds.ceil() as i64)),
        None if totals.keeps_up() => "keeping up".into(),
        None => cell(pace.offsets_per_second.map(|_| "not gaining")),
    };
    [
        subject.mirror.clone(),
        subject.topic.clone().unwrap_or("(all)".into()),
        subject.partition.map_or(format!("all {}", totals.partitions()), |it| it.to_string()),
        cell(totals.lag),
        cell(pace.share_done.map(|share| format!("{}%", (100.0 * share).floor()))),
        cell(pace.offsets_per_second.map(f64::round)),
        left,
        totals.state_names(),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_left_comes_from_the_shrinking_of_the_lag_and_a_break_starts_the_rates_anew() {
        let (mut trail, start) = (Trail::default(), Instant::now());
        let mut at = |second, end, lag| {
            let totals = Totals { destination_offset: Some(end), lag, ..Totals::default() };
            let pace = trail.advance(&totals, start + Duration::from_secs(second));
            (pace.share_done, pace.offsets_per_second, pace.seconds_left)
        };
        assert_eq!(at(0, 5000, Some(1000)), (Some(0.0), None, None));
        // The source takes 25 offsets a second meanwhile.
        assert_eq!(at(10, 5500, Some(750)), (Some(0.25), Some(50.0), Some(30.0)));
        assert_eq!(at(50, 6500, Some(750)), (Some(0.25), Some(25.0), None));
        assert_eq!(at(51, 6500, None), (None, None, None));
        assert_eq!(at(52, 9000, Some(500)), (Some(0.5), None, None));
        assert_eq!(at(53, 100, Some(0)), (Some(1.0), None, Some(0.0)));
    }
}
