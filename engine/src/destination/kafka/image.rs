//! The cluster as its metadata log describes it. There is no I/O.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use uuid::Uuid;

use crate::acl::Acl;
use crate::config::{Address, FENCE, Properties};
use crate::id::{Id, TopicPartition};
use crate::protocol::metadata_log::{self as records, MetadataRecord, Partition, PartitionChange};
use crate::protocol::{RESOURCE_BROKER, RESOURCE_TOPIC};

pub const MIN_ISR: &str = "min.insync.replicas";
const NODE_PREFIX: &[u8; 12] = b"kmirror node";

/// A partition, under the ID of its topic.
pub type Place = (Id, i32);

/// The log directory that a node registers. It is what tells a node from a stock broker, and it
/// stays the same on an empty disk.
pub fn directory_of(node_id: i32) -> Id {
    let mut bytes = [0; 16];
    bytes[..12].copy_from_slice(NODE_PREFIX);
    bytes[12..].copy_from_slice(&node_id.to_be_bytes());
    Id(Uuid::from_bytes(bytes))
}

/// A registered stock broker, or a kmirror node.
#[derive(Clone, Debug)]
pub struct Broker {
    pub incarnation: Id,
    pub epoch: i64,
    endpoints: Vec<records::BrokerEndpoint>,
    pub rack: Option<String>,
    pub is_node: bool,
    pub is_cordoned: bool,
    directories: Vec<Id>,
    pub fenced: bool,
    shutting_down: bool,
    /// How often this incarnation has been fenced after it was live.
    pub fencings: u32,
}

impl Broker {
    /// Whether it can lead and be in sync.
    pub fn is_live(&self) -> bool {
        !self.fenced && !self.shutting_down
    }

    pub fn address(&self, listener: &str) -> Option<Address> {
        let endpoint = self.endpoint(listener)?;
        Some(Address { host: endpoint.host.clone(), port: endpoint.port })
    }

    /// Kafka's number for the protocol of one of its listeners.
    pub fn protocol_id(&self, listener: &str) -> Option<i16> {
        self.endpoint(listener).map(|endpoint| endpoint.security_protocol)
    }

    fn endpoint(&self, listener: &str) -> Option<&records::BrokerEndpoint> {
        self.endpoints.iter().find(|endpoint| endpoint.name == listener)
    }

    fn set_cordoned(&mut self, cordoned: Option<Vec<Id>>) {
        if let Some(cordoned) = cordoned {
            self.is_cordoned = self.directories.iter().all(|known| cordoned.contains(known));
        }
    }
}

#[derive(Clone, Debug)]
pub struct TopicImage {
    pub name: Arc<str>,
    pub id: Id,
    pub partitions: Vec<Partition>,
    pub config: Properties,
}

impl TopicImage {
    /// Whether its stock replicas refuse writes.
    pub fn is_fenced(&self) -> bool {
        self.config.get(FENCE.0) == Some(FENCE.1)
    }

    pub fn partition(&self, index: i32) -> Option<&Partition> {
        self.partitions.get(usize::try_from(index).ok()?)
    }

    pub fn name_of(&self, partition: &Partition) -> TopicPartition {
        TopicPartition { topic: Arc::clone(&self.name), partition: partition.partition_id }
    }
}

impl Partition {
    pub fn place(&self) -> Place {
        (self.topic_id, self.partition_id)
    }

    /// The replicas once any reassignment is over.
    pub fn target(&self) -> Vec<i32> {
        self.replicas.iter().copied().filter(|id| !self.removing_replicas.contains(id)).collect()
    }

    /// Epochs are not in the record. Every reader counts them alike.
    fn merge(&mut self, change: PartitionChange) {
        for (list, changed) in [
            (&mut self.isr, change.isr),
            (&mut self.replicas, change.replicas),
            (&mut self.removing_replicas, change.removing_replicas),
            (&mut self.adding_replicas, change.adding_replicas),
            (&mut self.eligible_leader_replicas, change.eligible_leader_replicas),
            (&mut self.last_known_elr, change.last_known_elr),
        ] {
            changed.into_iter().for_each(|changed| *list = changed);
        }
        if let Some(leader) = change.leader {
            (self.leader, self.leader_epoch) = (leader, self.leader_epoch + 1);
        }
        self.leader_recovery_state =
            change.leader_recovery_state.unwrap_or(self.leader_recovery_state);
        self.partition_epoch += 1;
    }

