//! Delays at a low and at a high rate.

use std::time::Duration;

use anyhow::Result;

use crate::backlog::Backlog;
use crate::bench::Bench;
use crate::delay::{Delay, SOURCE_ITSELF, SOURCE_MEANWHILE};
use crate::figure::{P50, P99};
use crate::kafka::Kafka;
use crate::peers::PeerKind::{Kmirror, Mm2};
use crate::peers::{MIRROR_MAKER, line_up};
use crate::report::Target::AtMost;
use crate::workload::{Shape, plain};

pub fn run(bench: &Bench, beside_catch_up: bool) -> Result<()> {
    let mut kafka = Kafka::plain(&bench.dir)?;
    let (kafka, peers) = line_up(bench, &mut kafka, &bench.dir, &[Mm2, Kmirror])?;
    let backlog = beside_catch_up.then(|| Backlog::load(bench, kafka, plain())).transpose()?;
    for records_per_second in [500, 50_000] {
        let (length, backlog) = (Duration::from_secs(20), backlog.as_ref());
        let delay = Delay { bench, shape: Shape::live(), records_per_second, length, backlog };
        let table = delay.race(kafka, &peers)?.times(P50, SOURCE_ITSELF, Some(AtMost(2.0)));
        let table = table.times(P50, SOURCE_MEANWHILE, Some(AtMost(2.0)));
        bench.publish(table.times(P99, MIRROR_MAKER, Some(AtMost(0.5))))?;
    }
    Ok(())
}
