//! What a node remembers about its mirrors, as records of the compacted topic `__mirror_state`.
//!
//! The coordinator stores a [`Change`] first, applies it to its [`State`] second, and acts third.

pub mod commands;
pub mod failback;
mod partition;
mod records;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use partition::{
    AbortedTransaction, CutOrder, Event, Failure, Handover, LostRange, PartitionRecord,
    PartitionState, Remedy, StartFrom,
};
pub use records::{
    Change, LmoKey, LmoRecord, MirrorName, MirrorRecord, PartitionKey, Seed, Subscription,
    TopicRecord,
};

use crate::id::{Id, TopicPartition};
use crate::protocol::admin::{LastMirroredOffset, TopicLineage};

/// The topic that holds the state.
pub const STATE_TOPIC: &str = "__mirror_state";

/// The latest record for each key.
#[derive(Clone, Debug, Default)]
pub struct State {
    pub seed: Option<Seed>,
    pub throttled_rate: Option<u64>,
    pub mirrors: BTreeMap<Arc<str>, MirrorRecord>,
    pub topics: BTreeMap<Arc<str>, TopicRecord>,
    pub partitions: BTreeMap<PartitionKey, PartitionRecord>,
    pub lmos: BTreeMap<LmoKey, LmoRecord>,
}

/// A partition, with all that the state has about it.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    pub name: &'a Arc<str>,
    pub topic: &'a TopicRecord,
    pub key: &'a PartitionKey,
    pub record: &'a PartitionRecord,
}