    fn has_elr(&self) -> bool {
        !(self.eligible_leader_replicas.is_empty() && self.last_known_elr.is_empty())
    }
}

#[derive(Clone, Debug, Default)]
pub struct Image {
    pub cluster_id: String,
    pub metadata_version: i16,
    pub next_producer_id: i64,
    pub brokers: BTreeMap<i32, Broker>,
    topics: HashMap<Id, Arc<TopicImage>>,
    topic_ids: BTreeMap<Arc<str>, Id>,
    /// The cluster's default, if it is set at run time.
    min_isr: Option<usize>,
    pub acls: Arc<HashMap<Id, Acl>>,
}

impl Image {
    pub fn new(cluster_id: String) -> Self {
        Self { cluster_id, ..Self::default() }
    }

    /// In the order of their names.
    pub fn topics(&self) -> impl Iterator<Item = &TopicImage> {
        self.topic_ids.values().map(|id| &*self.topics[id])
    }

    pub fn topic(&self, name: &str) -> Option<&TopicImage> {
        self.topic_by_id(*self.topic_ids.get(name)?)
    }

    pub fn topic_by_id(&self, id: Id) -> Option<&TopicImage> {
        self.topics.get(&id).map(Arc::as_ref)
    }

    pub fn at(&self, (id, index): Place) -> Option<(&TopicImage, &Partition)> {
        let topic = self.topic_by_id(id)?;
        Some((topic, topic.partition(index)?))
    }

    pub fn find(&self, partition: &TopicPartition) -> Option<(&TopicImage, &Partition)> {
        self.at((*self.topic_ids.get(&partition.topic)?, partition.partition))
    }

    pub fn is_stock(&self, id: i32) -> bool {
        self.brokers.get(&id).is_some_and(|broker| !broker.is_node)
    }

    pub fn is_live(&self, id: i32) -> bool {
        self.brokers.get(&id).is_some_and(Broker::is_live)
    }

    pub fn is_live_node(&self, id: i32) -> bool {
        self.is_live(id) && !self.is_stock(id)
    }

    /// Those of `ids` that are stock brokers.
    pub fn stock(&self, ids: &[i32]) -> Vec<i32> {
        ids.iter().copied().filter(|&id| self.is_stock(id)).collect()
    }

    pub fn live_stock(&self) -> impl Iterator<Item = (i32, &Broker)> {
        let all = self.brokers.iter().map(|(&id, broker)| (id, broker));
        all.filter(|(_, broker)| broker.is_live() && !broker.is_node)
    }

    pub fn live_nodes(&self) -> impl Iterator<Item = i32> {
        self.brokers.keys().copied().filter(|&id| self.is_live_node(id))
    }

    /// A stock replica that has all that is committed: the leader, or else one in sync.
    pub fn informant(&self, partition: &Partition) -> Option<i32> {
        let mut candidates = std::iter::once(partition.leader).chain(partition.isr.iter().copied());
        candidates.find(|&id| self.is_stock(id) && self.is_live(id))
    }

    /// The topic's `min.insync.replicas`. Brokers have `default` in their files.
    pub fn min_isr(&self, topic: &TopicImage, default: usize) -> usize {
        let own = topic.config.get(MIN_ISR).and_then(|value| value.parse().ok());
        own.or(self.min_isr).unwrap_or(default)
    }

    fn topic_mut(&mut self, id: Id) -> Option<&mut TopicImage> {
        self.topics.get_mut(&id).map(Arc::make_mut)
    }

