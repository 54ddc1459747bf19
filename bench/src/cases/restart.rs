//! A node with a large store that is killed in the middle of a copy.

use std::time::Instant;

use anyhow::{Result, ensure};
use kmirror_harness::{Wire, wait_until};

use crate::backlog::Backlog;
use crate::bench::{Bench, contender};
use crate::figure::{Figure, GIB, Reading};
use crate::kafka::Kafka;
use crate::peers::Mirror;
use crate::topic::LATEST;
use crate::window::follow;
use crate::workload::{Shape, plain};

/// 21.7 GiB, so that the kill comes at 20 GiB, with writes under way.
const RECORDS: u64 = 23_000_000;
const KILLED_AT: f64 = 0.925;

const SERVING: Figure = Figure::new("servingSeconds", "Serving after s", 3);
const LISTENING: Figure = Figure::new("listeningSeconds", "Listening after s", 3);
const STORED: Figure = Figure::new("storedGib", "Stored GiB", 2);

pub fn run(bench: &Bench) -> Result<()> {
    let kafka = Kafka::plain(&bench.dir)?;
    let backlog = &Backlog::replay(bench, &kafka, Shape { records: RECORDS, ..plain() })?;
    let mirrors = bench.mirrors.iter();
    let contenders: Vec<_> =
        mirrors.map(|it| contender(&it.name, || measure(it, backlog))).collect();
    let title = format!("Restart after SIGKILL while copying {}", backlog.describe());
    bench.publish(bench.rounds(title, &contenders)?.limit(SERVING, 1.0))
}

/// The time runs from the launch until the last record of every partition has been read.
fn measure(mirror: &Mirror, backlog: &Backlog) -> Result<Reading> {
    let topic = &backlog.topic;
    let mut node = mirror.node_for(&backlog.source, &topic.name).start();
    let (mut progress, mut done) = (backlog.progress(&node), 0.0);
    follow(KILLED_AT, || {
        done = progress();
        Ok(done)
    })?;
    node.kill();

    let start = Instant::now();
    node.start();
    let listening = start.elapsed().as_secs_f64();
    let mut server = Wire::connect(node.address());
    wait_until("every partition to be served", || topic.is_served(&mut server));
    for (partition, end) in topic.offsets(&mut server, LATEST) {
        let is_read = end > 0 && topic.can_read(&mut server, partition, end - 1);
        ensure!(is_read, "partition {partition} ends at {end}, and its last record cannot be read");
    }
    let stored_gib = done * backlog.contents.bytes as f64 / GIB;
    Ok(vec![(SERVING, start.elapsed().as_secs_f64()), (LISTENING, listening), (STORED, stored_gib)])
}