impl Entry<'_> {
    pub fn partition(&self) -> TopicPartition {
        TopicPartition { topic: Arc::clone(self.name), partition: self.key.partition }
    }

    /// The change that `event` makes, if it makes one.
    pub fn after(&self, event: Event) -> Option<Change> {
        self.record.after(event).map(|record| Change::Partition(self.key.clone(), Some(record)))
    }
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
            Change::Seed(seed) => self.seed = seed,
            Change::ThrottledRate(rate) => self.throttled_rate = rate,
            Change::Mirror(name, record) => put(&mut self.mirrors, name, record),
            Change::Topic(name, record) => put(&mut self.topics, name, record),
            Change::Partition(key, record) => put(&mut self.partitions, key, record),
            Change::Lmo(key, record) => put(&mut self.lmos, key, record),
        }
    }

    /// The topics that belong to `mirror`, those that are failed over included.
    pub fn topics_of<'a>(
        &'a self,
        mirror: &'a str,
    ) -> impl Iterator<Item = (&'a Arc<str>, &'a TopicRecord)> {
        self.topics.iter().filter(move |(_, topic)| *topic.mirror.name == *mirror)
    }

    /// The topics that `mirror` is meant to copy.
    pub fn active_topics_of<'a>(
        &'a self,
        mirror: &'a str,
    ) -> impl Iterator<Item = (&'a Arc<str>, &'a TopicRecord)> {
        self.topics_of(mirror).filter(|(_, topic)| !topic.mirror.removed)
    }

    /// The partitions of a topic, if it belongs to a mirror.
    pub fn entries_of<'a>(&'a self, topic: &str) -> impl Iterator<Item = Entry<'a>> + use<'a> {
        self.topics.get_key_value(topic).into_iter().flat_map(|(name, topic)| {
            self.partitions
                .range(topic.key(0)..=topic.key(i32::MAX))
                .map(move |(key, record)| Entry { name, topic, key, record })
        })
    }

    /// The partitions that are in `state`, topic by topic.
    pub fn entries_in(&self, state: PartitionState) -> impl Iterator<Item = Entry<'_>> {
        self.topics
            .keys()
            .flat_map(|name| self.entries_of(name))
            .filter(move |entry| entry.record.state == state)
    }

    pub fn entry(&self, partition: &TopicPartition) -> Option<Entry<'_>> {
        let (name, topic) = self.topics.get_key_value(&partition.topic)?;
        let (key, record) = self.partitions.get_key_value(&topic.key(partition.partition))?;
        Some(Entry { name, topic, key, record })
    }

    /// Whether two mirrors copy from the same cluster, as far as is known.
    pub fn share_source(&self, one: &str, other: &str) -> bool {
        let cluster = |name| self.mirrors.get(name).map(|record| &record.source_cluster_id);
        cluster(one) == cluster(other)
    }

    /// Whether a topic is the node's own: it is no mirror's, or wholly failed over.
    pub fn is_own(&self, topic: &str) -> bool {
        self.entries_of(topic).all(|entry| entry.record.state == PartitionState::Stopped)
    }

    /// The last mirrored offsets of a topic's partitions in `partitions`.
    pub fn lmos_of(
        &self,
        topic_id: Id,
        partitions: std::ops::Range<i32>,
    ) -> impl Iterator<Item = (&LmoKey, &LmoRecord)> {
        let key = |partition| LmoKey { topic_id, partition, source_cluster_id: String::new() };
        self.lmos.range(key(partitions.start)..key(partitions.end))
    }

    /// What another cluster needs to know before it mirrors a topic of this one, which has `cluster_id`.
    /// `epoch_at` gives the leader epoch of a partition's record.
    pub fn lineage(
        &self,
        (name, topic_id): (&str, Id),
        cluster_id: &str,
        epoch_at: impl Fn(i32, i64) -> Option<i32>,
    ) -> TopicLineage {
        let active = self.topics.get(name).filter(|_| !self.is_own(name));
        let upstream = active.into_iter().flat_map(|record| {
            let mirror = self.mirrors.get(&record.mirror.name);
            mirror
                .and_then(|mirror| mirror.source_cluster_id.as_ref())
                .into_iter()
                .chain(&record.upstream)
        });
        let offsets = self.lmos_of(topic_id, 0..i32::MAX).map(|(key, lmo)| LastMirroredOffset {
            partition: key.partition,
            source_cluster_id: key.source_cluster_id.clone(),
            source_topic_id: lmo.source_topic_id.map(String::from),
            offset: lmo.offset,
            source_epoch: lmo.source_epoch,
            leader_epoch: epoch_at(key.partition, lmo.offset - 1),
            failover: lmo.failover,
        });
        // Two mirrors that were added at the same moment could pass their lists round for ever.
        let upstream = upstream.take_while(|&cluster| cluster != cluster_id).cloned().collect();
        TopicLineage { topic: name.into(), upstream, offsets: offsets.collect() }
    }

    /// Puts a topic and its partitions under the ID that the destination has given it.
    pub fn change_topic_id(&self, topic: &Arc<str>, topic_id: Id) -> Vec<Change> {
        let record = TopicRecord { topic_id, ..self.topics[topic].clone() };
        let moved = self.entries_of(topic).map(|entry| {
            Change::Partition(record.key(entry.key.partition), Some(entry.record.clone()))
        });
        self.forget_topic(topic)
            .chain([Change::Topic(Arc::clone(topic), Some(record.clone()))])
            .chain(moved)
            .collect()
    }

    /// What a cut at `end` does to the partition's last mirrored offsets. It must come before the cut.
    pub fn lower_lmos(
        &self,
        topic_id: Id,
        partition: i32,
        end: Option<i64>,
    ) -> impl Iterator<Item = Change> {
        let above = self
            .lmos_of(topic_id, partition..partition + 1)
            .filter(move |(_, lmo)| Some(lmo.offset) > end);
        above.map(move |(key, lmo)| {
            Change::Lmo(key.clone(), end.map(|offset| LmoRecord { offset, ..*lmo }))
        })
    }

    /// Takes a topic out of its mirror.
    pub fn forget_topic(&self, topic: &Arc<str>) -> impl Iterator<Item = Change> {
        let record =
            self.topics.contains_key(topic).then(|| Change::Topic(Arc::clone(topic), None));
        self.entries_of(topic).map(|entry| Change::Partition(entry.key.clone(), None)).chain(record)
    }
}
