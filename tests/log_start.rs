//! The copy follows the source's log start, and owns up to what it missed.

use kmirror_harness::{Isolation, LostRange, assert_mirrored, wait_for, wait_until};

use crate::checks::is_on_disk;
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
fn records_deleted_before_they_were_copied_are_shown_as_lost_and_offsets_stay_aligned() {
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

#[test]
fn a_transaction_whose_marker_was_lost_with_the_rest_is_forgotten() {
    let (kafka, source) = source_with("forgotten", 1);
    let open = source.transactional_producer("forgotten");
    open.send("forgotten", 0, ["open"]);
    let node = mirror(kafka.address(), "forgotten")
        .set_mirror("isolation.level", "read_uncommitted")
        .start();
    node.wait_for_offset("forgotten", 0, 1);
    node.change("pause --mirror default");
    open.commit();
    let stable = || source.end_offset("forgotten", 0, Isolation::Committed);
    wait_for("the marker", stable, |&end| end == 2);
    source.producer(&[]).send("forgotten", 0, numbered(10));
    source.delete_records("forgotten", 0, 5);

    node.change("resume --mirror default");
    assert_mirrored(&source, &node, "forgotten");
    let report = node.change("failover --mirror default --all");
    let entry = report.of("forgotten", 0);
    assert_eq!((entry.last_mirrored_offset, entry.aborted_transactions.len()), (Some(12), 0));
    let status = node.wait_for_state("forgotten", 0, "STOPPED");
    assert_eq!(status.lost_ranges, [LostRange { from: 1, to: 5 }]);
}

#[test]
fn segments_that_the_source_has_deleted_stay_on_disk_until_their_delay_is_over() {
    let (kafka, source) = source_with("lingering", 1);
    source.producer(&[]).send("lingering", 0, ["regretted"]);
    source.fill("lingering", 100, 1000);
    let builder = || mirror(kafka.address(), "lingering").set("log.segment.bytes", "20000");
    let nodes = [builder().start(), builder().set("mirror.delete.delay.ms", "500").start()];
    nodes.iter().for_each(|node| assert_mirrored(&source, node, "lingering"));
    source.delete_records("lingering", 0, 90);
    nodes.iter().for_each(|node| assert_mirrored(&source, node, "lingering"));

    let [patient, hasty] = nodes.each_ref().map(|node| node.data_dir());
    wait_until("the segment to go", || !is_on_disk(&hasty, "regretted"));
    assert!(is_on_disk(&patient, "regretted"));
}
