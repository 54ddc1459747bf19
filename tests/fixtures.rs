//! The binary under test, and source topics that several tests need.

use std::ops::Range;

use kmirror_harness::{
    Client, Cluster, Isolation, NewRecord, Node, NodeBuilder, Producer, Release, SharedCluster,
    assert_mirrored, now_ms, wait_for,
};

pub const BINARY: &str = env!("CARGO_BIN_EXE_kmirror");

/// In the order of their numbers in a batch's attributes.
pub const CODECS: [&str; 5] = ["none", "gzip", "snappy", "lz4", "zstd"];

/// The arguments of each `kmirror` command under `heading` in `docs/runbooks.md`.
pub fn runbook(heading: &str) -> Vec<&'static str> {
    let mut sections = include_str!("../docs/runbooks.md").split("\n## ");
    let lines = sections.find(|section| section.starts_with(heading)).unwrap().lines();
    let lines: Vec<_> = lines.filter_map(|line| line.trim().strip_prefix("kmirror ")).collect();
    assert!(lines.len() >= 2);
    lines
}

/// Two shards make every host test the same thing.
fn node() -> NodeBuilder {
    Node::builder(BINARY).set("mirror.shards", "2")
}

/// A node that mirrors `pattern` from `address`, in the mirror `default`.
pub fn mirror(address: &str, pattern: &str) -> NodeBuilder {
    node().mirror(address, pattern)
}

/// A node without mirrors or topics, which is quick to notice changes on a source and to form groups.
pub fn blank_node() -> NodeBuilder {
    node()
        .set("mirror.metadata.refresh.interval.ms", "200")
        .set("mirror.groups.sync.interval.ms", "100")
        .set("group.initial.rebalance.delay.ms", "0")
}

/// A blank node that is quick to roll and to delete segments. Old timestamps expire on it.
pub fn tidy_node() -> NodeBuilder {
    blank_node().set("log.retention.check.interval.ms", "100")
}

/// A node and a client of it, with a new empty topic that takes writes.
pub fn node_with(topic: &str, partitions: usize) -> (Node, Client) {
    let node = blank_node().start();
    let client = node.client();
    client.create_topic(topic, partitions, &[]);
    (node, client)
}

/// Gives `node` a new mirror of the topics at `address` that match `pattern`.
#[track_caller]
pub fn attach(node: &Node, name: &str, address: &str, pattern: &str) {
    node.create_mirror(name, address);
    node.change(&format!("add --mirror {name} --topic {pattern}"));
}

/// A node that has copied a topic of one partition and ten records.
pub fn small_copy(topic: &str) -> (SharedCluster, Client, Node) {
    let (kafka, source) = source_with(topic, 1);
    source.fill(topic, 10, 10);
    let node = blank_node().mirror(kafka.address(), topic).start();
    assert_mirrored(&source, &node, topic);
    (kafka, source, node)
}

/// The shared broker and a client of it, with a new empty topic.
pub fn source_with(topic: &str, partitions: usize) -> (SharedCluster, Client) {
    let kafka = Cluster::shared(Release::LATEST);
    let source = kafka.client();
    source.create_topic(topic, partitions, &[]);
    (kafka, source)
}

/// `count` records whose values count up from 0.
pub fn numbered(count: usize) -> impl Iterator<Item = NewRecord> {
    (0..count).map(|number| NewRecord::value(number.to_string()))
}

/// Each of `offsets` in each of `partitions`, as a member of a group lists what it has read.
pub fn positions(
    partitions: impl IntoIterator<Item = i32>,
    offsets: Range<i64>,
) -> Vec<(i32, i64)> {
    let of_partition = |partition| offsets.clone().map(move |offset| (partition, offset));
    partitions.into_iter().flat_map(of_partition).collect()
}

/// Says which partitions of `topic` the throttle applies to, as a list of `partition:node`.
pub fn set_throttled_replicas(node: &Node, topic: &str, replicas: &str) {
    let setting = format!("mirror.replication.throttled.replicas={replicas}");
    node.change(&format!("alter --mirror default --topic {topic} --set {setting}"));
}

/// Holds the copy of every topic but `free` to `rate` bytes a second.
pub fn throttle_all_but(node: &Node, free: &str, rate: u64) {
    // The list names only another node.
    set_throttled_replicas(node, free, "0:99");
    node.change(&format!("alter --set mirror.replication.throttled.rate={rate}"));
}

/// Two partitions with every codec, each written with and without idempotence.
pub fn write_codecs(source: &Client, topic: &str) {
    source.create_topic(topic, 2, &[]);
    let every_byte: String = (0..=u8::MAX).map(char::from).collect();
    let odd = [
        NewRecord::default(),
        NewRecord::default().key("null value"),
        NewRecord::value("").key(""),
        NewRecord::value(&every_byte).key(&every_byte),
        NewRecord::value("headers").header("a", Some("1")).header("a", Some("2")).header("", None),
        NewRecord::value("from long ago").at(1),
    ];
    for codec in CODECS {
        for idempotent in ["true", "false"] {
            let producer =
                source.producer(&[("compression.type", codec), ("enable.idempotence", idempotent)]);
            producer.send(topic, 0, odd.clone());
            for _ in 0..3 {
                producer.send(topic, 1, numbered(20).map(|record| record.padded(150)));
            }
        }
    }
}

