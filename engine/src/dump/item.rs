//! What a dump tells, as `kafka-dump-log`'s lines and as JSON.

use std::borrow::Cow;
use std::{fmt, io};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Serialize, Serializer};

/// One line of a dump. It displays as Kafka prints it, and serializes with Kafka's field names.
///
/// Keys, values and names are displayed as they are, control characters included.
#[derive(Debug, Serialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
#[non_exhaustive]
pub enum Item<'a> {
    /// The start of a file.
    File {
        /// As it was given.
        path: &'a str,
    },
    /// The start of a `.log` file that is named after an offset.
    Segment {
        /// That offset.
        starting_offset: i64,
    },
    /// A batch's header.
    Batch(BatchLine),
    /// A record of the batch before it.
    Record(RecordLine<'a>),
    /// The end of a `.log` file, from the first byte that starts no whole batch.
    InvalidEnd {
        /// Its size.
        bytes: u64,
        /// The file's name.
        name: &'a str,
    },
    /// An `.index` file with no entry.
    EmptyIndex {
        /// As it was given.
        path: &'a str,
    },
    /// An entry of an `.index` file.
    OffsetEntry {
        /// A batch's last offset.
        offset: i64,
        /// Where that batch starts in the `.log` file.
        position: u32,
    },
    /// An entry of a `.timeindex` file.
    TimeEntry {
        /// The segment's greatest timestamp up to `offset`.
        timestamp: i64,
        /// An offset of the batch that has it.
        offset: i64,
    },
    /// An entry of a `.txnindex` file.
    AbortedTransaction {
        /// The entry's format.
        version: i16,
        /// The producer.
        producer_id: i64,
        /// The transaction's first record.
        first_offset: i64,
        /// Its marker.
        last_offset: i64,
        /// The last stable offset after it.
        last_stable_offset: i64,
    },
    /// Something is wrong with the file. Kafka's tool has no such line.
    Damage(Damage),
}

impl fmt::Display for Item<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File { path } => write!(f, "Dumping {path}"),
            Self::Segment { starting_offset } => {
                write!(f, "Log starting offset: {starting_offset}")
            }
            Self::Batch(batch) => batch.fmt(f),
            Self::Record(record) => record.fmt(f),
            Self::InvalidEnd { bytes, name } => {
                write!(f, "Found {bytes} invalid bytes at the end of {name}")
            }
            Self::EmptyIndex { path } => write!(f, "{path} is empty."),
            Self::OffsetEntry { offset, position } => {
                write!(f, "offset: {offset} position: {position}")
            }
            Self::TimeEntry { timestamp, offset } => {
                write!(f, "timestamp: {timestamp} offset: {offset}")
            }
            Self::AbortedTransaction {
                version,
                producer_id,
                first_offset,
                last_offset,
                last_stable_offset,
            } => write!(
                f,
                "version: {version} producerId: {producer_id} firstOffset: {first_offset} \
                 lastOffset: {last_offset} lastStableOffset: {last_stable_offset}"
            ),
            Self::Damage(damage) => damage.fmt(f),
        }
    }
}

/// What is wrong with a file, and where.
#[derive(Debug, Serialize)]
pub struct Damage {
    /// The first byte of the batch or entry, unless it concerns the whole file.
    pub position: Option<u64>,
    /// What is wrong.
    pub problem: String,
}

impl Damage {
    pub(super) fn at(position: u64, problem: impl ToString) -> Self {
        Self { position: Some(position), problem: problem.to_string() }
    }

    pub(super) fn whole(problem: impl ToString) -> Self {
        Self { position: None, problem: problem.to_string() }
    }

    pub(super) fn unreadable(position: Option<u64>, error: &io::Error) -> Self {
        Self { position, problem: format!("cannot read it: {error}") }
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(position) = self.position {
            write!(f, "at byte {position}: ")?;
        }
        f.write_str(&self.problem)
    }
}

