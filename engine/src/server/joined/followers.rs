//! Serves the stock brokers that follow the node. Whatever could shorten their logs comes from the guard.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::FetchPartition;
use kafka_protocol::messages::fetch_response::{
    EpochEndOffset, FetchableTopicResponse, PartitionData,
};
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::{
    FetchRequest, FetchResponse, ListOffsetsRequest, ListOffsetsResponse, WriteTxnMarkersRequest,
    WriteTxnMarkersResponse,
};
use kmirror_io::Closer;
use tokio::sync::Notify;

use super::Site;
use crate::destination::kafka::guard::{self, Position, Replica, Verdict};
use crate::destination::kafka::{Ask, Image, Place, Replicas, Seat, group};
use crate::id::Id;
use crate::log::ReadRequest;
use crate::protocol::LATEST;
use crate::server::fetch::refusal;

/// A coordinator sends a refused marker again at once.
const MARKER_PAUSE: Duration = Duration::from_millis(100);

/// The broker ID and epoch of the follower that has sent `request`, if one has.
pub(super) fn identity(request: &FetchRequest) -> Option<(i32, i64)> {
    let id = request.replica_id.0.max(request.replica_state.replica_id.0);
    (id >= 0).then_some((id, request.replica_state.replica_epoch))
}

/// What one follower's connection keeps between fetches.
#[derive(Default)]
pub(super) struct Reader {
    /// The high watermark and the log start that it was last told.
    told: HashMap<Place, (i64, i64)>,
    changed: Arc<Notify>,
}

/// One partition of a request.
struct Wanted<'a> {
    place: Place,
    asked: &'a FetchPartition,
    /// A follower stops for good at an answer that is larger than a segment.
    max_bytes: usize,
    /// There if it is served.
    seat: Option<Arc<Seat>>,
    answer: PartitionData,
}

impl Wanted<'_> {
    /// Returns true if there is no answer without a survey of the follower's log.
    fn judge(
        &mut self,
        site: &Site,
        follower: (i32, i64),
        theirs: Option<&Replica>,
        changed: &Arc<Notify>,
    ) -> bool {
        let FetchPartition {
            fetch_offset: offset, last_fetched_epoch, current_leader_epoch, ..
        } = *self.asked;
        let position = Position {
            start: self.asked.log_start_offset,
            offset,
            last_epoch: Some(last_fetched_epoch).filter(|&epoch| epoch >= 0),
        };
        let judged = site.seat(self.place, current_leader_epoch).and_then(|seat| {
            // Watching comes before reading, so that no append can fall between the two.
            seat.log.watch(changed);
            Ok((
                seat.judge(follower, position, theirs, Instant::now())
                    .ok_or(ResponseError::UnknownLeaderEpoch)?,
                seat,
            ))
        });
        let needs_survey = matches!(judged, Ok((Verdict::Survey, _)));
        (self.answer, self.seat) = match judged {
            Ok((Verdict::Serve, seat)) => {
                seat.note_start(follower.0, self.asked.log_start_offset);
                (PartitionData::default(), Some(seat))
            }
            Ok((Verdict::Restart, _)) => (refusal(ResponseError::OffsetOutOfRange), None),
            Ok((Verdict::Cut { epoch, end }, _)) => {
                let diverging = EpochEndOffset::default().with_epoch(epoch).with_end_offset(end);
                (
                    PartitionData::default()
                        .with_high_watermark(-1)
                        .with_diverging_epoch(diverging),
                    None,
                )
            }
            // It tries again in a second. Any answer without an error would move its high watermark.
            Ok(_) => (refusal(ResponseError::NotLeaderOrFollower), None),
            Err(error) => (refusal(error), None),
        };
        needs_survey
    }

    fn has_order(&self) -> bool {
        self.answer.diverging_epoch.end_offset >= 0
            || self.answer.error_code == ResponseError::OffsetOutOfRange.code()
    }

    fn len(&self) -> usize {
        self.answer.records.as_ref().map_or(0, Bytes::len)
    }
}

