//! What clients ask of a partition's leader. The node gives them offsets, and never a record.

use std::collections::HashSet;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::fetch_request::FetchPartition;
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::*;
use uuid::Uuid;

use super::Site;
use super::upstream::Upstream;
use crate::destination::kafka::{Image, Replicas, Seat, TopicImage, group};
use crate::id::Id;
use crate::protocol::{LATEST, RESOURCE_BROKER, string};
use crate::server::fetch::{divergence, offsets, refusal};
use crate::server::request::End;

/// From this version on, Fetch can be answered with a replica to read from.
const FETCH_WITH_REPLICA: i16 = 11;
const LIST_WITH_EPOCH: i16 = 4;
const RESOURCE_BROKER_LOGGER: i8 = 8;

/// The topics of one request, as far as its client may know of them.
struct View<'a> {
    site: &'a Site,
    image: Arc<Image>,
    visible: HashSet<String>,
}

impl<'a> View<'a> {
    /// Each topic comes with its name and its ID, of which one is empty.
    async fn of<'b>(
        site: &'a Site,
        upstream: &mut Upstream,
        topics: impl Iterator<Item = (&'b str, Uuid)>,
    ) -> Result<Self, End> {
        let image = site.image();
        let names: HashSet<&str> = topics
            .map(|(name, id)| image.topic_by_id(Id(id)).map_or(name, |topic| &topic.name))
            .collect();
        let visible = upstream.visible(names.into_iter().filter(|name| !name.is_empty())).await?;
        Ok(Self { site, image, visible })
    }

    fn topic(&self, name: &str, id: Uuid) -> Result<&TopicImage, ResponseError> {
        let topic = match Id::from_wire(id) {
            Some(id) => Some(self.image.topic_by_id(id).ok_or(ResponseError::UnknownTopicId)?),
            None => self.image.topic(name),
        };
        match self.visible.contains(topic.map_or(name, |topic| &topic.name)) {
            true => topic.ok_or(ResponseError::UnknownTopicOrPartition),
            false => Err(ResponseError::TopicAuthorizationFailed),
        }
    }

    fn seat(
        &self,
        (name, id): (&str, Uuid),
        partition: i32,
        current_epoch: i32,
    ) -> Result<Arc<Seat>, ResponseError> {
        self.site.seat((self.topic(name, id)?.id, partition), current_epoch)
    }

    /// Why a topic cannot be changed here. Any but a mirror's is on its way to a stock broker.
    fn refusal(&self, name: &str, id: Uuid) -> (ResponseError, Option<String>) {
        match self.topic(name, id) {
            Ok(topic) if topic.is_fenced() => {
                let reason = format!(
                    "the topic {} is a read-only mirror until `kmirror failover` or `promote` is done",
                    topic.name
                );
                (ResponseError::PolicyViolation, Some(reason))
            }
            found => (found.err().unwrap_or(ResponseError::NotLeaderOrFollower), None),
        }
    }
}

/// Sends a consumer to a stock replica, which then checks its right to read.
pub(super) async fn redirect(
    site: &Site,
    upstream: &mut Upstream,
    request: FetchRequest,
    version: i16,
) -> Result<FetchResponse, End> {
    let view = View::of(
        site,
        upstream,
        request.topics.iter().map(|topic| (topic.topic.as_str(), topic.topic_id)),
    )
    .await?;
    let answer = |topic, asked: &FetchPartition| {
        let seat = view.seat(topic, asked.partition, asked.current_leader_epoch)?;
        let bounds = seat.log.bounds();
        let answer = offsets(bounds.replicated());
        if let Some(diverging) = divergence(&seat.log, bounds, asked)? {
            return Ok(answer.with_diverging_epoch(diverging));
        } else if !(bounds.start..=bounds.end).contains(&asked.fetch_offset) {
            return Err(ResponseError::OffsetOutOfRange);
        } else if version < FETCH_WITH_REPLICA {
            return Err(ResponseError::UnsupportedVersion);
        }
        let replica = seat
            .reader(asked.fetch_offset, upstream.turn.wrapping_add(asked.partition as usize))
            .ok_or(ResponseError::NotLeaderOrFollower)?;
        Ok::<PartitionData, _>(answer.with_preferred_read_replica(replica.into()))
    };
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|asked| {
            answer((topic.topic.as_str(), topic.topic_id), asked)
                .unwrap_or_else(refusal)
                .with_partition_index(asked.partition)
        });
        FetchableTopicResponse::default()
            .with_topic(topic.topic.clone())
            .with_topic_id(topic.topic_id)
            .with_partitions(partitions.collect())
    });
    Ok(FetchResponse::default().with_responses(topics.collect()))
}

