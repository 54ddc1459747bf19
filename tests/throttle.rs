//! The node's own throttle. A slow machine copies less, so only upper bounds are asserted.

use std::time::Instant;

use kmirror_harness::{Node, Status, assert_mirrored, wait_for};

use crate::checks::assert_refused;
use crate::fixtures::{self, blank_node, small_copy, source_with};

const RATE: u64 = 500_000;
const RECORD_BYTES: u64 = 5000;

/// Waits until `records` more have been copied, and asserts all along that the node is no faster
/// than [`RATE`], give or take a burst of two seconds. Returns the last rows.
#[track_caller]
fn assert_throttled(node: &Node, since: Instant, before: i64, records: i64) -> Vec<Status> {
    let rows = || node.describe();
    wait_for("the throttled copy to go on", rows, |rows| {
        let copied = records_in(rows) - before;
        let allowed = RATE as f64 * (since.elapsed().as_secs_f64() + 2.0);
        let bytes = copied as u64 * RECORD_BYTES;
        assert!(bytes as f64 <= allowed, "{bytes} bytes in {:?}", since.elapsed());
        copied >= records
    })
}

fn records_in(rows: &[Status]) -> i64 {
    rows.iter().filter_map(|row| row.destination_offset).sum()
}

#[test]
fn a_throttle_is_never_exceeded_starves_no_partition_and_can_be_lifted() {
    let (kafka, source) = source_with("metered", 6);
    source.fill("metered", 3000, RECORD_BYTES as usize);
    let since = Instant::now();
    let node = blank_node()
        .set("mirror.replication.throttled.rate", &RATE.to_string())
        .mirror(kafka.address(), "metered")
        .start();
    let rows = assert_throttled(&node, since, 0, 450);
    assert!(rows.iter().all(|row| row.destination_offset > Some(0)), "{rows:#?}");
    let status = node.wait_for_status("metered", 0, |row| row.note_has("throttle"));
    assert!(status.is("MIRRORING") && status.error_message.is_none(), "{status:?}");

    node.change("alter --set mirror.replication.throttled.rate=1000000000");
    assert_mirrored(&source, &node, "metered");
    node.wait_for_status("metered", 0, |row| row.note.is_none());
}

#[test]
fn a_throttle_set_at_run_time_holds_at_once_and_after_a_restart() {
    let (_kafka, source, mut node) = small_copy("braked");
    let since = Instant::now();
    node.change(&format!("alter --set mirror.replication.throttled.rate={RATE}"));
    source.fill("braked", 3000, RECORD_BYTES as usize);
    assert_throttled(&node, since, 10, 250);

    let since = Instant::now();
    let before = records_in(&node.describe());
    node.stop();
    node.start();
    node.wait_for_status("braked", 0, |row| row.destination_offset >= Some(before));
    assert_throttled(&node, since, before, 250);
    node.change("alter --delete mirror.replication.throttled.rate");
    node.wait_for_offset("braked", 0, 3010);
}

#[test]
fn only_the_listed_partitions_are_throttled() {
    let (kafka, source) = source_with("singled-out", 4);
    let node = blank_node().set("node.id", "1").mirror(kafka.address(), "singled-out").start();
    node.wait_for_state("singled-out", 0, "MIRRORING");
    fixtures::set_throttled_replicas(&node, "singled-out", "0:1,2:1,3:99");
    node.change("alter --set mirror.replication.throttled.rate=10000");
    source.fill("singled-out", 1600, RECORD_BYTES as usize);

    for partition in [1, 3] {
        node.wait_for_offset("singled-out", partition, 400);
    }
    for partition in [0, 2] {
        let status = node.wait_for_status("singled-out", partition, |row| row.note_has("throttle"));
        assert!(status.destination_offset < Some(400), "{status:?}");
    }
    fixtures::set_throttled_replicas(&node, "singled-out", "2:1");
    node.wait_for_offset("singled-out", 0, 400);
}

#[test]
fn a_bad_throttle_is_refused_by_key() {
    let (_kafka, _source, node) = small_copy("unthrottled");
    for rate in ["fast", "-5"] {
        let line = format!("alter --set mirror.replication.throttled.rate={rate}");
        assert_refused(&node, &line, &["mirror.replication.throttled.rate"]);
    }
    let key = "mirror.replication.throttled.replicas";
    let line = format!("alter --mirror default --topic unthrottled --set {key}=first");
    assert_refused(&node, &line, &[key]);
}
