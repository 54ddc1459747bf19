//! The copy is exact: to consumers, on disk, and to Kafka's own tools.

use std::collections::BTreeSet;
use std::sync::mpsc;

use kmirror_harness::{
    Action, Client, Cluster, Isolation, NewRecord, Proxy, Release, assert_mirrored,
    assert_same_batches, files_with_extension, kcat_read, read_batches, wait_for_copy,
};

use crate::checks::{assert_stock_accepts_files, stock_dump_log};
use crate::fixtures::{self, CODECS, mirror, numbered, source_with};

type Writer = fn(&Client, &str);

const ASSORTMENT: [(&str, Writer); 5] = [
    ("codecs", fixtures::write_codecs),
    ("append-time", fixtures::write_append_time),
    ("compacted", fixtures::write_compacted),
    ("trimmed", fixtures::write_trimmed),
    ("transactions", fixtures::write_transactions),
];

const SMALL_SEGMENT: &str = "16384";

fn assert_assortment_is_copied(release: Release, backend: &str) {
    let kafka = Cluster::shared(release);
    let source = kafka.client();
    let topics = ASSORTMENT.map(|(name, write)| {
        let topic = format!("assorted-{backend}-{name}");
        write(&source, &topic);
        topic
    });
    let mut node = mirror(kafka.address(), &topics.join(","))
        .set("mirror.io.backend", backend)
        .set("log.segment.bytes", SMALL_SEGMENT)
        .start();

    for topic in &topics {
        assert_mirrored(&source, &node, topic);
        for partition in 0..source.placements(topic).len() as i32 {
            for isolation in Isolation::BOTH {
                let [expected, copied] = [kafka.address(), node.address()]
                    .map(|address| kcat_read(address, topic, partition, isolation));
                assert!(!expected.is_empty());
                assert_eq!(expected, copied, "kcat on {topic}-{partition}, {isolation:?}");
            }
            assert_same_batches(
                &kafka.broker(1).partition_dir(topic, partition),
                &node.partition_dir(topic, partition),
                source.start_offset(topic, partition),
            );
        }
    }
    node.stop();
    let batches = read_batches(&node.partition_dir(&topics[0], 1));
    let codecs: BTreeSet<_> = batches.iter().map(|batch| batch.codec()).collect();
    assert_eq!(codecs.len(), CODECS.len());
}

#[test]
fn every_kind_of_batch_is_copied_on_io_uring() {
    assert_assortment_is_copied(Release::LATEST, "io_uring");
}

#[test]
fn every_kind_of_batch_is_copied_on_epoll() {
    assert_assortment_is_copied(Release::LATEST, "epoll");
}

#[test]
fn every_kind_of_batch_is_copied_from_kafka_3_9() {
    assert_assortment_is_copied(Release::V3_9, "auto");
}

#[test]
fn every_kind_of_batch_is_copied_from_kafka_2_8() {
    assert_assortment_is_copied(Release::V2_8, "auto");
}

#[test]
fn stock_dump_log_accepts_closed_segments_and_indexes() {
    let kafka = Cluster::shared(Release::LATEST);
    let source = kafka.client();
    fixtures::write_codecs(&source, "dump-codecs");
    fixtures::write_transactions(&source, "dump-transactions");
    let mut node =
        mirror(kafka.address(), "dump-.*").set("log.segment.bytes", SMALL_SEGMENT).start();
    wait_for_copy(&source, &node, "dump-codecs");
    wait_for_copy(&source, &node, "dump-transactions");
    node.stop();

    let directories =
        [node.partition_dir("dump-codecs", 1), node.partition_dir("dump-transactions", 0)];
    let segments = directories.each_ref().map(|path| files_with_extension(path, "log").len());
    assert!(segments.iter().sum::<usize>() > directories.len(), "no segment was rolled");
    assert_stock_accepts_files(&directories);

    let source_dir = kafka.broker(1).partition_dir("dump-transactions", 0);
    let [expected, copied] = [&source_dir, &directories[1]].map(|directory| {
        let dump = stock_dump_log(&files_with_extension(directory, "txnindex"), &[]);
        // What comes before is the producer ID, which is mapped.
        let ranges = dump.lines().filter_map(|line| line.split_once("firstOffset"));
        ranges.map(|(_, offsets)| offsets.to_owned()).collect::<Vec<_>>()
    });
    assert_eq!(expected.len(), 3);
    assert_eq!(expected, copied);
}

