//! Produce requests that no stock client would send get the answers that Kafka gives.

use kafka_protocol::ResponseError::{
    self, CorruptMessage, InvalidProducerEpoch, InvalidRecord, InvalidTimestamp, MessageTooLarge,
    OutOfOrderSequenceNumber, UnknownTopicOrPartition,
};
use kmirror_harness::{
    Cluster, Isolation, Node, RawBatch, Release, Settings, SharedCluster, Wire, now_ms,
};

use crate::fixtures::blank_node;

/// The offset of the first record, or the error.
type Answer = Result<i64, ResponseError>;

fn produce(address: &str, topic: &str, records: &[u8]) -> Answer {
    let answer = Wire::connect(address).produce(topic, 0, records);
    ResponseError::try_from_code(answer.error_code).map_or(Ok(answer.base_offset), Err)
}

/// The shared broker and a node, each with the same new topic.
fn both_with(topic: &str, config: Settings) -> (SharedCluster, Node) {
    let (kafka, node) = (Cluster::shared(Release::LATEST), blank_node().start());
    for side in [kafka.client(), node.client()] {
        side.create_topic(topic, 1, config);
    }
    (kafka, node)
}

/// Sends each case in turn to Kafka, which proves the expectation right, and then to a node.
fn assert_answers(topic: &str, config: Settings, cases: &[(&str, Vec<u8>, Answer)]) {
    let (kafka, mut node) = both_with(topic, config);
    // The topic's config has to come from the disk.
    node.kill_and_start();
    for (side, address) in [("Kafka", kafka.address()), ("the node", node.address())] {
        let wrong = cases.iter().filter_map(|(name, records, expected)| {
            let answer = produce(address, topic, records);
            (answer != *expected).then(|| format!("{name}: {answer:?} in place of {expected:?}"))
        });
        let wrong = Vec::from_iter(wrong);
        assert!(wrong.is_empty(), "{side} answered {wrong:#?}");
    }
}

fn two() -> RawBatch {
    RawBatch::of(&["first", "second"])
}

#[test]
fn a_damaged_or_inconsistent_batch_is_refused_and_takes_no_offset() {
    let sound = two().encode();
    let mut flipped = sound.clone();
    flipped[sound.len() - 2] ^= 1;
    let claiming = |count| RawBatch { count, last_offset_delta: count - 1, ..two() }.encode();
    let cases = [
        ("sound", sound.clone(), Ok(0)),
        ("a bad CRC", flipped, Err(CorruptMessage)),
        ("cut short", sound[..sound.len() - 1].to_vec(), Err(InvalidRecord)),
        ("too high a count", claiming(3), Err(InvalidRecord)),
        ("too low a count", claiming(1), Err(InvalidRecord)),
        (
            "a count against the offsets",
            RawBatch { count: 1, ..two() }.encode(),
            Err(InvalidRecord),
        ),
        ("no records", RawBatch::of(&[]).encode(), Err(InvalidRecord)),
        ("two batches", sound.repeat(2), Err(InvalidRecord)),
        ("a control batch", RawBatch { attributes: 0x20, ..two() }.encode(), Err(InvalidRecord)),
        ("a producer without a sequence", two().by(1, 0, -1).encode(), Err(InvalidRecord)),
        ("sound again", sound, Ok(2)),
    ];
    assert_answers("damaged", &[], &cases);
}

#[test]
fn the_limits_of_a_topic_are_enforced() {
    let fitting = two().encode();
    let limit = fitting.len().to_string();
    let tomorrow = now_ms() + 86_400_000;
    let cases = [
        ("at the size limit", fitting.clone(), Ok(0)),
        ("a byte over it", RawBatch::of(&["first", "second!"]).encode(), Err(MessageTooLarge)),
        ("no key", RawBatch { key: None, ..two() }.encode(), Err(InvalidRecord)),
        (
            "from tomorrow",
            RawBatch { timestamp: tomorrow, ..two() }.encode(),
            Err(InvalidTimestamp),
        ),
        ("within the limits", fitting, Ok(2)),
    ];
    let config = [
        ("max.message.bytes", &*limit),
        ("cleanup.policy", "compact"),
        ("message.timestamp.after.max.ms", "3600000"),
    ];
    assert_answers("limited", &config, &cases);
}

