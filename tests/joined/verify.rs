//! `verify` reads every stock replica that is in sync.

use kmirror_harness::change_batch;

use super::*;
use crate::damage::flip;
use crate::fixtures::{attach, source_with, write_transactions};

#[test]
fn each_replica_is_compared_and_a_damaged_one_is_named() {
    const TOPIC: &str = "replicas-proved";
    let (source, origin) = source_with("replicas-proved-empty", 1);
    write_transactions(&origin, TOPIC);
    let kafka = Site::take();
    let mut node = guest(&kafka, NODE).start();
    attach(&node, "east", source.address(), "replicas-proved.*");
    assert_replicated(&source, &kafka, &node, TOPIC);
    let end = origin.end_offset(TOPIC, 0, Isolation::Uncommitted);
    node.wait_for_offset("replicas-proved-empty", 0, 0);
    let rows = node.verify("--mirror east");
    rows[0].assert_same(0..end);
    assert_eq!(sorted(rows[0].replicas.clone()), STOCK);
    rows[2].assert_is("EMPTY", None, "");

    let last = rows[0].replicas[2];
    let spoil = || change_batch(&kafka.broker(last).partition_dir(TOPIC, 0), 20, flip).0;
    let (offset, verdict) = (spoil(), || node.verify("--mirror east").remove(0));
    verdict().assert_is("DAMAGED", Some(offset), &format!("on broker {last}, "));
    node.wait_for_status(TOPIC, 0, |row| row.damaged && row.error_has("reassign"));
    // A second flip undoes the first.
    spoil();
    verdict().assert_same(0..end);
    node.wait_for_status(TOPIC, 0, |row| !row.damaged);

    node.change("failover --mirror east --all");
    kafka.client().producer(&[]).send(TOPIC, 0, ["written here"]);
    verdict().assert_same(0..end);
    node.stop();
}
