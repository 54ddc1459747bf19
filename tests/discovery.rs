//! Which topics are copied, and what happens when the source is not the one it was.

use kmirror_harness::{Cluster, Isolation, Node, Proxy, Release, assert_mirrored};

use crate::checks::mirrored_topics;
use crate::fixtures::{self, BINARY, mirror, numbered, source_with};

/// Asserts that partition 0 of `topic` fails with a reason and keeps the value `original`.
fn assert_fails_with_data_kept(node: &Node, topic: &str) -> String {
    let status = node.wait_for_status(topic, 0, |status| status.is("FAILED"));
    assert_eq!(node.client().read(topic, 0, Isolation::Uncommitted).values(), ["original"]);
    status.error_message.expect("a failure has a reason")
}

#[test]
fn without_a_pattern_every_topic_but_the_internal_ones_is_copied() {
    // The least busy of the shared brokers.
    let kafka = Cluster::shared(Release::V3_9);
    let source = kafka.client();
    source.create_topic("__private", 1, &[]);
    fixtures::write_transactions(&source, "_schemas");
    let node = Node::builder(BINARY).mirror_all(kafka.address()).start();
    assert_mirrored(&source, &node, "_schemas");
    let topics = mirrored_topics(&node);
    assert!(!topics.iter().any(|topic| topic.starts_with("__")), "{topics:?}");
}

#[test]
fn new_topics_and_partitions_are_copied_from_their_first_record() {
    let (kafka, source) = source_with("found-1", 1);
    source.fill("found-1", 10, 10);
    let node = mirror(kafka.address(), r"found-\d")
        .set("mirror.metadata.refresh.interval.ms", "200")
        .start();
    assert_mirrored(&source, &node, "found-1");

    source.grow_topic("found-1", 3);
    for topic in ["found-2-not", "not-found-2", "found-2"] {
        source.create_topic(topic, 2, &[]);
    }
    for topic in ["found-1", "found-2"] {
        source.fill(topic, 30, 10);
        assert_mirrored(&source, &node, topic);
    }
    assert_eq!(mirrored_topics(&node), ["found-1", "found-2"]);
}

#[test]
fn a_recreated_topic_fails_and_keeps_its_data() {
    let (kafka, source) = source_with("recreated", 1);
    source.producer(&[]).send("recreated", 0, ["original"]);
    let mut node = mirror(kafka.address(), "recreated").start();
    assert_mirrored(&source, &node, "recreated");
    fixtures::fail_by_recreating(&source, &mut node, "recreated");
    assert_fails_with_data_kept(&node, "recreated");
}

#[test]
fn another_cluster_at_the_same_address_fails_and_keeps_the_data() {
    let (kafka, source) = source_with("swapped", 1);
    source.producer(&[]).send("swapped", 0, ["original"]);
    let other = Cluster::shared(Release::V3_9);
    let impostor = other.client();
    impostor.create_topic("swapped", 1, &[]);
    let producer = impostor.producer(&[]);
    producer.send("swapped", 0, numbered(1));
    producer.send("swapped", 0, numbered(5));

    let mut proxy = Proxy::start(&kafka);
    let node = mirror(proxy.address(), "swapped").start();
    assert_mirrored(&source, &node, "swapped");
    proxy.open(&other);
    let reason = assert_fails_with_data_kept(&node, "swapped");
    assert!(reason.contains("cluster"), "{reason}");
}
