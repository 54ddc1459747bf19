//! What Kafka checks and changes in a batch that a producer sends, after its `LogValidator`.

use kafka_protocol::ResponseError;

use super::records::Records;
use super::{
    ATTRIBUTES_AT, Batch, BatchError, CRC_AT, Header, LOG_APPEND_TIME, MAX_TIMESTAMP_AT, crc,
};

/// What a topic asks of its records.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub size_max: usize,
    pub needs_keys: bool,
    pub log_append_time: bool,
    /// How far a record's timestamp may be before and after the clock.
    pub before_ms_max: i64,
    pub after_ms_max: i64,
}

/// Why a producer's batch is refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Invalid {
    Refused(ResponseError, String),
    /// Its records are damaged, or larger than the limit that was given.
    Compression(String),
}

impl From<BatchError> for Invalid {
    fn from(error: BatchError) -> Self {
        let code = match error {
            BatchError::Compression(_) => return Self::Compression(error.to_string()),
            BatchError::Crc { .. } | BatchError::Invalid("length" | "magic byte") => {
                ResponseError::CorruptMessage
            }
            _ => ResponseError::InvalidRecord,
        };
        Self::Refused(code, format!("the batch is refused: {error}"))
    }
}

fn require(condition: bool, code: ResponseError, problem: &str) -> Result<(), Invalid> {
    condition.then_some(()).ok_or_else(|| Invalid::Refused(code, problem.into()))
}

/// Checks that `bytes` are one valid batch, and sets its greatest timestamp as a broker does.
pub fn validate(
    bytes: &mut [u8],
    rules: Rules,
    decompressed_max: usize,
    now_ms: i64,
) -> Result<Header, Invalid> {
    use ResponseError::{InvalidRecord, InvalidTimestamp, MessageTooLarge, PolicyViolation};
    let batch = Batch::parse(bytes)?.filter(|batch| batch.header.size == bytes.len());
    let batch = batch.ok_or(Invalid::Refused(
        InvalidRecord,
        "a partition takes exactly one whole batch".into(),
    ))?;
    let mut header = batch.header;
    require(header.base_offset == 0, InvalidRecord, "the batch's base offset must be 0")?;
    require(
        header.size <= rules.size_max,
        MessageTooLarge,
        "the batch is larger than the topic's max.message.bytes",
    )?;
    header.verify(bytes)?;
    require(!header.is_control(), InvalidRecord, "clients may not write control records")?;
    require(!header.is_transactional(), PolicyViolation, NO_TRANSACTIONS)?;
    require(
        i64::from(header.record_count) == header.next_offset(),
        InvalidRecord,
        "the record count does not fit the offsets",
    )?;
    require(
        header.producer_id < 0 || header.base_sequence >= 0,
        InvalidRecord,
        "the sequence number is negative",
    )?;
    require(
        !header.has_log_append_time(),
        InvalidTimestamp,
        "only a broker may set LogAppendTime",
    )?;

    let allowed =
        now_ms.saturating_sub(rules.before_ms_max)..=now_ms.saturating_add(rules.after_ms_max);
    let (mut count, mut greatest) = (0, -1);
    for record in Records::within(batch, decompressed_max)?.iter() {
        let record = record?;
        require(
            record.offset == count,
            InvalidRecord,
            "the records' offsets do not count up from 0",
        )?;
        require(
            record.key.is_some() || !rules.needs_keys,
            InvalidRecord,
            "a compacted topic takes no record without a key",
        )?;
        let timely =
            rules.log_append_time || record.timestamp == -1 || allowed.contains(&record.timestamp);
        require(
            timely,
            InvalidTimestamp,
            "a timestamp is outside the topic's message.timestamp.before.max.ms or after.max.ms",
        )?;
        (count, greatest) = (count + 1, greatest.max(record.timestamp));
    }
    require(
        count == header.next_offset(),
        InvalidRecord,
        "the record count does not fit the records",
    )?;

    if rules.log_append_time || greatest != header.max_timestamp {
        header.attributes |= if rules.log_append_time { LOG_APPEND_TIME } else { 0 };
        header.max_timestamp = if rules.log_append_time { now_ms } else { greatest };
        bytes[ATTRIBUTES_AT..][..2].copy_from_slice(&header.attributes.to_be_bytes());
        bytes[MAX_TIMESTAMP_AT..][..8].copy_from_slice(&header.max_timestamp.to_be_bytes());
        header.crc = crc::checksum(&bytes[ATTRIBUTES_AT..]);
        bytes[CRC_AT..][..4].copy_from_slice(&header.crc.to_be_bytes());
    }
    Ok(header)
}

/// What a transactional producer is told, wherever it is refused.
pub const NO_TRANSACTIONS: &str = "a standalone kmirror node has no transaction coordinator; produce without a transactional.id, or hand the node to stock Kafka with `kmirror export`";
