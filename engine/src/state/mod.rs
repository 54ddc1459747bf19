//! What a node remembers about its mirrors, as records of the compacted topic `__mirror_state`.
//!
//! The coordinator stores a [`Change`] first, applies it to its [`State`] second, and acts third.

mod partition;
mod records;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use partition::{AbortedTransaction, LostRange, PartitionRecord, PartitionState, StartFrom};
pub use records::{Change, MirrorRecord, PartitionKey, Seed, Subscription, TopicRecord};

use crate::id::TopicPartition;

/// The topic that holds the state.
pub const STATE_TOPIC: &str = "__mirror_state";

/// The latest record for each key.
#[derive(Clone, Debug, Default)]
pub struct State {
    pub mirrors: BTreeMap<Arc<str>, MirrorRecord>,
    pub topics: BTreeMap<Arc<str>, TopicRecord>,
    pub partitions: BTreeMap<PartitionKey, PartitionRecord>,
}

impl State {
    pub fn apply(&mut self, change: Change) {
        fn put<K: Ord, V>(table: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
            match value {
                Some(value) => table.insert(key, value),
                None => table.remove(&key),
            };
        }
        match change {
            Change::Mirror(name, record) => put(&mut self.mirrors, name, record),
            Change::Topic(name, record) => put(&mut self.topics, name, record),
            Change::Partition(key, record) => put(&mut self.partitions, key, record),
        }
    }

    /// The topics that belong to `mirror`.
    pub fn topics_of<'a>(
        &'a self,
        mirror: &'a str,
    ) -> impl Iterator<Item = (&'a Arc<str>, &'a TopicRecord)> {
        self.topics.iter().filter(move |(_, topic)| *topic.mirror == *mirror)
    }

    /// The partitions of a topic, in its present mirror.
    pub fn partitions_of<'a>(
        &'a self,
        topic: &TopicRecord,
    ) -> impl Iterator<Item = (&'a PartitionKey, &'a PartitionRecord)> + use<'a> {
        self.partitions.range(topic.key(0)..=topic.key(i32::MAX))
    }

    /// A partition, in its topic's present mirror.
    pub fn partition(
        &self,
        partition: &TopicPartition,
    ) -> Option<(&PartitionKey, &PartitionRecord)> {
        self.partitions.get_key_value(&self.topics.get(&partition.topic)?.key(partition.partition))
    }
}
