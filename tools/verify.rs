//! `kmirror verify`. The node reads and compares; this follows it, and reports.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::ensure;
use kmirror_engine::admin::{
    FollowVerification, PartitionVerdict, Verdict, Verification, VerifyMirror,
};
use kmirror_engine::{AdminClient, Wait};

use crate::arguments::Verify;
use crate::output::{self, cell};
use crate::remote;
use crate::wording::{self, count};

/// How often progress gets a line of its own where standard error is not a terminal.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
const MIB: f64 = (1 << 20) as f64;

/// Makes `call` and follows it to its end. Returns the verdicts, and how many bytes the source has sent.
pub async fn follow(
    client: &AdminClient,
    call: &VerifyMirror,
    mut show: impl FnMut(&Verification),
) -> anyhow::Result<(Vec<PartitionVerdict>, u64)> {
    let mut answer = client.call(call).await?;
    loop {
        if let Some(verdicts) = answer.verdicts {
            return Ok((verdicts, answer.source_bytes));
        }
        show(&answer);
        answer = client.call(&FollowVerification { id: answer.id }).await?;
    }
}

pub fn verify(Verify { mirror, topic, throttle, target }: Verify) -> anyhow::Result<()> {
    let (call, mut progress) =
        (VerifyMirror { mirror, topics: topic, rate: throttle }, Progress::new());
    let followed =
        follow(&remote::connect(&target).wait()?, &call, |now| progress.show(now)).wait();
    progress.clear();
    let (rows, bytes) = followed?;
    let printed = match target.json {
        true => output::json(&rows),
        false => output::lines(report(&rows, &call.mirror, &amount(bytes, progress.started))),
    };
    // This goes first, since a closed pipe counts as success.
    let left = rows.iter().filter(|row| !is_good(row)).count();
    ensure!(left == 0, "{left} of {} not found to be the same", count(rows.len(), "partition"));
    Ok(printed?)
}

fn is_good(row: &PartitionVerdict) -> bool {
    matches!(row.verdict, Verdict::Same | Verdict::Empty)
}

fn amount(bytes: u64, started: Instant) -> String {
    let (mib, seconds) = (bytes as f64 / MIB, started.elapsed().as_secs_f64());
    format!("{mib:.1} MiB in {seconds:.1} s, {:.1} MiB/s", mib / seconds)
}

/// A line on standard error, which a terminal overwrites.
struct Progress {
    started: Instant,
    is_terminal: bool,
    shown_at: Option<Instant>,
}

impl Progress {
    fn new() -> Self {
        Self { started: Instant::now(), is_terminal: io::stderr().is_terminal(), shown_at: None }
    }

    fn show(&mut self, now: &Verification) {
        if self.is_terminal || self.shown_at.is_none_or(|at| at.elapsed() > LOG_INTERVAL) {
            self.clear();
            let _ = write!(
                io::stderr(),
                "{:.0}%: {} of {} done, {}{}",
                (100.0 * now.share_done).floor(),
                now.partitions_done,
                count(now.partitions, "partition"),
                amount(now.source_bytes, self.started),
                if self.is_terminal { "" } else { "\n" }
            );
            self.shown_at = Some(Instant::now());
        }
    }

    fn clear(&self) {
        if self.is_terminal && self.shown_at.is_some() {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}

fn name(row: &PartitionVerdict) -> String {
    row.partition.map_or(row.topic.clone(), |partition| format!("{}-{partition}", row.topic))
}

/// The worst come first in the table, and the findings last, so that they stay on the screen.
fn report(rows: &[PartitionVerdict], mirror: &str, amount: &str) -> Vec<String> {
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_key(|row| row.verdict);
    let shares: Vec<_> = (rows.chunk_by(|one, other| one.verdict == other.verdict))
        .map(|alike| format!("{} {}", alike.len(), alike[0].verdict))
        .collect();
    let partitions = count(rows.len(), "partition");
    let mut lines = vec![
        format!("Read {partitions} of mirror {mirror} ({amount}): {}.", shares.join(", ")),
        String::new(),
    ];

    let (shown, rest) = wording::first_few(&rows);
    let titles = ["TOPIC", "PARTITION", "FROM", "UNTIL", "SOURCE-OFFSET", "STATE", "VERDICT"];
    let cells = |row: &&PartitionVerdict| {
        let [from, until, source] =
            [row.compared_from, row.compared_until, row.source_offset].map(cell);
        let (state, verdict) = (row.state.to_string(), row.verdict.to_string());
        [row.topic.clone(), cell(row.partition), from, until, source, state, verdict]
    };
    lines.extend(output::table(titles, shown.iter().map(cells)).into_iter().chain(rest));

    let remarks = wording::remarks(rows.iter().flat_map(|row| {
        let compacted =
            "the sides have compacted differently, so the latest value of each key was compared";
        let notes =
            row.notes.iter().cloned().chain(row.compacted_differently.then(|| compacted.into()));
        let unverified = row.message.clone().filter(|_| row.verdict == Verdict::Unverified);
        (notes.map(|note| ("note", note)).chain(unverified.map(|why| ("unverified", why))))
            .map(|(kind, text)| (kind, text, Some(name(row))))
    }));
    rows.retain(|row| matches!(row.verdict, Verdict::Damaged | Verdict::Different));
    let findings = wording::list(&rows, |row| {
        let place = row.offset.map(|offset| format!(" at offset {offset}")).unwrap_or_default();
        let parts: Vec<_> = row.message.iter().chain(&row.advice).cloned().collect();
        format!("{}{place}: {}", name(row), parts.join("; "))
    });
    lines.extend((remarks.len() + findings.len() > 0).then(String::new));
    [lines, remarks, findings].concat()
}
