//! A disk that fills up.

use std::fs;

use kmirror_harness::{Isolation, RawBatch, Wire, assert_mirrored, wait_for, wait_for_copy};

use crate::checks::{committed_values, write_once};
use crate::fixtures::{self, blank_node, mirror, source_with};

const DISK_MEBIBYTES: u64 = 128;

#[test]
fn a_full_disk_holds_the_copy_and_clears_by_itself() {
    let (kafka, source) = source_with("full", 1);
    source.fill("full", 100, 10_000);
    let mut node = mirror(kafka.address(), "full")
        .set("log.segment.bytes", "4000000")
        .small_disk(DISK_MEBIBYTES)
        .start();
    assert_mirrored(&source, &node, "full");

    let ballast = node.fill_disk();
    source.fill("full", 1500, 10_000);
    let status = node.wait_for_status("full", 0, |status| status.error_has("disk is full"));
    assert!(status.is("MIRRORING") && status.lag != Some(0), "{status:?}");
    node.wait_for_log("disk is full");
    let held = node.client().read("full", 0, Isolation::Committed).records;
    assert!(held.len() >= 100);
    assert!(source.read("full", 0, Isolation::Committed).records.starts_with(&held));

    fs::remove_file(ballast).unwrap();
    assert_mirrored(&source, &node, "full");
    node.wait_for_status("full", 0, |status| status.error_message.is_none());
    node.stop();
}

#[test]
fn a_failover_on_a_full_disk_still_cuts_saves_and_aborts() {
    let (kafka, source) = source_with("cramped", 2);
    let _open = fixtures::write_unfinished(&source, "cramped");
    source.create_topic("cramped-bulk", 1, &[]);
    let node = mirror(kafka.address(), "cramped.*").small_disk(DISK_MEBIBYTES).start();
    node.wait_for_offset("cramped", 0, 9);
    let ballast = node.fill_disk();
    source.fill("cramped-bulk", 1500, 10_000);
    node.wait_for_status("cramped-bulk", 0, |status| status.error_has("disk is full"));

    let report = node.change("failover --mirror default --all");
    assert!(report.partitions.iter().all(|entry| entry.state == "STOPPED"), "{report:#?}");
    assert_eq!(report.of("cramped", 0).aborted_transactions.len(), 2);
    assert_eq!(node.client().end_offset("cramped", 0, Isolation::Committed), 8);

    fs::remove_file(ballast).unwrap();
    assert_eq!(node.client().producer(&[]).send("cramped", 0, ["local"]), [8]);
    assert_eq!(committed_values(&node, "cramped"), ["committed", "plain", "local"]);
    // The node has seen records that it could not store.
    assert_ne!(report.of("cramped-bulk", 0).known_lag, Some(0));
}

#[test]
fn a_write_that_does_not_fit_is_refused_and_leaves_no_trace() {
    let node = blank_node().small_disk(DISK_MEBIBYTES).start();
    node.client().create_topic("orders", 1, &[]);
    let ballast = node.fill_disk();
    let batch = RawBatch::of(&[&"x".repeat(900_000)]).encode();
    let mut wire = Wire::connect(node.address());
    let answers = (0..DISK_MEBIBYTES * 2).map(|_| wire.produce("orders", 0, &batch));
    let acknowledged = answers.take_while(|answer| answer.error_code == 0).count();
    assert!(acknowledged < DISK_MEBIBYTES as usize);

    fs::remove_file(ballast).unwrap();
    let offset = wait_for("room", || write_once(&node, "orders", "fits"), Result::is_ok);
    assert_eq!(offset, Ok(acknowledged as i64));
    assert_eq!(committed_values(&node, "orders").len(), acknowledged + 1);
}

#[test]
fn segments_that_the_source_has_deleted_give_way_when_the_disk_is_full() {
    let (kafka, source) = source_with("reclaimed", 1);
    // More than the node keeps free, or deleting it all would not be enough.
    source.fill("reclaimed", 5000, 10_000);
    let node = mirror(kafka.address(), "reclaimed")
        .set("log.segment.bytes", "2000000")
        .set("log.retention.check.interval.ms", "200")
        .small_disk(DISK_MEBIBYTES)
        .start();
    wait_for_copy(&source, &node, "reclaimed");

    // First, or the ballast would take the space as it is freed.
    node.fill_disk();
    source.fill("reclaimed", 500, 10_000);
    node.wait_for_status("reclaimed", 0, |row| {
        row.error_message.as_ref().is_some_and(|error| error.contains("full"))
    });
    source.delete_records("reclaimed", 0, 5000);
    assert_mirrored(&source, &node, "reclaimed");
}
