//! Reads a Fetch response as it streams in, and puts its records in the logs.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kmirror_io::DIRECT_PIECE_SIZE;
use tokio::sync::Notify;

use super::doubts::excuse_gap;
use super::lane::Driver;
use super::progress::Role;
use super::router::{Router, Slot, TICK};
use super::session::Ask;
use crate::batch::{BatchError, HEADER_SIZE, Header};
use crate::client::{Cause, ClientError, Leader, explain};
use crate::clock;
use crate::id::TopicPartition;
use crate::log::{AppendError, Log, LogError, Route, TombstoneRisk, Writer};
use crate::protocol::fetch_parser::{Event, FetchParser, PartitionHead, PartitionTail};
use crate::protocol::frame::Malformed;
use crate::state::{Failure, Remedy};

/// A broker that asks for a longer pause is asked again after this long.
const THROTTLE_MAX: Duration = Duration::from_secs(300);
/// A large record set is received, checked and written in pieces that stay in the CPU's cache.
const PIECE_SIZE: usize = 256 << 10;
/// A backlog that nobody reads is written past the page cache. For less than this, the wait for the
/// disk costs more than the cache.
const DIRECT_SIZE_MIN: usize = 256 << 10;
/// While the node has live readers, a shard writes one backlog piece of this size at a time. A full queue
/// at the disk delays the file system's journal, which live appends wait for.
const POLITE_PIECE_SIZE: usize = DIRECT_PIECE_SIZE / 2;

/// What a response says about the lane as a whole.
#[derive(Default)]
pub(super) struct Answer {
    pub(super) size: usize,
    pub(super) throttle: Duration,
    /// Whether the partitions that it leaves out are unchanged.
    pub(super) complete: bool,
}

/// A partition whose answer is being read.
struct Current {
    slot: Rc<Slot>,
    ask: Ask,
    head: PartitionHead,
    appended: Result<(), AppendError>,
}

