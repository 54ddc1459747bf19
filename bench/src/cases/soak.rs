//! Whether a node's memory grows with time, while all that it keeps track of comes and goes.

use std::time::{Duration, Instant};

use anyhow::Result;
use kmirror_harness::{Client, Isolation, Node, wait_until};

use crate::bench::{Bench, contender};
use crate::figure::{Figure, MIB, Reading};
use crate::kafka::Kafka;
use crate::peers::{Copier, Joined, Mirror, Peer};
use crate::topic::Topic;
use crate::usage::heap_bytes;

const LENGTH: Duration = Duration::from_secs(120);
const TOPIC: &str = "soak";
const PARTITIONS: i32 = 8;
const RECORDS_A_ROUND: u64 = 800;
const GROWTH_MIB_MAX: f64 = 2.0;

/// What would take hours or days happens within seconds.
const HURRIED: [(&str, &str); 5] = [
    ("log.segment.bytes", "100000"),
    ("log.retention.check.interval.ms", "500"),
    ("mirror.delete.delay.ms", "1000"),
    ("mirror.metadata.refresh.interval.ms", "200"),
    ("mirror.groups.sync.interval.ms", "100"),
];

const ROUNDS: Figure = Figure::new("rounds", "Rounds", 0);
const EARLY_HEAP: Figure = Figure::new("earlyHeapMib", "Heap MiB, early", 1);
const GROWTH: Figure = Figure::new("heapGrowthMib", "Growth MiB", 1);

pub fn run(bench: &Bench) -> Result<()> {
    let (kafka, topic) = (&Kafka::plain(&bench.dir)?, &Topic::named(TOPIC, PARTITIONS));
    topic.create(&kafka.client(), &[]);
    let (length, mut contenders) = (bench.scaled(LENGTH), Vec::new());
    for mirror in &bench.mirrors {
        let hurry = |mirror: Mirror, (key, value): (&str, &str)| mirror.set(key, value);
        let mirror = HURRIED.into_iter().fold(mirror.clone(), hurry);
        let joined = Joined::new(mirror.clone())?;
        contenders.push(contender(mirror.name.clone(), move || {
            let node = mirror.node_for(&kafka.source(), TOPIC).start();
            churn(&kafka.client(), &node, node.address(), length)
        }));
        contenders.push(contender(joined.name(), move || {
            let running = joined.launch(&kafka.source(), topic)?;
            let reading = churn(&kafka.client(), &running.node, running.address(), length)?;
            Box::new(running).remove().map(|()| reading)
        }));
    }
    let table =
        bench.rounds(format!("Memory over {} s of churn", length.as_secs()), &contenders)?;
    bench.publish(table.limit(GROWTH, GROWTH_MIB_MAX))
}

/// Compares the heap in the second quarter of the time with that in the last.
fn churn(source: &Client, node: &Node, copy: &str, length: Duration) -> Result<Reading> {
    let (copy, transactional) = (Client::connect(copy), source.transactional_producer(TOPIC));
    wait_until("the topic", || copy.topics().iter().any(|topic| topic == TOPIC));
    let (start, mut heaps) = (Instant::now(), Vec::new());
    while start.elapsed() < length || heaps.len() < 4 {
        let partition = heaps.len() as i32 % PARTITIONS;
        source.fill(TOPIC, RECORDS_A_ROUND, 1000);
        let offset = transactional.send(TOPIC, partition, ["aborted"])[0];
        transactional.abort();
        source.commit(&format!("group{partition}"), TOPIC, heaps.len() as i64);
        node.wait_for_offset(TOPIC, partition, offset + 2);
        copy.read(TOPIC, partition, Isolation::Committed);
        source.delete_records(TOPIC, partition, offset);
        heaps.push(heap_bytes(node.pid())? as f64 / MIB);
    }
    let quarter = heaps.len() / 4;
    let [early, late] =
        [1, 3].map(|at| heaps[at * quarter..][..quarter].iter().sum::<f64>() / quarter as f64);
    Ok(vec![(ROUNDS, heaps.len() as f64), (EARLY_HEAP, early), (GROWTH, late - early)])
}