impl Reader {
    pub(super) async fn fetch(
        &mut self,
        site: &Site,
        client: Closer,
        follower: (i32, i64),
        request: &FetchRequest,
    ) -> FetchResponse {
        let deadline =
            tokio::time::Instant::now() + Duration::from_millis(request.max_wait_ms.max(0) as u64);
        let mut seats = site.guest.seats.clone();
        let mut all = wanted(&site.image(), request);
        loop {
            seats.mark_unchanged();
            self.judge_all(site, follower, &mut all).await;
            self.read(site, &mut all, request.max_bytes.max(0) as usize).await;
            // Consumers read from the followers, and see a record once those know that it is committed.
            let is_news = |one: &Wanted| {
                one.seat.is_some() && self.told.get(&one.place) != Some(&watermarks(&one.answer))
            };
            if all.iter().any(|one| one.len() > 0 || one.has_order() || is_news(one)) {
                break;
            }
            tokio::select! {
                () = self.changed.notified() => {}
                _ = seats.changed() => {}
                () = tokio::time::sleep_until(deadline) => break,
                () = client.closed() => break,
            }
        }
        if self.told.len() > 2 * all.len() {
            self.told.clear();
        }
        self.told.extend(all.iter().map(|one| (one.place, watermarks(&one.answer))));
        let mut answers = all.into_iter().map(|one| one.answer.with_partition_index(one.place.1));
        let topics = request.topics.iter().map(|topic| {
            let partitions = answers.by_ref().take(topic.partitions.len()).collect();
            FetchableTopicResponse::default()
                .with_topic(topic.topic.clone())
                .with_topic_id(topic.topic_id)
                .with_partitions(partitions)
        });
        FetchResponse::default().with_responses(topics.collect())
    }

    async fn judge_all(&self, site: &Site, follower: (i32, i64), all: &mut [Wanted<'_>]) {
        let doubtful: Vec<_> = all
            .iter_mut()
            .filter_map(|one| one.judge(site, follower, None, &self.changed).then_some(one))
            .collect();
        if !doubtful.is_empty() {
            let (image, places) =
                (site.image(), doubtful.iter().map(|one| one.place).collect::<Vec<_>>());
            let surveys = Replicas { brokers: &site.brokers, image: &image, id: follower.0 }
                .survey(&places)
                .await;
            for one in doubtful {
                one.judge(
                    site,
                    follower,
                    surveys.get(&one.place).and_then(|survey| survey.as_ref().ok()),
                    &self.changed,
                );
            }
        }
    }

    async fn read(&self, site: &Site, all: &mut [Wanted<'_>], mut room: usize) {
        let (mut relayed, mut is_first) = (Vec::new(), true);
        for one in all {
            let Some(seat) = &one.seat else { continue };
            let (offset, bounds) = (one.asked.fetch_offset, seat.log.bounds());
            let high_watermark = bounds.replicated().end;
            one.answer.high_watermark = high_watermark;
            one.answer.log_start_offset = guard::log_start(bounds.start, high_watermark, offset);
            let request = ReadRequest {
                offset,
                max_bytes: one.max_bytes.min(room),
                at_least_one: is_first,
                committed: false,
            };
            if offset == bounds.end || (room == 0 && !is_first) {
                continue;
            } else if offset < seat.log.held_from() {
                if let Some(supplier) = seat.supplier(offset) {
                    room -= request.max_bytes;
                    relayed.push((supplier, one));
                }
                continue;
            }
            one.answer.records = seat.log.read_tail(request);
            if one.answer.records.is_none() {
                // The tail or the log start has just moved on.
                self.changed.notify_one();
            }
            (room, is_first) = (room.saturating_sub(one.len()), is_first && one.len() == 0);
        }
        for (id, wanted) in group(relayed) {
            relay(Replicas { brokers: &site.brokers, image: &site.image(), id }, wanted).await;
        }
    }
}

fn watermarks(answer: &PartitionData) -> (i64, i64) {
    (answer.high_watermark, answer.log_start_offset)
}

fn wanted<'a>(image: &Image, request: &'a FetchRequest) -> Vec<Wanted<'a>> {
    let all = request.topics.iter().flat_map(|asked| {
        let topic = image.topic_by_id(Id(asked.topic_id)).or_else(|| image.topic(&asked.topic));
        let segment_bytes = topic
            .and_then(|topic| topic.config.get("segment.bytes")?.parse().ok())
            .unwrap_or(usize::MAX);
        let id = topic.map_or(Id(asked.topic_id), |topic| topic.id);
        asked.partitions.iter().map(move |asked| Wanted {
            place: (id, asked.partition),
            asked,
            max_bytes: (asked.partition_max_bytes.max(0) as usize).min(segment_bytes),
            seat: None,
            answer: PartitionData::default(),
        })
    });
    all.collect()
}

