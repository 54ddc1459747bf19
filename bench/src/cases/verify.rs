//! `kmirror verify` beside the mirror that has made the copy, and with one bit flipped in that.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use kmirror_harness::{Node, Verdict, change_batch, run as run_command};

use crate::backlog::Backlog;
use crate::bench::{Bench, contender};
use crate::contents::level_the_field;
use crate::figure::{Figure, MIB, Reading, SPEED};
use crate::kafka::Kafka;
use crate::peers::Mirror;
use crate::usage::Cost;
use crate::window::Recording;
use crate::workload::{Shape, plain};

/// A little over 4 GiB.
const RECORDS: u64 = 4_300_000;

const MIRROR_SPEED: Figure = Figure::new("mirrorMibPerSecond", "Mirror MiB/s", 0);
const VERIFY_SPEED: Figure = Figure::new("verifyMibPerSecond", "Verify MiB/s", 0);
const TIME_RATIO: Figure =
    Figure::new("verifyTimeOverMirrorTime", "Verify's time over the mirror's", 2);

pub fn run(bench: &Bench) -> Result<()> {
    let kafka = Kafka::plain(&bench.dir)?;
    let backlog = &Backlog::load(bench, &kafka, Shape { records: RECORDS, ..plain() })?;
    let mirrors = bench.mirrors.iter();
    let contenders: Vec<_> =
        mirrors.map(|it| contender(&it.name, || measure(it, backlog))).collect();
    let table = bench.warm_rounds(format!("Verifying {}", backlog.describe()), &contenders)?;
    bench.publish(table.limit(TIME_RATIO, 2.0))
}

/// The mirror's rate leaves out its start and its end, and that of `verify` is of the whole command.
fn measure(mirror: &Mirror, backlog: &Backlog) -> Result<Reading> {
    let (topic, bytes) = (&backlog.topic, backlog.contents.bytes);
    level_the_field(&backlog.dirs)?;
    let node = mirror.node_for(&backlog.source, &topic.name).start();
    let copying = Recording::take(&node, None, backlog.progress(&node))?.reading(bytes)?;
    let mirror_speed = SPEED.of(&copying).context("the copy has no rate")?;

    let (start, mut rows) = (Instant::now(), Vec::new());
    let cost = Cost::of(node.pid(), || verify(&node).map(|found| rows = found))?;
    let verify_speed = bytes as f64 / MIB / start.elapsed().as_secs_f64();
    let same = rows.iter().filter(|row| row.verdict == "SAME" && row.compared_from == Some(0));
    let compared: i64 = same.filter_map(|row| row.compared_until).sum();
    ensure!(compared as u64 == backlog.contents.records, "not all is the same: {rows:#?}");

    let (partition, row) = rows.iter().enumerate().next_back().context("there is no partition")?;
    let middle = row.compared_until.unwrap_or(0) / 2;
    let directory = node.partition_dir(&topic.name, partition as i32);
    let (offset, _) = change_batch(&directory, middle, |batch| batch[batch.len() / 2] ^= 1);
    let mut found = verify(&node)?;
    found.retain(|it| it.verdict != "SAME");
    let is_named = |it: &Verdict| (it.partition, it.offset) == (row.partition, Some(offset));
    ensure!(
        matches!(&found[..], [only] if only.verdict == "DAMAGED" && is_named(only)),
        "a bit is flipped at offset {offset} of partition {partition}, and verify says {found:#?}"
    );

    let mut reading = cost.reading(bytes);
    reading.retain(|(figure, _)| *figure != SPEED);
    let ratio = mirror_speed / verify_speed;
    Ok([
        vec![(MIRROR_SPEED, mirror_speed), (VERIFY_SPEED, verify_speed), (TIME_RATIO, ratio)],
        reading,
    ]
    .concat())
}

/// A slow disk can take longer than the harness waits for a command.
fn verify(node: &Node) -> Result<Vec<Verdict>> {
    let mut command = Command::new(format!("/proc/{}/exe", node.pid()));
    command.args(["verify", "--mirror=default", "--json", "--bootstrap-server", node.address()]);
    let outcome = run_command(&mut command);
    serde_json::from_str(&outcome.stdout).with_context(|| format!("verify gave {outcome:#?}"))
}
