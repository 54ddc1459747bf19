//! The copy follows the source's log start, and owns up to what it missed.

use kmirror_harness::{Isolation, LostRange, assert_mirrored};

use crate::fixtures::{mirror, numbered, source_with};

#[test]
fn the_log_start_is_followed_without_new_records() {
    let (kafka, source) = source_with("followed", 1);
    source.fill("followed", 100, 1000);
    let mut node = mirror(kafka.address(), "followed").set("log.segment.bytes", "20000").start();
    assert_mirrored(&source, &node, "followed");

    for start in [3, 57, 100] {
        source.delete_records("followed", 0, start);
        assert_mirrored(&source, &node, "followed");
    }
    node.stop();
    node.start();
    assert_mirrored(&source, &node, "followed");
    assert_eq!(node.wait_for_offset("followed", 0, 100).lost_ranges, []);
}

#[test]
fn a_topic_that_expired_before_the_first_copy_starts_and_ends_at_its_offset() {
    let (kafka, source) = source_with("expired", 1);
    source.fill("expired", 100, 10);
    source.delete_records("expired", 0, 100);
    let node = mirror(kafka.address(), "expired").start();
    assert_mirrored(&source, &node, "expired");

    source.producer(&[]).send("expired", 0, ["next"]);
    node.wait_for_offset("expired", 0, 101);
    assert_eq!(node.client().read("expired", 0, Isolation::Committed).offsets(), [100]);
}

#[test]
fn records_deleted_before_they_were_copied_are_shown_as_lost() {
    let (kafka, source) = source_with("overtaken", 1);
    let producer = source.producer(&[]);
    producer.send("overtaken", 0, numbered(5));
    let mut node = mirror(kafka.address(), "overtaken").start();
    assert_mirrored(&source, &node, "overtaken");
    node.stop();
    producer.send("overtaken", 0, numbered(5));
    producer.send("overtaken", 0, numbered(10));
    source.delete_records("overtaken", 0, 13);

    // The second start has only the node's own record of the loss to go by.
    for _ in 0..2 {
        node.start();
        assert_mirrored(&source, &node, "overtaken");
        let status = node.wait_for_status("overtaken", 0, |status| {
            status.is("MIRRORING") && !status.lost_ranges.is_empty()
        });
        assert_eq!(status.lost_ranges, [LostRange { from: 5, to: 13 }]);
        node.stop();
    }
}
