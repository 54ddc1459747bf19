//! A source that loses or deletes what the copy has, and `recover`.

use std::fs::File;

use kmirror_harness::{
    Client, Cluster, Isolation, NewRecord, Release, assert_mirrored, assert_same_records,
    files_with_extension, read_batches, wait_until,
};

use crate::checks::{assert_read_only, committed_values, cut_with_consent, write_once};
use crate::fixtures::{self, blank_node, mirror, numbered, small_copy};

/// Shortens the log of a stopped broker, as a power cut can.
fn lose_tail(kafka: &Cluster, topic: &str, from: i64) {
    let directory = kafka.broker(1).partition_dir(topic, 0);
    let kept = read_batches(&directory).into_iter().filter(|batch| batch.last_offset < from);
    let length = kept.map(|batch| batch.bytes as u64).sum();
    let segment = &files_with_extension(&directory, "log")[0];
    File::options().write(true).open(segment).unwrap().set_len(length).unwrap();
}

#[test]
fn a_source_that_lost_its_tail_fails_the_copy_with_both_offsets_until_it_is_cut() {
    let mut kafka = Cluster::builder(Release::LATEST).start();
    let source = kafka.client();
    let topics = ["rewritten", "shortened"];
    let plain = [("enable.idempotence", "false")];
    for topic in topics {
        source.create_topic(topic, 1, &[]);
        let producer = source.producer(&plain);
        producer.send(topic, 0, numbered(12));
        producer.send(topic, 0, ["lost"; 3]);
    }
    let mut node = mirror(kafka.address(), &topics.join(",")).start();
    for topic in topics {
        assert_mirrored(&source, &node, topic);
    }
    node.stop();
    kafka.broker_mut(1).stop();
    for topic in topics {
        lose_tail(&kafka, topic, 12);
    }
    kafka.broker_mut(1).start();
    // A batch starts at the end of the copy, so that only the leader epoch tells.
    let producer = source.producer(&plain);
    assert_eq!(producer.send("rewritten", 0, ["other"; 3]), [12, 13, 14]);
    producer.send("rewritten", 0, ["other"; 3]);

    node.start();
    for topic in topics {
        let status = node.wait_for_state(topic, 0, "FAILED");
        assert!(status.error_has("12") && status.error_has("15"), "{status:?}");
        assert_eq!(committed_values(&node, topic)[12..], ["lost"; 3]);
        assert_read_only(&node, topic);
    }
    node.kill_and_start();
    for topic in topics {
        cut_with_consent(&node, &format!("recover --mirror default --topic {topic}"), topic, 12, 3);
        producer.send(topic, 0, ["afterwards"]);
        assert_same_records(&source, &node, topic);
    }
}

#[test]
fn a_deleted_topic_is_stopped_with_its_data_but_a_forbidden_one_is_not() {
    let kafka = Cluster::builder(Release::LATEST)
        .property(
            "authorizer.class.name",
            "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        )
        .property("allow.everyone.if.no.acl.found", "true")
        .start();
    let source = kafka.client();
    let node = blank_node().mirror(kafka.address(), "deleted,forbidden").start();
    for topic in ["deleted", "forbidden"] {
        source.create_topic(topic, 1, &[]);
        source.producer(&[]).send(topic, 0, ["kept"]);
        assert_mirrored(&source, &node, topic);
    }
    // The forbidden topic is out of sight for longer than it takes to confirm the deletion.
    source.set_topic_denied("forbidden", true);
    node.wait_for_status("forbidden", 0, |status| status.error_message.is_some());
    source.delete_topic("deleted");

    assert_eq!(node.wait_for_state("deleted", 0, "STOPPED").last_mirrored_offset, Some(1));
    assert_eq!(write_once(&node, "deleted", "local"), Ok(1));
    assert_eq!(committed_values(&node, "deleted"), ["kept", "local"]);
    assert_read_only(&node, "forbidden");

    source.set_topic_denied("forbidden", false);
    source.producer(&[]).send("forbidden", 0, ["allowed again"]);
    assert_mirrored(&source, &node, "forbidden");
}

#[test]
fn a_recreated_topic_is_copied_afresh_once_its_old_records_may_be_cut() {
    let (_kafka, source, mut node) = small_copy("reborn");
    fixtures::fail_by_recreating(&source, &mut node, "reborn");
    assert_read_only(&node, "reborn");
    cut_with_consent(&node, "recover --mirror default", "reborn", 0, 10);
    assert_same_records(&source, &node, "reborn");

    node.kill_and_start();
    source.fill("reborn", 10, 10);
    assert_same_records(&source, &node, "reborn");
}

fn has_key(side: &Client, topic: &str, partition: i32, key: &str) -> bool {
    let records = side.read(topic, partition, Isolation::Committed).records;
    records.iter().any(|record| record.key.as_deref() == Some(key))
}

#[test]
fn a_tombstone_cleaned_away_during_a_pause_fails_the_copy_that_still_has_the_key() {
    let topic = "tombstones";
    let kafka = Cluster::shared(Release::LATEST);
    let source = kafka.client();
    let config = [
        ("cleanup.policy", "compact"),
        ("delete.retention.ms", "2000"),
        ("min.cleanable.dirty.ratio", "0"),
        ("segment.ms", "100"),
    ];
    source.create_topic(topic, 3, &config);
    let producer = source.producer(&[("enable.idempotence", "false")]);
    let keyed = |key: &str| NewRecord::value("value").key(key);
    for partition in 0..3 {
        producer.send(topic, partition, [keyed("doomed"), keyed("other")]);
    }
    let node = blank_node().mirror(kafka.address(), topic).start();
    assert_mirrored(&source, &node, topic);
    node.wait_for_status(topic, 0, |status| status.recovery_point_age_ms.is_some());
    node.change("pause --mirror default");

    // One gap will lie between batches and one inside a batch. The third partition gets none.
    let tombstone = NewRecord::default().key("doomed");
    producer.send(topic, 0, [tombstone.clone()]);
    producer.send(topic, 1, [keyed("before"), tombstone, keyed("after")]);
    let mut fillers = (0..).map(|number| keyed(&number.to_string()));
    wait_until("the cleaner to drop the tombstones", || {
        // The cleaner comes back only for new segments.
        for partition in 0..3 {
            producer.send(topic, partition, fillers.next());
        }
        [0, 1].into_iter().all(|partition| !has_key(&source, topic, partition, "doomed"))
    });
    node.wait_for_status(topic, 0, |status| status.note_has("delete.retention.ms"));

    node.change("resume --mirror default");
    for partition in [0, 1] {
        let status = node.wait_for_state(topic, partition, "FAILED");
        assert!(status.error_has("delete.retention.ms"), "{status:?}");
    }
    let end = source.end_offset(topic, 2, Isolation::Committed);
    assert!(node.wait_for_offset(topic, 2, end).is("MIRRORING"));

    node.ask("recover --mirror default").assert_failure(1, "--truncate");
    node.change("recover --mirror default --truncate");
    assert_same_records(&source, &node, topic);
    assert!(!has_key(&node.client(), topic, 0, "doomed"));
}
