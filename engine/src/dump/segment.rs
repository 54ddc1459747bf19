//! Dumps a `.log` file.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::path::Path;
use std::time::SystemTime;

use bytes::Buf;

use super::item::{BatchLine, Body, Content, Damage, Item, RecordLine};
use super::{Detail, Sink, Stop};
use crate::batch::records::{Record, Records};
use crate::batch::{Batch, BatchError, HEADER_SIZE, Header, Outcome};
use crate::log::RUNWAY_BYTES;

/// Reads the batches of a file, wherever they start.
pub(super) struct Segment {
    reader: BufReader<File>,
    /// Where `reader` is. Seeking relative to it keeps its buffer.
    reader_position: Option<u64>,
    size: u64,
    modified: Option<SystemTime>,
    bytes: Vec<u8>,
}

impl Segment {
    pub(super) fn open(path: &Path) -> Result<Self, Damage> {
        let (reader, size) = super::open(path)?;
        Ok(Self {
            modified: modified(&reader),
            reader,
            reader_position: None,
            size,
            bytes: Vec::new(),
        })
    }

    fn read(&mut self, position: u64, len: u64) -> Result<&[u8], Damage> {
        let mut read = || {
            match self.reader_position.take() {
                Some(current) => self.reader.seek_relative(position as i64 - current as i64)?,
                None => _ = self.reader.seek(io::SeekFrom::Start(position))?,
            }
            self.bytes.clear();
            // A damaged length can ask for as much as the file has, which may not fit in memory.
            self.bytes.try_reserve_exact(len as usize)?;
            self.bytes.resize(len as usize, 0);
            self.reader.read_exact(&mut self.bytes)
        };
        read().map_err(|error| Damage::unreadable(Some(position), &error))?;
        self.reader_position = Some(position + len);
        Ok(&self.bytes)
    }

    /// The header at `position`, if the file has all of its batch.
    fn header_at(&mut self, position: u64) -> Result<Header, Damage> {
        let rest = self.size.saturating_sub(position);
        let bytes = self.read(position, rest.min(HEADER_SIZE as u64))?;
        let problem = match Header::parse(bytes) {
            Ok(Some(header)) if header.size as u64 <= rest => return Ok(header),
            Ok(Some(header)) => format!(
                "the batch at offset {} is cut off after {rest} of its {} bytes",
                header.base_offset, header.size
            ),
            Ok(None) => "the file ends inside a batch's header".into(),
            Err(_) if is_zero(bytes) => "zeros where a batch should start".into(),
            Err(error) => format!("no batch that kmirror reads starts here: {error}"),
        };
        Err(Damage::at(position, problem))
    }

    /// Whether what lies at `position` is not damage, but where a busy node writes or was about to.
    fn is_in_runway(&mut self, position: u64) -> bool {
        let (rest, step) = (self.size - position, RUNWAY_BYTES as u64);
        let has_changed = modified(&self.reader) != self.modified;
        self.size.is_multiple_of(step)
            && rest < 2 * step
            && (has_changed || self.read(position, rest).is_ok_and(is_zero))
    }

    /// Moves `position` on to the first batch that reaches `offset`, and returns its header.
    pub(super) fn seek_offset(
        &mut self,
        position: &mut u64,
        offset: i64,
    ) -> Result<Option<Header>, Damage> {
        while *position < self.size {
            let header = self.header_at(*position)?;
            if header.last_offset >= offset {
                return Ok(Some(header));
            }
            *position += header.size as u64;
        }
        Ok(None)
    }
}

fn modified(reader: &BufReader<File>) -> Option<SystemTime> {
    reader.get_ref().metadata().and_then(|metadata| metadata.modified()).ok()
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

pub(super) fn dump(path: &Path, detail: Detail, sink: &mut Sink) -> Result<(), Stop> {
    let mut segment = Segment::open(path)?;
    if let Some(starting_offset) = super::base_offset(path) {
        sink.put(Item::Segment { starting_offset })?;
    }
    let (mut position, mut next_offset) = (0, 0);
    while position < segment.size {
        let header = match segment.header_at(position) {
            Ok(header) => header,
            Err(_) if segment.is_in_runway(position) => break,
            // Without a length to trust, there is no telling where the next batch starts.
            Err(damage) => {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                sink.put(Item::InvalidEnd { bytes: segment.size - position, name: &name })?;
                return Err(damage.into());
            }
        };
        let batch = Batch { header, bytes: segment.read(position, header.size as u64)? };
        let checked = header.verify(batch.bytes);
        sink.put(Item::Batch(batch_line(&header, position, checked.is_ok())))?;
        let in_records = match detail {
            Detail::Batches => None,
            _ => dump_records(batch, detail, sink)?,
        };
        // The CRC does not cover the base offset.
        let misplaced = (header.base_offset < next_offset)
            .then(|| format!("the batch before it already reaches offset {}", next_offset - 1));
        if let Some(problem) =
            checked.err().map(|error| error.to_string()).or(misplaced).or(in_records)
        {
            let problem = format!("the batch at offset {}: {problem}", header.base_offset);
            sink.put(Item::Damage(Damage::at(position, problem)))?;
        }
        (position, next_offset) = (position + header.size as u64, header.next_offset());
    }
    Ok(())
}

fn timestamp_type(header: &Header) -> &'static str {
    if header.has_log_append_time() { "LogAppendTime" } else { "CreateTime" }
}

