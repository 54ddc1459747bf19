//! `__consumer_offsets`, written anew: a node keeps it in one partition, and Kafka in many.

use super::partition::{Partition, Segment, batches};
use crate::config::Properties;
use crate::destination::GroupOffsets;
use crate::id::{Id, TopicPartition};
use crate::protocol::OFFSETS_TOPIC;

/// Kafka's default, which cannot be changed once the topic exists.
pub(super) const PARTITIONS: u32 = 50;
/// Even with the longest strings, so many commits stay below Kafka's default `max.message.bytes`.
const BATCH_RECORDS: usize = 10;

/// What Kafka gives the topic when it creates it.
pub(super) fn config() -> Properties {
    let entries = [
        ("cleanup.policy", "compact"),
        ("compression.type", "producer"),
        ("segment.bytes", "104857600"),
    ];
    entries.into_iter().collect()
}

pub(super) fn partitions(offsets: &GroupOffsets, topic_id: Id, now_ms: i64) -> Vec<Partition> {
    let committed = offsets.lock();
    let mut records: Vec<_> = (0..PARTITIONS).map(|_| Vec::new()).collect();
    for group in committed.groups() {
        records[partition_of(group)].extend(committed.to_records(group, now_ms));
    }
    let partition = |(partition, records)| Partition {
        segments: [(0, Segment::Written(batches(records, BATCH_RECORDS, now_ms)))].into(),
        ..Partition::empty(TopicPartition { topic: OFFSETS_TOPIC.into(), partition }, topic_id)
    };
    (0..).zip(records).map(partition).collect()
}

/// `Utils.abs(group.hashCode())`, as Kafka's coordinator has it. It ignores a commit that is elsewhere.
fn partition_of(group: &str) -> usize {
    let add = |hash: i32, unit: u16| hash.wrapping_mul(31).wrapping_add(unit.into());
    group.encode_utf16().fold(0, add).checked_abs().unwrap_or(0) as usize % PARTITIONS as usize
}
