//! What a stock consumer and a stock producer cost a node, and what they cost a broker.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use kmirror_harness::{Client, Wire, run};

use super::STOCK_BROKER;
use crate::backlog::Backlog;
use crate::bench::{Bench, contender};
use crate::contents::{level_the_field, sync};
use crate::figure::{CPU, GIB, SPEED};
use crate::kafka::Kafka;
use crate::report::Table;
use crate::report::Target::AtMost;
use crate::topic::Topic;
use crate::usage::Cost;
use crate::window::follow;
use crate::workload::plain;

pub fn consume(bench: &Bench) -> Result<()> {
    let kafka = Kafka::plain(&bench.dir)?;
    let backlog = &Backlog::load(bench, &kafka, plain())?;
    let Backlog { topic, contents, source, .. } = backlog;
    let drain = |address: &str, pid, dirs: &[PathBuf]| {
        level_the_field(dirs)?;
        let mut consumer =
            bench.clients.command("Drain", &[&address, &topic.name, &contents.records]);
        let cost = Cost::of(pid, || {
            run(&mut consumer).success();
            Ok(())
        })?;
        Ok(cost.reading(contents.bytes))
    };
    let broker = kafka.broker();
    let mut contenders =
        vec![contender(STOCK_BROKER, || drain(broker.address(), broker.pid(), &backlog.dirs))];
    for mirror in &bench.mirrors {
        let node = mirror.node_for(source, &topic.name).start();
        let mut done = backlog.progress(&node);
        follow(1.0, || Ok(done()))?;
        let dirs = topic.dirs(&node.data_dir());
        contenders.push(contender(&mirror.name, move || drain(node.address(), node.pid(), &dirs)));
    }
    let table =
        bench.warm_rounds(format!("A consumer reading {}", backlog.describe()), &contenders)?;
    bench.publish(table.times(CPU, STOCK_BROKER, Some(AtMost(0.5))))
}

pub fn produce(bench: &Bench) -> Result<()> {
    let kafka = Kafka::plain(&bench.dir)?;
    let table = fill_each(bench, &kafka, "1")?;
    bench.publish(table.times(CPU, STOCK_BROKER, Some(AtMost(0.5))))?;
    let table = fill_each(bench, &kafka, "all")?;
    bench.publish(table.times(CPU, STOCK_BROKER, None).times(SPEED, STOCK_BROKER, None))
}

fn fill_each(bench: &Bench, kafka: &Kafka, acks: &str) -> Result<Table> {
    let shape = plain().scaled(bench.options.scale);
    let (topic, bytes) = (Topic::of(&shape), shape.records * u64::from(shape.value_bytes));
    let fill = |address: &str, pid| {
        topic.create(&Client::connect(address), &[]);
        sync(&bench.dir)?;
        // With the sync, both are charged for writing back all that they took.
        let cost = Cost::of(pid, || {
            bench.clients.load(address, &shape, acks);
            sync(&bench.dir)
        })?;
        let stored = topic.records(&mut Wire::connect(address));
        ensure!(stored == shape.records, "it has {stored} of {} records", shape.records);
        Ok(cost.reading(bytes))
    };
    let mut contenders = vec![contender(STOCK_BROKER, || {
        fill(kafka.broker().address(), kafka.broker().pid()).inspect(|_| kafka.delete(&topic.name))
    })];
    contenders.extend(bench.mirrors.iter().map(|mirror| {
        contender(&mirror.name, || {
            let node = mirror.node().start();
            fill(node.address(), node.pid())
        })
    }));
    let title = format!("Produce with acks={acks}: {:.2} GiB of plain values", bytes as f64 / GIB);
    bench.warm_rounds(title, &contenders)
}
