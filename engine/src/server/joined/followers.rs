//! Serves the stock brokers that follow the node. Whatever could shorten their logs comes from the guard.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::FetchTopic;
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

use super::Site;
use super::session::{Entry, Session, Watermarks};
use crate::destination::kafka::guard::{self, Replica, Verdict};
use crate::destination::kafka::{Ask, Image, Place, Replicas, Seat, Seats, group};
use crate::id::Id;
use crate::log::{ReadRequest, Waiter};
use crate::protocol::LATEST;
use crate::server::fetch::refusal;

/// A coordinator sends a refused marker again at once.
const MARKER_PAUSE: Duration = Duration::from_millis(100);

/// A follower stays in the ISR of a quiet partition, and returns to it, by being seen at its end.
const REVIEW_INTERVAL_MAX: Duration = Duration::from_secs(1);
/// A session may have this many partitions that the node does not serve.
const UNSEATED_MAX: usize = 10_000;

/// The broker ID and epoch of the follower that has sent `request`, if one has.
pub(super) fn identity(request: &FetchRequest) -> Option<(i32, i64)> {
    let id = request.replica_id.0.max(request.replica_state.replica_id.0);
    (id >= 0).then_some((id, request.replica_state.replica_epoch))
}

/// What one follower's connection keeps between fetches.
#[derive(Default)]
pub(super) struct Reader {
    session: Session,
    /// When every partition was last looked at, and the seats of that time.
    reviewed: Option<(Instant, Weak<Seats>)>,
}

/// One partition that is looked at.
struct Wanted {
    place: Place,
    asked: Entry,
    /// There if it is served.
    seat: Option<Arc<Seat>>,
    answer: PartitionData,
    /// Whether the follower has all of it.
    is_level: bool,
}

impl Wanted {
    fn new(asked: Entry) -> Self {
        let (place, answer) = (asked.bell.place, PartitionData::default());
        Self { place, asked, seat: None, answer, is_level: false }
    }

