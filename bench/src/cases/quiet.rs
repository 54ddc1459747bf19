//! Many partitions that hold a record each, and get no more.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Result, ensure};
use kmirror_harness::{Node, Wire};

use super::time_command;
use crate::bench::{Bench, contender};
use crate::contents::sync;
use crate::figure::{
    CORE_SHARE, DESCRIBE, FAILOVER, FIRST_COPY, Figure, HEAP, MIB, RESTART, Reading,
};
use crate::kafka::Kafka;
use crate::peers::Mirror;
use crate::topic::Topic;
use crate::usage::{Cost, heap_bytes};
use crate::window::follow;

const TOPICS: usize = 20;
const PARTITIONS_A_TOPIC: f64 = 500.0;
/// For the first copy to be synced.
const SETTLING: Duration = Duration::from_secs(10);
/// It takes in one search for new topics.
const IDLING: Duration = Duration::from_secs(30);

const DISK: Figure = Figure::new("diskMib", "Disk MiB", 0);

pub fn run(bench: &Bench) -> Result<()> {
    let kafka = Kafka::plain(&bench.dir)?;
    let partitions = (PARTITIONS_A_TOPIC * bench.options.scale).ceil() as i32;
    let topics: Vec<_> =
        (0..TOPICS).map(|index| Topic::named(&format!("quiet{index}"), partitions)).collect();
    let (client, total) = (kafka.client(), TOPICS as u64 * partitions as u64);
    eprintln!("creating {total} partitions");
    for topic in &topics {
        topic.create(&client, &[]);
        client.fill(&topic.name, partitions as u64, 100);
    }
    let case = &Quiet { bench, kafka: &kafka, topics, total };
    let mirrors = bench.mirrors.iter();
    let contenders: Vec<_> = mirrors.map(|it| contender(&it.name, || case.measure(it))).collect();
    let title = format!("{total} quiet partitions, from a soft limit of 1,024 files");
    let table = bench.rounds(title, &contenders)?.limit(HEAP, 256.0).limit(DISK, 1024.0);
    let table = table.limit(CORE_SHARE, 5.0).limit(DESCRIBE, 0.5);
    bench.publish(table.limit(RESTART, 5.0).limit(FAILOVER, 5.0))
}

struct Quiet<'a> {
    bench: &'a Bench,
    kafka: &'a Kafka,
    topics: Vec<Topic>,
    total: u64,
}

impl Quiet<'_> {
    fn measure(&self, mirror: &Mirror) -> Result<Reading> {
        sync(&self.bench.dir)?;
        let node = mirror.node_for(&self.kafka.source(), "quiet.*");
        let start = Instant::now();
        let mut node =
            node.launcher(&["sh", "-c", r#"ulimit -Sn 1024 && exec "$@""#, "sh"]).start();
        self.wait_for_records(&node)?;
        let first_copy = start.elapsed();

        thread::sleep(self.bench.scaled(SETTLING));
        let idle = Cost::idle(node.pid(), self.bench.scaled(IDLING))?;
        let (heap, disk) = (heap_bytes(node.pid())?, disk_bytes(&node.data_dir())?);
        let describe = time_command(&node, "describe");

        node.kill();
        let start = Instant::now();
        node.start();
        self.wait_for_records(&node)?;
        let restart = start.elapsed();

        let failover = time_command(&node, "failover --mirror default --all");
        let stopped = node.describe().iter().filter(|row| row.is("STOPPED")).count();
        ensure!(stopped as u64 == self.total, "only {stopped} partitions were failed over");
        Ok(vec![
            (HEAP, heap as f64 / MIB),
            (DISK, disk as f64 / MIB),
            (CORE_SHARE, idle),
            (DESCRIBE, describe),
            (RESTART, restart.as_secs_f64()),
            (FAILOVER, failover),
            (FIRST_COPY, first_copy.as_secs_f64()),
        ])
    }

    fn wait_for_records(&self, node: &Node) -> Result<()> {
        let mut server = Wire::connect(node.address());
        // One topic at a time, so that asking does not take the CPU from the node.
        self.topics.iter().try_for_each(|topic| {
            follow(topic.partitions.into(), || Ok(topic.records(&mut server) as f64))
        })
    }
}

/// The blocks that `path` and everything under it take.
fn disk_bytes(path: &Path) -> io::Result<u64> {
    let metadata = path.symlink_metadata()?;
    let mut bytes = metadata.blocks() * 512;
    if metadata.is_dir() {
        for entry in fs::read_dir(path)? {
            bytes += disk_bytes(&entry?.path())?;
        }
    }
    Ok(bytes)
}