fn batch_line(header: &Header, position: u64, is_valid: bool) -> BatchLine {
    BatchLine {
        base_offset: header.base_offset,
        last_offset: header.last_offset,
        count: header.record_count,
        base_sequence: header.base_sequence,
        last_sequence: header.sequence_at(header.last_offset),
        producer_id: header.producer_id,
        producer_epoch: header.producer_epoch,
        partition_leader_epoch: header.leader_epoch,
        is_transactional: header.is_transactional(),
        is_control: header.is_control(),
        delete_horizon_ms: header.delete_horizon(),
        position,
        timestamp_type: timestamp_type(header),
        max_timestamp: header.max_timestamp,
        size: header.size,
        compress_codec: header.codec_name().unwrap_or("unknown"),
        crc: header.crc,
        is_valid,
    }
}

/// Dumps the records as far as they can be read, and returns the first thing that is wrong.
fn dump_records(batch: Batch, detail: Detail, sink: &mut Sink) -> Result<Option<String>, Stop> {
    let header = &batch.header;
    let (records, outcome) = match Records::of(batch).and_then(|all| Ok((all, batch.outcome()?))) {
        Ok(both) => both,
        Err(error) => return Ok(Some(error.to_string())),
    };
    let (mut count, mut problem) = (0, None);
    for record in records.iter() {
        let body = |record| match header.is_control() {
            true => Ok((record, control_body(&record, outcome)?)),
            false => Ok((record, data_body(&record, detail, &mut problem))),
        };
        match record.and_then(body) {
            Ok((record, body)) => sink.put(Item::Record(record_line(header, &record, body)))?,
            Err(error) => return Ok(problem.or(Some(error.to_string()))),
        }
        count += 1;
    }
    let miscounted = (count != header.record_count)
        .then(|| format!("it has {count} records where its header says {}", header.record_count));
    Ok(problem.or(miscounted))
}

fn record_line<'a>(header: &Header, record: &Record<'a>, body: Body<'a>) -> RecordLine<'a> {
    let size = |bytes: Option<&[u8]>| bytes.map_or(-1, |bytes| bytes.len() as i64);
    RecordLine {
        offset: record.offset,
        timestamp_type: timestamp_type(header),
        timestamp: record.timestamp,
        key_size: size(record.key),
        value_size: size(record.value),
        sequence: header.sequence_at(record.offset),
        header_keys: record.headers().map(|(key, _)| String::from_utf8_lossy(key)).collect(),
        body,
    }
}

/// Key and value both start with a version of 16 bits.
fn control_body(record: &Record, outcome: Option<Outcome>) -> Result<Body<'static>, BatchError> {
    let body = || {
        let end_txn_marker = match outcome {
            Some(Outcome::Abort) => "ABORT",
            Some(Outcome::Commit) => "COMMIT",
            None => {
                let control_type = record.key?.get(2..)?.try_get_i16().ok()?;
                return Some(Body::OtherControl { control_type });
            }
        };
        let coordinator_epoch = record.value?.get(2..)?.try_get_i32().ok()?;
        Some(Body::Marker { end_txn_marker, coordinator_epoch })
    };
    body().ok_or(BatchError::Invalid("control record"))
}

/// A record that the decoder cannot read is shown as it is, and noted in `problem`.
fn data_body<'a>(record: &Record<'a>, detail: Detail, problem: &mut Option<String>) -> Body<'a> {
    if detail == Detail::MirrorState {
        // Any JSON will do, so that the records of a later release can be read too.
        let decode =
            |bytes| Some(Content { bytes, decoded: Some(serde_json::from_slice(bytes).ok()?) });
        let (key, payload) = (record.key.and_then(decode), decode(record.value.unwrap_or(b"null")));
        if key.is_some() && payload.is_some() {
            return Body::Data { key, payload };
        }
        problem.get_or_insert_with(|| {
            format!("the record at offset {} is not the JSON of __mirror_state", record.offset)
        });
    }
    let plain = |bytes| Content { bytes, decoded: None };
    Body::Data { key: record.key.map(plain), payload: record.value.map(plain) }
}
