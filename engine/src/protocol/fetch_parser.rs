//! Parses a Fetch response as it arrives, and leaves each record set to the caller.
//!
//! kafka-protocol needs the whole frame in memory, which would mean a copy of every record.

use bytes::Buf;
use uuid::Uuid;

use super::frame::Malformed;
use super::{FETCH_FLEXIBLE, FETCH_TOPIC_IDS};

/// The most that is buffered for one step. Only a list of brokers comes anywhere near it.
const STEP_SIZE_MAX: usize = 1 << 20;

/// What a response says about a partition before its records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PartitionHead {
    pub index: i32,
    pub error_code: i16,
    pub high_watermark: i64,
    pub last_stable_offset: i64,
    pub log_start_offset: i64,
    /// The replica that the leader wants the client to fetch from instead.
    pub preferred_replica: Option<i32>,
}

/// What a response says about a partition after its records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PartitionTail {
    /// If the broker's log differs from the fetcher's: the last epoch that both may have, and its end.
    pub diverging_epoch: Option<(i32, i64)>,
    /// The ID and epoch of the leader, if the broker is not it or the epoch was old.
    pub current_leader: Option<(i32, i32)>,
}

/// A part of a response.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are Kafka's")]
pub enum Event {
    /// The first event.
    Start { throttle_ms: i32, error_code: i16, session_id: i32 },
    /// The partitions that follow belong to the topic with this name.
    TopicName(String),
    /// The partitions that follow belong to the topic with this ID.
    TopicId(Uuid),
    /// The next `records_len` bytes are records. The caller takes them out of the input.
    Partition { head: PartitionHead, records_len: usize },
    /// The end of the partition.
    PartitionEnd(PartitionTail),
    /// The whole frame has been consumed.
    End,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Start,
    Topic,
    Partition,
    Aborted { head: PartitionHead, left: usize },
    PartitionEnd,
}

enum Stop {
    NeedMore,
    Invalid(&'static str),
}

impl From<bytes::TryGetError> for Stop {
    fn from(_: bytes::TryGetError) -> Self {
        Self::NeedMore
    }
}

/// The parser of one response. It takes whole steps, so it can be asked again with more input.
#[derive(Clone, Copy, Debug)]
pub struct FetchParser {
    version: i16,
    /// How much of the frame has not been consumed.
    remaining: usize,
    step: Step,
    topics_left: usize,
    partitions_left: usize,
}

impl FetchParser {
    /// A parser for a frame of `size` bytes. Its input starts at the correlation ID.
    pub fn new(version: i16, size: usize) -> Self {
        Self { version, remaining: size, step: Step::Start, topics_left: 0, partitions_left: 0 }
    }

    /// Returns how much of `input` it consumed, and the next event unless it needs more input.
    pub fn next(&mut self, input: &[u8]) -> Result<(usize, Option<Event>), Malformed> {
        let mut consumed = 0;
        loop {
            let available = &input[consumed..input.len().min(consumed + self.remaining)];
            let mut fields = Fields { rest: available, flexible: self.version >= FETCH_FLEXIBLE };
            let mut after = *self;
            let event = match after.take_step(&mut fields) {
                Ok(event) => event,
                Err(Stop::NeedMore) if available.len() < self.remaining.min(STEP_SIZE_MAX) => {
                    return Ok((consumed, None));
                }
                Err(Stop::NeedMore) => {
                    return Err(Malformed("a field of the Fetch response is too long".into()));
                }
                Err(Stop::Invalid(what)) => {
                    return Err(Malformed(format!("the Fetch response has an invalid {what}")));
                }
            };
            let len = available.len() - fields.rest.len();
            consumed += len;
            after.remaining -= len;
            match event {
                Some(Event::Partition { records_len, .. }) if records_len <= after.remaining => {
                    after.remaining -= records_len
                }
                Some(Event::Partition { .. }) => {
                    return Err(Malformed("records run past the Fetch response".into()));
                }
                Some(Event::End) if after.remaining > 0 => {
                    return Err(Malformed("the Fetch response ends early".into()));
                }
                _ => {}
            }
            *self = after;
            if event.is_some() {
                return Ok((consumed, event));
            }
        }
    }

