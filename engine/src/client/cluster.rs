//! Finds a cluster's brokers, topics and leaders, through whichever broker answers.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::MetadataResponse;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;

use super::{ClientError, ClientSettings, Connection};
use crate::config::Address;
use crate::id::{Id, TopicPartition, is_legal_name};
use crate::protocol::error_name;
use crate::protocol::frame::Malformed;

/// The broker that leads a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leader {
    pub id: i32,
    /// It is -1 on brokers before 2.1.
    pub epoch: i32,
}

/// A topic as its cluster lists it.
#[derive(Clone, Debug, Default)]
pub struct TopicView {
    /// Brokers before 2.8 have no topic IDs.
    pub id: Option<Id>,
    pub error: Option<ResponseError>,
    /// The leader of each partition.
    pub leaders: Vec<Option<Leader>>,
}

impl TopicView {
    /// Whether the topic is there, with its partitions.
    pub fn exists(&self) -> bool {
        self.error.is_none() && !self.leaders.is_empty()
    }
}

/// One answer to Metadata.
#[derive(Clone, Debug)]
pub struct ClusterView {
    /// The view is no older than this.
    pub asked_at: Instant,
    pub cluster_id: String,
    pub brokers: HashMap<i32, Address>,
    pub topics: BTreeMap<Arc<str>, TopicView>,
}

impl ClusterView {
    fn new(asked_at: Instant, response: &MetadataResponse) -> Result<Self, Malformed> {
        let cluster_id = response.cluster_id.as_deref().filter(|id| !id.is_empty());
        let cluster_id =
            cluster_id.ok_or_else(|| Malformed("the cluster has no ID".into()))?.to_owned();
        let brokers = response.brokers.iter().filter_map(|broker| {
            Some((
                broker.node_id.0,
                Address { host: broker.host.to_string(), port: broker.port.try_into().ok()? },
            ))
        });
        Ok(Self {
            asked_at,
            cluster_id,
            brokers: brokers.collect(),
            topics: topics(response).collect(),
        })
    }

    /// The leader of a partition and the ID of its topic, or why it has none that can be reached.
    pub fn leader(&self, partition: &TopicPartition) -> Result<(Leader, Option<Id>), String> {
        let topic =
            self.topics.get(&partition.topic).ok_or("the source does not list the topic")?;
        if let Some(error) = topic.error {
            return Err(explain(error));
        }
        let leader = topic
            .leaders
            .get(partition.partition as usize)
            .ok_or("the source does not list the partition")?;
        let leader = leader.filter(|leader| self.brokers.contains_key(&leader.id));
        Ok((leader.ok_or("the partition has no leader on the source")?, topic.id))
    }
}

/// What a source's error for one topic or partition means.
pub fn explain(error: ResponseError) -> String {
    let advice = match error {
        ResponseError::TopicAuthorizationFailed => {
            "; the mirror's principal needs DESCRIBE and READ on the topic"
        }
        _ => "",
    };
    format!("the source answers {}{advice}", error_name(error))
}

/// The topics of `response`. A name that Kafka would not allow never gets near a path.
fn topics(response: &MetadataResponse) -> impl Iterator<Item = (Arc<str>, TopicView)> {
    response.topics.iter().filter_map(|topic: &MetadataResponseTopic| {
        let name = topic.name.as_ref().filter(|name| is_legal_name(name))?;
        let mut leaders = vec![None; topic.partitions.len()];
        for partition in &topic.partitions {
            if let Some(leader) = leaders.get_mut(partition.partition_index as usize) {
                *leader = Some(Leader { id: partition.leader_id.0, epoch: partition.leader_epoch });
            }
        }
        Some((
            name.as_str().into(),
            TopicView { id: Id::from_wire(topic.topic_id), error: topic.error_code.err(), leaders },
        ))
    })
}

/// A way into a cluster that outlasts any one broker.
pub struct Cluster {
    bootstrap: Vec<Address>,
    settings: ClientSettings,
    /// The brokers of the latest view.
    brokers: Vec<Address>,
    /// Which address to try first. It moves on at each failure.
    turn: usize,
    connection: Option<Connection>,
}

impl Cluster {
    /// `bootstrap` must not be empty.
    pub fn new(bootstrap: Vec<Address>, settings: ClientSettings) -> Self {
        Self { bootstrap, settings, brokers: Vec::new(), turn: 0, connection: None }
    }

    /// A connection to one broker.
    pub async fn connect(&self, address: &Address) -> Result<Connection, ClientError> {
        Connection::open(address, &self.settings).await
    }

    /// Runs `exchange` on a connection to any broker. If none answers, the first failure is returned.
    pub async fn with_any<T>(
        &mut self,
        exchange: impl AsyncFn(&mut Connection) -> Result<T, ClientError>,
    ) -> Result<T, ClientError> {
        // Brokers close idle connections, so the failure of an old one says nothing.
        if let Some(mut connection) = self.connection.take()
            && let Ok(result) = exchange(&mut connection).await
        {
            self.connection = Some(connection);
            return Ok(result);
        }
        let others = self.brokers.iter().filter(|broker| !self.bootstrap.contains(broker));
        let addresses: Vec<_> = self.bootstrap.iter().chain(others).cloned().collect();
        let mut first_error = None;
        for _ in 0..addresses.len() {
            let attempt = async {
                let mut connection =
                    Connection::open(&addresses[self.turn % addresses.len()], &self.settings)
                        .await?;
                Ok((exchange(&mut connection).await?, connection))
            };
            match attempt.await {
                Ok((result, connection)) => {
                    self.connection = Some(connection);
                    return Ok(result);
                }
                Err(error) => _ = first_error.get_or_insert(error),
            }
            self.turn += 1;
        }
        Err(first_error.expect("there is a bootstrap address"))
    }

    /// Lists every topic. Those of `expected` that are left out are asked for by name, since only
    /// then does a broker tell a deleted topic from a forbidden one.
    pub async fn view(&mut self, expected: &[Arc<str>]) -> Result<ClusterView, ClientError> {
        let view = self.with_any(async |connection| {
            let asked_at = Instant::now();
            let response = connection.metadata(None).await?;
            let mut view =
                ClusterView::new(asked_at, &response).map_err(|cause| connection.error(cause))?;
            let missing: Vec<_> = expected
                .iter()
                .filter(|name| !view.topics.contains_key(*name))
                .map(|name| &**name)
                .collect();
            if !missing.is_empty() {
                view.topics.extend(topics(&connection.metadata(Some(&missing)).await?));
            }
            Ok(view)
        });
        let view = view.await?;
        self.brokers = view.brokers.values().cloned().collect();
        Ok(view)
    }
}