#[test]
fn batches_that_compaction_shortened_or_emptied_are_passed_and_keep_their_offsets() {
    let kafka = Cluster::shared(Release::LATEST);
    let source = kafka.client();
    fixtures::write_compacted(&source, "emptied");
    // One batch for each fetch, so that each odd batch is the last of a response.
    let node =
        mirror(kafka.address(), "emptied").set_mirror("max.partition.fetch.bytes", "1").start();
    assert_mirrored(&source, &node, "emptied");

    let batches = read_batches(&node.partition_dir("emptied", 0));
    let shapes: Vec<_> = batches
        .iter()
        .map(|batch| (batch.base_offset, batch.last_offset, batch.record_count))
        .collect();
    assert_eq!(shapes, [(0, 2, 2), (3, 3, 0), (5, 7, 3), (8, 8, 1), (9, 9, 1)]);
    let slow_reader = node.client().read_with("emptied", 0, &[("max.partition.fetch.bytes", "1")]);
    assert_eq!(slow_reader.offsets(), [0, 1, 5, 6, 7, 8, 9]);
}

#[test]
fn responses_that_end_inside_a_batch_lose_nothing() {
    let (kafka, source) = source_with("sliced", 3);
    source.fill("sliced", 3000, 500);
    let node = mirror(kafka.address(), "sliced")
        .set_mirror("max.partition.fetch.bytes", "25000")
        .set_mirror("fetch.max.bytes", "40000")
        .start();
    assert_mirrored(&source, &node, "sliced");
}

#[test]
fn a_record_far_above_every_size_limit_is_copied_once_and_holds_up_no_other_topic() {
    let (kafka, source) = source_with("huge-neighbour", 2);
    source.fill("huge-neighbour", 1000, 100);
    source.create_topic("huge", 1, &[("max.message.bytes", "30000000")]);
    let producer = source.producer(&[("max.request.size", "30000000")]);
    producer.send("huge", 0, ["before"]);
    producer.send("huge", 0, [NewRecord::value("huge").padded(20 << 20)]);
    producer.send("huge", 0, ["after"]);
    source.set_topic_config("huge", "max.message.bytes", "1024");

    // The neighbour always has more, so the two compete for every answer.
    let load = source.start_load("huge-neighbour", 500, 100);
    let (proxy, (announce, transfers)) = (Proxy::start(&kafka), mpsc::channel());
    proxy.intercept(move |response| {
        let _ = (response.bytes.len() > 20 << 20).then(|| announce.send(()));
        Action::Forward
    });
    let node = mirror(proxy.address(), "huge.*")
        .set("log.segment.bytes", "1048576")
        .set_mirror("fetch.max.bytes", "1048576")
        .start();
    assert_mirrored(&source, &node, "huge");
    load.stop();
    assert_mirrored(&source, &node, "huge-neighbour");
    assert_eq!(transfers.try_iter().count(), 1);
    assert!(!node.log().contains("WARN"), "{}", node.log());
}

#[test]
fn old_message_formats_fail_by_name_while_other_topics_are_copied() {
    let kafka = Cluster::shared(Release::V2_8);
    let source = kafka.client();
    let producer = source.producer(&[("enable.idempotence", "false")]);
    for (topic, version) in [("format-a", "0.9.0"), ("format-b", "0.10.2"), ("format-c", "2.8")] {
        source.create_topic(topic, 1, &[("message.format.version", version)]);
        producer.send(topic, 0, numbered(3));
    }
    let node = mirror(kafka.address(), "format-.*").start();
    for (topic, format) in [("format-a", "v0"), ("format-b", "v1")] {
        let status = node.wait_for_status(topic, 0, |status| status.is("FAILED"));
        assert!(status.error_has("format") && status.error_has(format), "{status:?}");
    }
    producer.send("format-c", 0, numbered(3));
    assert_mirrored(&source, &node, "format-c");
}
