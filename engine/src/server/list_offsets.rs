//! ListOffsets: the start, the end, the first record at or after a time, or the latest record.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::{ListOffsetsRequest, ListOffsetsResponse};

use super::rights::Rights;
use super::{Endpoint, find_log};
use crate::acl::Operation;
use crate::destination::Catalog;
use crate::log::{Found, Log, LogError};
use crate::protocol::{EARLIEST, LATEST};

const MAX_TIMESTAMP: i64 = -3;
/// There is no remote tier, so this is the same as the earliest.
const EARLIEST_LOCAL: i64 = -4;

pub(super) async fn handle(
    endpoint: &Endpoint,
    request: ListOffsetsRequest,
    version: i16,
) -> ListOffsetsResponse {
    let (catalog, rights) = (endpoint.catalog(), endpoint.rights());
    let searches = request
        .topics
        .iter()
        .flat_map(|topic| &topic.partitions)
        .any(|asked| asked.timestamp >= 0 || asked.timestamp == MAX_TIMESTAMP);
    let work = move || answer(&catalog, &rights, request, version);
    // A search reads the disk and decompresses.
    if searches {
        let _turn = endpoint.budget.searches.acquire().await;
        endpoint.pool.run(work).await
    } else {
        work()
    }
}

fn answer(
    catalog: &Catalog,
    rights: &Rights,
    request: ListOffsetsRequest,
    version: i16,
) -> ListOffsetsResponse {
    let committed = request.isolation_level == 1;
    let answer_topic = |asked: ListOffsetsTopic| {
        let topic = catalog.topic(&asked.name);
        let allowed = rights.topic(Operation::Describe, &asked.name).map_err(ResponseError::from);
        let answer_partition = |asked: &ListOffsetsPartition| {
            let answer =
                ListOffsetsPartitionResponse::default().with_partition_index(asked.partition_index);
            let found = allowed
                .and_then(|()| find_log(topic, asked.partition_index, asked.current_leader_epoch))
                .and_then(|log| {
                    find(log, asked.timestamp, committed).map_err(|error| {
                        tracing::error!("{error}");
                        ResponseError::KafkaStorageError
                    })
                });
            match found {
                Ok(Some((found, epoch))) => answer
                    .with_offset(found.offset)
                    .with_timestamp(found.timestamp)
                    .with_leader_epoch(if version >= 4 { epoch } else { -1 }),
                Ok(None) => answer,
                Err(error) => answer.with_error_code(error.code()),
            }
        };
        ListOffsetsTopicResponse::default()
            .with_partitions(asked.partitions.iter().map(answer_partition).collect())
            .with_name(asked.name)
    };
    ListOffsetsResponse::default()
        .with_topics(request.topics.into_iter().map(answer_topic).collect())
}

/// The offset that `timestamp` asks for, and its leader epoch.
fn find(log: &Log, timestamp: i64, committed: bool) -> Result<Option<(Found, i32)>, LogError> {
    let bounds = log.bounds();
    let end = if committed { bounds.stable } else { bounds.end };
    let found = match timestamp {
        LATEST => return Ok(Some((Found { offset: end, timestamp: -1 }, bounds.leader_epoch))),
        EARLIEST | EARLIEST_LOCAL => Some(Found { offset: bounds.start, timestamp: -1 }),
        MAX_TIMESTAMP => log.find_greatest_timestamp()?.filter(|found| found.offset < end),
        0.. => log.find_timestamp(timestamp)?.filter(|found| found.offset < end),
        _ => None,
    };
    Ok(found.map(|found| (found, log.epoch_at(found.offset).unwrap_or(-1))))
}