/// Timestamps that the broker set, in plain and in compressed batches.
pub fn write_append_time(source: &Client, topic: &str) {
    source.create_topic(topic, 1, &[("message.timestamp.type", "LogAppendTime")]);
    for codec in ["none", "lz4"] {
        let records = numbered(3).map(|record| record.at(1000));
        source.producer(&[("compression.type", codec)]).send(topic, 0, records);
    }
    let view = source.read(topic, 0, Isolation::Committed);
    assert!(view.records.iter().all(|record| record.timestamp_type == "LogAppendTime"));
}

/// A cleaned log: batch 0..=2 has lost its last record, batch 3 is empty and batch 4 is gone.
pub fn write_compacted(source: &Client, topic: &str) {
    source.create_topic(topic, 1, &[("segment.ms", "5000"), ("min.cleanable.dirty.ratio", "0")]);
    let now = now_ms();
    let keyed = |key: &str| NewRecord::value("value").key(key).at(now - 10_000);
    // The cleaner keeps the last batch of an idempotent producer, even with no record left in it.
    source.producer(&[]).send(topic, 0, ["a", "b", "c"].map(keyed));
    source.producer(&[]).send(topic, 0, ["d"].map(keyed));
    let plain = source.producer(&[("enable.idempotence", "false")]);
    plain.send(topic, 0, ["e"].map(keyed));
    plain.send(topic, 0, ["c", "d", "e"].map(keyed));
    plain.send(topic, 0, [NewRecord::default().key("deleted").at(now - 10_000)]);
    // A later timestamp rolls the segment, which lets the cleaner at it.
    plain.send(topic, 0, [keyed("last").at(now)]);

    source.set_topic_config(topic, "cleanup.policy", "compact");
    let offsets = || source.read(topic, 0, Isolation::Committed).offsets();
    wait_for("the cleaner", offsets, |offsets| offsets == &[0, 1, 5, 6, 7, 8, 9]);
}

/// A log that starts at 13, inside the compressed batch 10..=19, and ends at 30.
pub fn write_trimmed(source: &Client, topic: &str) {
    source.create_topic(topic, 1, &[]);
    let producer = source.producer(&[("compression.type", "gzip")]);
    for _ in 0..3 {
        producer.send(topic, 0, numbered(10));
    }
    source.delete_records(topic, 0, 13);
}

/// Three producers' transactions interleaved over two partitions, among plain records.
///
/// Every value in an aborted transaction is `aborted`, and all transactions are finished.
pub fn write_transactions(source: &Client, topic: &str) {
    source.create_topic(topic, 2, &[]);
    let plain = source.producer(&[]);
    let producers = [0, 1, 2].map(|n| source.transactional_producer(&format!("{topic}-{n}")));
    for round in 0..3 {
        for partition in [0, 1, 0] {
            for (index, producer) in producers.iter().enumerate() {
                let value = if index == round { "aborted" } else { "committed" };
                producer.send(topic, partition, [value, value]);
            }
            // Large enough that transactions span the small segments of the copy.
            plain.send(topic, partition, [NewRecord::value("plain").padded(6000)]);
        }
        for (index, producer) in producers.iter().enumerate() {
            if index == round { producer.abort() } else { producer.commit() }
        }
    }
}

/// Nine offsets in partition 0. The transactions that start at 2 and at 8 are left open, and their
/// producers are returned.
///
/// A failover keeps 0..7, since 7 and 8 are all that belongs only to open transactions.
pub fn write_unfinished(source: &Client, topic: &str) -> [Producer; 2] {
    let [first, second, third] =
        [0, 1, 2].map(|n| source.transactional_producer(&format!("{topic}-{n}")));
    first.send(topic, 0, ["committed"]);
    second.send(topic, 0, ["aborted"]);
    third.send(topic, 0, ["unfinished", "unfinished"]);
    source.producer(&[]).send(topic, 0, ["plain"]);
    first.commit();
    second.abort();
    wait_for(
        "the markers",
        || source.end_offset(topic, 0, Isolation::Uncommitted),
        |&end| end == 7,
    );
    third.send(topic, 0, ["unfinished"]);
    first.send(topic, 0, ["just begun"]);
    [third, first]
}

/// Replaces a topic of one partition while `node` is down, and waits until its copy has failed.
pub fn fail_by_recreating(source: &Client, node: &mut Node, topic: &str) {
    node.stop();
    source.delete_topic(topic);
    source.create_topic(topic, 1, &[]);
    // Batches that line up with the end of a copy of one record, so that only the topic ID tells.
    let producer = source.producer(&[]);
    producer.send(topic, 0, numbered(1));
    producer.send(topic, 0, numbered(5));
    node.start();
    node.wait_for_state(topic, 0, "FAILED");
}
