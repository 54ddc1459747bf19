//! The keys and values of `__mirror_state`. Both are JSON, so any consumer can read them.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::PartitionRecord;
use crate::config::{Pattern, Properties};
use crate::id::Id;
use crate::protocol::admin::to_json;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MirrorRecord {
    /// Without secrets.
    pub config: Properties,
    /// Learned at first contact, and enforced from then on.
    pub source_cluster_id: Option<String>,
    pub subscriptions: Vec<Subscription>,
    /// What the node was last started with, if that made this mirror.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seed: Option<Seed>,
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
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TopicRecord {
    #[serde(rename = "mirror.name")]
    pub mirror: Arc<str>,
    /// The ID on the destination.
    pub topic_id: Id,
    pub source_topic_id: Option<Id>,
    pub partitions: i32,
}

impl TopicRecord {
    pub fn key(&self, partition: i32) -> PartitionKey {
        PartitionKey { mirror: Arc::clone(&self.mirror), topic_id: self.topic_id, partition }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PartitionKey {
    pub mirror: Arc<str>,
    pub topic_id: Id,
    pub partition: i32,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
enum Key {
    Mirror { mirror: Arc<str> },
    Topic { topic: Arc<str> },
    Partition(PartitionKey),
}

/// A new value for one key. `None` removes the key.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Mirror(Arc<str>, Option<MirrorRecord>),
    Topic(Arc<str>, Option<TopicRecord>),
    Partition(PartitionKey, Option<PartitionRecord>),
}

impl Change {
    /// The key and value of its record.
    pub fn encode(&self) -> (Bytes, Option<Bytes>) {
        let (key, value) = match self {
            Self::Mirror(name, record) => {
                (Key::Mirror { mirror: Arc::clone(name) }, record.as_ref().map(to_json))
            }
            Self::Topic(name, record) => {
                (Key::Topic { topic: Arc::clone(name) }, record.as_ref().map(to_json))
            }
            Self::Partition(key, record) => {
                (Key::Partition(key.clone()), record.as_ref().map(to_json))
            }
        };
        (to_json(&key), value)
    }

    pub fn decode(key: &[u8], value: Option<&[u8]>) -> serde_json::Result<Self> {
        Ok(match serde_json::from_slice(key)? {
            Key::Mirror { mirror } => {
                Self::Mirror(mirror, value.map(serde_json::from_slice).transpose()?)
            }
            Key::Topic { topic } => {
                Self::Topic(topic, value.map(serde_json::from_slice).transpose()?)
            }
            Key::Partition(key) => {
                Self::Partition(key, value.map(serde_json::from_slice).transpose()?)
            }
        })
    }
}
