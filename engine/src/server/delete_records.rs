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
    let (catalog, mut response) = (endpoint.catalog(), DeleteRecordsResponse::default());
    for asked in request.topics {
        let allowed =
            endpoint.rights().topic(Operation::Delete, &asked.name).map_err(ResponseError::from);
        let mut partitions = Vec::new();
        for partition in &asked.partitions {
            let index = partition.partition_index;
            let deleted = match allowed {
                Ok(()) => {
                    delete(endpoint, catalog.topic(&asked.name), index, partition.offset).await
                }
                Err(code) => Err(code),
            };
            partitions.push(
                DeleteRecordsPartitionResult::default()
                    .with_partition_index(index)
                    .with_low_watermark(deleted.unwrap_or(-1))
                    .with_error_code(deleted.map_or_else(|error| error.code(), |_| 0)),
            );
        }
        response.topics.push(
            DeleteRecordsTopicResult::default().with_partitions(partitions).with_name(asked.name),
        );
    }
    response
}

async fn delete(
    endpoint: &Endpoint,
    topic: Option<&Arc<Topic>>,
    partition: i32,
    offset: i64,
) -> Result<i64, ResponseError> {
    let log = Arc::clone(find_log(topic, partition, -1)?);
    // Not in the pool: the writer's holder may need a thread of it, and clients could take them all.
    let (mut writer, end) = (log.writer().await, log.bounds().end);
    if !log.is_writable()
        || topic.is_some_and(|topic| topic.config.cleaning.is_some() && !topic.config.deletes)
    {
        return Err(ResponseError::PolicyViolation);
    } else if !(LATEST..=end).contains(&offset) {
        return Err(ResponseError::OffsetOutOfRange);
    }
    writer.delete_before(if offset == LATEST { end } else { offset });
    drop(writer);
    let synced =
        endpoint.pool.run(move || log.sync(Thoroughness::Routine).map(|()| log.bounds().start));
    synced.await.map_err(|_| ResponseError::KafkaStorageError)
}
