//! Tells an idempotent producer's retry from a new batch, as Kafka's `ProducerStateManager` does.

use std::collections::{BTreeMap, VecDeque};

use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use crate::batch::Header;

/// A producer has at most this many requests in flight.
const BATCHES_KEPT: usize = 5;
/// Kafka's default `producer.id.expiration.ms`.
pub(super) const EXPIRY_MS: i64 = 24 * 3600 * 1000;

/// Where a batch was appended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placed {
    pub base_offset: i64,
    pub max_timestamp: i64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Producer {
    epoch: i16,
    seen_at_ms: i64,
    /// The first and last sequence number of each of its latest batches.
    batches: VecDeque<((i32, i32), Placed)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Producers(BTreeMap<i64, Producer>);

fn sequences(header: &Header) -> (i32, i32) {
    (header.base_sequence, header.sequence_at(header.last_offset))
}

impl Producers {
    /// Where the batch is if it has been appended before, or why it may not be.
    pub(super) fn check(&self, header: &Header) -> Result<Option<Placed>, ResponseError> {
        // An unknown producer may have expired, or have come over from the source.
        let Some(producer) = self.0.get(&header.producer_id) else { return Ok(None) };
        let expected = match header.producer_epoch.cmp(&producer.epoch) {
            std::cmp::Ordering::Less => return Err(ResponseError::InvalidProducerEpoch),
            std::cmp::Ordering::Greater => 0,
            std::cmp::Ordering::Equal => {
                if let Some(&(_, placed)) =
                    producer.batches.iter().find(|(known, _)| *known == sequences(header))
                {
                    return Ok(Some(placed));
                }
                producer
                    .batches
                    .back()
                    .map_or(0, |&((_, last), _)| last.checked_add(1).unwrap_or(0))
            }
        };
        if header.base_sequence == expected {
            Ok(None)
        } else {
            Err(ResponseError::OutOfOrderSequenceNumber)
        }
    }

    /// Forgets the producers that have long been silent. Returns whether there were any.
    pub(super) fn expire(&mut self, now_ms: i64) -> bool {
        let count = self.0.len();
        self.0.retain(|_, producer| now_ms - producer.seen_at_ms < EXPIRY_MS);
        self.0.len() < count
    }

    pub(super) fn add(&mut self, header: &Header, now_ms: i64) {
        if header.producer_id < 0 || header.is_control() {
            return;
        }
        let producer = self.0.entry(header.producer_id).or_default();
        if producer.epoch != header.producer_epoch {
            producer.batches.clear();
        } else if producer.batches.len() == BATCHES_KEPT {
            producer.batches.pop_front();
        }
        (producer.epoch, producer.seen_at_ms) = (header.producer_epoch, now_ms);
        producer.batches.push_back((
            sequences(header),
            Placed { base_offset: header.base_offset, max_timestamp: header.max_timestamp },
        ));
    }
}
