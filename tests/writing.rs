//! Stock clients create, write and delete a node's own topics, but not its mirrored ones.

use std::cell::Cell;
use std::collections::BTreeSet;

use kmirror_harness::{
    Cluster, Isolation, Node, RawBatch, Release, Wire, assert_mirrored, kcat_read, kcat_write,
    read_batches, wait_for,
};

use crate::checks::{committed_values, dump_log, write_once};
use crate::fixtures::{self, CODECS, blank_node, node_with, small_copy};

fn codecs_on_disk(node: &Node, topic: &str, partition: i32) -> Vec<&'static str> {
    let batches = read_batches(&node.partition_dir(topic, partition));
    let numbers = BTreeSet::from_iter(batches.iter().map(|batch| batch.codec()));
    numbers.into_iter().map(|number| CODECS[number as usize]).collect()
}

#[test]
fn the_java_producer_writes_every_codec_as_it_does_to_kafka() {
    let kafka = Cluster::shared(Release::LATEST);
    let mut node = blank_node().set("log.segment.bytes", "16384").start();
    for side in [kafka.client(), node.client()] {
        fixtures::write_codecs(&side, "java-codecs");
    }
    node.kill_and_start();
    for partition in [0, 1] {
        let [expected, written] = [kafka.client(), node.client()].map(|side| {
            let records = side.read("java-codecs", partition, Isolation::Committed).records;
            Vec::from_iter(records.into_iter().map(|r| (r.offset, r.key, r.value, r.headers)))
        });
        assert_eq!(expected, written);
    }
    assert_eq!(codecs_on_disk(&node, "java-codecs", 1), CODECS);
}

#[test]
fn kcat_writes_every_codec() {
    let (node, _) = node_with("orders", 1);
    // librdkafka compresses only what gets smaller.
    let value = "compressible ".repeat(10);
    for codec in CODECS {
        for idempotent in ["true", "false"] {
            let config = [("compression.codec", codec), ("enable.idempotence", idempotent)];
            kcat_write(node.address(), "orders", 0, &[&*value; 10], &config).success();
        }
    }
    assert_eq!(committed_values(&node, "orders"), [&*value; 100]);
    assert_eq!(kcat_read(node.address(), "orders", 0, Isolation::Committed).len(), 100);
    // It sends plain batches to a broker whose API versions do not suggest the codec.
    assert_eq!(codecs_on_disk(&node, "orders", 0), CODECS);
}

#[test]
fn writes_that_ask_for_less_than_all_acks_arrive_too() {
    let (node, client) = node_with("orders", 1);
    for acks in ["1", "0"] {
        let producer = client.producer(&[("acks", acks), ("enable.idempotence", "false")]);
        producer.send("orders", 0, [acks]);
        producer.send("orders", 0, [acks]);
        let last_two = [acks, acks].map(str::to_owned);
        wait_for(
            "the records",
            || committed_values(&node, "orders"),
            |all| all.ends_with(&last_two),
        );
    }
}

#[test]
fn the_zeros_ahead_of_a_busy_segment_hide_nothing_and_go_with_the_load() {
    let (mut node, _) = node_with("orders", 1);
    let directory = node.partition_dir("orders", 0);
    let segment = directory.join("00000000000000000000.log");
    let batch = RawBatch::of(&[&"x".repeat(30_000)]).encode();
    let (size, count) = (|| segment.metadata().unwrap().len() as usize, Cell::new(0));
    let keep_busy = |node: &Node| {
        let mut wire = Wire::connect(node.address());
        while size() == count.get() * batch.len() {
            assert!(count.get() < 5000, "the segment is never padded");
            assert_eq!(wire.produce("orders", 0, &batch).base_offset, count.get() as i64);
            count.update(|count| count + 1);
        }
    };
    keep_busy(&node);
    node.kill();
    let dump = dump_log(&directory, "--print-data-log");
    assert_eq!(dump.matches("baseOffset").count(), count.get());
    node.start();
    keep_busy(&node);
    wait_for("the zeros to go", size, |&size| size == count.get() * batch.len());
    keep_busy(&node);
    node.stop();
    assert_eq!((size(), read_batches(&directory).len()), (count.get() * batch.len(), count.get()));
}

