//! One pass of compaction over a partition in which each key has about ten records.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use kmirror_harness::{Client, Settings, files_with_extension, wait_for};

use super::STOCK_BROKER;
use crate::bench::{Bench, contender};
use crate::contents::level_the_field;
use crate::figure::{Figure, Reading, SPEED};
use crate::kafka::{Kafka, Route};
use crate::report::Target::AtLeast;
use crate::topic::Topic;
use crate::usage::Cost;
use crate::workload::{Shape, plain};

/// Both look for work often, and have Kafka's default memory for keys.
const SETTINGS: Settings =
    &[("log.cleaner.backoff.ms", "20"), ("log.cleaner.dedupe.buffer.size", "134217728")];
const SEGMENTS: u64 = 16;
/// Kafka's lower limit.
const SEGMENT_BYTES_MIN: u64 = 1 << 20;
const PASS_TIMEOUT: Duration = Duration::from_secs(600);

/// It shows that both have done the same work.
const KEPT: Figure = Figure::new("keptPercent", "Kept %", 1);

pub fn run(bench: &Bench) -> Result<()> {
    let kafka = Kafka::start(&bench.dir, Route::default(), SETTINGS)?;
    let (records, keys) = (8_000_000, 800_000);
    let shape = Shape { name: "table", partitions: 1, records, keys, value_bytes: 200, ..plain() };
    let shape = &shape.scaled(bench.options.scale);
    let broker = kafka.broker();
    let mut contenders = vec![contender(STOCK_BROKER, || {
        measure(bench, shape, broker.address(), broker.pid(), &broker.data_dir())
            .inspect(|_| kafka.delete(shape.name))
    })];
    contenders.extend(bench.mirrors.iter().map(|mirror| {
        contender(&mirror.name, move || {
            let node =
                SETTINGS.iter().fold(mirror.node(), |node, (key, value)| node.set(key, value));
            let node = node.start();
            measure(bench, shape, node.address(), node.pid(), &node.data_dir())
        })
    }));
    let title = format!("Compacting {} records of 200 B with {} keys", shape.records, shape.keys);
    let table = bench.warm_rounds(title, &contenders)?;
    bench.publish(table.times(SPEED, STOCK_BROKER, Some(AtLeast(2.0))))
}

/// Loads the topic without compaction, and times the pass from when it is switched on.
fn measure(
    bench: &Bench,
    shape: &Shape,
    address: &str,
    pid: u32,
    data_dir: &Path,
) -> Result<Reading> {
    let (topic, client) = (Topic::of(shape), Client::connect(address));
    let segment_bytes = shape.records * u64::from(shape.value_bytes) / SEGMENTS;
    topic.create(&client, &[("segment.bytes", &segment_bytes.max(SEGMENT_BYTES_MIN).to_string())]);
    bench.clients.load(address, shape, "all");
    let dirs = topic.dirs(data_dir);
    level_the_field(&dirs)?;
    let (segments, before) = sealed(&dirs[0])?;
    let last = segments.last().context("no segment was filled; make the case larger")?;

    // Both work from the oldest segment on, so the pass is over when the last has been replaced.
    let inode = || last.metadata().ok().map(|metadata| metadata.ino());
    let (original, deadline) = (inode(), Instant::now() + PASS_TIMEOUT);
    let cost = Cost::of(pid, || {
        client.set_topic_config(&topic.name, "cleanup.policy", "compact");
        while inode() == original {
            ensure!(Instant::now() < deadline, "{} was not compacted", last.display());
            thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    })?;
    // The new segment takes its name a moment after the old one has gone.
    let mut earlier = None;
    let size = || {
        thread::sleep(Duration::from_millis(100));
        sealed(&dirs[0]).ok().map(|(_, bytes)| bytes)
    };
    let after = wait_for("the files to settle", size, |&now| {
        now.is_some() && std::mem::replace(&mut earlier, now) == now
    });
    let mut reading = cost.reading(before);
    reading.extend(after.map(|after| (KEPT, 100.0 * after as f64 / before as f64)));
    Ok(reading)
}

/// The segments before the active one, and their size.
fn sealed(dir: &Path) -> io::Result<(Vec<PathBuf>, u64)> {
    let mut segments = files_with_extension(dir, "log");
    segments.pop();
    let sizes = segments.iter().map(|path| Ok(path.metadata()?.len()));
    let bytes = sizes.sum::<io::Result<u64>>()?;
    Ok((segments, bytes))
}
