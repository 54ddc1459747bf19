//! CreateTopics, CreatePartitions and DeleteTopics. The coordinator decides; this is their form on the wire.

use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{
    CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest, CreateTopicsResponse,
    DeleteTopicsRequest, DeleteTopicsResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::describe_configs::settings;
use super::{Denial, Endpoint, Request, TopicChange, TopicChanges};
use crate::acl::Operation;
use crate::destination::TopicSpec;
use crate::id::Id;
use crate::protocol::string;

/// Has the coordinator make those of `asked` that are not denied already. The outcomes are in order.
pub(super) async fn change(
    endpoint: &Endpoint,
    asked: impl Iterator<Item = Result<(Arc<str>, TopicChange), Denial>>,
    validate_only: bool,
) -> impl Iterator<Item = Result<TopicSpec, Denial>> {
    let mut topics = Vec::new();
    let denials: Vec<_> = asked.map(|asked| asked.map(|change| topics.push(change))).collect();
    let outcomes = endpoint
        .coordinator
        .ask(|reply| Request::Topics(TopicChanges { topics, validate_only }, reply))
        .await;
    let mut outcomes = outcomes.unwrap_or_default().into_iter();

    denials.into_iter().map(move |denial| {
        denial.and_then(|()| outcomes.next().unwrap_or_else(|| Err(super::stopping())))
    })
}

/// The error code and message of a response.
pub(super) fn on_the_wire<T>(outcome: &Result<T, Denial>) -> (i16, Option<StrBytes>) {
    outcome
        .as_ref()
        .map_or_else(|(code, reason)| (code.code(), Some(string(reason))), |_| (0, None))
}

pub(super) async fn grow(
    endpoint: &Endpoint,
    request: CreatePartitionsRequest,
    _: i16,
) -> CreatePartitionsResponse {
    let rights = endpoint.rights();
    let asked = request.topics.iter().map(|topic| {
        rights.topic(Operation::Alter, &topic.name)?;
        match topic
            .assignments
            .iter()
            .flatten()
            .all(|assignment| assignment.broker_ids == [endpoint.node_id])
        {
            true => Ok((topic.name.as_str().into(), TopicChange::Grow(topic.count))),
            false => Err((
                ResponseError::InvalidReplicaAssignment,
                format!("the only broker is {}", endpoint.node_id),
            )),
        }
    });
    let results =
        request.topics.iter().zip(change(endpoint, asked, request.validate_only).await).map(
            |(topic, outcome)| {
                let (error_code, error_message) = on_the_wire(&outcome);
                CreatePartitionsTopicResult::default()
                    .with_name(topic.name.clone())
                    .with_error_code(error_code)
                    .with_error_message(error_message)
            },
        );
    CreatePartitionsResponse::default().with_results(results.collect())
}

pub(super) async fn create(
    endpoint: &Endpoint,
    request: CreateTopicsRequest,
    _: i16,
) -> CreateTopicsResponse {
    let rights = endpoint.rights();
    let asked = request.topics.iter().map(|topic| {
        rights
            .cluster(Operation::Create)
            .or_else(|_| rights.topic(Operation::Create, &topic.name))?;
        creation(topic, endpoint.node_id)
    });
    let outcomes = change(endpoint, asked, request.validate_only).await;
    let results = request.topics.iter().zip(outcomes).map(|(topic, outcome)| {
        let result = CreatableTopicResult::default().with_name(topic.name.clone());
        match outcome {
            Ok(spec)
                if let Err(forbidden) = rights.topic(Operation::DescribeConfigs, &spec.name) =>
            {
                result
                    .with_topic_id(spec.id.0)
                    .with_error_message(None)
                    .with_topic_config_error_code(forbidden.code())
            }
            Ok(spec) => {
                let configs = settings(&spec).map(|entry| {
                    CreatableTopicConfigs::default()
                        .with_name(entry.name)
                        .with_value(entry.value)
                        .with_config_source(entry.config_source)
                });
                let result = result
                    .with_topic_id(spec.id.0)
                    .with_num_partitions(spec.partitions)
                    .with_replication_factor(1);
                result.with_error_message(None).with_configs(Some(configs.collect()))
            }
            Err((code, reason)) => {
                result.with_error_code(code.code()).with_error_message(Some(string(&reason)))
            }
        }
    });
    CreateTopicsResponse::default().with_topics(results.collect())
}

fn creation(topic: &CreatableTopic, node_id: i32) -> Result<(Arc<str>, TopicChange), Denial> {
    if !matches!(topic.replication_factor, -1 | 1) {
        return Err((
            ResponseError::InvalidReplicationFactor,
            "a standalone kmirror node is one broker, so the replication factor is 1".into(),
        ));
    }
    let mut indexes: Vec<_> =
        topic.assignments.iter().map(|assignment| assignment.partition_index).collect();
    indexes.sort_unstable();
    if topic.assignments.iter().any(|assignment| assignment.broker_ids != [node_id])
        || !indexes.iter().copied().eq(0..indexes.len() as i32)
    {
        return Err((
            ResponseError::InvalidReplicaAssignment,
            format!("partitions count from 0, and the only broker is {node_id}"),
        ));
    }
    let partitions =
        if topic.num_partitions == -1 { indexes.len().max(1) as i32 } else { topic.num_partitions };
    let config = topic
        .configs
        .iter()
        .map(|entry| Some((entry.name.as_str(), entry.value.as_deref()?)))
        .collect::<Option<_>>();
    let config =
        config.ok_or((ResponseError::InvalidConfig, "a topic's setting cannot be null".into()))?;
    Ok((topic.name.as_str().into(), TopicChange::Create { partitions, config }))
}

pub(super) async fn delete(
    endpoint: &Endpoint,
    request: DeleteTopicsRequest,
    _: i16,
) -> DeleteTopicsResponse {
    let named = request
        .topic_names
        .into_iter()
        .map(|name| DeleteTopicState::default().with_name(Some(name)));
    let (topics, catalog): (Vec<_>, _) =
        (named.chain(request.topics).collect(), endpoint.catalog());
    let rights = endpoint.rights();
    let asked = topics.iter().map(|topic| {
        let missing = |code| Err((code, "there is no such topic".into()));
        let name: Arc<str> = match (&topic.name, catalog.topic_by_id(Id(topic.topic_id))) {
            (Some(name), _) => name.as_str().into(),
            (None, Some(found)) => Arc::clone(&found.name),
            (None, None) => return missing(ResponseError::UnknownTopicId),
        };
        match rights.cluster(Operation::Delete).or_else(|_| rights.topic(Operation::Delete, &name))
        {
            Ok(()) => Ok((name, TopicChange::Delete)),
            Err(_)
                if catalog.topic(&name).is_none()
                    && rights.topic(Operation::Describe, &name).is_ok() =>
            {
                missing(ResponseError::UnknownTopicOrPartition)
            }
            Err(forbidden) => Err(forbidden.into()),
        }
    });
    let results =
        topics.iter().zip(change(endpoint, asked, false).await).map(|(topic, outcome)| {
            let result = DeletableTopicResult::default()
                .with_name(topic.name.clone())
                .with_topic_id(topic.topic_id);
            match outcome {
                Ok(spec) => result.with_name(Some(string(&spec.name))).with_topic_id(spec.id.0),
                Err((code, reason)) => {
                    result.with_error_code(code.code()).with_error_message(Some(string(&reason)))
                }
            }
        });
    DeleteTopicsResponse::default().with_responses(results.collect())
}
