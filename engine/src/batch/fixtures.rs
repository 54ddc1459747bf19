//! Batches for tests, encoded by kafka-protocol.

use bytes::Bytes;

use super::{Outcome, build};

/// Describes a batch. Its records have the timestamp `1000 + offset` unless one is set.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub base_offset: i64,
    pub count: i64,
    pub value_size: usize,
    pub epoch: i32,
    pub producer_id: i64,
    pub transactional: bool,
    pub outcome: Option<Outcome>,
    pub timestamp: Option<i64>,
    /// The first record's key. The others count up from it.
    pub key: u8,
    pub tombstones: bool,
}

pub fn plain(base_offset: i64, count: i64) -> Sample {
    Sample {
        base_offset,
        count,
        value_size: 100,
        epoch: 0,
        producer_id: -1,
        transactional: false,
        outcome: None,
        timestamp: None,
        key: 0,
        tombstones: false,
    }
}

pub fn transactional(base_offset: i64, count: i64, producer_id: i64) -> Sample {
    Sample { producer_id, transactional: true, ..plain(base_offset, count) }
}

pub fn marker(offset: i64, producer_id: i64, outcome: Outcome) -> Sample {
    Sample { outcome: Some(outcome), value_size: 6, ..transactional(offset, 1, producer_id) }
}

impl Sample {
    pub fn bytes(&self) -> Vec<u8> {
        let key = |index| {
            Bytes::from(vec![
                0,
                0,
                0,
                self.outcome.map_or(self.key.wrapping_add(index as u8), |outcome| outcome as u8),
            ])
        };
        let entry = |index| {
            (key(index), (!self.tombstones).then(|| vec![index as u8; self.value_size].into()))
        };
        let mut records = build::records(self.base_offset, 0, (0..self.count).map(entry));
        for record in &mut records {
            record.timestamp = self.timestamp.unwrap_or(1000 + record.offset);
            record.partition_leader_epoch = self.epoch;
            record.producer_id = self.producer_id;
            record.transactional = self.transactional;
            record.control = self.outcome.is_some();
        }
        build::encode(&records)
    }
}

pub fn concatenate(samples: &[Sample]) -> Vec<u8> {
    samples.iter().flat_map(Sample::bytes).collect()
}
