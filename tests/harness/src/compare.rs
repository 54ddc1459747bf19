//! What it means for a copy to be exact.

use std::fmt::Debug;
use std::path::Path;

use crate::segment::read_batches;
use crate::wait::wait_for;
use crate::{Batch, Client, Isolation, Node, Record};

/// The bits in which a transactional producer's ID may differ between the two sides.
const TAG_BITS: i64 = ((1 << 23) - 1) << 40;

/// Waits until no transaction is open on the source and the copy of `topic` has both its ends.
#[track_caller]
pub fn wait_for_copy(source: &Client, node: &Node, topic: &str) {
    let copy = node.client();
    for partition in 0..source.placements(topic).len() as i32 {
        let ends = || Isolation::BOTH.map(|level| source.end_offset(topic, partition, level));
        let [end, _] = wait_for("the source's markers", ends, |[stable, end]| stable == end);
        node.wait_for_offset(topic, partition, end);
        let starts = || [source, &copy].map(|side| side.start_offset(topic, partition));
        wait_for("the same log start", starts, |[source, copy]| source == copy);
    }
}

/// Waits for the copy of `topic`, then compares what consumers see of every partition.
#[track_caller]
pub fn assert_mirrored(source: &Client, node: &Node, topic: &str) {
    wait_for_copy(source, node, topic);
    compare_topic([source, &node.client()], topic, |_| {});
}

/// Like [`assert_mirrored`] without the leader epochs, which every cut and failover raises.
#[track_caller]
pub fn assert_same_records(source: &Client, node: &Node, topic: &str) {
    wait_for_copy(source, node, topic);
    assert_same_topic(source, &node.client(), topic);
}

/// Like [`assert_same_records`], and compares the batches on disk too. Either node may have written
/// a batch, so outside transactions the producer IDs are left out.
#[track_caller]
pub fn assert_same_logs(source: &Node, copy: &Node, topic: &str) {
    let client = source.client();
    assert_same_records(&client, copy, topic);
    for partition in 0..client.placements(topic).len() as i32 {
        let [mut expected, mut found] =
            [source, copy].map(|side| read_batches(&side.partition_dir(topic, partition)));
        let tag = transaction_tag(&expected, &found);
        for (batches, tag) in [(&mut expected, tag), (&mut found, 0)] {
            for batch in batches {
                batch.leader_epoch = 0;
                batch.producer_id =
                    if batch.is_transactional() { batch.producer_id ^ tag } else { -1 };
            }
        }
        assert_same_items(&expected, &found, &format!("the files of {topic}-{partition}"));
    }
}

/// Asserts that a Java consumer sees the same in all of `topic` right now, but for the leader epochs.
#[track_caller]
pub fn assert_same_topic(source: &Client, copy: &Client, topic: &str) {
    compare_topic([source, copy], topic, |record| record.leader_epoch = None);
}

#[track_caller]
fn compare_topic([source, copy]: [&Client; 2], topic: &str, blur: fn(&mut Record)) {
    for partition in 0..source.placements(topic).len() as i32 {
        for isolation in Isolation::BOTH {
            compare_views([source, copy], topic, partition, isolation, blur);
        }
    }
}

/// Asserts that a Java consumer sees the same on both sides right now.
#[track_caller]
pub fn assert_same_view(
    source: &Client,
    copy: &Client,
    topic: &str,
    partition: i32,
    isolation: Isolation,
) {
    compare_views([source, copy], topic, partition, isolation, |_| {});
}

/// `blur` erases what may differ.
#[track_caller]
fn compare_views(
    sides: [&Client; 2],
    topic: &str,
    partition: i32,
    isolation: Isolation,
    blur: fn(&mut Record),
) {
    let [mut source, mut copy] = sides.map(|side| side.read(topic, partition, isolation));
    source.records.iter_mut().chain(&mut copy.records).for_each(blur);
    let what = format!("{topic}-{partition} at {}", isolation.name());
    assert_eq!((source.start, source.end), (copy.start, copy.end), "the two ends of {what}");
    assert_same_items(&source.records, &copy.records, &what);
}

/// Asserts that two partition directories hold the same batches from `log_start` on, but for
/// their CRCs and their producer IDs, which must be mapped.
#[track_caller]
pub fn assert_same_batches(source_dir: &Path, copy_dir: &Path, log_start: i64) {
    compare_batches([source_dir, copy_dir], |batch| batch.last_offset >= log_start);
}

/// Like [`assert_same_batches`], for a stock replica. It has its cluster's leader epochs, and its cleaner
/// can drop a batch without records at any time.
#[track_caller]
pub fn assert_same_replica(source_dir: &Path, replica_dir: &Path, log_start: i64) {
    compare_batches([source_dir, replica_dir], |batch| {
        batch.leader_epoch = 0;
        batch.last_offset >= log_start && batch.record_count > 0
    });
}

#[track_caller]
fn compare_batches(directories @ [_, copy_dir]: [&Path; 2], keep: impl Fn(&mut Batch) -> bool) {
    let [mut expected, copy] = directories.map(|directory| {
        let mut batches = read_batches(directory);
        batches.retain_mut(&keep);
        batches
    });
    let tag = transaction_tag(&expected, &copy);
    for batch in expected.iter_mut().filter(|batch| batch.producer_id >= 0) {
        let id = batch.producer_id;
        batch.producer_id = if batch.is_transactional() { id ^ tag } else { -(id + 2) };
    }
    assert_same_items(&expected, &copy, &copy_dir.display().to_string());
}

/// The tag is the node's own choice, so the first transactional batch tells it for all the rest.
#[track_caller]
fn transaction_tag(source: &[Batch], copy: &[Batch]) -> i64 {
    let first = |batches: &[Batch]| {
        batches.iter().find(|batch| batch.is_transactional()).map(|batch| batch.producer_id)
    };
    let Some((original, mapped)) = first(source).zip(first(copy)) else { return 0 };
    let tag = original ^ mapped;
    assert!(tag != 0 && tag & !TAG_BITS == 0, "producer {original:#x} became {mapped:#x}");
    tag
}

/// Shows the first difference only, since the lists can be long.
#[track_caller]
fn assert_same_items<T: PartialEq + Debug>(source: &[T], copy: &[T], what: &str) {
    for index in 0..source.len().max(copy.len()) {
        assert_eq!(source.get(index), copy.get(index), "item {index} of {what} (source, copy)");
    }
}