impl Driver<'_> {
    pub(super) async fn receive(
        &mut self,
        version: i16,
        incremental: bool,
    ) -> Result<Answer, ClientError> {
        let size = self.connection.start_response(usize::MAX).await?;
        let mut parser = FetchParser::new(version, size);
        let (mut answer, mut topic, mut current) = (Answer::default(), None::<Arc<str>>, None);
        loop {
            match self.next_event(&mut parser).await? {
                Event::Start { throttle_ms, error_code, session_id } => {
                    let error = error_code.err();
                    // Brokers evict sessions. The next request starts another.
                    if let Some(code) = error.filter(|_| !incremental) {
                        return Err(self.connection.error(Cause::Code(code)));
                    }
                    self.lane.members.borrow_mut().session.handle_response(if error.is_some() {
                        0
                    } else {
                        session_id
                    });
                    let throttle =
                        Duration::from_millis(throttle_ms.max(0) as u64).min(THROTTLE_MAX);
                    answer = Answer { size, throttle, complete: error.is_none() };
                }
                Event::TopicName(name) => topic = Some(name.into()),
                Event::TopicId(id) => {
                    let name = self.lane.members.borrow().names.get(&id).cloned();
                    let unknown = || {
                        self.connection
                            .error(Malformed("it is about a topic that was not asked for".into()))
                    };
                    topic = Some(name.ok_or_else(unknown)?);
                }
                Event::Partition { head, records_len } => {
                    let partition =
                        topic.clone().map(|topic| TopicPartition { topic, partition: head.index });
                    current = partition.and_then(|partition| self.expected(&partition, head));
                    let taken = match &mut current {
                        Some(current) if head.error_code == 0 => {
                            self.take_records(current, records_len).await
                        }
                        _ => self.connection.stream().skip(records_len).await,
                    };
                    taken.map_err(|error| self.connection.io_error(error))?;
                }
                Event::PartitionEnd(tail) => {
                    if let Some(current) = current.take().filter(|current| self.is_wanted(current))
                    {
                        self.conclude(current, tail);
                    }
                }
                Event::End => return Ok(answer),
            }
        }
    }

    async fn next_event(&mut self, parser: &mut FetchParser) -> Result<Event, ClientError> {
        loop {
            let parsed = parser.next(self.connection.stream().buffered());
            let (consumed, event) = parsed.map_err(|cause| self.connection.error(cause))?;
            let stream = self.connection.stream();
            stream.consume(consumed);
            if let Some(event) = event {
                return Ok(event);
            }
            let filled = stream.fill(stream.buffered().len() + 1).await;
            filled.map_err(|error| self.connection.io_error(error))?;
        }
    }

    /// The partition that an answer is for, unless it has moved, paused or stopped since it was asked.
    fn expected(&self, partition: &TopicPartition, head: PartitionHead) -> Option<Current> {
        let mut members = self.lane.members.borrow_mut();
        let Some(ask) = members.session.asked(partition) else {
            members.session.handle_dropped(partition);
            return None;
        };
        let slot = Rc::clone(&members.slots[partition]);
        slot.receiving.set(true);
        Some(Current { slot, ask, head, appended: Ok(()) })
    }

    fn is_wanted(&self, current: &Current) -> bool {
        let members = self.lane.members.borrow();
        let partition = &current.slot.assignment.partition;
        members.session.asked(partition) == Some(current.ask)
    }

    /// Appends what it can of the next `len` bytes, and skips the rest. A cut-off last batch is normal.
    async fn take_records(&mut self, current: &mut Current, mut len: usize) -> std::io::Result<()> {
        while len > 0 && current.appended.is_ok() {
            let stream = self.connection.stream();
            let log = Arc::clone(&current.slot.assignment.log);
            let position = log
                .direct_position()
                .filter(|_| self.lane.key.is_backlog() && len >= DIRECT_SIZE_MIN);
            let (route, piece) = match (position, log.tail_piece_bytes()) {
                (Some(_), _) if log.node_has_audience(clock::now_ms()) => {
                    (Route::Direct, POLITE_PIECE_SIZE)
                }
                (Some(_), _) => (Route::Direct, DIRECT_PIECE_SIZE),
                (None, Some(0)) => break,
                (None, piece) => (Route::Cached, piece.unwrap_or(PIECE_SIZE).max(HEADER_SIZE)),
            };
            stream.fill_for(len.min(piece), position).await?;
            let first = match Header::parse(&stream.buffered()[..len.min(HEADER_SIZE)]) {
                Ok(Some(first)) if first.size <= len => {
                    check_header(current, &first, log.bounds().end).map(|()| first)
                }
                Ok(_) => break,
                Err(cause) => Err(cause),
            };
            let appended = match first {
                Ok(first) => {
                    stream.fill_for(first.size, position).await?;
                    let writer = log.writer().await;
                    if !self.is_wanted(current) {
                        break;
                    }
                    let size = len.min(piece.max(first.size));
                    self.append_piece(writer, current, first, size, route).await
                }
                Err(cause) => Err(AppendError::Batch { after: log.bounds().end - 1, cause }),
            };
            current.appended = appended.map(|taken| {
                self.router.source.meter.add_bytes(taken);
                len -= taken
            });
        }
        self.connection.stream().skip(len).await
    }

    /// Appends the batches among the next `len` bytes that are buffered, and returns their size.
    /// After an error, none has been consumed.
    async fn append_piece(
        &mut self,
        mut writer: Writer,
        current: &Current,
        first: Header,
        len: usize,
        route: Route,
    ) -> Result<usize, AppendError> {
        let pool = &self.router.shard.pool;
        self.batch_size = first.size;
        writer.check_continues(&first)?;
        if !writer.has_room(&first) {
            writer = pool.run(move || writer.make_room(&first).map(|()| writer)).await?;
        }
        let stream = self.connection.stream();
        let buffered = stream.buffered().len().min(len);
        let mut expected = first.base_offset;
        let (assignment, now_ms) = (&current.slot.assignment, clock::now_ms());
        let refuses_gaps = assignment.tombstone_life_ms.is_some_and(|life_ms| {
            assignment.log.tombstone_risk(life_ms, now_ms) == TombstoneRisk::Real
        });
        let prepared = writer.prepare(
            &first,
            &mut stream.buffered_mut()[..buffered],
            refuses_gaps,
            now_ms,
            |header, batch| {
                check_header(current, header, expected)?;
                expected = header.next_offset();
                self.producer_ids.rewrite(header, batch)
            },
        );
        if let Some(len) = prepared.flawless_len().filter(|_| assignment.log.is_tail()) {
            writer.append_to_tail(prepared, stream.take(len));
            return Ok(len);
        }
        let (taken, mut writer) = match route {
            Route::Cached => (writer.append(prepared, stream.buffered(), route), writer),
            Route::Direct => {
                let _turn = match assignment.log.node_has_audience(now_ms) {
                    true => Some(self.router.shard.backlog_turn.lock().await),
                    false => None,
                };
                stream
                    .lend(async |bytes| {
                        pool.run(move || ((writer.append(prepared, &bytes, route), writer), bytes))
                            .await
                    })
                    .await
            }
        };
        let taken = taken?;
        stream.consume(taken);
        writer.write_behind(pool).await;
        Ok(taken)
    }

    /// Acts on a partition's whole answer.
    fn conclude(&self, current: Current, tail: PartitionTail) {
        let Current { slot, ask, head, appended } = current;
        let (router, now, appended) = (self.router, Instant::now(), appended.or_else(excuse_gap));
        slot.receiving.set(false);
        if self.changes_replica(&slot, &head, tail.diverging_epoch.is_none() && appended.is_ok()) {
            return;
        }
        if appended.is_err() {
            slot.progress.borrow_mut().handle_high_watermark(head.high_watermark, now);
        }
        let leader = tail.current_leader.map(|(id, epoch)| Leader { id, epoch });
        let known = leader.filter(|leader| {
            router.view().is_some_and(|view| view.brokers.contains_key(&leader.id))
        });
        match (head.error_code.err(), tail.diverging_epoch, appended) {
            (Some(ResponseError::OffsetOutOfRange), ..) => {
                let mut members = self.lane.members.borrow_mut();
                members.session.forget(&slot.assignment.partition);
                members.unplaced.insert(
                    slot.assignment.partition.clone(),
                    Leader { id: self.lane.key.broker, epoch: ask.leader_epoch },
                );
            }
            (Some(_), ..)
                if known.is_some_and(|leader| slot.progress.borrow_mut().handle_leader(leader)) =>
            {
                router.place(&slot, now)
            }
            (Some(code), ..) => router.retry(&slot, explain(code)),
            (None, Some((epoch, end)), _) => {
                router.fail(&slot, lost_tail(&slot.assignment.log, Some(epoch), end))
            }
            (
                None,
                None,
                Err(AppendError::Log(error @ (LogError::DiskFull(_) | LogError::Io { .. }))),
            ) => {
                // What the source has deleted can make room.
                self.claim_start(&slot, ask.leader_epoch, head.log_start_offset.min(ask.offset));
                router.retry(&slot, error)
            }
            (None, None, Err(AppendError::Log(error))) => {
                router.fail(&slot, Remedy::Retry.because(error))
            }
            (None, None, Err(gap @ AppendError::Gap { .. })) => {
                router.fail(&slot, Remedy::CopyAfresh.because(gap))
            }
            (None, None, Err(error)) => {
                if slot.assignment.log.bounds().end > ask.offset {
                    slot.progress.borrow_mut().clear_strikes();
                }
                let remedy = match error {
                    AppendError::Overlap { base_offset, .. } => Remedy::CutAt(base_offset),
                    _ => Remedy::Retry,
                };
                router.strike(&slot, remedy.because(error));
            }
            (None, None, Ok(()))
                if head.high_watermark < 0 || head.log_start_offset > ask.offset =>
            {
                router.retry(&slot, "the source answers with offsets that contradict each other");
            }
            (None, None, Ok(())) => self.take_offsets(&slot, ask, head, now),
        }
    }

    /// Sends the partition from its leader to a follower, or back, if the answer calls for it.
    fn changes_replica(&self, slot: &Rc<Slot>, head: &PartitionHead, fits: bool) -> bool {
        let (key, is_good) = (self.lane.key, fits && head.error_code == 0);
        let is_following = slot.progress.borrow().followed_leader().is_some();
        match (key.role, head.preferred_replica) {
            // A joined kmirror node sends every consumer to a follower, asked or not.
            (Role::Referrer | Role::Leader, Some(follower))
                if is_good && follower != key.broker =>
            {
                self.router.refer(slot, key.broker, follower)
            }
            // Only the leader can say that records are lost, or that the copy differs.
            (Role::Follower, _) if !is_good || !is_following => self.router.leave_follower(slot),
            _ => return false,
        }
        true
    }

    /// Acts on a good answer, whose records are in the log.
    fn take_offsets(&self, slot: &Rc<Slot>, ask: Ask, head: PartitionHead, now: Instant) {
        let (log, key) = (&slot.assignment.log, self.lane.key);
        if key.role != Role::Follower {
            self.claim_start(slot, ask.leader_epoch, head.log_start_offset);
        }
        slot.progress.borrow_mut().handle_answer(
            head.high_watermark,
            head.last_stable_offset,
            key.committed,
            log.bounds(),
            now,
        );
        if log.is_full() {
            slot.progress.borrow_mut().handle_moving(true);
            tokio::task::spawn_local(wait_for_replicas(Rc::clone(self.router), Rc::clone(slot)));
        }
        self.router.place(slot, now);
    }
}

