//! OffsetCommit, OffsetFetch and OffsetDelete. A commit is durable before it is acknowledged.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse,
    OffsetFetchRequest, OffsetFetchResponse,
};

use super::membership::Identity;
use super::{as_member, code};
use crate::acl::Operation;
use crate::destination::{Catalog, Commit, OffsetKey};
use crate::id::TopicPartition;
use crate::protocol::string;
use crate::server::Endpoint;
use crate::server::rights::Rights;

/// Kafka's default `offset.metadata.max.bytes`.
const METADATA_LEN_MAX: usize = 4096;
/// Of the records that one commit becomes. Each repeats the group's ID.
const COMMIT_BYTES_MAX: usize = 16 << 20;

pub(super) async fn store(
    endpoint: &Endpoint,
    changes: Vec<(OffsetKey, Option<Commit>)>,
) -> Result<(), ResponseError> {
    let offsets = endpoint.groups.offsets.clone();
    endpoint.pool.run(move || offsets.update(|_| changes)).await.map_err(|error| {
        tracing::error!("cannot store group offsets: {error}");
        ResponseError::CoordinatorNotAvailable
    })
}

async fn store_commits(
    endpoint: &Endpoint,
    commits: HashMap<OffsetKey, Commit>,
) -> Result<(), ResponseError> {
    let bytes = commits
        .iter()
        .map(|(key, commit)| key.group.len() + key.partition.topic.len() + commit.metadata.len())
        .sum();
    if bytes > COMMIT_BYTES_MAX {
        return Err(ResponseError::InvalidCommitOffsetSize);
    }
    // What is left of a full disk is for checkpoints and the node's state.
    endpoint
        .groups
        .offsets
        .claim_space(bytes)
        .map_err(|_| ResponseError::CoordinatorNotAvailable)?;
    store(endpoint, commits.into_iter().map(|(key, commit)| (key, Some(commit))).collect()).await
}

fn key(
    catalog: &Catalog,
    rights: &Rights,
    group: &Arc<str>,
    topic: &str,
    partition: i32,
) -> Result<OffsetKey, ResponseError> {
    rights.topic(Operation::Read, topic)?;
    let topic = catalog
        .topic(topic)
        .filter(|topic| topic.partition(partition).is_some())
        .ok_or(ResponseError::UnknownTopicOrPartition)?;
    Ok(OffsetKey {
        group: Arc::clone(group),
        partition: TopicPartition { topic: Arc::clone(&topic.name), partition },
    })
}

pub(in crate::server) async fn commit(
    endpoint: &Endpoint,
    request: OffsetCommitRequest,
    _: i16,
) -> OffsetCommitResponse {
    let (catalog, group) = (endpoint.catalog(), request.group_id.as_str().into());
    let rights = endpoint.rights();
    let identity = Identity {
        member_id: &request.member_id,
        instance_id: request.group_instance_id.as_deref(),
    };
    let generation = request.generation_id_or_member_epoch;
    let allowed = as_member(endpoint, &request.group_id, |group, now| {
        group.check_commit(identity, generation, now)
    })
    .flatten();
    let (mut response, mut changes) = (OffsetCommitResponse::default(), HashMap::new());
    for topic in &request.topics {
        let partitions = topic.partitions.iter().map(|asked| {
            let metadata = asked.committed_metadata.as_deref().unwrap_or_default();
            let fits = if metadata.len() <= METADATA_LEN_MAX {
                Ok(())
            } else {
                Err(ResponseError::OffsetMetadataTooLarge)
            };
            let accepted = allowed
                .and(fits)
                .and(key(&catalog, &rights, &group, &topic.name, asked.partition_index))
                .map(|key| {
                    // A consumer from the source can bring an epoch that would make the next one wait for ever.
                    let is_known = catalog
                        .log(&key.partition)
                        .is_ok_and(|log| asked.committed_leader_epoch <= log.bounds().leader_epoch);
                    let leader_epoch = if is_known { asked.committed_leader_epoch } else { -1 };
                    changes.insert(
                        key,
                        Commit {
                            offset: asked.committed_offset,
                            leader_epoch,
                            metadata: metadata.into(),
                            mirrored: false,
                        },
                    );
                });
            OffsetCommitResponsePartition::default()
                .with_partition_index(asked.partition_index)
                .with_error_code(code(&accepted))
        });
        response.topics.push(
            OffsetCommitResponseTopic::default()
                .with_name(topic.name.clone())
                .with_partitions(partitions.collect()),
        );
    }
    let stored = code(&store_commits(endpoint, changes).await);
    let answers = response.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
    answers.filter(|answer| answer.error_code == 0).for_each(|answer| answer.error_code = stored);
    response
}

/// A partition's commit, if it has one and the client may see it.
type Found = (TopicPartition, Result<Option<Commit>, ResponseError>);

