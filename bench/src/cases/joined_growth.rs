//! A joined node with ten times the partitions, all of them quiet but one.

use std::time::{Duration, Instant};

use anyhow::Result;
use kmirror_harness::{RawBatch, Wire, wait_until};

use super::growth::FACTOR_MAX;
use super::time_command;
use crate::bench::{Bench, contender};
use crate::figure::{CORE_SHARE, DESCRIBE, FAILOVER, FIRST_COPY, Figure, HEAP, MIB, Reading};
use crate::kafka::Kafka;
use crate::peers::{Copier, Joined};
use crate::report::Target::AtMost;
use crate::topic::Topic;
use crate::usage::{Cost, heap_bytes};
use crate::window::follow;

const USUAL_PARTITIONS: f64 = 500.0;
const RECORDS: u64 = 1000;
const IDLING: Duration = Duration::from_secs(5);

const ECHO: Figure = Figure::new("recordMs", "A record, ms", 2);
const ECHO_CPU: Figure = Figure::new("recordCpuMs", "Its CPU, ms", 2);

pub fn run(bench: &Bench) -> Result<()> {
    let usual = (USUAL_PARTITIONS * bench.options.scale).ceil() as i32;
    let kafka = &Kafka::plain(&bench.dir)?;
    let topics = [usual, 10 * usual].map(|count| Topic::named(&format!("quiet{count}"), count));
    for topic in &topics {
        topic.create(&kafka.client(), &[]);
        kafka.client().fill(&topic.name, topic.partitions as u64, 100);
    }
    for mirror in &bench.mirrors {
        let contenders = topics.each_ref().map(|topic| {
            // A new cluster takes less time than deleting thousands of partitions does.
            let measure = move || measure(kafka, &Joined::new(mirror.clone())?, topic);
            contender(format!("{}, {} partitions", mirror.name, topic.partitions), measure)
        });
        let mut table =
            bench.rounds("Joined, with ten times the partitions".into(), &contenders)?;
        for figure in [FIRST_COPY, HEAP, CORE_SHARE, ECHO, ECHO_CPU, DESCRIBE, FAILOVER] {
            table = table.times(figure, &contenders[0].0, Some(AtMost(FACTOR_MAX)));
        }
        bench.publish(table)?;
    }
    Ok(())
}

fn measure(kafka: &Kafka, joined: &Joined, topic: &Topic) -> Result<Reading> {
    let mut source = Wire::connect(kafka.broker().address());
    let (records, start) = (topic.records(&mut source), Instant::now());
    let running = joined.launch(&kafka.source(), topic)?;
    let mut copy = Wire::connect(running.address());
    follow(records as f64, || Ok(topic.records(&mut copy) as f64))?;
    let first_copy = start.elapsed();

    let mut echo = || {
        for _ in 0..RECORDS {
            let answer = source.produce(&topic.name, 0, &RawBatch::of(&["x"]).encode());
            let offset = u64::try_from(answer.base_offset)?;
            wait_until("a record", || topic.comes(&mut copy, 0, offset));
        }
        Ok(())
    };
    // The first round warms the brokers up.
    echo()?;
    let echoes = Cost::of(running.pid(), echo)?;
    let idle = Cost::idle(running.pid(), IDLING)?;
    let per_record = |time: Duration| 1e3 * time.as_secs_f64() / RECORDS as f64;
    Ok(vec![
        (FIRST_COPY, first_copy.as_secs_f64()),
        (HEAP, heap_bytes(running.pid())? as f64 / MIB),
        (CORE_SHARE, idle),
        (ECHO, per_record(echoes.elapsed)),
        (ECHO_CPU, per_record(echoes.process)),
        (DESCRIBE, time_command(&running.node, "describe")),
        (
            FAILOVER,
            time_command(&running.node, &format!("failover --mirror {} --all", running.name)),
        ),
    ])
}