/// Gets what the tail no longer has from a stock replica. If that fails, the follower asks again.
async fn relay(supplier: Replicas<'_>, wanted: Vec<&mut Wanted<'_>>) {
    let ask = |one: &&mut Wanted| Ask {
        place: one.place,
        offset: one.asked.fetch_offset,
        last_epoch: None,
        max_bytes: one.max_bytes,
    };
    let Ok(mut answers) = supplier.read(&wanted.iter().map(ask).collect::<Vec<_>>()).await else {
        return;
    };
    for one in wanted {
        one.answer.records = answers
            .remove(&one.place)
            .filter(|answer| answer.error_code == 0)
            .and_then(|answer| answer.records)
            .map(|records| {
                let (len, cause) = crate::batch::check_all(&records);
                if let Some(cause) = cause.filter(|_| len == 0) {
                    let (id, offset) = (supplier.id, one.asked.fetch_offset);
                    let name = supplier.image.at(one.place).map(|(topic, it)| topic.name_of(it));
                    let name = name.map(|name| name.to_string()).unwrap_or_default();
                    tracing::error!(
                        "{name}: broker {id} has a damaged batch at offset {offset}: {cause}"
                    );
                }
                records.slice(..len)
            });
    }
}

/// A follower asks only after it has been told that its offset is out of range.
pub(super) fn list_offsets(site: &Site, request: ListOffsetsRequest) -> ListOffsetsResponse {
    let image = site.image();
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|asked| {
            let offset = || {
                let id = image.topic(&topic.name).ok_or(ResponseError::UnknownTopicOrPartition)?.id;
                let seat = site.seat((id, asked.partition_index), asked.current_leader_epoch)?;
                let (start, end) = seat
                    .restart_range(request.replica_id.0)
                    .ok_or(ResponseError::NotLeaderOrFollower)?;
                Ok::<_, ResponseError>(if asked.timestamp == LATEST { end } else { start })
            };
            let answer =
                ListOffsetsPartitionResponse::default().with_partition_index(asked.partition_index);
            match offset() {
                Ok(offset) => answer.with_offset(offset),
                Err(error) => answer.with_error_code(error.code()),
            }
        });
        let partitions = partitions.collect();
        ListOffsetsTopicResponse::default().with_name(topic.name).with_partitions(partitions)
    });
    ListOffsetsResponse::default().with_topics(topics.collect())
}

/// A transaction of this cluster's can include a mirror partition and have no record there. A fatal error
/// would wedge its coordinator, so its marker is taken and dropped. One that has records is put off, until
/// they are cut or a stock broker leads again.
pub(super) async fn drop_markers(
    site: &Site,
    request: WriteTxnMarkersRequest,
) -> WriteTxnMarkersResponse {
    let image = site.image();
    let markers = request.markers.into_iter().map(|marker| {
        let topics = marker.topics.into_iter().map(|topic| {
            let mirror = image.topic(&topic.name).filter(|topic| topic.is_fenced());
            let answer = |&index| {
                let open = mirror
                    .and_then(|mirror| site.seat((mirror.id, index), -1).ok())
                    .map(|seat| seat.log.open_transactions());
                let is_idle = open.is_some_and(|open| {
                    open.iter().all(|open| open.producer_id != marker.producer_id.0)
                });
                let code = if is_idle { 0 } else { ResponseError::NotLeaderOrFollower.code() };
                WritableTxnMarkerPartitionResult::default()
                    .with_partition_index(index)
                    .with_error_code(code)
            };
            WritableTxnMarkerTopicResult::default()
                .with_partitions(topic.partition_indexes.iter().map(answer).collect())
                .with_name(topic.name)
        });
        WritableTxnMarkerResult::default()
            .with_producer_id(marker.producer_id)
            .with_topics(topics.collect())
    });
    let markers: Vec<_> = markers.collect();
    let mut answers =
        markers.iter().flat_map(|marker| &marker.topics).flat_map(|topic| &topic.partitions);
    if answers.any(|answer| answer.error_code != 0) {
        tokio::time::sleep(MARKER_PAUSE).await;
    }
    WriteTxnMarkersResponse::default().with_markers(markers)
}
