//! The cases in which peers drain a backlog.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;

use crate::backlog::Backlog;
use crate::bench::{Bench, contender, prepare};
use crate::figure::{CPU, SPEED};
use crate::kafka::{Kafka, Route};
use crate::link::Link;
use crate::peers::PeerKind::{Follower, Joined, Kmirror, Mm2};
use crate::peers::{FOLLOWER, MIRROR_MAKER, line_up};
use crate::report::Table;
use crate::report::Target::{AtLeast, AtMost};
use crate::workload::{Shape, Workload, plain};

const LINK: Link = Link { round_trip: Duration::from_millis(50), window_bytes: 4 << 20 };
const OVER_LINK: Route = Route { tls: false, link: Some(LINK) };

pub fn backlog(bench: &Bench) -> Result<()> {
    let mut kafka = Kafka::plain(&bench.dir)?;
    let (kafka, peers) = line_up(bench, &mut kafka, &bench.dir, &[Follower, Mm2, Kmirror])?;
    for &workload in Workload::value_variants() {
        let backlog = Backlog::load(bench, kafka, workload.shape())?;
        let times = if workload == Workload::Plain { 15.0 } else { 60.0 };
        let table = backlog.race(bench, &peers)?.times_less(CPU, FOLLOWER, Some(3.0));
        bench.publish(table.times_less(CPU, MIRROR_MAKER, Some(times)))?;
        kafka.delete(&backlog.topic.name);
    }
    Ok(())
}

pub fn joined(bench: &Bench) -> Result<()> {
    let mut kafka = Kafka::plain(&bench.dir)?;
    let (kafka, peers) = line_up(bench, &mut kafka, &bench.dir, &[Follower, Mm2, Joined])?;
    for (workload, times) in [(Workload::Plain, 2.0), (Workload::Lz4, 8.0)] {
        let backlog = Backlog::load(bench, kafka, workload.shape())?;
        let table = backlog.race(bench, &peers)?.times(SPEED, MIRROR_MAKER, Some(AtLeast(times)));
        let table = table.times_less(CPU, MIRROR_MAKER, None);
        bench.publish(table.times(CPU, FOLLOWER, Some(AtMost(1.4))))?;
        kafka.delete(&backlog.topic.name);
    }
    Ok(())
}

pub fn small_batches(bench: &Bench) -> Result<()> {
    let shape =
        Shape { name: "small", records: 8_000_000, value_bytes: 100, batch_bytes: 0, ..plain() };
    let table = beside_follower(bench, &bench.dir, Route::default(), shape)?;
    bench.publish(table.times_less(CPU, FOLLOWER, Some(3.0)))
}

pub fn link(bench: &Bench) -> Result<()> {
    let shape = Shape { records: 2_000_000, ..plain() };
    let table = beside_follower(bench, &bench.dir, OVER_LINK, shape)?;
    bench.publish(table.times(SPEED, FOLLOWER, Some(AtLeast(4.0))))
}

pub fn hot_partition(bench: &Bench) -> Result<()> {
    const LIMIT: &str = "the window's limit";
    let shape =
        Shape { name: "hot", partitions: 1, idle_partitions: 1000, records: 1_000_000, ..plain() };
    let mut kafka = Kafka::start(&bench.dir, OVER_LINK, &[])?;
    let (kafka, peers) = line_up(bench, &mut kafka, &bench.dir, &[Follower, Kmirror])?;
    let backlog = Backlog::load(bench, kafka, shape)?;
    let mut contenders = vec![contender(LIMIT, || Ok(vec![(SPEED, LINK.mib_per_second_max())]))];
    contenders.extend(peers.iter().map(|peer| backlog.contender(&**peer)));
    // The link sets the pace, so a cold JVM is at no disadvantage.
    let table = bench.rounds(format!("Copying {}", backlog.describe()), &contenders)?;
    bench.publish(table.times(SPEED, LIMIT, Some(AtLeast(0.9))).times(SPEED, FOLLOWER, None))
}

pub fn tmpfs(bench: &Bench) -> Result<()> {
    let dir = prepare(&bench.options.tmpfs)?;
    let place = format!(", in {}", dir.display());
    let mut table = beside_follower(bench, &dir, Route::default(), plain())?;
    table.title += &place;
    bench.publish(table.times(SPEED, FOLLOWER, Some(AtLeast(2.0))))?;

    // A broker would take much of the CPU that the second shard needs.
    let kafka = Kafka::plain(&dir)?;
    let backlog = Backlog::replay(bench, &kafka, plain())?;
    for mirror in bench.mirrors.iter().map(|mirror| mirror.under(&dir)) {
        let one = mirror.with("1 shard", "mirror.shards", "1");
        let two = mirror.with("2 shards", "mirror.shards", "2");
        let contenders = [backlog.contender(&one), backlog.contender(&two)];
        let table =
            bench.warm_rounds(format!("Copying {}{place}", backlog.describe()), &contenders)?;
        bench.publish(table.times(SPEED, &one.name, Some(AtLeast(1.6))))?;
    }
    Ok(())
}

fn beside_follower(bench: &Bench, dir: &Path, route: Route, shape: Shape) -> Result<Table> {
    let mut kafka = Kafka::start(dir, route, &[])?;
    let (kafka, peers) = line_up(bench, &mut kafka, dir, &[Follower, Kmirror])?;
    Backlog::load(bench, kafka, shape)?.race(bench, &peers)
}
