//! Makes the few batches that kmirror writes itself.

use bytes::Bytes;
use kafka_protocol::records::{
    Compression, Record, RecordBatchEncoder, RecordEncodeOptions, TimestampType,
};

/// A record to be written.
pub struct NewRecord {
    /// The key.
    pub key: Bytes,
    /// The value, or `None` for a tombstone.
    pub value: Option<Bytes>,
    /// The key of a header without a value.
    pub header: Option<&'static str>,
}

impl From<(Bytes, Option<Bytes>)> for NewRecord {
    fn from((key, value): (Bytes, Option<Bytes>)) -> Self {
        Self { key, value, header: None }
    }
}

/// One uncompressed batch, with no producer.
pub fn build(timestamp: i64, entries: impl IntoIterator<Item = impl Into<NewRecord>>) -> Vec<u8> {
    encode(&records(0, timestamp, entries))
}

/// As [`build`], from an idempotent producer whose first record here has `sequence`.
pub fn build_sequenced(
    timestamp: i64,
    (producer_id, sequence): (i64, i32),
    entries: impl IntoIterator<Item = impl Into<NewRecord>>,
) -> Vec<u8> {
    let sequenced = |record: Record| Record {
        producer_id,
        producer_epoch: 0,
        sequence: sequence.wrapping_add(record.offset as i32),
        ..record
    };
    encode(&records(0, timestamp, entries).into_iter().map(sequenced).collect::<Vec<_>>())
}

/// The marker that aborts a producer's open transaction.
pub fn abort_marker(timestamp: i64, producer_id: i64, producer_epoch: i16) -> Vec<u8> {
    // The key is version 0 and type 0. The value is version 0 and coordinator epoch 0.
    let entry = (Bytes::from_static(&[0; 4]), Some(Bytes::from_static(&[0; 6])));
    let marker = |record| Record {
        transactional: true,
        control: true,
        producer_id,
        producer_epoch,
        ..record
    };
    encode(&records(0, timestamp, [entry]).into_iter().map(marker).collect::<Vec<_>>())
}

pub(super) fn records(
    base_offset: i64,
    timestamp: i64,
    entries: impl IntoIterator<Item = impl Into<NewRecord>>,
) -> Vec<Record> {
    let record = |(index, NewRecord { key, value, header }): (i32, _)| Record {
        transactional: false,
        control: false,
        delete_horizon: false,
        partition_leader_epoch: 0,
        producer_id: -1,
        producer_epoch: -1,
        timestamp_type: TimestampType::Creation,
        offset: base_offset + i64::from(index),
        // The encoder starts a new batch wherever the sequence does not count up with the offset.
        sequence: index - 1,
        timestamp,
        key: Some(key),
        value,
        headers: header.map(|key| (key.into(), None)).into_iter().collect(),
    };
    (0..).zip(entries.into_iter().map(Into::into)).map(record).collect()
}

pub(super) fn encode(records: &[Record]) -> Vec<u8> {
    let mut bytes = bytes::BytesMut::new();
    let options = RecordEncodeOptions { version: 2, compression: Compression::None };
    RecordBatchEncoder::encode(&mut bytes, records, &options).expect("our own records fit a batch");
    bytes.into()
}
