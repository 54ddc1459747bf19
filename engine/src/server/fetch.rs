//! Fetch: reads at either isolation level, and waits for records if there are too few.
//!
//! No fetch sessions are kept. A client that asks for one gets session ID 0, and sends whole requests.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::FetchPartition;
use kafka_protocol::messages::fetch_response::{
    AbortedTransaction, EpochEndOffset, FetchableTopicResponse, PartitionData,
};
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use kmirror_io::Closer;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::rights::Rights;
use super::{Endpoint, find_log};
use crate::acl::Operation;
use crate::destination::{Catalog, Topic};
use crate::id::Id;
use crate::log::{Bounds, Cursor, Log, Pace, ReadError, ReadRequest};
use crate::protocol::FETCH_TOPIC_IDS;

/// Kafka's default `fetch.max.bytes`.
const RESPONSE_BYTES_MAX: usize = 55 << 20;

/// What one connection keeps between fetches.
#[derive(Default)]
pub(super) struct Reader {
    /// Each with the number of the last fetch that used it.
    cursors: HashMap<(Id, i32), (Cursor, u64)>,
    fetch_count: u64,
    appended: Arc<Notify>,
    has_logged: bool,
    /// Whether the client is another node, once its first fetch has told.
    pub(super) is_mirror: Option<bool>,
}

/// One look at every partition of a request.
struct Pass {
    response: FetchResponse,
    bytes: usize,
    /// Whether waiting is of no use: there is an error, or more than fits in the answer.
    urgent: bool,
}

#[derive(Clone, Copy)]
enum Miss {
    Cold,
    Code(ResponseError),
}

impl Reader {
    pub(super) async fn fetch(
        &mut self,
        endpoint: &Endpoint,
        client: &Closer,
        mut request: FetchRequest,
        version: i16,
    ) -> FetchResponse {
        if request.session_epoch > 0 {
            return FetchResponse::default()
                .with_error_code(ResponseError::FetchSessionIdNotFound.code());
        }
        drop_repeats(&mut request);
        self.fetch_count += 1;
        let mut deadline =
            Instant::now() + Duration::from_millis(request.max_wait_ms.max(0) as u64);
        let request = Arc::new(request);
        loop {
            let (catalog, rights) = (endpoint.catalog(), endpoint.rights());
            let pass = match self.pass(&catalog, &rights, &request, version, Pace::Instant) {
                Some(pass) => pass,
                None => {
                    let (mut reader, request) = (std::mem::take(self), Arc::clone(&request));
                    let pass;
                    (pass, *self) = endpoint
                        .pool
                        .run(move || {
                            (
                                reader.pass(&catalog, &rights, &request, version, Pace::Patient),
                                reader,
                            )
                        })
                        .await;
                    pass.expect("a patient read is never cold")
                }
            };
            if pass.urgent
                || pass.bytes as i64 >= request.min_bytes.into()
                || Instant::now() >= deadline
            {
                // An idle cursor would keep its segment mapped.
                self.cursors.retain(|_, (_, used)| *used + 100 > self.fetch_count);
                return pass.response;
            }
            drop(pass);
            tokio::select! {
                _ = tokio::time::timeout_at(deadline, self.appended.notified()) => {}
                () = client.closed() => deadline = Instant::now(),
            }
        }
    }

    /// Gives up if it would have to wait for the disk and may not.
    fn pass(
        &mut self,
        catalog: &Catalog,
        rights: &Rights,
        request: &FetchRequest,
        version: i16,
        pace: Pace,
    ) -> Option<Pass> {
        let mut pass = Pass { response: FetchResponse::default(), bytes: 0, urgent: false };
        let bytes_max = (request.max_bytes.max(0) as usize).min(RESPONSE_BYTES_MAX);
        for asked in &request.topics {
            let topic = if version >= FETCH_TOPIC_IDS {
                catalog.topic_by_id(Id(asked.topic_id))
            } else {
                catalog.topic(&asked.topic)
            };
            let name = topic.map_or(asked.topic.as_str(), |topic| &topic.name);
            let allowed = rights.topic(Operation::Read, name).map_err(|no| Miss::Code(no.into()));
            let mut partitions = Vec::with_capacity(asked.partitions.len());
            for asked in &asked.partitions {
                let read = ReadRequest {
                    offset: asked.fetch_offset,
                    max_bytes: (asked.partition_max_bytes.max(0) as usize)
                        .min(bytes_max.saturating_sub(pass.bytes)),
                    at_least_one: pass.bytes == 0,
                    committed: request.isolation_level == 1,
                };
                let must_watch = (pass.bytes as i64) < request.min_bytes.into();
                let data =
                    match allowed.and_then(|()| self.read(topic, asked, read, must_watch, pace)) {
                        Ok((data, has_more)) => {
                            pass.urgent |= has_more;
                            data
                        }
                        Err(Miss::Cold) => return None,
                        Err(Miss::Code(_)) if topic.is_none() && version >= FETCH_TOPIC_IDS => {
                            refusal(ResponseError::UnknownTopicId)
                        }
                        Err(Miss::Code(error)) => refusal(error),
                    };
                pass.bytes += data.records.as_ref().map_or(0, |records| records.len());
                pass.urgent |= data.error_code != 0 || data.diverging_epoch.end_offset >= 0;
                partitions.push(data.with_partition_index(asked.partition));
            }
            let answer = FetchableTopicResponse::default()
                .with_topic(asked.topic.clone())
                .with_topic_id(asked.topic_id);
            pass.response.responses.push(answer.with_partitions(partitions));
        }
        Some(pass)
    }

