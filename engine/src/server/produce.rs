//! Produce: [`append`] the batches, [`sync`] them if `acks=all`, and only then answer.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use kmirror_io::Pool;

use super::limits::{PRODUCE_DECOMPRESSED_MAX, SHARD_DECOMPRESSED_MAX};
use super::{Denial, Endpoint, find_log, read_only, storage};
use crate::acl::Operation;
use crate::batch::Header;
use crate::batch::validate::{Invalid, Rules, validate};
use crate::clock;
use crate::destination::Topic;
use crate::id::{Id, is_internal};
use crate::log::{Log, LogError, Placed};
use crate::protocol::{error_name, string};

/// A batch that is in its log.
struct Written {
    log: Arc<Log>,
    revision: u64,
    placed: Placed,
    log_append_time: bool,
}

/// A request whose batches have been appended or refused.
pub(super) struct Appended {
    acks: i16,
    /// Without the outcomes, which are in `outcomes` in the same order.
    response: ProduceResponse,
    outcomes: Vec<Result<Written, Denial>>,
}

/// The logs whose sync has failed.
pub(super) struct Synced(HashMap<*const Log, LogError>);

pub(super) async fn append(endpoint: &Endpoint, request: ProduceRequest, version: i16) -> Appended {
    let (catalog, rights) = (endpoint.catalog(), endpoint.rights());
    let mut appended =
        Appended { acks: request.acks, response: ProduceResponse::default(), outcomes: Vec::new() };
    for asked in request.topic_data {
        let topic = if version >= 13 {
            catalog.topic_by_id(Id(asked.topic_id))
        } else {
            catalog.topic(&asked.name)
        };
        let allowed =
            rights.topic(Operation::Write, topic.map_or(asked.name.as_str(), |topic| &topic.name));
        // The name is copied, since a slice would keep the whole request alive until the sync.
        let mut answer = TopicProduceResponse::default()
            .with_name(string(&asked.name))
            .with_topic_id(asked.topic_id);
        for data in asked.partition_data {
            answer
                .partition_responses
                .push(PartitionProduceResponse::default().with_index(data.index));
            appended.outcomes.push(match (topic, find_log(topic, data.index, -1)) {
                _ if !(-1..=1).contains(&request.acks) => {
                    Err((ResponseError::InvalidRequiredAcks, "acks must be 0, 1 or all".into()))
                }

                (None, _) if version >= 13 => {
                    Err((ResponseError::UnknownTopicId, "there is no such topic".into()))
                }
                _ if let Err(forbidden) = allowed => Err(forbidden.into()),
                (Some(topic), Ok(log)) => {
                    write(endpoint, topic, log, data.records.unwrap_or_default()).await
                }
                (_, found) => Err((
                    found.err().unwrap_or(ResponseError::UnknownTopicOrPartition),
                    "there is no such partition".into(),
                )),
            });
        }
        appended.response.responses.push(answer);
    }
    appended
}

fn closed(topic: &Topic) -> Denial {
    match topic.mirror_name.is_some() || is_internal(&topic.name) {
        true => read_only(topic),
        // It is being created or deleted, or is closed while a mirror of it is considered.
        false => (
            ResponseError::NotLeaderOrFollower,
            "the partition takes no writes at the moment".into(),
        ),
    }
}

async fn write(
    endpoint: &Endpoint,
    topic: &Topic,
    log: &Arc<Log>,
    records: Bytes,
) -> Result<Written, Denial> {
    if !log.is_writable() {
        return Err(closed(topic));
    }
    let (pool, now_ms) = (&endpoint.pool, clock::now_ms());
    let (mut header, mut bytes) = check(endpoint, topic, records.into(), now_ms).await?;
    let mut writer = log.writer().await;
    if !log.is_writable() {
        return Err(closed(topic));
    }
    let duplicate =
        writer.admit(&mut header, &mut bytes).map_err(|code| (code, error_name(code)))?;
    let placed = match duplicate {
        Some(placed) => placed,
        None => {
            if !writer.has_room(&header) {
                writer = pool
                    .run(move || writer.make_room(&header).map(|()| writer))
                    .await
                    .map_err(|error| storage(&error))?;
            }
            let placed =
                writer.append_admitted(header, &bytes, now_ms).map_err(|error| storage(&error))?;
            writer.write_behind(pool).await;
            placed
        }
    };
    // A duplicate waits for the sync too, since the first answer may not have.
    Ok(Written {
        log: Arc::clone(log),
        revision: log.revision(),
        placed,
        log_append_time: topic.config.log_append_time,
    })
}

