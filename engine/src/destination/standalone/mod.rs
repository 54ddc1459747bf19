//! The destination that is one node and its directory.

mod table;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kmirror_io::Pool;
use serde::{Deserialize, Serialize};
use table::Table;
use tokio::sync::watch;
use uuid::Uuid;

use super::{Catalog, Destination, Topic, TopicSpec};
use crate::id::{Id, TopicPartition};
use crate::log::{self, DataDirectory, LogError, Thoroughness};
use crate::protocol::admin::to_json;
use crate::state::{Change, STATE_TOPIC, State};

/// The log that lists the node's topics. Clients do not see it.
const TOPICS_TABLE: &str = "__kmirror_topics";
const TOPICS_TABLE_ID: Id = Id(Uuid::from_bytes(*b"kmirror: topics "));
const STATE_TOPIC_ID: Id = Id(Uuid::from_bytes(*b"kmirror: mirrors"));

/// A value of the topics table. The key is the topic's name.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct TopicEntry {
    topic_id: Id,
    partitions: i32,
}

#[derive(Clone)]
pub struct Standalone {
    directory: Arc<DataDirectory>,
    pool: Pool,
    state: Table,
    topics: Table,
    catalog: watch::Sender<Arc<Catalog>>,
}

impl Standalone {
    /// Recovers every log, and loads the mirrors' state. It waits for the disk.
    pub fn open(directory: DataDirectory, pool: Pool) -> Result<(Self, State), LogError> {
        let state_table = Table::open(&directory, STATE_TOPIC, STATE_TOPIC_ID)?;
        let mut state = State::default();
        state_table
            .replay(|key, value| Change::decode(key, value).map(|change| state.apply(change)))?;

        let topics = Table::open(&directory, TOPICS_TABLE, TOPICS_TABLE_ID)?;
        let mut entries = BTreeMap::<Arc<str>, Option<TopicEntry>>::new();
        topics.replay(|key, value| {
            entries.insert(
                serde_json::from_slice(key)?,
                value.map(serde_json::from_slice).transpose()?,
            );
            Ok(())
        })?;
        let specs = entries.into_iter().filter_map(|(name, entry)| {
            entry.map(|entry| TopicSpec { name, id: entry.topic_id, partitions: entry.partitions })
        });

        let mut catalog = Catalog::new(directory.cluster_id().to_string());
        catalog.insert(Topic {
            name: STATE_TOPIC.into(),
            id: STATE_TOPIC_ID,
            partitions: vec![Ok(Arc::clone(&state_table.log))],
        });
        let catalog = watch::Sender::new(Arc::new(catalog));
        let standalone =
            Self { directory: Arc::new(directory), pool, state: state_table, topics, catalog };
        standalone.open_topics(specs);
        Ok((standalone, state))
    }

    /// Follows the catalog from any thread.
    pub fn subscribe(&self) -> watch::Receiver<Arc<Catalog>> {
        self.catalog.subscribe()
    }

    /// Opens the partitions of `specs` that are not open, and publishes them.
    fn open_topics(&self, specs: impl IntoIterator<Item = TopicSpec>) {
        let mut catalog = Catalog::clone(&self.catalog());
        let mut opened = Vec::new();
        for spec in specs {
            let known = catalog.topic(&spec.name).cloned();
            let count = spec
                .partitions
                .max(known.as_ref().map_or(0, |topic| topic.partitions.len() as i32));
            let partition = |index| match known.as_ref().and_then(|topic| topic.partition(index)) {
                Some(settled @ (Ok(_) | Err(LogError::Damaged { .. }))) => settled.clone(),
                before => {
                    let partition =
                        TopicPartition { topic: Arc::clone(&spec.name), partition: index };
                    let log = self
                        .directory
                        .open_log(&partition, spec.id)
                        .inspect(|log| opened.push(Arc::clone(log)));
                    log.inspect_err(|error| {
                        _ = before.is_none().then(|| tracing::error!("{partition}: {error}"))
                    })
                }
            };
            let partitions = (0..count).map(partition).collect();
            catalog.insert(Topic { name: spec.name, id: spec.id, partitions });
        }
        // A log that fails here keeps its error, and is synced again before its first append.
        log::sync(&opened, Thoroughness::Routine);
        self.catalog.send_replace(Arc::new(catalog));
    }

    /// Syncs what has changed, again and again, so that no append stays unsynced for much longer
    /// than `interval`.
    pub async fn keep_synced(self, interval: Duration) {
        let mut ticks = tokio::time::interval(interval);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut failing = false;
        loop {
            ticks.tick().await;
            let catalog = self.catalog();
            let errors =
                self.pool.run(move || log::sync(&catalog.logs(), Thoroughness::Routine)).await;
            if let Some(error) = errors.first().filter(|_| !failing) {
                tracing::error!("{} logs cannot be synced: {error}", errors.len());
            }
            failing = !errors.is_empty();
        }
    }

    /// Leaves every log as Kafka's tools expect it. Nothing may append any more. It waits for the disk.
    pub fn close(&self) -> Result<(), LogError> {
        let mut logs = self.catalog().logs();
        logs.push(Arc::clone(&self.topics.log));
        log::sync(&logs, Thoroughness::Complete).into_iter().next().map_or(Ok(()), Err)
    }
}

impl Destination for Standalone {
    fn catalog(&self) -> Arc<Catalog> {
        Arc::clone(&self.catalog.borrow())
    }

    async fn store(&self, changes: &[Change]) -> Result<(), LogError> {
        let (table, entries) = (self.state.clone(), changes.iter().map(Change::encode).collect());
        self.pool.run(move || table.store(entries)).await
    }

    async fn ensure_topics(&self, mut specs: Vec<TopicSpec>) -> Result<(), LogError> {
        let catalog = self.catalog();
        let grows = |spec: &TopicSpec| {
            catalog
                .topic(&spec.name)
                .is_none_or(|topic| topic.partitions.len() < spec.partitions as usize)
        };
        let unopened = |spec: &TopicSpec| {
            let mut partitions =
                catalog.topic(&spec.name).into_iter().flat_map(|topic| &topic.partitions);
            partitions.any(|log| {
                log.as_ref().is_err_and(|error| !matches!(error, LogError::Damaged { .. }))
            })
        };
        specs.retain(|spec| grows(spec) || unopened(spec));
        if specs.is_empty() {
            return Ok(());
        }
        let entry = |spec: &TopicSpec| {
            (
                to_json(&spec.name),
                Some(to_json(&TopicEntry { topic_id: spec.id, partitions: spec.partitions })),
            )
        };
        let entries = specs.iter().filter(|spec| grows(spec)).map(entry).collect();
        let standalone = self.clone();
        self.pool
            .run(move || standalone.topics.store(entries).map(|()| standalone.open_topics(specs)))
            .await
    }
}