/// A batch's header, to display or serialize.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BatchLine {
    pub(super) base_offset: i64,
    pub(super) last_offset: i64,
    pub(super) count: i32,
    pub(super) base_sequence: i32,
    pub(super) last_sequence: i32,
    pub(super) producer_id: i64,
    pub(super) producer_epoch: i16,
    pub(super) partition_leader_epoch: i32,
    pub(super) is_transactional: bool,
    pub(super) is_control: bool,
    pub(super) delete_horizon_ms: Option<i64>,
    pub(super) position: u64,
    pub(super) timestamp_type: &'static str,
    pub(super) max_timestamp: i64,
    pub(super) size: usize,
    pub(super) compress_codec: &'static str,
    pub(super) crc: u32,
    pub(super) is_valid: bool,
}

impl fmt::Display for BatchLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { base_offset, last_offset, count, base_sequence, last_sequence, .. } = self;
        write!(f, "baseOffset: {base_offset} lastOffset: {last_offset} count: {count}")?;
        write!(f, " baseSequence: {base_sequence} lastSequence: {last_sequence}")?;
        write!(f, " producerId: {} producerEpoch: {}", self.producer_id, self.producer_epoch)?;
        write!(f, " partitionLeaderEpoch: {}", self.partition_leader_epoch)?;
        write!(f, " isTransactional: {} isControl: {}", self.is_transactional, self.is_control)?;
        match self.delete_horizon_ms {
            Some(horizon) => write!(f, " deleteHorizonMs: OptionalLong[{horizon}]")?,
            None => write!(f, " deleteHorizonMs: OptionalLong.empty")?,
        }
        write!(f, " position: {} {}: {}", self.position, self.timestamp_type, self.max_timestamp)?;
        write!(f, " size: {} magic: 2 compresscodec: {}", self.size, self.compress_codec)?;
        write!(f, " crc: {} isvalid: {}", self.crc, self.is_valid)
    }
}

/// A record, to display or serialize.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RecordLine<'a> {
    pub(super) offset: i64,
    pub(super) timestamp_type: &'static str,
    pub(super) timestamp: i64,
    pub(super) key_size: i64,
    pub(super) value_size: i64,
    pub(super) sequence: i32,
    pub(super) header_keys: Vec<Cow<'a, str>>,
    #[serde(flatten)]
    pub(super) body: Body<'a>,
}

#[derive(Debug, Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
pub(super) enum Body<'a> {
    Data { key: Option<Content<'a>>, payload: Option<Content<'a>> },
    Marker { end_txn_marker: &'static str, coordinator_epoch: i32 },
    OtherControl { control_type: i16 },
}

/// A key or a value.
#[derive(Debug)]
pub(super) struct Content<'a> {
    pub(super) bytes: &'a [u8],
    /// What a decoder has made of the bytes.
    pub(super) decoded: Option<serde_json::Value>,
}

impl Serialize for Content<'_> {
    /// No byte is lost: what is not UTF-8 becomes `{"base64": ...}`.
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match (&self.decoded, str::from_utf8(self.bytes)) {
            (Some(decoded), _) => decoded.serialize(serializer),
            (None, Ok(text)) => serializer.serialize_str(text),
            (None, Err(_)) => serializer.collect_map([("base64", STANDARD.encode(self.bytes))]),
        }
    }
}

impl fmt::Display for RecordLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "| offset: {} {}: {}", self.offset, self.timestamp_type, self.timestamp)?;
        write!(f, " keySize: {} valueSize: {}", self.key_size, self.value_size)?;
        write!(f, " sequence: {} headerKeys: [{}]", self.sequence, self.header_keys.join(","))?;
        match &self.body {
            Body::Data { key, payload } => {
                for (label, content) in [("key", key), ("payload", payload)] {
                    if let Some(content) = content {
                        write!(f, " {label}: {}", String::from_utf8_lossy(content.bytes))?;
                    }
                }
                Ok(())
            }
            Body::Marker { end_txn_marker, coordinator_epoch } => {
                write!(f, " endTxnMarker: {end_txn_marker} coordinatorEpoch: {coordinator_epoch}")
            }
            Body::OtherControl { control_type } => write!(f, " controlType: {control_type}"),
        }
    }
}
