//! An immutable snapshot of the node's topics, which every shard can read.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::TopicSpec;
use crate::config::TopicConfig;
use crate::id::{Id, TopicPartition};
use crate::log::{Log, LogError};

pub struct Topic {
    pub name: Arc<str>,
    pub id: Id,
    pub config: TopicConfig,
    /// The topic config `mirror.name`.
    pub mirror_name: Option<String>,
    /// Each partition's log, or why it cannot be opened.
    pub partitions: Vec<Result<Arc<Log>, LogError>>,
}

impl Topic {
    /// The topic as it is.
    pub fn spec(&self) -> TopicSpec {
        TopicSpec {
            name: Arc::clone(&self.name),
            id: self.id,
            partitions: self.partitions.len() as i32,
            config: self.config.overrides.clone(),
            mirror_name: self.mirror_name.clone(),
        }
    }

    pub fn partition(&self, index: i32) -> Option<&Result<Arc<Log>, LogError>> {
        self.partitions.get(usize::try_from(index).ok()?)
    }
}

#[derive(Clone)]
pub struct Catalog {
    pub cluster_id: String,
    by_name: BTreeMap<Arc<str>, Arc<Topic>>,
    by_id: HashMap<Id, Arc<Topic>>,
    retired_ids: Arc<HashSet<Id>>,
}

impl Catalog {
    pub(super) fn new(cluster_id: String, retired_ids: HashSet<Id>) -> Self {
        Self {
            cluster_id,
            by_name: BTreeMap::new(),
            by_id: HashMap::new(),
            retired_ids: retired_ids.into(),
        }
    }

    pub(super) fn insert(&mut self, topic: Topic) {
        let topic = Arc::new(topic);
        self.by_id.insert(topic.id, Arc::clone(&topic));
        self.by_name.insert(Arc::clone(&topic.name), topic);
    }

    pub(super) fn remove(&mut self, name: &str) -> Option<Arc<Topic>> {
        let id = self.by_name.remove(name)?.id;
        Arc::make_mut(&mut self.retired_ids).insert(id);
        self.by_id.remove(&id)
    }

    /// Whether a topic here has, or has had, this ID. Other clusters may remember a failover of a deleted
    /// topic by its ID, and would take a new one for it.
    pub fn has_used(&self, id: Id) -> bool {
        self.by_id.contains_key(&id) || self.retired_ids.contains(&id)
    }

    pub fn topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.by_name.values()
    }

    pub fn topic(&self, name: &str) -> Option<&Arc<Topic>> {
        self.by_name.get(name)
    }

    pub fn topic_by_id(&self, id: Id) -> Option<&Arc<Topic>> {
        self.by_id.get(&id)
    }

    pub fn partition(&self, partition: &TopicPartition) -> Option<&Result<Arc<Log>, LogError>> {
        self.topic(&partition.topic)?.partition(partition.partition)
    }

    /// A partition's log, or why there is none.
    pub fn log(&self, partition: &TopicPartition) -> Result<&Arc<Log>, String> {
        self.partition(partition)
            .ok_or("its log has not been created yet")?
            .as_ref()
            .map_err(ToString::to_string)
    }

    /// Whether a broker or another node has the partition's log.
    pub fn is_elsewhere(&self, partition: &TopicPartition) -> bool {
        matches!(self.partition(partition), Some(Err(LogError::Elsewhere)))
    }

    /// Every log that is open.
    pub fn logs(&self) -> Vec<Arc<Log>> {
        self.topics().flat_map(|topic| topic.partitions.iter().flatten().cloned()).collect()
    }
}
