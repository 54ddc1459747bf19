//! Batches as the simulation knows them, and a log as its consumers see it.

use std::collections::BTreeSet;

use bytes::BufMut;
use kmirror_determinism::START_MS;

use crate::batch::records::Records;
use crate::batch::{self, BatchError, Outcome};
use crate::log::{Cursor, Log, Pace, ReadRequest};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub offset: i64,
    /// No other record has it. It travels in the timestamp, which a tombstone has too.
    pub serial: usize,
    pub key: u8,
    pub is_tombstone: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Transactional,
    /// Without an outcome if a cleaner has emptied it.
    Marker(Option<Outcome>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    pub base: i64,
    pub last: i64,
    pub epoch: i32,
    pub producer: i64,
    pub kind: Kind,
    /// A marker has none.
    pub records: Vec<Record>,
}

fn put_varint(out: &mut Vec<u8>, number: i64) {
    let mut rest = (number << 1 ^ number >> 63) as u64;
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

fn put_record(out: &mut Vec<u8>, (time, offset): (i64, i64), key: &[u8], value: Option<&[u8]>) {
    let mut body = vec![0];
    [time, offset].into_iter().for_each(|delta| put_varint(&mut body, delta));
    for field in [Some(key), value] {
        put_varint(&mut body, field.map_or(-1, |bytes| bytes.len() as i64));
        body.extend(field.unwrap_or_default());
    }
    body.push(0);
    put_varint(out, body.len() as i64);
    out.extend(body);
}

impl Batch {
    /// `records` must have consecutive offsets.
    pub fn of(records: Vec<Record>, producer: i64, kind: Kind) -> Self {
        let (base, last) = (records[0].offset, records[records.len() - 1].offset);
        Self { base, last, epoch: 0, producer, kind, records }
    }

    /// It shares no code with the engine, and keeps the gaps that compaction leaves.
    pub fn encode(&self) -> Vec<u8> {
        let (mut body, is_marker) = (Vec::new(), matches!(self.kind, Kind::Marker(_)));
        body.put_u16(u16::from(self.kind != Kind::Plain) << 4 | u16::from(is_marker) << 5);
        body.put_i32((self.last - self.base) as i32);
        body.put_i64(START_MS);
        body.put_i64(START_MS + self.records.last().map_or(0, |record| record.serial as i64));
        body.put_i64(self.producer);
        body.put_i16(if self.producer < 0 { -1 } else { 0 });
        body.put_i32(if self.producer < 0 || is_marker { -1 } else { 0 });
        body.put_i32(self.records.len() as i32 + i32::from(is_marker));
        if let Kind::Marker(Some(outcome)) = self.kind {
            put_record(&mut body, (0, 0), &[0, 0, 0, outcome as u8], Some(&[0; 6]));
        }
        for &Record { offset, serial, key, is_tombstone } in &self.records {
            let value = (!is_tombstone).then_some(&[0; 60][..]);
            put_record(&mut body, (serial as i64, offset - self.base), &[key], value);
        }
        let mut out = Vec::new();
        out.put_i64(self.base);
        out.put_i32(body.len() as i32 + 9);
        out.put_i32(self.epoch);
        out.put_u8(2);
        out.put_u32(crc32c::crc32c(&body));
        [out, body].concat()
    }

    pub fn decode_all(bytes: &[u8]) -> Result<Vec<Self>, String> {
        let all = batch::batches(bytes).map(|batch| Self::decode(batch?));
        all.collect::<Result<_, _>>().map_err(|error| format!("a batch cannot be read: {error}"))
    }

    fn decode(batch: batch::Batch<'_>) -> Result<Self, BatchError> {
        let (header, mut records) = (batch.header, Vec::new());
        header.verify(batch.bytes)?;
        for record in Records::of(batch)?.iter().filter(|_| !header.is_control()) {
            let record = record?;
            records.push(Record {
                offset: record.offset,
                serial: (record.timestamp - START_MS) as usize,
                key: record.key.map_or(0, |key| key[0]),
                is_tombstone: record.value.is_none(),
            });
        }
        Ok(Self {
            base: header.base_offset,
            last: header.last_offset,
            epoch: header.leader_epoch,
            producer: header.producer_id,
            kind: match (header.is_control(), header.is_transactional()) {
                (true, _) => Kind::Marker(batch.outcome()?),
                (false, true) => Kind::Transactional,
                (false, false) => Kind::Plain,
            },
            records,
        })
    }
}

/// One partition at one moment.
#[derive(Debug, Default)]
pub struct Snapshot {
    pub start: i64,
    pub stable: i64,
    pub end: i64,
    pub batches: Vec<Batch>,
    /// What a `read_committed` consumer gets.
    pub committed: Vec<Record>,
}

impl Snapshot {
    /// Reads as the Java consumer does, with the aborted transactions that each answer lists.
    pub fn of(log: &Log) -> Result<Self, String> {
        let bounds = log.bounds();
        let (start, stable, end) = (bounds.start, bounds.stable, bounds.end);
        let mut snapshot = Self { start, stable, end, ..Self::default() };
        let (mut offset, mut cursor) = (start, Cursor::default());
        while offset < end {
            let committed = offset < stable;
            let request = ReadRequest { offset, max_bytes: 1 << 16, at_least_one: true, committed };
            let read = log.read(request, &mut cursor, Pace::Patient);
            let mut read = read.map_err(|error| format!("offset {offset}: {error}"))?;
            if read.records.is_empty() {
                // Compaction can leave a gap that lasts up to either end.
                offset = if committed { stable } else { end };
                continue;
            }
            let mut aborting = BTreeSet::new();
            for batch in Batch::decode_all(&read.records)? {
                let begun = read.aborted.extract_if(.., |one| one.first_offset <= batch.last);
                aborting.extend(begun.map(|one| one.producer_id));
                if batch.kind == Kind::Marker(Some(Outcome::Abort)) {
                    aborting.remove(&batch.producer);
                }
                if committed && (batch.kind == Kind::Plain || !aborting.contains(&batch.producer)) {
                    snapshot
                        .committed
                        .extend(batch.records.iter().filter(|one| one.offset >= start));
                }
                snapshot.batches.push(batch);
            }
            offset = read.next_offset;
        }
        Ok(snapshot)
    }

    /// What a `read_uncommitted` consumer gets.
    pub fn records(&self) -> impl Iterator<Item = &Record> {
        let all = self.batches.iter().flat_map(|batch| &batch.records);
        all.filter(|record| record.offset >= self.start)
    }
}
