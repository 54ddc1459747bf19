//! Metadata and DescribeCluster. The node is the only broker, and leads every partition. It never creates a topic.

use std::collections::HashSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    BrokerId, DescribeClusterRequest, DescribeClusterResponse, MetadataRequest, MetadataResponse,
};

use super::Endpoint;
use crate::acl::Operation;
use crate::destination::Topic;
use crate::id::{Id, is_internal};
use crate::protocol::string;

pub(super) async fn handle(
    endpoint: &Endpoint,
    request: MetadataRequest,
    version: i16,
) -> MetadataResponse {
    let (catalog, node) = (endpoint.catalog(), BrokerId(endpoint.node_id));
    let rights = endpoint.rights();
    let may_see = |name: &str| rights.topic(Operation::Describe, name);
    let look_up = |asked: MetadataRequestTopic| {
        let (topic, missing) = match (Id::from_wire(asked.topic_id), &asked.name) {
            (Some(id), _) => (catalog.topic_by_id(id), ResponseError::UnknownTopicId),
            (None, name) => (
                name.as_ref().and_then(|name| catalog.topic(name)),
                ResponseError::UnknownTopicOrPartition,
            ),
        };
        // The answer for a name does not tell whether a forbidden topic exists.
        let name = topic.map(|topic| &*topic.name).or(asked
            .name
            .as_ref()
            .map(|name| name.as_str())
            .filter(|_| missing != ResponseError::UnknownTopicId));
        let found =
            name.map_or(Ok(()), may_see).map_err(ResponseError::from).and(topic.ok_or(missing));
        found.map(|topic| describe(topic, node)).unwrap_or_else(|error| {
            let name = asked.name.or((version < 12).then(Default::default));
            MetadataResponseTopic::default()
                .with_name(name)
                .with_topic_id(asked.topic_id)
                .with_error_code(error.code())
        })
    };
    // Version 0 has no null, and asks for all topics with an empty list.
    let topics = match request.topics.filter(|topics| version > 0 || !topics.is_empty()) {
        None => catalog
            .topics()
            .filter(|topic| may_see(&topic.name).is_ok())
            .map(|topic| describe(topic, node))
            .collect(),
        Some(asked) => {
            let mut seen = HashSet::new();
            let is_new = |asked: &MetadataRequestTopic| {
                seen.insert(Id::from_wire(asked.topic_id).ok_or_else(|| asked.name.clone()))
            };
            asked.into_iter().filter(is_new).map(look_up).collect()
        }
    };
    let address = &endpoint.advertised;
    let broker = MetadataResponseBroker::default()
        .with_node_id(node)
        .with_host(string(&address.host))
        .with_port(address.port.into());
    MetadataResponse::default()
        .with_brokers(vec![broker])
        .with_cluster_id(Some(string(&catalog.cluster_id)))
        .with_controller_id(node)
        .with_topics(topics)
}

pub(super) async fn describe_cluster(
    endpoint: &Endpoint,
    request: DescribeClusterRequest,
    _: i16,
) -> DescribeClusterResponse {
    // The other type asks for the controllers.
    if request.endpoint_type != 1 {
        return DescribeClusterResponse::default()
            .with_error_code(ResponseError::MismatchedEndpointType.code());
    }
    let (node, address) = (BrokerId(endpoint.node_id), &endpoint.advertised);
    let broker = DescribeClusterBroker::default()
        .with_broker_id(node)
        .with_host(string(&address.host))
        .with_port(address.port.into());
    DescribeClusterResponse::default()
        .with_cluster_id(string(&endpoint.catalog().cluster_id))
        .with_controller_id(node)
        .with_brokers(vec![broker])
}

fn describe(topic: &Topic, node: BrokerId) -> MetadataResponseTopic {
    let partitions = (0..).zip(&topic.partitions).map(|(index, log)| {
        let partition = MetadataResponsePartition::default()
            .with_partition_index(index)
            .with_replica_nodes(vec![node]);
        match log {
            Ok(log) => partition
                .with_leader_id(node)
                .with_leader_epoch(log.bounds().leader_epoch)
                .with_isr_nodes(vec![node]),
            Err(_) => partition
                .with_leader_id(BrokerId(-1))
                .with_error_code(ResponseError::LeaderNotAvailable.code()),
        }
    });
    MetadataResponseTopic::default()
        .with_name(Some(string(&topic.name)))
        .with_topic_id(topic.id.0)
        .with_is_internal(is_internal(&topic.name))
        .with_partitions(partitions.collect())
}