#[test]
fn an_idempotent_writer_loses_and_repeats_nothing_while_the_node_is_killed() {
    let mut node = blank_node().set("log.segment.bytes", "100000").start();
    let client = node.client();
    client.create_topic("orders", 1, &[]);
    let load = client.start_load("orders", 3000, 100);
    for _ in 0..10 {
        let end = || client.end_offset("orders", 0, Isolation::Committed);
        let before = end();
        wait_for("more writes", end, |&now| now > before + 100);
        node.kill_and_start();
    }
    let written = load.stop();
    let records = client.read("orders", 0, Isolation::Committed).records;
    let keys = records.into_iter().map(|record| record.key.unwrap().parse::<u64>().unwrap());
    assert!(keys.eq(0..written));
}

#[test]
fn topics_are_created_and_deleted_for_good() {
    let mut node = blank_node().start();
    for topic in ["kept", "dropped"] {
        node.client().try_create_topic(topic, 3, 1, &[]).unwrap();
        assert_eq!(write_once(&node, topic, "old"), Ok(0));
    }
    node.client().delete_topic("dropped");
    node.kill_and_start();
    let client = node.client();
    assert_eq!(client.topics(), ["kept"]);
    assert_eq!(client.placements("kept").len(), 3);
    assert!(!node.partition_dir("dropped", 0).exists());

    client.create_topic("dropped", 1, &[]);
    assert_eq!(write_once(&node, "dropped", "new"), Ok(0));
    assert_eq!(committed_values(&node, "dropped"), ["new"]);
}

#[test]
fn bad_requests_for_topics_get_the_exceptions_that_kafka_gives() {
    let kafka = Cluster::shared(Release::LATEST);
    let node = blank_node().start();
    let [expected, found] = [kafka.client(), node.client()].map(|side| {
        side.create_topic("made-once", 1, &[]);
        let results = [
            side.try_create_topic("made-once", 1, 1, &[]),
            side.try_create_topic("../outside", 1, 1, &[]),
            side.try_create_topic("..", 1, 1, &[]),
            side.try_create_topic(&"n".repeat(250), 1, 1, &[]),
            side.try_create_topic("never-made", 0, 1, &[]),
            side.try_create_topic("never-made", 1, 0, &[]),
            side.try_create_topic("never-made", 1, 1, &[("max.message.bytes", "plenty")]),
            side.try_create_topic("never-made", 1, 1, &[("cleanup.policy", "tidy")]),
            side.try_delete_topic("never-made"),
        ];
        // The class of the cause follows that of the ExecutionException.
        results.map(|result| result.map_err(|text| text.split(": ").nth(1).unwrap().to_owned()))
    });
    assert!(expected.iter().all(Result::is_err), "{expected:#?}");
    assert_eq!(expected, found);
    assert_eq!(node.client().topics(), ["made-once"]);
}

#[test]
fn a_mirror_topic_refuses_writes_and_deletion_with_a_reason_until_failover() {
    let (_kafka, source, node) = small_copy("guarded");
    let client = node.client();
    let written = client.producer(&[]).try_send("guarded", 0, ["refused"]).map(drop);
    for error in [written, client.try_delete_topic("guarded")].map(Result::unwrap_err) {
        assert!(error.contains("PolicyViolationException") && error.contains("mirror"), "{error}");
    }
    kcat_write(node.address(), "guarded", 0, &["refused"], &[])
        .assert_failure(1, "Policy violation");
    assert_mirrored(&source, &node, "guarded");

    node.change("failover --mirror default --all");
    client.delete_topic("guarded");
    assert!(node.describe().iter().all(|status| status.topic.is_none()));
}

#[test]
fn clients_cannot_touch_the_state_topic_or_set_a_mirror_name() {
    let (_kafka, _source, node) = small_copy("bystander");
    let client = node.client();
    assert!(write_once(&node, "__mirror_state", "foreign").is_err());
    assert!(client.try_delete_topic("__mirror_state").is_err());
    let error = client.try_create_topic("new", 1, 1, &[("mirror.name", "default")]).unwrap_err();
    assert!(error.contains("mirror.name"), "{error}");
}

#[test]
fn a_transactional_producer_is_told_at_once_why_it_cannot_work() {
    let (_node, client) = node_with("orders", 1);
    let config = [("transactional.id", "any"), ("max.block.ms", "20000")];
    let error = client.try_producer(&config).err().expect("transactions are refused");
    assert!(error.contains("kmirror export") && error.contains("transactional.id"), "{error}");
    assert!(!error.contains("TimeoutException"), "{error}");
}