/// A group's commits, topic by topic: those that are `asked` for, or all that the client may see.
fn look_up<'a>(
    endpoint: &Endpoint,
    group: &str,
    asked: Option<impl Iterator<Item = (&'a str, &'a [i32])>>,
) -> Vec<Found> {
    let rights = endpoint.rights();
    let may_see = |partition: &TopicPartition| {
        rights
            .group(Operation::Describe, group)
            .and_then(|()| rights.topic(Operation::Describe, &partition.topic))
    };
    let committed = endpoint.groups.offsets.lock();
    let offsets = committed.of(group);
    let Some(asked) = asked else {
        return offsets
            .into_iter()
            .flatten()
            .filter(|(partition, _)| may_see(partition).is_ok())
            .map(|(partition, commit)| (partition.clone(), Ok(Some(commit.clone()))))
            .collect();
    };
    let partitions = asked.flat_map(|(topic, indexes)| {
        let topic: Arc<str> = topic.into();
        indexes
            .iter()
            .map(move |&partition| TopicPartition { topic: Arc::clone(&topic), partition })
    });
    // A request that repeats itself must not multiply the metadata.
    let mut seen = HashSet::new();
    let distinct = partitions.filter(|partition| seen.insert(partition.clone()));
    distinct
        .map(|partition| {
            let commit = may_see(&partition).map(|()| offsets?.get(&partition).cloned());
            (partition, commit.map_err(Into::into))
        })
        .collect()
}

/// The two forms of the request and of the response have the same fields, in different types.
macro_rules! answer {
    ($endpoint:expr, $asked:expr, $topic:ty, $partition:ty) => {{
        let asked = $asked.topics.as_ref().map(|topics| {
            topics.iter().map(|topic| (topic.name.as_str(), &topic.partition_indexes[..]))
        });
        let partition = |(partition, found): &Found| {
            let commit = found.clone().unwrap_or_default();
            <$partition>::default()
                .with_error_code(code(found))
                .with_partition_index(partition.partition)
                .with_committed_offset(commit.as_ref().map_or(-1, |commit| commit.offset))
                .with_committed_leader_epoch(
                    commit.as_ref().map_or(-1, |commit| commit.leader_epoch),
                )
                .with_metadata(Some(string(commit.as_ref().map_or("", |commit| &commit.metadata))))
        };
        let found = look_up($endpoint, &$asked.group_id, asked);
        let topics = found.chunk_by(|one, other| one.0.topic == other.0.topic);
        topics
            .map(|found| {
                <$topic>::default()
                    .with_name(string(&found[0].0.topic))
                    .with_partitions(found.iter().map(partition).collect())
            })
            .collect()
    }};
}

pub(in crate::server) async fn fetch(
    endpoint: &Endpoint,
    request: OffsetFetchRequest,
    version: i16,
) -> OffsetFetchResponse {
    let rights = endpoint.rights();
    let refusal = |group: &str| rights.group(Operation::Describe, group).err();
    if version < 8 {
        // Version 1 has error codes only for partitions.
        if let Some(forbidden) = refusal(&request.group_id).filter(|_| version > 1) {
            return OffsetFetchResponse::default().with_error_code(forbidden.code());
        }
        return OffsetFetchResponse::default().with_topics(answer!(
            endpoint,
            request,
            OffsetFetchResponseTopic,
            OffsetFetchResponsePartition
        ));
    }
    let mut seen = HashSet::new();
    let groups = request.groups.iter().filter(|asked| seen.insert(&asked.group_id)).map(|asked| {
        let group = OffsetFetchResponseGroup::default().with_group_id(asked.group_id.clone());
        match refusal(&asked.group_id) {
            Some(forbidden) => group.with_error_code(forbidden.code()),
            None => group.with_topics(answer!(
                endpoint,
                asked,
                OffsetFetchResponseTopics,
                OffsetFetchResponsePartitions
            )),
        }
    });
    OffsetFetchResponse::default().with_groups(groups.collect())
}

/// Kafka lets a live group drop the offsets of topics that it does not read. Here it must be empty.
pub(in crate::server) async fn delete(
    endpoint: &Endpoint,
    request: OffsetDeleteRequest,
    _: i16,
) -> OffsetDeleteResponse {
    let (catalog, group): (_, Arc<str>) = (endpoint.catalog(), request.group_id.as_str().into());
    let refusal =
        |error: ResponseError| OffsetDeleteResponse::default().with_error_code(error.code());
    let rights = endpoint.rights();
    if let Err(forbidden) = rights.group(Operation::Delete, &group) {
        return refusal(forbidden.into());
    } else if endpoint.groups.lock().contains_key(&group) {
        return refusal(ResponseError::NonEmptyGroup);
    } else if endpoint.groups.offsets.lock().of(&group).is_none() {
        return refusal(ResponseError::GroupIdNotFound);
    }
    let (mut response, mut removals) = (OffsetDeleteResponse::default(), Vec::new());
    for topic in request.topics {
        let partitions = topic.partitions.iter().map(|asked| {
            let found = key(&catalog, &rights, &group, &topic.name, asked.partition_index)
                .map(|key| removals.push((key, None)));
            OffsetDeleteResponsePartition::default()
                .with_partition_index(asked.partition_index)
                .with_error_code(code(&found))
        });
        response.topics.push(
            OffsetDeleteResponseTopic::default()
                .with_partitions(partitions.collect())
                .with_name(topic.name),
        );
    }
    store(endpoint, removals).await.map_or_else(refusal, |()| response)
}
