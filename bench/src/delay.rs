//! Times records from a stock producer on the source to a stock consumer.

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use kmirror_harness::{Wire, wait_until};
use serde::Serialize;

use crate::kafka::Kafka;
use crate::mirror::Mirror;
use crate::topic::{PARTITIONS, Topic};

/// How the producer sends.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Pace {
    pub records_per_second: u32,
    pub records: u64,
}

/// The delays of one run.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Delays {
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub max_ms: f64,
}

/// The consumer reads from `mirror`, or without one from the source itself.
pub fn measure(kafka: &Kafka, mirror: Option<&Mirror>, pace: Pace) -> Result<Delays> {
    let source = kafka.source();
    let topic = Topic::create(source, "delay");
    let node = mirror.map(|mirror| mirror.start(kafka, &topic));
    let address = node.as_ref().map_or(source.address(), |node| node.address());
    let mut server = Wire::connect(address);
    wait_until("every partition to be served", || {
        topic.end_offsets(&mut server).len() == PARTITIONS.len()
    });
    let Pace { records_per_second, records } = pace;
    let printed = kafka.run_client(
        "Delay",
        &[&source.address(), &address, &topic.name, &records_per_second, &records],
    );
    drop(node);
    kafka.delete(&topic);

    let mut histogram = Histogram::<u64>::new(3)?;
    for line in printed.lines() {
        histogram.record(line.parse().with_context(|| format!("{line:?} is not a delay"))?)?;
    }
    ensure!(histogram.len() == records, "{} of {records} records were timed", histogram.len());
    let [p50_ms, p99_ms, max_ms] =
        [0.5, 0.99, 1.0].map(|quantile| histogram.value_at_quantile(quantile) as f64 / 1e3);
    Ok(Delays { p50_ms, p99_ms, max_ms })
}
