//! What deletes old records: retention on writable topics, and only the source on mirror topics.

use kmirror_harness::{
    Client, Isolation, NewRecord, Node, Settings, assert_mirrored, now_ms, wait_for,
};

use crate::checks::sealed_segments;
use crate::fixtures::{source_with, tidy_node};

const DAY_MS: i64 = 24 * 3600 * 1000;
const BY_TIME: Settings = &[("segment.bytes", "1024"), ("retention.ms", "86400000")];

/// Writes `count` batches of one record, of which only one fits in a segment of 1 KiB.
fn write_aged(side: &Client, topic: &str, count: usize, age_ms: i64) {
    let producer = side.producer(&[]);
    for _ in 0..count {
        producer.send(topic, 0, [NewRecord::value("").padded(800).at(now_ms() - age_ms)]);
    }
}

#[track_caller]
fn wait_for_start(side: &Client, topic: &str, offset: i64) {
    wait_for("the log start", || side.start_offset(topic, 0), |&start| start == offset);
}

#[track_caller]
fn wait_for_bytes_below(node: &Node, topic: &str, limit: u64) {
    let sealed = || sealed_segments(node, topic).iter().sum::<u64>();
    wait_for("segments to be deleted", sealed, |&bytes| bytes < limit);
}

/// Returns when retention has gone over all topics, as one that does expire shows.
fn wait_for_retention(node: &Node) {
    let client = node.client();
    client.create_topic("witness", 1, BY_TIME);
    for end in 1..=2 {
        write_aged(&client, "witness", 1, 2 * DAY_MS);
        wait_for_start(&client, "witness", end);
    }
    client.delete_topic("witness");
}

#[test]
fn segments_expire_by_time_and_stay_gone() {
    let mut node = tidy_node().start();
    let client = node.client();
    client.create_topic("dated", 1, BY_TIME);
    write_aged(&client, "dated", 10, 2 * DAY_MS);
    write_aged(&client, "dated", 2, 0);
    // Only the front of a log can go.
    write_aged(&client, "dated", 2, 2 * DAY_MS);
    wait_for_start(&client, "dated", 10);
    wait_for_bytes_below(&node, "dated", 4000);
    node.kill_and_start();
    wait_for_retention(&node);
    assert_eq!(client.read("dated", 0, Isolation::Committed).offsets(), [10, 11, 12, 13]);
}

#[test]
fn a_log_that_expires_altogether_keeps_its_offsets() {
    let mut node = tidy_node().start();
    let client = node.client();
    client.create_topic("stale", 1, &[("retention.ms", "86400000")]);
    write_aged(&client, "stale", 3, 2 * DAY_MS);
    wait_for_start(&client, "stale", 3);
    node.kill_and_start();
    assert_eq!(client.producer(&[]).send("stale", 0, ["next"]), [3]);
    assert_eq!(client.read("stale", 0, Isolation::Committed).offsets(), [3]);
}

#[test]
fn retention_by_size_keeps_the_fewest_segments_that_reach_the_limit() {
    let node = tidy_node().start();
    let client = node.client();
    client.create_topic("sized", 1, &[("segment.bytes", "1024")]);
    write_aged(&client, "sized", 20, 0);
    client.set_topic_config("sized", "retention.bytes", "4000");
    wait_for_start(&client, "sized", 15);
    wait_for_bytes_below(&node, "sized", 4000);
    wait_for_retention(&node);
    assert_eq!(client.read("sized", 0, Isolation::Committed).offsets(), [15, 16, 17, 18, 19]);
}

#[test]
fn a_topic_that_is_only_compacted_or_kept_for_ever_does_not_expire() {
    let node = tidy_node().start();
    let client = node.client();
    let topics = [("keyed", ("cleanup.policy", "compact")), ("kept", ("retention.ms", "-1"))];
    for (topic, setting) in topics {
        client.create_topic(topic, 1, &[setting]);
        client.producer(&[]).send(topic, 0, [NewRecord::value("old").key("key").at(1)]);
    }
    wait_for_retention(&node);
    for (topic, _) in topics {
        assert_eq!(client.read(topic, 0, Isolation::Committed).values(), ["old"], "{topic}");
    }
}

#[test]
fn a_mirror_topic_has_no_retention_of_its_own_until_it_is_failed_over() {
    // A broker would delete the records itself, at a time of its own choosing.
    let origin = tidy_node().set("log.retention.check.interval.ms", "3600000").start();
    let source = origin.client();
    source.create_topic("overdue", 1, &[BY_TIME, &[("retention.bytes", "2000")]].concat());
    write_aged(&source, "overdue", 10, 2 * DAY_MS);
    let node = tidy_node().mirror(origin.address(), "overdue").start();
    node.wait_for_offset("overdue", 0, 10);
    wait_for_retention(&node);
    node.change("pause --mirror default");
    wait_for_retention(&node);
    let copy = node.client();
    assert_eq!(copy.read("overdue", 0, Isolation::Committed).records.len(), 10);

    node.change("failover --mirror default --all");
    wait_for_start(&copy, "overdue", 10);
}

#[test]
fn what_the_source_deletes_is_hidden_at_once_and_removed_after_the_delay() {
    let (kafka, source) = source_with("delayed", 1);
    let [mut patient, hasty] = ["86400000", "500"].map(|delay| {
        let builder = tidy_node().set("log.segment.bytes", "1024");
        builder.set("mirror.delete.delay.ms", delay).mirror(kafka.address(), "delayed").start()
    });
    for end in 1..=10 {
        write_aged(&source, "delayed", 1, 2 * DAY_MS);
        for node in [&patient, &hasty] {
            node.wait_for_offset("delayed", 0, end);
        }
    }
    let segments = sealed_segments(&patient, "delayed").len();
    assert!(segments > 2);
    source.delete_records("delayed", 0, 9);
    assert_mirrored(&source, &hasty, "delayed");
    wait_for_bytes_below(&hasty, "delayed", 1024);
    assert_mirrored(&source, &hasty, "delayed");

    // The delay counts from the deletion, however old the records are.
    for _ in 0..2 {
        assert_mirrored(&source, &patient, "delayed");
        wait_for_retention(&patient);
        assert!(sealed_segments(&patient, "delayed").len() >= segments);
        patient.kill_and_start();
    }
}