    /// Returns false for a record that is of no concern here.
    pub fn apply(&mut self, record: MetadataRecord) -> bool {
        let applied = match record {
            MetadataRecord::RegisterBroker(record) => {
                self.register(record);
                Some(())
            }
            MetadataRecord::UnregisterBroker(record) => {
                self.brokers.remove(&record.broker_id).map(drop)
            }
            MetadataRecord::BrokerRegistrationChange(change) => {
                self.brokers.get_mut(&change.broker_id).map(|broker| {
                    broker.fencings += u32::from(change.fenced == Some(true));
                    broker.fenced = change.fenced.unwrap_or(broker.fenced);
                    broker.shutting_down |= change.in_controlled_shutdown;
                    change.log_dirs.into_iter().for_each(|dirs| broker.directories = dirs);
                    broker.set_cordoned(change.cordoned_log_dirs);
                })
            }
            MetadataRecord::Topic(records::Topic { name, topic_id: id }) => {
                let (name, config) = (Arc::<str>::from(name), Properties::default());
                self.topic_ids.insert(Arc::clone(&name), id);
                self.topics
                    .insert(id, TopicImage { name, id, partitions: Vec::new(), config }.into());
                Some(())
            }
            MetadataRecord::RemoveTopic(record) => self
                .topics
                .remove(&record.topic_id)
                .map(|topic| _ = self.topic_ids.remove(&topic.name)),
            MetadataRecord::Partition(record) => self.topic_mut(record.topic_id).map(|topic| {
                // A snapshot lists them in any order.
                let all = &mut topic.partitions;
                match all.binary_search_by_key(&record.partition_id, |known| known.partition_id) {
                    Ok(at) => all[at] = record,
                    Err(at) => all.insert(at, record),
                }
            }),
            MetadataRecord::PartitionChange(change) => self
                .topic_mut(change.topic_id)
                .and_then(|topic| topic.partitions.get_mut(change.partition_id as usize))
                .map(|partition| partition.merge(change)),
            MetadataRecord::ClearElr(record) => {
                self.clear_elr(&record.topic_name);
                Some(())
            }
            MetadataRecord::Config(record) => self.configure(record),
            MetadataRecord::FeatureLevel(record) if record.name == "metadata.version" => {
                self.metadata_version = record.feature_level;
                Some(())
            }
            MetadataRecord::ProducerIds(record) => {
                self.next_producer_id = record.next_producer_id;
                Some(())
            }
            MetadataRecord::AccessControlEntry(entry) => Acl::from_wire(
                (entry.resource_type, &entry.resource_name, entry.pattern_type),
                (&entry.principal, &entry.host, entry.operation, entry.permission_type),
            )
            .ok()
            .map(|acl| _ = Arc::make_mut(&mut self.acls).insert(entry.id, acl)),
            MetadataRecord::RemoveAccessControlEntry(entry) => {
                Arc::make_mut(&mut self.acls).remove(&entry.id).map(drop)
            }
            _ => None,
        };
        applied.is_some()
    }

    fn register(&mut self, record: records::RegisterBroker) {
        let mut broker = Broker {
            incarnation: record.incarnation_id,
            epoch: record.broker_epoch,
            endpoints: record.endpoints,
            rack: record.rack,
            is_node: record.log_dirs == [directory_of(record.broker_id)],
            is_cordoned: false,
            directories: record.log_dirs,
            fenced: record.fenced,
            shutting_down: record.in_controlled_shutdown,
            fencings: 0,
        };
        broker.set_cordoned(record.cordoned_log_dirs);
        self.brokers.insert(record.broker_id, broker);
    }

    fn clear_elr(&mut self, name: &str) {
        let named =
            self.topics.values_mut().filter(|topic| name.is_empty() || *topic.name == *name);
        for topic in named.filter(|topic| topic.partitions.iter().any(Partition::has_elr)) {
            for partition in Arc::make_mut(topic).partitions.iter_mut().filter(|one| one.has_elr())
            {
                partition.eligible_leader_replicas.clear();
                partition.last_known_elr.clear();
                partition.partition_epoch += 1;
            }
        }
    }

    fn configure(&mut self, record: records::Config) -> Option<()> {
        let records::Config { resource_type, resource_name, name, value } = record;
        if (resource_type, &*resource_name, &*name) == (RESOURCE_BROKER, "", MIN_ISR) {
            self.min_isr = value.and_then(|value| value.trim().parse().ok());
            return Some(());
        }
        let id =
            *self.topic_ids.get(&*resource_name).filter(|_| resource_type == RESOURCE_TOPIC)?;
        let config = &mut self.topic_mut(id)?.config;
        match value {
            Some(value) => config.set(&name, &value),
            None => *config = config.iter().filter(|&(key, _)| key != name).collect(),
        }
        Some(())
    }
}
