//! Produce. Every topic is a mirror's, so every write is refused.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::TopicProduceData;
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};

use super::find_log;
use crate::destination::Catalog;
use crate::id::Id;
use crate::protocol::string;

/// There is no response if the producer wants none.
pub(super) fn handle(
    catalog: &Catalog,
    request: ProduceRequest,
    version: i16,
) -> Option<ProduceResponse> {
    let answer_topic = |asked: TopicProduceData| {
        let topic = if version >= 13 {
            catalog.topic_by_id(Id(asked.topic_id))
        } else {
            catalog.topic(&asked.name)
        };
        let partitions = asked.partition_data.iter().map(|asked| {
            let answer =
                PartitionProduceResponse::default().with_index(asked.index).with_base_offset(-1);
            match find_log(topic, asked.index, -1) {
                // Clients fail at once on this code, and Java's shows the message.
                Ok(_) => answer
                    .with_error_code(ResponseError::PolicyViolation.code())
                    .with_error_message(Some(string("the topic is a read-only mirror"))),
                Err(error) => answer.with_error_code(error.code()),
            }
        });
        TopicProduceResponse::default()
            .with_partition_responses(partitions.collect())
            .with_name(asked.name)
            .with_topic_id(asked.topic_id)
    };
    (request.acks != 0).then(|| {
        ProduceResponse::default()
            .with_responses(request.topic_data.into_iter().map(answer_topic).collect())
    })
}
