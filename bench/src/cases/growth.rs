//! The same work with ten times the partitions, groups, segments and aborted transactions.

use std::fs;
use std::time::Instant;

use anyhow::{Result, ensure};
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{GroupId, ListGroupsRequest, OffsetCommitRequest};
use kmirror_harness::{Node, RawBatch, Scratch, Wire};

use super::time_command;
use crate::bench::{Bench, contender};
use crate::contents::sync;
use crate::figure::{DESCRIBE, FAILOVER, FIRST_COPY, Figure, HEAP, MIB, RESTART, Reading};
use crate::kafka::{Kafka, Source};
use crate::peers::Mirror;
use crate::replay::Replay;
use crate::report::Target::AtMost;
use crate::topic::Topic;
use crate::usage::heap_bytes;
use crate::window::follow;

const TOPIC: &str = "growing";
const SEEKS: u64 = 1000;
const SEEK: Figure = Figure::new("seekSeconds", "1,000 seeks s", 2);
/// Twice what is in proportion. Anything quadratic would come to 100.
pub const FACTOR_MAX: f64 = 20.0;

const TRANSACTIONAL: i16 = 0x10;
const CONTROL: i16 = 0x20;

/// A source with some number of something.
struct Subject {
    source: Source,
    topic: Topic,
    /// In each partition.
    offsets: u64,
    groups: usize,
    segment_bytes: u32,
    _replay: Option<Replay>,
    _kafka: Option<Kafka>,
}

pub fn run(bench: &Bench) -> Result<()> {
    let record = || RawBatch::of(&["x".repeat(1000).as_str()]);
    compare(bench, "partitions", 9000, |count| replayed(bench, count, [record()]))?;
    compare(bench, "groups", 4000, |count| with_groups(bench, count))?;
    compare(bench, "segments", 1000, |count| {
        Ok(Subject { segment_bytes: 1024, ..replayed(bench, 1, (0..count).map(|_| record()))? })
    })?;
    compare(bench, "aborted transactions", 100_000, |count| {
        replayed(bench, 1, (0..count as i64).flat_map(aborted_transaction))
    })
}

fn compare(
    bench: &Bench,
    what: &str,
    usual: usize,
    make: impl Fn(usize) -> Result<Subject>,
) -> Result<()> {
    let usual = (usual as f64 * bench.options.scale).ceil() as usize;
    let subjects = [(usual, make(usual)?), (10 * usual, make(10 * usual)?)];
    for mirror in &bench.mirrors {
        let contenders = subjects.each_ref().map(|(count, subject)| {
            contender(format!("{}, {count} {what}", mirror.name), || subject.measure(mirror))
        });
        let mut table = bench.rounds(format!("Ten times the {what}"), &contenders)?;
        for figure in [FIRST_COPY, HEAP, SEEK, DESCRIBE, RESTART, FAILOVER] {
            table = table.times(figure, &contenders[0].0, Some(AtMost(FACTOR_MAX)));
        }
        bench.publish(table)?;
    }
    Ok(())
}

fn aborted_transaction(producer_id: i64) -> [RawBatch; 2] {
    let data = RawBatch { attributes: TRANSACTIONAL, ..RawBatch::of(&["x"]).by(producer_id, 0, 0) };
    // A marker's key is a version and a type, and its value a version and an epoch: all zero.
    let marker = RawBatch::of(&["\0".repeat(6).as_str()]).by(producer_id, 0, -1);
    [data, RawBatch { attributes: TRANSACTIONAL | CONTROL, key: Some("\0".repeat(4)), ..marker }]
}

/// Serves `batches`, of one record each, as each of `partitions`.
fn replayed(
    bench: &Bench,
    partitions: usize,
    batches: impl IntoIterator<Item = RawBatch>,
) -> Result<Subject> {
    let (scratch, mut segment, mut offsets) = (Scratch::create_in(&bench.dir), Vec::new(), 0u64);
    for batch in batches {
        let bytes = batch.encode();
        // The offset and the leader epoch lie on either side of the length.
        segment.extend([&offsets.to_be_bytes(), &bytes[8..12], &[0; 4], &bytes[16..]].concat());
        offsets += 1;
    }
    fs::write(scratch.path().join(format!("{:020}.log", 0)), segment)?;
    let topic = Topic::named(TOPIC, partitions.try_into()?);
    let replay = Replay::start(scratch.path(), &topic)?;
    let (source, _replay) = (replay.source(), Some(replay));
    Ok(Subject { source, topic, offsets, groups: 0, segment_bytes: 1 << 30, _replay, _kafka: None })
}

fn with_groups(bench: &Bench, groups: usize) -> Result<Subject> {
    let (kafka, topic) = (Kafka::plain(&bench.dir)?, Topic::named(TOPIC, 1));
    let (client, mut server) = (kafka.client(), Wire::connect(kafka.broker().address()));
    topic.create(&client, &[]);
    client.fill(TOPIC, 1, 100);
    // A stock client waits for the offsets topic to be made.
    client.commit("group0", TOPIC, 1);
    let partition = OffsetCommitRequestPartition::default().with_committed_offset(1);
    let commit = OffsetCommitRequestTopic::default()
        .with_name(topic.wire_name())
        .with_partitions(vec![partition]);
    for name in (1..groups).map(|index| GroupId(format!("group{index}").into())) {
        let request =
            OffsetCommitRequest::default().with_group_id(name).with_topics(vec![commit.clone()]);
        let code = server.call(7, &request).topics[0].partitions[0].error_code;
        ensure!(code == 0, "the source refuses a commit with the error {code}");
    }
    let (source, _kafka) = (kafka.source(), Some(kafka));
    Ok(Subject { source, topic, offsets: 1, groups, segment_bytes: 1 << 30, _replay: None, _kafka })
}

impl Subject {
    fn measure(&self, mirror: &Mirror) -> Result<Reading> {
        sync(&mirror.dir)?;
        let node = mirror.node_for(&self.source, TOPIC);
        let start = Instant::now();
        let mut node = node.set("log.segment.bytes", &self.segment_bytes.to_string()).start();
        self.wait_for_copy(&node)?;
        let (first_copy, heap) = (start.elapsed(), heap_bytes(node.pid())?);

        let (mut server, start) = (Wire::connect(node.address()), Instant::now());
        for offset in (0..SEEKS).map(|step| step * self.offsets / SEEKS) {
            ensure!(self.topic.can_read(&mut server, 0, offset), "offset {offset} cannot be read");
        }
        let (seeks, describe) = (start.elapsed(), time_command(&node, "describe"));

        node.kill();
        let start = Instant::now();
        node.start();
        self.wait_for_copy(&node)?;
        Ok(vec![
            (FIRST_COPY, first_copy.as_secs_f64()),
            (HEAP, heap as f64 / MIB),
            (SEEK, seeks.as_secs_f64()),
            (DESCRIBE, describe),
            (RESTART, start.elapsed().as_secs_f64()),
            (FAILOVER, time_command(&node, "failover --mirror default --all")),
        ])
    }

    fn wait_for_copy(&self, node: &Node) -> Result<()> {
        let mut server = Wire::connect(node.address());
        let offsets = self.offsets as f64 * f64::from(self.topic.partitions);
        follow(offsets, || Ok(self.topic.records(&mut server) as f64))?;
        follow(self.groups as f64, || {
            Ok(server.call(2, &ListGroupsRequest::default()).groups.len() as f64)
        })
    }
}
