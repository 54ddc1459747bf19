//! The commands `compare` and `hold`, whose workload comes from flags.

use std::io;
use std::time::Duration;

use anyhow::Result;

use crate::backlog::Backlog;
use crate::bench::Bench;
use crate::delay::{Delay, SOURCE_ITSELF};
use crate::figure::{CPU, P50, P99, SPEED};
use crate::kafka::{Kafka, Route};
use crate::link::Link;
use crate::options::{Comparison, Measurement, Workloads};
use crate::own;
use crate::peers::PeerKind::{Follower, Joined, Kmirror, Mm2};
use crate::peers::{FOLLOWER, MIRROR_MAKER, line_up};
use crate::workload::Shape;

pub fn run(bench: &Bench, options: &Comparison) -> Result<()> {
    let delay = Delay {
        bench,
        shape: options.workloads.apply(Shape::live()),
        records_per_second: options.rate,
        length: Duration::from_secs(options.seconds.into()),
        backlog: None,
    };
    if let Some(address) = &options.own.source {
        return own::run(bench, address, &options.own, &delay);
    }
    let link = options.link_ms.map(|ms| Link {
        round_trip: Duration::from_millis(ms),
        window_bytes: options.window_kib as usize * 1024,
    });
    let route = Route { tls: options.tls, link };
    if options.measure.contains(&Measurement::Copy) {
        compare_copies(bench, options, route)?;
    }
    if options.measure.contains(&Measurement::Delay) && !options.replay {
        let mut kafka = Kafka::start(&bench.dir, route, &[])?;
        // A follower is no place to read from: the leader would wait for it too.
        let (kafka, peers) = line_up(bench, &mut kafka, &bench.dir, &[Mm2, Kmirror])?;
        let table = delay.race(kafka, &peers)?;
        bench.publish(table.times(P50, SOURCE_ITSELF, None).times(P99, MIRROR_MAKER, None))?;
    }
    Ok(())
}

fn compare_copies(bench: &Bench, options: &Comparison, route: Route) -> Result<()> {
    let mut kafka = Kafka::start(&bench.dir, route, &[])?;
    let places: &[_] = if options.replay { &[Kmirror] } else { &[Follower, Mm2, Kmirror, Joined] };
    let load = if options.replay { Backlog::replay } else { Backlog::load };
    let (kafka, peers) = line_up(bench, &mut kafka, &bench.dir, places)?;
    for shape in options.workloads.shapes() {
        let backlog = load(bench, kafka, shape)?;
        let mut table = backlog.race(bench, &peers)?;
        for peer in [FOLLOWER, MIRROR_MAKER] {
            table = table.times_less(CPU, peer, None).times(SPEED, peer, None);
        }
        bench.publish(table)?;
        kafka.delete(&backlog.topic.name);
    }
    Ok(())
}

pub fn hold(bench: &Bench, workloads: &Workloads) -> Result<()> {
    let kafka = Kafka::plain(&bench.dir)?;
    for shape in workloads.shapes() {
        Backlog::load(bench, &kafka, shape)?;
    }
    eprintln!("the source is loaded; Ctrl-C or end of input stops it");
    println!("{}", kafka.broker().address());
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}
