//! What a Kafka cluster keeps in its metadata log: the topics, and the producer IDs handed out.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Standalone;
use super::table::Table;
use crate::config::Properties;
use crate::destination::TopicSpec;
use crate::id::Id;
use crate::log::{DataDirectory, Log, LogError};
use crate::protocol::admin::to_json;

/// Clients do not see this log.
const NAME: &str = "__kmirror_registry";
const ID: Id = Id(Uuid::from_bytes(*b"kmirror:registry"));

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
enum Key {
    Topic { topic: Arc<str> },
    RetiredTopicId { id: Id },
    NextProducerId,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct TopicEntry {
    topic_id: Id,
    partitions: i32,
    config: Properties,
    mirror_name: Option<String>,
    /// Its directories may still be there.
    deleting: bool,
}

/// What the registry holds at start-up.
pub(super) struct Registered {
    pub(super) topics: Vec<TopicSpec>,
    pub(super) deleting: Vec<TopicSpec>,
    pub(super) retired_ids: HashSet<Id>,
    pub(super) next_producer_id: i64,
}

/// Every method waits for the disk.
#[derive(Clone)]
pub(super) struct Registry(Table);

impl Registry {
    pub(super) fn open(directory: &DataDirectory) -> Result<(Self, Registered), LogError> {
        let table = Table::open(directory, NAME, ID)?;
        let mut entries = BTreeMap::<_, Option<TopicEntry>>::new();
        // A producer that comes over from the source keeps its ID, so each cluster counts from a place
        // of its own: above what Kafka reaches, and below the bits of the mapping's tag.
        let mut next_producer_id =
            (i64::from(directory.cluster_id().0.as_bytes()[0] % 255) + 1) << 31;
        let mut retired_ids = HashSet::new();
        table.replay(|key, value| {
            match serde_json::from_slice(key)? {
                Key::Topic { topic } => {
                    _ = entries.insert(topic, value.map(serde_json::from_slice).transpose()?)
                }
                Key::RetiredTopicId { id } => _ = retired_ids.insert(id),
                Key::NextProducerId => {
                    next_producer_id = serde_json::from_slice(value.unwrap_or_default())?
                }
            }
            Ok(())
        })?;
        let mut registered =
            Registered { topics: Vec::new(), deleting: Vec::new(), retired_ids, next_producer_id };
        for (name, entry) in entries.into_iter().filter_map(|(name, entry)| Some((name, entry?))) {
            let TopicEntry { topic_id: id, partitions, config, mirror_name, deleting } = entry;
            let list = if deleting { &mut registered.deleting } else { &mut registered.topics };
            list.push(TopicSpec { name, id, partitions, config, mirror_name });
        }
        Ok((Self(table), registered))
    }

    pub(super) fn log(&self) -> &Arc<Log> {
        &self.0.log
    }

    pub(super) fn put(&self, specs: &[TopicSpec]) -> Result<(), LogError> {
        self.0.store(specs.iter().map(|spec| encode(spec, false)).collect())
    }

    pub(super) fn mark_deleting(&self, specs: &[TopicSpec]) -> Result<(), LogError> {
        let retire = |spec: &TopicSpec| {
            (to_json(&Key::RetiredTopicId { id: spec.id }), Some(to_json(&spec.name)))
        };
        self.0.store(specs.iter().flat_map(|spec| [encode(spec, true), retire(spec)]).collect())
    }

    pub(super) fn remove(&self, specs: &[TopicSpec]) -> Result<(), LogError> {
        self.0.store(
            specs
                .iter()
                .map(|spec| (to_json(&Key::Topic { topic: Arc::clone(&spec.name) }), None))
                .collect(),
        )
    }

    /// Notes that the IDs below `end` may be in use.
    pub(super) fn reserve_producer_ids(&self, end: i64) -> Result<(), LogError> {
        self.0.store(vec![(to_json(&Key::NextProducerId), Some(to_json(&end)))])
    }
}

impl Standalone {
    /// Every producer ID that the node has handed out is below this one.
    pub fn producer_ids_end(&self) -> i64 {
        self.producer_ids.end
    }
}

fn encode(spec: &TopicSpec, deleting: bool) -> (bytes::Bytes, Option<bytes::Bytes>) {
    let TopicSpec { name, id, partitions, config, mirror_name } = spec.clone();
    (
        to_json(&Key::Topic { topic: name }),
        Some(to_json(&TopicEntry { topic_id: id, partitions, config, mirror_name, deleting })),
    )
}
