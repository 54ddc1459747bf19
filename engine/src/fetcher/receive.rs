//! Reads a Fetch response as it streams in, and puts its records in the logs.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;

use super::lane::Driver;
use super::router::Slot;
use super::session::Ask;
use crate::batch::{BatchError, HEADER_SIZE, Header, PREFIX_SIZE};
use crate::client::{Cause, ClientError, Leader, explain};
use crate::id::TopicPartition;
use crate::log::{AppendError, LogError, Writer};
use crate::protocol::fetch_parser::{Event, FetchParser, PartitionHead, PartitionTail};

/// A broker that asks for a longer pause is asked again after this long.
const THROTTLE_MAX: Duration = Duration::from_secs(300);
/// From this size on, one call that maps a piece's pages is cheaper than their faults.
const PREPARE_SIZE_MIN: usize = 32 << 10;

/// What a response says about the lane as a whole.
#[derive(Default)]
pub(super) struct Answer {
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
                    answer = Answer { throttle, complete: error.is_none() };
                }
                Event::TopicName(name) => topic = Some(name.into()),
                Event::TopicId(id) => topic = self.lane.members.borrow().names.get(&id).cloned(),
                Event::Partition { head, records_len } => {
                    let partition =
                        topic.clone().map(|topic| TopicPartition { topic, partition: head.index });
                    current = partition.and_then(|partition| self.expected(&partition, head));
                    let unread = match &mut current {
                        Some(current) if head.error_code == 0 && records_len > 0 => {
                            self.take_records(current, records_len).await?
                        }
                        _ => records_len,
                    };
                    let skipped = self.connection.stream().skip(unread).await;
                    skipped.map_err(|error| self.connection.io_error(error))?;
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
        let members = self.lane.members.borrow();
        let (slot, ask) = (members.slots.get(partition)?, members.session.asked(partition)?);
        Some(Current { slot: Rc::clone(slot), ask, head, appended: Ok(()) })
    }

    fn is_wanted(&self, current: &Current) -> bool {
        self.lane.members.borrow().session.asked(&current.slot.assignment.partition)
            == Some(current.ask)
    }

    /// Appends what it can of the next `len` bytes, and returns how many it has left unread.
    async fn take_records(
        &mut self,
        current: &mut Current,
        len: usize,
    ) -> Result<usize, ClientError> {
        let filled = self.connection.stream().fill(len.min(HEADER_SIZE)).await;
        filled.map_err(|error| self.connection.io_error(error))?;
        let start = self.connection.stream().buffered();
        let first = match Header::parse(&start[..len.min(HEADER_SIZE)]) {
            Ok(Some(first)) if first.size <= len => first,
            Ok(_) => return Ok(len),
            Err(cause) => {
                current.appended = Err(AppendError::Batch { after: current.ask.offset - 1, cause });
                return Ok(len);
            }
        };
        let writer = current.slot.assignment.log.writer().await;
        if !self.is_wanted(current) {
            return Ok(len);
        }
        current.slot.receiving.replace(Some(self.connection.stream().closer()));
        let unread = match self.make_room(writer, current, first, len).await {
            Ok(writer) => self.stream_records(writer, current, &first, len).await,
            Err(error) => {
                current.appended = Err(error);
                Ok(len)
            }
        };
        current.slot.receiving.take();
        unread.map_err(|error| self.connection.io_error(error))
    }

    async fn make_room(
        &self,
        mut writer: Writer,
        current: &Current,
        first: Header,
        len: usize,
    ) -> Result<Writer, AppendError> {
        // Nothing is rolled for a header that cannot be right.
        check_header(current, &first)
            .map_err(|cause| AppendError::Batch { after: current.ask.offset - 1, cause })?;
        writer.check_continues(&first)?;
        if writer.has_room(&first, len) {
            return Ok(writer);
        }
        Ok(self
            .router
            .shard
            .pool
            .run(move || writer.make_room(&first, len).map(|()| writer))
            .await?)
    }

    async fn stream_records(
        &mut self,
        mut writer: Writer,
        current: &mut Current,
        first: &Header,
        len: usize,
    ) -> std::io::Result<usize> {
        let stream = self.connection.stream();
        let prefix = *stream.buffered().first_chunk().expect("the header is buffered");
        stream.consume(PREFIX_SIZE);
        let (mut incoming, mut tail) = writer.begin(first, prefix, len);
        while current.appended.is_ok()
            && let Some(piece) = incoming.next_piece()
        {
            if piece.len() >= PREPARE_SIZE_MIN {
                tail.prepare(piece.clone())?;
            }
            tail = stream.read_into_tail(tail, piece).await?;
            if current.slot.lane.get() != Some(self.lane.key) {
                break;
            }
            let appended = writer.commit(&mut incoming, &mut tail, |header, batch| {
                check_header(current, header)?;
                self.producer_ids.rewrite(header, batch)
            });
            current.appended = appended;
            writer.write_behind(&self.router.shard.pool).await;
        }
        Ok(incoming.remaining())
    }

    /// Acts on a partition's whole answer.
    fn conclude(&self, current: Current, tail: PartitionTail) {
        let Current { slot, ask, head, appended } = current;
        let (router, now) = (self.router, Instant::now());
        let leader = tail.current_leader.map(|(id, epoch)| Leader { id, epoch });
        let known = leader.filter(|leader| {
            router.view().is_some_and(|view| view.brokers.contains_key(&leader.id))
        });
        match (head.error_code.err(), tail.diverging_offset, appended) {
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
            (None, Some(offset), _) => router.fail(&slot, lost_tail(ask.offset, offset)),
            (
                None,
                None,
                Err(AppendError::Log(error @ (LogError::DiskFull(_) | LogError::Io { .. }))),
            ) => router.retry(&slot, error),
            (None, None, Err(AppendError::Log(error))) => router.fail(&slot, error.to_string()),
            (None, None, Err(error)) => {
                if slot.assignment.log.bounds().end > ask.offset {
                    slot.progress.borrow_mut().clear_strikes();
                }
                router.strike(&slot, error);
            }
            (None, None, Ok(()))
                if head.high_watermark < head.last_stable_offset.max(0)
                    || head.log_start_offset > ask.offset =>
            {
                router.retry(&slot, "the source answers with offsets that contradict each other");
            }
            (None, None, Ok(())) => {
                let log = &slot.assignment.log;
                log.advance_start(head.log_start_offset);
                let committed = self.lane.key.committed;
                slot.progress.borrow_mut().handle_answer(
                    head.high_watermark,
                    head.last_stable_offset,
                    committed,
                    log.bounds(),
                    now,
                );
                router.place(&slot, now);
            }
        }
    }
}

/// Why a partition fails when the source no longer has the end of the copy.
pub(super) fn lost_tail(copy_end: i64, common_end: i64) -> String {
    format!(
        "the source has lost its tail: the copy ends at offset {copy_end}, and the source has the same records only \
         up to {common_end}; the copy may hold the only ones that are left"
    )
}

/// Checks the fields that the CRC does not cover against the rest of the answer.
fn check_header(current: &Current, header: &Header) -> Result<(), BatchError> {
    if header.last_offset >= current.head.high_watermark {
        Err(BatchError::Invalid("base offset"))
    } else if current.ask.leader_epoch >= 0 && header.leader_epoch > current.ask.leader_epoch {
        Err(BatchError::Invalid("leader epoch"))
    } else {
        Ok(())
    }
}