    /// Also returns whether the partition has more than was read.
    fn read(
        &mut self,
        topic: Option<&Arc<Topic>>,
        asked: &FetchPartition,
        request: ReadRequest,
        must_watch: bool,
        pace: Pace,
    ) -> Result<(PartitionData, bool), Miss> {
        let log =
            find_log(topic, asked.partition, asked.current_leader_epoch).map_err(Miss::Code)?;
        // Watching comes before reading, so that no append can fall between the two.
        let bounds = if must_watch { log.watch(&self.appended) } else { log.bounds() };
        if let Some(diverging) = divergence(log, bounds, asked).map_err(Miss::Code)? {
            return Ok((offsets(bounds).with_diverging_epoch(diverging), false));
        }
        let fresh = if self.is_mirror == Some(true) { Cursor::checking } else { Cursor::default };
        let place = (topic.expect("it has a log").id, asked.partition);
        let (cursor, used) = self.cursors.entry(place).or_insert_with(|| (fresh(), 0));
        *used = self.fetch_count;
        let read = log.read(request, cursor, pace).map_err(|error| match error {
            ReadError::Cold => Miss::Cold,
            ReadError::OutOfRange => Miss::Code(ResponseError::OffsetOutOfRange),
            ReadError::Log(error) => {
                if !std::mem::replace(&mut self.has_logged, true) {
                    tracing::error!("{error}");
                }
                Miss::Code(ResponseError::KafkaStorageError)
            }
        })?;
        let aborted = read.aborted.iter().map(|aborted| {
            AbortedTransaction::default()
                .with_producer_id(aborted.producer_id.into())
                .with_first_offset(aborted.first_offset)
        });
        let data = offsets(read.bounds)
            .with_aborted_transactions(request.committed.then(|| aborted.collect()));
        Ok((data.with_records(Some(read.records)), read.has_more))
    }
}

/// As on a broker, a partition that is named more than once is read once, as its last entry says.
fn drop_repeats(request: &mut FetchRequest) {
    let mut seen = HashMap::<_, HashSet<_>>::new();
    for topic in request.topics.iter_mut().rev() {
        let seen = seen.entry((topic.topic.clone(), topic.topic_id)).or_default();
        topic.partitions.reverse();
        // Neighbours need no hashing.
        topic.partitions.dedup_by_key(|asked| asked.partition);
        topic.partitions.retain(|asked| seen.insert(asked.partition));
        topic.partitions.reverse();
    }
    request.topics.retain(|topic| !topic.partitions.is_empty());
}

/// Where a consumer's records differ from the log's, as in Kafka's `Partition.readRecords`. Another
/// mirror relies on it to notice a cut here.
pub(super) fn divergence(
    log: &Log,
    bounds: Bounds,
    asked: &FetchPartition,
) -> Result<Option<EpochEndOffset>, ResponseError> {
    if asked.last_fetched_epoch < 0 {
        return Ok(None);
    }
    let end =
        log.end_of_epoch(asked.last_fetched_epoch).filter(|_| asked.fetch_offset >= bounds.start);
    let end = end.ok_or(ResponseError::OffsetOutOfRange)?;
    let differs = end.epoch < asked.last_fetched_epoch || end.end_offset < asked.fetch_offset;
    Ok(differs
        .then(|| EpochEndOffset::default().with_epoch(end.epoch).with_end_offset(end.end_offset)))
}

pub(super) fn offsets(bounds: Bounds) -> PartitionData {
    PartitionData::default()
        .with_high_watermark(bounds.end)
        .with_last_stable_offset(bounds.stable)
        .with_log_start_offset(bounds.start)
}

pub(super) fn refusal(error: ResponseError) -> PartitionData {
    PartitionData::default().with_error_code(error.code()).with_high_watermark(-1)
}