async fn check(
    endpoint: &Endpoint,
    topic: &Topic,
    mut bytes: Vec<u8>,
    now_ms: i64,
) -> Result<(Header, Vec<u8>), Denial> {
    let config = &topic.config;
    let rules = Rules {
        size_max: config.message_bytes_max,
        needs_keys: config.cleaning.is_some(),
        log_append_time: config.log_append_time,
        before_ms_max: config.timestamp_before_ms_max,
        after_ms_max: config.timestamp_after_ms_max,
    };
    let mut checked = validate(&mut bytes, rules, SHARD_DECOMPRESSED_MAX, now_ms);
    if let Err(Invalid::Compression(_)) = checked {
        let _turn = endpoint.budget.decompressions.acquire().await;
        (checked, bytes) = endpoint
            .pool
            .run(move || (validate(&mut bytes, rules, PRODUCE_DECOMPRESSED_MAX, now_ms), bytes))
            .await;
    }
    checked.map(|header| (header, bytes)).map_err(|invalid| match invalid {
        Invalid::Refused(code, reason) => (code, reason),
        Invalid::Compression(reason) => {
            (ResponseError::InvalidRecord, format!("the batch is refused: {reason}"))
        }
    })
}

/// Makes durable what `requests` need to be: each log once, and all logs at the same time.
pub(super) async fn sync(pool: &Pool, requests: impl Iterator<Item = &Appended>) -> Synced {
    let written = requests
        .filter(|request| request.needs_sync())
        .flat_map(|request| request.outcomes.iter().flatten());
    let latest: HashMap<_, _> = written
        .map(|written| (Arc::as_ptr(&written.log), (Arc::clone(&written.log), written.revision)))
        .collect();
    let jobs: Vec<_> = latest
        .into_iter()
        .map(|(key, (log, revision))| (key, pool.run(move || log.flush(revision))))
        .collect();
    let mut failures = HashMap::new();
    for (key, job) in jobs {
        failures.extend(job.await.err().map(|error| (key, error)));
    }
    Synced(failures)
}

impl Appended {
    pub(super) fn needs_sync(&self) -> bool {
        self.acks == -1
    }

    /// The response. A producer that wants none gets none, and its first error is returned instead.
    pub(super) fn into_response(
        mut self,
        synced: &Synced,
    ) -> Result<Option<ProduceResponse>, String> {
        if self.acks == 0 {
            return self
                .outcomes
                .into_iter()
                .find_map(Result::err)
                .map_or(Ok(None), |(_, reason)| Err(reason));
        }
        let answers =
            self.response.responses.iter_mut().flat_map(|topic| &mut topic.partition_responses);
        for (answer, outcome) in answers.zip(self.outcomes) {
            match outcome.and_then(|written| {
                synced
                    .0
                    .get(&Arc::as_ptr(&written.log))
                    .map_or(Ok(written), |error| Err(storage(error)))
            }) {
                Ok(written) => {
                    answer.base_offset = written.placed.base_offset;
                    answer.log_append_time_ms =
                        if written.log_append_time { written.placed.max_timestamp } else { -1 };
                    answer.log_start_offset = written.log.bounds().start;
                }
                Err((code, reason)) => {
                    (answer.error_code, answer.base_offset, answer.error_message) =
                        (code.code(), -1, Some(string(&reason)))
                }
            }
        }
        Ok(Some(self.response))
    }
}
