//! DeleteRecords, for topics that take writes. The new log start is durable before it is acknowledged.

use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};

use super::{Endpoint, find_log};
use crate::acl::Operation;
use crate::destination::Topic;
use crate::log::Thoroughness;
use crate::protocol::LATEST;

pub(super) async fn handle(
    endpoint: &Endpoint,
    request: DeleteRecordsRequest,
    _: i16,
) -> DeleteRecordsResponse {
    let (catalog, rights) = (endpoint.catalog(), endpoint.rights());
    let work = move || {
        let topics = request.topics.into_iter().map(|asked| {
            let allowed = rights.topic(Operation::Delete, &asked.name).map_err(ResponseError::from);
            let partitions = asked.partitions.iter().map(|partition| {
                let deleted = allowed.and_then(|()| {
                    delete(catalog.topic(&asked.name), partition.partition_index, partition.offset)
                });
                DeleteRecordsPartitionResult::default()
                    .with_partition_index(partition.partition_index)
                    .with_low_watermark(deleted.unwrap_or(-1))
                    .with_error_code(deleted.map_or_else(|error| error.code(), |_| 0))
            });
            DeleteRecordsTopicResult::default()
                .with_partitions(partitions.collect())
                .with_name(asked.name)
        });
        DeleteRecordsResponse::default().with_topics(topics.collect())
    };
    endpoint.pool.run(work).await
}

fn delete(topic: Option<&Arc<Topic>>, partition: i32, offset: i64) -> Result<i64, ResponseError> {
    let log = find_log(topic, partition, -1)?;
    let (mut writer, end) = (log.blocking_writer(), log.bounds().end);
    if !log.is_writable()
        || topic.is_some_and(|topic| topic.config.cleaning.is_some() && !topic.config.deletes)
    {
        return Err(ResponseError::PolicyViolation);
    } else if !(LATEST..=end).contains(&offset) {
        return Err(ResponseError::OffsetOutOfRange);
    }
    writer.delete_before(if offset == LATEST { end } else { offset });
    drop(writer);
    log.sync(Thoroughness::Routine)
        .map(|()| log.bounds().start)
        .map_err(|_| ResponseError::KafkaStorageError)
}
