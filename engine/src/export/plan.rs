//! Reads a node, and decides all that Kafka gets. Nothing is written here.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::bootstrap::Bootstrap;
use super::error::Failure;
use super::partition::{self, Extremes, Partition};
use super::settings::{self, Protected};
use super::{KAFKA_DIRECTORY, Options, PROPERTIES_FILE, Summary, groups, topic_config};
use crate::clock;
use crate::config::NodeConfig;
use crate::destination::{Catalog, Destination, Standalone, Topic};
use crate::id::{TopicPartition, is_internal};
use crate::log::DataDirectory;
use crate::protocol::OFFSETS_TOPIC;
use crate::server::Users;
use crate::state::State;
use crate::state::commands::some_of;

pub(super) struct Plan {
    pub(super) partitions: Vec<Partition>,
    /// The other files in Kafka's directory, by name.
    pub(super) files: [(&'static str, Vec<u8>); 4],
    pub(super) summary: Summary,
}

impl Plan {
    pub(super) fn new(
        options: &Options,
        config: &NodeConfig,
        directory: &DataDirectory,
        node: &Standalone,
        state: &State,
    ) -> Result<Self, Failure> {
        let (catalog, acls, users) = (node.catalog(), node.acls(), Users::of(config));
        check_failed_over(state, &catalog)?;
        let (names, acl_count, mut notes) =
            (users.list()?, acls.iter().count(), config.warnings.clone());
        let protected = Protected {
            by_login: directory.was_guarded() || !names.is_empty(),
            has_acls: acl_count > 0,
        };
        let log_dir = directory.path().join(KAFKA_DIRECTORY);
        let settings = settings::build(options, config, &log_dir, protected, &mut notes)?;

        let mut bootstrap = Bootstrap::new(config.node_id);
        bootstrap.add_acls(&acls, &mut notes);
        names.iter().try_for_each(|name| bootstrap.add_user(&users, name))?;
        let partitions = add_topics(&mut bootstrap, node, &mut notes)?;
        let in_logs = partitions.iter().map(|partition| partition.next_producer_id);
        bootstrap.skip_producer_ids(in_logs.fold(node.producer_ids_end(), i64::max));

        let cluster_id = catalog.cluster_id.clone();
        let meta = format!("version=1\ncluster.id={cluster_id}\nnode.id={}\n", config.node_id);
        let files = [
            ("bootstrap.checkpoint", bootstrap.encode(clock::now_ms())?),
            ("log-start-offset-checkpoint", partition::log_starts(&partitions).into()),
            ("meta.properties", meta.into()),
            (PROPERTIES_FILE, settings.text.into()),
        ];
        let ordinary = partitions.iter().filter(|partition| !is_internal(&partition.name.topic));
        let summary = Summary {
            cluster_id,
            topics: catalog.topics().filter(|topic| !is_internal(&topic.name)).count(),
            partitions: ordinary.clone().count(),
            bytes: ordinary.map(|partition| partition.bytes).sum(),
            groups: node.offsets().lock().groups().count(),
            acls: acl_count,
            users: names.len(),
            listeners: settings.listeners,
            notes,
        };
        Ok(Self { partitions, files, summary })
    }
}

/// Kafka would take writes on a copy whose transactions are open and whose end is on no record.
fn check_failed_over(state: &State, catalog: &Catalog) -> Result<(), Failure> {
    let is_copy = |name: &str| {
        let logs = catalog.topic(name).into_iter().flat_map(|topic| &topic.partitions);
        !state.is_own(name) || logs.flatten().any(|log| log.mirrored_end().is_some())
    };
    let copies: Vec<_> = state.topics.iter().filter(|(name, _)| is_copy(name)).collect();
    let Some((_, first)) = copies.first() else { return Ok(()) };
    let named =
        copies.iter().map(|(name, topic)| format!("{name} in mirror {}", topic.mirror.name));
    Err(Failure::Mirroring { topics: some_of(named), mirror: first.mirror.name.to_string() })
}

fn add_topics(
    bootstrap: &mut Bootstrap,
    node: &Standalone,
    notes: &mut Vec<String>,
) -> Result<Vec<Partition>, Failure> {
    let (mut all, mut adjusted) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for topic in node.catalog().topics() {
        let (partitions, config) = if &*topic.name == OFFSETS_TOPIC {
            (groups::partitions(&node.offsets(), topic.id, clock::now_ms()), groups::config())
        } else {
            let partitions = read_partitions(topic)?;
            let extremes = partitions.iter().map(|partition| partition.extremes);
            let extremes = extremes.fold(Extremes::default(), Extremes::join);
            let config = topic_config::for_kafka(&topic.config.overrides, extremes);
            for key in topic_config::changed_keys(&topic.config.overrides, &config) {
                adjusted.entry(key.to_owned()).or_default().push(topic.name.to_string());
            }
            (partitions, config)
        };
        bootstrap.add_topic(&topic.name, topic.id, &config, &partitions);
        all.extend(partitions);
    }
    notes.extend(adjusted.into_iter().map(|(key, topics)| {
        format!(
            "{key} is changed to the nearest value that Kafka works with, for {}",
            some_of(topics)
        )
    }));
    Ok(all)
}

fn read_partitions(topic: &Topic) -> Result<Vec<Partition>, Failure> {
    let read = |(partition, log): (i32, &Result<Arc<_>, _>)| {
        let name = TopicPartition { topic: Arc::clone(&topic.name), partition };
        Partition::of(name, topic.id, &*log.clone()?)
    };
    (0..).zip(&topic.partitions).map(read).collect()
}