    fn take_step(&mut self, fields: &mut Fields<'_>) -> Result<Option<Event>, Stop> {
        match self.step {
            Step::Start => self.start(fields).map(Some),
            Step::Topic if self.topics_left == 0 => {
                fields.tags(|_, _| Ok(())).map(|()| Some(Event::End))
            }
            Step::Topic => self.topic(fields).map(Some),
            Step::Partition if self.partitions_left == 0 => {
                self.step = Step::Topic;
                fields.tags(|_, _| Ok(())).map(|()| None)
            }
            Step::Partition => self.partition(fields).map(|()| None),
            Step::Aborted { mut head, left: 0 } => {
                if self.version >= 11 {
                    head.preferred_replica = Some(fields.rest.try_get_i32()?).filter(|&id| id >= 0);
                }
                self.step = Step::PartitionEnd;
                Ok(Some(Event::Partition { head, records_len: fields.len()? }))
            }
            // The markers are copied, so the log makes its own list.
            Step::Aborted { head, left } => {
                self.step = Step::Aborted { head, left: left - 1 };
                fields.take(16)?;
                fields.tags(|_, _| Ok(())).map(|()| None)
            }
            Step::PartitionEnd => {
                self.step = Step::Partition;
                partition_tail(fields).map(|tail| Some(Event::PartitionEnd(tail)))
            }
        }
    }

    fn start(&mut self, fields: &mut Fields<'_>) -> Result<Event, Stop> {
        let _correlation_id = fields.rest.try_get_i32()?;
        fields.tags(|_, _| Ok(()))?;
        let throttle_ms = fields.rest.try_get_i32()?;
        let (error_code, session_id) = if self.version >= 7 {
            (fields.rest.try_get_i16()?, fields.rest.try_get_i32()?)
        } else {
            (0, 0)
        };
        self.topics_left = fields.len()?;
        self.step = Step::Topic;
        Ok(Event::Start { throttle_ms, error_code, session_id })
    }

    fn topic(&mut self, fields: &mut Fields<'_>) -> Result<Event, Stop> {
        let event = if self.version >= FETCH_TOPIC_IDS {
            Event::TopicId(Uuid::from_u128(fields.rest.try_get_u128()?))
        } else {
            let len =
                if fields.flexible { fields.len()? } else { fields.rest.try_get_u16()?.into() };
            Event::TopicName(
                str::from_utf8(fields.take(len)?).map_err(|_| Stop::Invalid("topic name"))?.into(),
            )
        };
        self.partitions_left = fields.len()?;
        self.topics_left -= 1;
        self.step = Step::Partition;
        Ok(event)
    }

    fn partition(&mut self, fields: &mut Fields<'_>) -> Result<(), Stop> {
        let head = PartitionHead {
            index: fields.rest.try_get_i32()?,
            error_code: fields.rest.try_get_i16()?,
            high_watermark: fields.rest.try_get_i64()?,
            last_stable_offset: fields.rest.try_get_i64()?,
            log_start_offset: if self.version >= 5 { fields.rest.try_get_i64()? } else { -1 },
            preferred_replica: None,
        };
        self.partitions_left -= 1;
        self.step = Step::Aborted { head, left: fields.len()? };
        Ok(())
    }
}

fn partition_tail(fields: &mut Fields<'_>) -> Result<PartitionTail, Stop> {
    let mut tail = PartitionTail::default();
    fields.tags(|tag, mut value| {
        match tag {
            0 => {
                tail.diverging_epoch =
                    Some((value.try_get_i32()?, value.try_get_i64()?)).filter(|&(_, end)| end >= 0)
            }
            1 => {
                tail.current_leader =
                    Some((value.try_get_i32()?, value.try_get_i32()?)).filter(|&(id, _)| id >= 0)
            }
            _ => {}
        }
        Ok(())
    })?;
    Ok(tail)
}

struct Fields<'a> {
    rest: &'a [u8],
    flexible: bool,
}

impl<'a> Fields<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8], Stop> {
        self.rest.split_off(..len).ok_or(Stop::NeedMore)
    }

    fn varint(&mut self) -> Result<usize, Stop> {
        let mut value = 0;
        for shift in (0..32).step_by(7) {
            let byte = self.rest.try_get_u8()?;
            value |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(Stop::Invalid("varint"))
    }

    /// The length of an array or of bytes. Null counts as empty.
    fn len(&mut self) -> Result<usize, Stop> {
        Ok(if self.flexible {
            self.varint()?.saturating_sub(1)
        } else {
            self.rest.try_get_i32()?.max(0) as usize
        })
    }

    fn tags(
        &mut self,
        mut visit: impl FnMut(usize, &[u8]) -> Result<(), bytes::TryGetError>,
    ) -> Result<(), Stop> {
        for _ in 0..if self.flexible { self.varint()? } else { 0 } {
            let (tag, len) = (self.varint()?, self.varint()?);
            visit(tag, self.take(len)?).map_err(|_| Stop::Invalid("tagged field"))?;
        }
        Ok(())
    }
}