    /// Returns true if there is no answer without a survey of the follower's log.
    fn judge(&mut self, site: &Site, follower: (i32, i64), theirs: Option<&Replica>) -> bool {
        let position = self.asked.position;
        let judged = site.seat(self.place, self.asked.leader_epoch).and_then(|seat| {
            // Watching comes before reading, so that no append can fall between the two.
            seat.log.watch(&self.asked.bell);
            Ok((
                seat.judge(follower, position, theirs, Instant::now())
                    .ok_or(ResponseError::UnknownLeaderEpoch)?,
                seat,
            ))
        });
        let needs_survey = matches!(judged, Ok((Verdict::Survey, _)));
        (self.answer, self.seat) = match judged {
            Ok((Verdict::Serve, seat)) => {
                seat.note_start(follower.0, position.start);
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

    fn watermarks(&self) -> Watermarks {
        (self.answer.high_watermark, self.answer.log_start_offset)
    }

    /// Consumers read from the followers, and see a record once those know that it is committed.
    fn is_urgent(&self) -> bool {
        let is_news = self.seat.is_some() && self.asked.told != Some(self.watermarks());
        self.len() > 0 || self.has_order() || is_news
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
        let (image, mut seats) = (site.image(), site.guest.seats.clone());
        if let Err(error) = self.session.handle_request(request, |topic| id_of(&image, topic)) {
            return FetchResponse::default().with_error_code(error.code());
        }
        let interval = REVIEW_INTERVAL_MAX.min(site.guest.lag_time_max() / 4);
        let mut all = loop {
            let is_review =
                self.starts_review(&seats.borrow_and_update(), interval, Instant::now());
            let mut all: Vec<_> =
                self.session.take_due(is_review).into_iter().map(Wanted::new).collect();
            judge_all(site, follower, &mut all).await;
            read(site, &mut all, request.max_bytes.max(0) as usize).await;
            self.session.keep_due(all.iter().filter(|one| !one.is_level).map(|one| one.place));
            if all.iter().any(Wanted::is_urgent) {
                break all;
            }
            tokio::select! {
                () = self.session.rung() => {}
                _ = seats.changed() => {}
                () = tokio::time::sleep_until(deadline) => break all,
                () = client.closed() => break all,
            }
        };
        let is_whole = self.session.is_whole();
        all.retain(|one| is_whole || one.seat.is_none() || one.is_urgent());
        all.iter().for_each(|one| self.session.handle_answer(one.place, one.watermarks()));
        let topics = if is_whole { answer_all(&image, request, all) } else { answer_some(all) };
        let session_id = self.session.conclude(seats.borrow().len() + UNSEATED_MAX);
        FetchResponse::default().with_session_id(session_id).with_responses(topics)
    }

    fn starts_review(&mut self, seats: &Arc<Seats>, interval: Duration, now: Instant) -> bool {
        let seats = Arc::downgrade(seats);
        self.reviewed.take_if(|(at, known)| now >= *at + interval || !known.ptr_eq(&seats));
        let is_due = self.reviewed.is_none();
        self.reviewed.get_or_insert((now, seats));
        is_due
    }
}

fn id_of(image: &Image, asked: &FetchTopic) -> Id {
    image.topic(&asked.topic).map_or(Id(asked.topic_id), |topic| topic.id)
}

/// The answer to a request that lists every partition.
fn answer_all(
    image: &Image,
    request: &FetchRequest,
    all: Vec<Wanted>,
) -> Vec<FetchableTopicResponse> {
    let mut answers: HashMap<_, _> = all.into_iter().map(|one| (one.place, one.answer)).collect();
    let topics = request.topics.iter().map(|topic| {
        let id = id_of(image, topic);
        let partitions = topic.partitions.iter().map(|asked| {
            let answer = answers.remove(&(id, asked.partition));
            let answer = answer.unwrap_or_else(|| refusal(ResponseError::NotLeaderOrFollower));
            answer.with_partition_index(asked.partition)
        });
        FetchableTopicResponse::default()
            .with_topic(topic.topic.clone())
            .with_topic_id(topic.topic_id)
            .with_partitions(partitions.collect())
    });
    topics.collect()
}

fn answer_some(all: Vec<Wanted>) -> Vec<FetchableTopicResponse> {
    let answers =
        all.into_iter().map(|one| (one.place.0, one.answer.with_partition_index(one.place.1)));
    let topics = group(answers).into_iter().map(|(id, partitions)| {
        FetchableTopicResponse::default().with_topic_id(id.0).with_partitions(partitions)
    });
    topics.collect()
}

async fn judge_all(site: &Site, follower: (i32, i64), all: &mut [Wanted]) {
    let doubtful: Vec<_> =
        all.iter_mut().filter_map(|one| one.judge(site, follower, None).then_some(one)).collect();
    if !doubtful.is_empty() {
        let (image, places) =
            (site.image(), doubtful.iter().map(|one| one.place).collect::<Vec<_>>());
        let surveys = Replicas { brokers: &site.brokers, image: &image, id: follower.0 }
            .survey(&places)
            .await;
        for one in doubtful {
            one.judge(site, follower, surveys.get(&one.place).and_then(|it| it.as_ref().ok()));
        }
    }
}

async fn read(site: &Site, all: &mut [Wanted], mut room: usize) {
    let (image, mut relayed, mut is_first) = (site.image(), Vec::new(), true);
    for one in all {
        let Some(seat) = &one.seat else { continue };
        let (offset, bounds) = (one.asked.position.offset, seat.log.bounds());
        let high_watermark = bounds.replicated().end;
        one.answer.high_watermark = high_watermark;
        one.answer.log_start_offset = guard::log_start(bounds.start, high_watermark, offset);
        one.is_level = offset == bounds.end;
        if one.is_level || (room == 0 && !is_first) {
            continue;
        }
        // A follower stops for good at an answer that is larger than a segment.
        let topic = image.topic_by_id(one.place.0);
        let segment_bytes = topic.and_then(|topic| topic.config.get("segment.bytes")?.parse().ok());
        one.asked.max_bytes = one.asked.max_bytes.min(segment_bytes.unwrap_or(usize::MAX));
        let request = ReadRequest {
            offset,
            max_bytes: one.asked.max_bytes.min(room),
            at_least_one: is_first,
            committed: false,
        };
        if offset < seat.log.held_from() {
            if let Some(supplier) = seat.supplier(offset) {
                room -= request.max_bytes;
                relayed.push((supplier, one));
            }
            continue;
        }
        one.answer.records = seat.log.read_tail(request);
        if one.answer.records.is_none() {
            // The tail or the log start has just moved on.
            one.asked.bell.wake();
        }
        (room, is_first) = (room.saturating_sub(one.len()), is_first && one.len() == 0);
    }
    for (id, wanted) in group(relayed) {
        relay(Replicas { brokers: &site.brokers, image: &image, id }, wanted).await;
    }
}

/// Gets what the tail no longer has from a stock replica. If that fails, the follower asks again.
async fn relay(supplier: Replicas<'_>, wanted: Vec<&mut Wanted>) {
    let ask = |one: &&mut Wanted| Ask {
        place: one.place,
        offset: one.asked.position.offset,
        last_epoch: None,
        max_bytes: one.asked.max_bytes,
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
                    let (id, offset) = (supplier.id, one.asked.position.offset);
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