/// Keeps a partition out of the lanes while its replicas lag, so that it holds up no other.
async fn wait_for_replicas(router: Rc<Router>, slot: Rc<Slot>) {
    let (log, changed) = (&slot.assignment.log, Arc::new(Notify::new()));
    log.watch(&changed);
    while log.is_full() && !slot.progress.borrow().has_ended() {
        let _ = tokio::time::timeout(TICK, changed.notified()).await;
        log.watch(&changed);
    }
    slot.progress.borrow_mut().handle_moving(false);
    router.place(&slot, Instant::now());
}

/// The failure of a copy that goes on past `source_end`, where the source's log or its `epoch` ends.
pub(super) fn lost_tail(log: &Log, epoch: Option<i32>, source_end: i64) -> Failure {
    let copy_end = log.bounds().end;
    let common_end = epoch
        .map_or(Some(copy_end), |epoch| log.end_of_source_epoch(epoch))
        .map(|end| end.min(source_end));
    common_end.map_or(Remedy::CopyAfresh, Remedy::CutAt).because(format!(
        "the source has lost its tail: the copy ends at offset {copy_end}, and the source has the same records \
         at most up to {}; the copy may hold the only ones that are left",
        common_end.unwrap_or(source_end)
    ))
}

/// Checks the fields that the CRC does not cover against the rest of the answer.
fn check_header(current: &Current, header: &Header, expected: i64) -> Result<(), BatchError> {
    // Records can be newer than the answer's high watermark, but no gap can.
    if header.last_offset >= current.head.high_watermark && header.base_offset > expected {
        Err(BatchError::Invalid("base offset"))
    } else if current.ask.leader_epoch >= 0 && header.leader_epoch > current.ask.leader_epoch {
        Err(BatchError::Invalid("leader epoch"))
    } else if header.base_offset > expected {
        current.slot.gaps.check(header.base_offset)
    } else {
        Ok(())
    }
}