/// The end is the node's to say. Everything else needs the records, and is asked of a stock replica.
pub(super) async fn list_offsets(
    site: &Site,
    upstream: &mut Upstream,
    request: ListOffsetsRequest,
    version: i16,
) -> Result<ListOffsetsResponse, End> {
    let view = View::of(
        site,
        upstream,
        request.topics.iter().map(|topic| (topic.name.as_str(), Uuid::nil())),
    )
    .await?;
    let (mut topics, mut questions) = (Vec::new(), Vec::new());
    for topic in &request.topics {
        let mut partitions = Vec::new();
        for asked in &topic.partitions {
            let answer =
                ListOffsetsPartitionResponse::default().with_partition_index(asked.partition_index);
            let found = view
                .seat((&topic.name, Uuid::nil()), asked.partition_index, asked.current_leader_epoch)
                .and_then(|seat| {
                    let bounds = seat.log.bounds().replicated();
                    let end = if request.isolation_level == 1 { bounds.stable } else { bounds.end };
                    // The end must not go back (KIP-207). Clients of every version retry on this error.
                    if asked.timestamp == LATEST && !seat.has_caught_up() {
                        return Err(ResponseError::LeaderNotAvailable);
                    } else if asked.timestamp == LATEST {
                        return Ok(answer
                            .clone()
                            .with_offset(end)
                            .with_leader_epoch(seat.leader_epoch));
                    }
                    let place = (view.topic(&topic.name, Uuid::nil())?.id, asked.partition_index);
                    let replica = seat
                        .reader(bounds.start, upstream.turn)
                        .ok_or(ResponseError::NotLeaderOrFollower)?;
                    questions.push((
                        (replica, asked.timestamp),
                        (place, end, (topics.len(), partitions.len())),
                    ));
                    Err(ResponseError::NotLeaderOrFollower)
                });
            partitions.push(found.unwrap_or_else(|error| answer.with_error_code(error.code())));
        }
        topics.push(
            ListOffsetsTopicResponse::default()
                .with_name(topic.name.clone())
                .with_partitions(partitions),
        );
    }
    for ((id, timestamp), asked) in group(questions) {
        let places: Vec<_> = asked.iter().map(|&(place, ..)| place).collect();
        let answers = Replicas { brokers: &site.brokers, image: &view.image, id }
            .list_offsets(&places, timestamp)
            .await;
        for (place, end, (topic, partition)) in asked {
            let Some(found) = answers.as_ref().ok().and_then(|answers| answers.get(&place)) else {
                continue;
            };
            // The replica has looked up to its log end.
            let is_beyond = found.timestamp >= 0 && found.offset >= end;
            let none = || ListOffsetsPartitionResponse::default().with_partition_index(place.1);
            topics[topic].partitions[partition] = if is_beyond { none() } else { found.clone() };
        }
    }
    if version < LIST_WITH_EPOCH {
        topics
            .iter_mut()
            .flat_map(|topic| &mut topic.partitions)
            .for_each(|answer| answer.leader_epoch = -1);
    }
    Ok(ListOffsetsResponse::default().with_topics(topics))
}

/// A follower would cut its log on this answer, so it gets none. It is told all in answers to Fetch.
pub(super) async fn end_epochs(
    site: &Site,
    upstream: &mut Upstream,
    request: OffsetForLeaderEpochRequest,
) -> Result<OffsetForLeaderEpochResponse, End> {
    let view = View::of(
        site,
        upstream,
        request.topics.iter().map(|topic| (topic.topic.as_str(), Uuid::nil())),
    )
    .await?;
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|asked| {
            let answer = EpochEndOffset::default().with_partition(asked.partition);
            match view.seat(
                (&topic.topic, Uuid::nil()),
                asked.partition,
                asked.current_leader_epoch,
            ) {
                Ok(_) if request.replica_id.0 >= 0 => {
                    answer.with_error_code(ResponseError::UnknownLeaderEpoch.code())
                }
                Ok(seat) => match seat.log.end_of_epoch(asked.leader_epoch) {
                    Some(end) => {
                        answer.with_leader_epoch(end.epoch).with_end_offset(end.end_offset)
                    }
                    None => answer,
                },
                Err(error) => answer.with_error_code(error.code()),
            }
        });
        OffsetForLeaderTopicResult::default()
            .with_topic(topic.topic.clone())
            .with_partitions(partitions.collect())
    });
    Ok(OffsetForLeaderEpochResponse::default().with_topics(topics.collect()))
}

