//! The keys and values of `__mirror_state`. Both are JSON, so any consumer can read them.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::PartitionRecord;
use crate::config::{Pattern, Properties, ThrottledReplicas, TopicConfig};
use crate::id::{Id, is_internal};
use crate::protocol::admin::to_json;

/// In a topic's `mirror.name`, asks for the mirror to stop.
pub const REMOVED_SUFFIX: &str = ".removed";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MirrorRecord {
    /// Without secrets.
    pub config: Properties,
    /// Learned at first contact, and enforced from then on.
    pub source_cluster_id: Option<String>,
    pub subscriptions: Vec<Subscription>,
    /// Topics that were failed over. No subscription brings one back, even once it is deleted here.
    pub detached: BTreeSet<Arc<str>>,
    /// Whether new topics start paused.
    pub paused: bool,
}

impl MirrorRecord {
    /// Whether a subscription matches `topic`.
    pub fn wants(&self, topic: &str) -> bool {
        self.subscriptions.iter().any(|subscription| subscription.matches(topic))
    }
}

/// A mirror that a node is started with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seed {
    /// The mirror's settings.
    pub config: Properties,
    /// Its topics. A new mirror has all by default, and an old one keeps those it has.
    pub topics: Option<Pattern>,
}

/// Topics that a mirror copies, now and whenever the source gets more.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Subscription {
    pub topics: Pattern,
    pub exclude: Option<Pattern>,
}

impl Subscription {
    pub fn matches(&self, topic: &str) -> bool {
        !is_internal(topic)
            && self.topics.matches(topic)
            && !self.exclude.as_ref().is_some_and(|exclude| exclude.matches(topic))
    }
}

/// The topic config `mirror.name`: the operator's wish for a topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", from = "String")]
pub struct MirrorName {
    pub name: Arc<str>,
    pub removed: bool,
}

impl From<MirrorName> for String {
    fn from(MirrorName { name, removed }: MirrorName) -> Self {
        format!("{name}{}", if removed { REMOVED_SUFFIX } else { "" })
    }
}

impl From<String> for MirrorName {
    fn from(text: String) -> Self {
        let bare = text.strip_suffix(REMOVED_SUFFIX);
        Self { name: bare.unwrap_or(&text).into(), removed: bare.is_some() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TopicRecord {
    #[serde(rename = "mirror.name")]
    pub mirror: MirrorName,
    /// The ID on the destination.
    pub topic_id: Id,
    pub source_topic_id: Option<Id>,
    pub partitions: i32,
    /// The source's settings that are copied, once they have been read.
    pub config: Option<Properties>,
    /// The clusters that the source's topic is itself a mirror of.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub upstream: Vec<String>,
    #[serde(default, skip_serializing_if = "ThrottledReplicas::is_all")]
    pub throttled: ThrottledReplicas,
}

impl TopicRecord {
    pub fn key(&self, partition: i32) -> PartitionKey {
        PartitionKey { mirror: Arc::clone(&self.mirror.name), topic_id: self.topic_id, partition }
    }

    /// The settings of the copy. Where the source's are unknown, nothing is ever deleted.
    pub fn local_config(&self) -> Properties {
        self.config.clone().unwrap_or_else(|| [("retention.ms", "-1")].into_iter().collect())
    }

    /// How long the source keeps tombstones, unless it is known not to compact the topic.
    pub fn tombstone_life_ms(&self) -> Option<i64> {
        let config = TopicConfig::new(self.local_config());
        (config.cleaning.is_some() || self.config.is_none()).then_some(config.delete_retention_ms)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PartitionKey {
    pub mirror: Arc<str>,
    pub topic_id: Id,
    pub partition: i32,
}

/// It names no mirror, since a last mirrored offset outlives its mirror.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LmoKey {
    pub topic_id: Id,
    pub partition: i32,
    pub source_cluster_id: String,
}

/// Below `offset`, the local partition is a copy of the source's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LmoRecord {
    pub offset: i64,
    pub source_epoch: Option<i32>,
    pub source_topic_id: Option<Id>,
    pub failover: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
enum Key {
    Seed,
    ThrottledRate,
    Mirror { mirror: Arc<str> },
    Topic { topic: Arc<str> },
    Partition(PartitionKey),
    LastMirroredOffset(LmoKey),
}

/// A new value for one key. `None` removes the key.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// What the node was last started with.
    Seed(Option<Seed>),
    /// It overrides the rate in the node's settings.
    ThrottledRate(Option<u64>),
    Mirror(Arc<str>, Option<MirrorRecord>),
    Topic(Arc<str>, Option<TopicRecord>),
    Partition(PartitionKey, Option<PartitionRecord>),
    Lmo(LmoKey, Option<LmoRecord>),
}

impl Change {
    /// The key and value of its record.
    pub fn encode(&self) -> (Bytes, Option<Bytes>) {
        let (key, value) = match self {
            Self::Seed(record) => (Key::Seed, record.as_ref().map(to_json)),
            Self::ThrottledRate(rate) => (Key::ThrottledRate, rate.as_ref().map(to_json)),
            Self::Mirror(name, record) => {
                (Key::Mirror { mirror: Arc::clone(name) }, record.as_ref().map(to_json))
            }
            Self::Topic(name, record) => {
                (Key::Topic { topic: Arc::clone(name) }, record.as_ref().map(to_json))
            }
            Self::Partition(key, record) => {
                (Key::Partition(key.clone()), record.as_ref().map(to_json))
            }
            Self::Lmo(key, record) => {
                (Key::LastMirroredOffset(key.clone()), record.as_ref().map(to_json))
            }
        };
        (to_json(&key), value)
    }

    pub fn decode(key: &[u8], value: Option<&[u8]>) -> serde_json::Result<Self> {
        Ok(match serde_json::from_slice(key)? {
            Key::Seed => Self::Seed(value.map(serde_json::from_slice).transpose()?),
            Key::ThrottledRate => {
                Self::ThrottledRate(value.map(serde_json::from_slice).transpose()?)
            }
            Key::Mirror { mirror } => {
                Self::Mirror(mirror, value.map(serde_json::from_slice).transpose()?)
            }
            Key::Topic { topic } => {
                Self::Topic(topic, value.map(serde_json::from_slice).transpose()?)
            }
            Key::Partition(key) => {
                Self::Partition(key, value.map(serde_json::from_slice).transpose()?)
            }
            Key::LastMirroredOffset(key) => {
                Self::Lmo(key, value.map(serde_json::from_slice).transpose()?)
            }
        })
    }
}
