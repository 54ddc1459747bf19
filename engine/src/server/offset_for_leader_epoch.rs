//! OffsetForLeaderEpoch, with which a consumer checks that its position still stands (KIP-320).

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_for_leader_epoch_request::OffsetForLeaderTopic;
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse};

use super::{Endpoint, find_log};
use crate::acl::Operation;

pub(super) async fn handle(
    endpoint: &Endpoint,
    request: OffsetForLeaderEpochRequest,
    _: i16,
) -> OffsetForLeaderEpochResponse {
    let (catalog, rights) = (endpoint.catalog(), endpoint.rights());
    let answer_topic = |asked: OffsetForLeaderTopic| {
        let topic = catalog.topic(&asked.topic);
        let allowed = rights
            .cluster(Operation::ClusterAction)
            .or_else(|_| rights.topic(Operation::Describe, &asked.topic))
            .map_err(ResponseError::from);
        let partitions = asked.partitions.iter().map(|asked| {
            let answer = EpochEndOffset::default().with_partition(asked.partition);
            match allowed
                .and_then(|()| find_log(topic, asked.partition, asked.current_leader_epoch))
                .map(|log| log.end_of_epoch(asked.leader_epoch))
            {
                Ok(Some(end)) => {
                    answer.with_leader_epoch(end.epoch).with_end_offset(end.end_offset)
                }
                Ok(None) => answer,
                Err(error) => answer.with_error_code(error.code()),
            }
        });
        OffsetForLeaderTopicResult::default()
            .with_partitions(partitions.collect())
            .with_topic(asked.topic)
    };
    OffsetForLeaderEpochResponse::default()
        .with_topics(request.topics.into_iter().map(answer_topic).collect())
}
