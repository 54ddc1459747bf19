//! The binary under test, and source topics that several tests need.

use std::time::{SystemTime, UNIX_EPOCH};

use kmirror_harness::{
    Client, Cluster, Isolation, NewRecord, Node, NodeBuilder, Release, SharedCluster, wait_for,
};

pub const BINARY: &str = env!("CARGO_BIN_EXE_kmirror");

/// In the order of their numbers in a batch's attributes.
pub const CODECS: [&str; 5] = ["none", "gzip", "snappy", "lz4", "zstd"];

/// A node that mirrors `pattern` from `address`. Two shards make every host test the same thing.
pub fn mirror(address: &str, pattern: &str) -> NodeBuilder {
    Node::builder(BINARY).mirror(address, pattern).set("mirror.shards", "2")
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
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64;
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