pub(super) async fn refuse_writes(
    site: &Site,
    upstream: &mut Upstream,
    request: ProduceRequest,
) -> Result<ProduceResponse, End> {
    // Closing the connection is the only way to tell a producer that wants no answer.
    if request.acks == 0 {
        return Err(End::Refused(
            "it writes with acks=0, and a joined node takes no writes".into(),
        ));
    }
    let view = View::of(
        site,
        upstream,
        request.topic_data.iter().map(|topic| (topic.name.as_str(), topic.topic_id)),
    )
    .await?;
    let topics = request.topic_data.iter().map(|topic| {
        let (error, reason) = view.refusal(&topic.name, topic.topic_id);
        let refused = PartitionProduceResponse::default()
            .with_base_offset(-1)
            .with_error_code(error.code())
            .with_error_message(reason.as_deref().map(string));
        let partitions = topic
            .partition_data
            .iter()
            .map(|partition| refused.clone().with_index(partition.index));
        TopicProduceResponse::default()
            .with_name(topic.name.clone())
            .with_topic_id(topic.topic_id)
            .with_partition_responses(partitions.collect())
    });
    Ok(ProduceResponse::default().with_responses(topics.collect()))
}

pub(super) async fn refuse_deletion(
    site: &Site,
    upstream: &mut Upstream,
    request: DeleteRecordsRequest,
) -> Result<DeleteRecordsResponse, End> {
    let view = View::of(
        site,
        upstream,
        request.topics.iter().map(|topic| (topic.name.as_str(), Uuid::nil())),
    )
    .await?;
    let topics = request.topics.iter().map(|topic| {
        let code = view.refusal(&topic.name, Uuid::nil()).0.code();
        let refused =
            DeleteRecordsPartitionResult::default().with_low_watermark(-1).with_error_code(code);
        let partitions = topic
            .partitions
            .iter()
            .map(|partition| refused.clone().with_partition_index(partition.partition_index));
        DeleteRecordsTopicResult::default()
            .with_name(topic.name.clone())
            .with_partitions(partitions.collect())
    });
    Ok(DeleteRecordsResponse::default().with_topics(topics.collect()))
}

/// Applications read the cluster's defaults from any one broker, so the node gives a stock broker's.
pub(super) async fn describe_configs(
    node_id: i32,
    upstream: &mut Upstream,
    mut request: DescribeConfigsRequest,
    version: i16,
) -> Result<DescribeConfigsResponse, End> {
    let (own, stock) = (node_id.to_string(), upstream.broker_id().await?.to_string());
    let resources = request
        .resources
        .iter_mut()
        .filter(|one| is_broker(one.resource_type) && *one.resource_name == *own);
    let is_asked = resources.map(|resource| resource.resource_name = string(&stock)).count() > 0;
    let mut response = upstream.call(&request, version).await?;
    let results = response
        .results
        .iter_mut()
        .filter(|one| is_asked && is_broker(one.resource_type) && *one.resource_name == *stock);
    results.for_each(|result| result.resource_name = string(&own));
    Ok(response)
}

/// Tools set throttles on every broker. The node has no such settings, so a stock broker only checks them.
pub(super) async fn alter_configs(
    node_id: i32,
    upstream: &mut Upstream,
    mut request: IncrementalAlterConfigsRequest,
    version: i16,
) -> Result<IncrementalAlterConfigsResponse, End> {
    let (own, stock) = (node_id.to_string(), upstream.broker_id().await?.to_string());
    let is_own = request
        .resources
        .iter()
        .all(|one| is_broker(one.resource_type) && *one.resource_name == *own);
    request.validate_only |= is_own;
    request
        .resources
        .iter_mut()
        .filter(|_| is_own)
        .for_each(|resource| resource.resource_name = string(&stock));
    let mut response = upstream.call(&request, version).await?;
    response
        .responses
        .iter_mut()
        .filter(|_| is_own)
        .for_each(|answer| answer.resource_name = string(&own));
    Ok(response)
}

fn is_broker(resource_type: i8) -> bool {
    resource_type == RESOURCE_BROKER || resource_type == RESOURCE_BROKER_LOGGER
}