#[test]
fn sequences_and_producer_epochs_are_checked() {
    let batch = |epoch, sequence| two().by(7, epoch, sequence).encode();
    let mut cases = vec![
        ("the first", batch(1, 0), Ok(0)),
        ("a duplicate", batch(1, 0), Ok(0)),
        ("a gap", batch(1, 3), Err(OutOfOrderSequenceNumber)),
        ("an overlap", batch(1, 1), Err(OutOfOrderSequenceNumber)),
        ("an old epoch", batch(0, 2), Err(InvalidProducerEpoch)),
    ];
    cases.extend((1..=5).map(|n| ("the next", batch(1, 2 * n), Ok(2 * i64::from(n)))));
    cases.extend([
        ("a duplicate of the fifth last", batch(1, 2), Ok(2)),
        ("a duplicate of the sixth last", batch(1, 0), Err(OutOfOrderSequenceNumber)),
        ("a new epoch in mid-sequence", batch(2, 12), Err(OutOfOrderSequenceNumber)),
        ("a new epoch", batch(2, 0), Ok(12)),
        ("the epoch before it", batch(1, 12), Err(InvalidProducerEpoch)),
        ("an unknown producer in mid-sequence", two().by(8, 0, i32::MAX - 1).encode(), Ok(14)),
        ("a sequence that wraps", two().by(8, 0, 0).encode(), Ok(16)),
    ]);
    assert_answers("sequenced", &[], &cases);
}

#[test]
fn an_unknown_topic_is_refused() {
    let (kafka, node) = both_with("known", &[]);
    for address in [kafka.address(), node.address()] {
        assert_eq!(produce(address, "unknown", &two().encode()), Err(UnknownTopicOrPartition));
    }
}

#[test]
fn log_append_time_replaces_the_time_of_the_producer() {
    let (kafka, node) = both_with("stamped", &[("message.timestamp.type", "LogAppendTime")]);
    for side in [kafka.client(), node.client()] {
        let before = now_ms();
        let batch = RawBatch { timestamp: 1000, ..two() }.encode();
        let stamp = Wire::connect(side.address()).produce("stamped", 0, &batch).log_append_time_ms;
        assert!((before..=now_ms()).contains(&stamp), "{stamp}");
        let records = side.read("stamped", 0, Isolation::Committed).records;
        let times = records.iter().map(|record| (&*record.timestamp_type, record.timestamp));
        assert_eq!(Vec::from_iter(times), [("LogAppendTime", stamp); 2]);
    }
}

#[test]
fn duplicates_are_known_and_producer_ids_are_new_after_any_restart() {
    let mut node = blank_node().set("log.segment.bytes", "2000").start();
    node.client().create_topic("orders", 1, &[]);
    let mut ids = vec![Wire::connect(node.address()).new_producer_id()];
    let id = ids[0];
    let send = |node: &Node, sequence| {
        produce(node.address(), "orders", &two().by(id, 0, sequence).encode())
    };
    assert_eq!([send(&node, 0), send(&node, 2)], [Ok(0), Ok(2)]);

    for stop in [Node::kill, Node::stop, Node::kill] {
        stop(&mut node);
        node.start();
        assert_eq!(
            [0, 2, 5].map(|n| send(&node, n)),
            [Ok(0), Ok(2), Err(OutOfOrderSequenceNumber)]
        );
        let new = Wire::connect(node.address()).new_producer_id();
        assert!(!ids.contains(&new), "{new} was given out before");
        ids.push(new);
        // The producer's batches end up several segments back.
        for _ in 0..3 {
            produce(node.address(), "orders", &RawBatch::of(&[&"x".repeat(1500)]).encode())
                .unwrap();
        }
    }
    assert_eq!(send(&node, 4), Ok(13));
}
