//! Record batches put together by hand, so that they can be wrong, and Produce requests for them.

use std::time::{SystemTime, UNIX_EPOCH};

use bytes::BufMut;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest, TopicName};

use crate::{PATIENCE, Wire, wait_for};

/// The last version that names topics rather than giving their IDs.
const PRODUCE_VERSION: i16 = 12;

/// Milliseconds since 1970.
pub fn now_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).expect("it is past 1970").as_millis() as i64
}

/// An uncompressed v2 batch whose header says whatever it is told to.
#[derive(Clone, Debug)]
pub struct RawBatch {
    /// Codec, timestamp type and flags.
    pub attributes: i16,
    /// The time of every record.
    pub timestamp: i64,
    /// The producer's ID and epoch, and the first sequence number.
    pub producer: (i64, i16, i32),
    /// How many records the header claims.
    pub count: i32,
    /// The header's last offset delta.
    pub last_offset_delta: i32,
    /// The key of every record.
    pub key: Option<String>,
    /// The values of the records that are really there.
    pub values: Vec<String>,
}

impl RawBatch {
    /// A valid batch without a producer.
    pub fn of(values: &[&str]) -> Self {
        Self {
            attributes: 0,
            timestamp: now_ms(),
            producer: (-1, -1, -1),
            count: values.len() as i32,
            last_offset_delta: values.len() as i32 - 1,
            key: Some("key".to_owned()),
            values: values.iter().map(ToString::to_string).collect(),
        }
    }

    /// Makes it an idempotent producer's.
    pub fn by(self, id: i64, epoch: i16, sequence: i32) -> Self {
        Self { producer: (id, epoch, sequence), ..self }
    }

    /// Its bytes, with the right length and CRC.
    pub fn encode(&self) -> Vec<u8> {
        let mut checked = Vec::new();
        checked.put_i16(self.attributes);
        checked.put_i32(self.last_offset_delta);
        checked.put_i64(self.timestamp);
        checked.put_i64(self.timestamp);
        checked.put_i64(self.producer.0);
        checked.put_i16(self.producer.1);
        checked.put_i32(self.producer.2);
        checked.put_i32(self.count);
        for (value, offset_delta) in self.values.iter().zip(0..) {
            // No attributes, and no time since the first record.
            let mut record = vec![0, 0];
            put_varint(&mut record, offset_delta);
            put_sized(&mut record, self.key.as_deref().map(str::as_bytes));
            put_sized(&mut record, Some(value.as_bytes()));
            put_varint(&mut record, 0);
            put_sized(&mut checked, Some(&record));
        }
        let (leader_epoch, magic, crc) = (-1_i32, 2, crc32c::crc32c(&checked));
        let rest =
            [&leader_epoch.to_be_bytes()[..], &[magic], &crc.to_be_bytes(), &checked].concat();
        [&0_i64.to_be_bytes()[..], &(rest.len() as i32).to_be_bytes(), &rest].concat()
    }
}

fn put_varint(buffer: &mut Vec<u8>, number: i32) {
    let mut rest = ((number << 1) ^ (number >> 31)) as u32;
    while rest >= 0x80 {
        buffer.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    buffer.push(rest as u8);
}

fn put_sized(buffer: &mut Vec<u8>, bytes: Option<&[u8]>) {
    put_varint(buffer, bytes.map_or(-1, |bytes| bytes.len() as i32));
    buffer.extend(bytes.unwrap_or_default());
}

impl Wire {
    /// Produces `records` with `acks=all`, once, and returns the partition's answer.
    pub fn produce(
        &mut self,
        topic: &str,
        partition: i32,
        records: &[u8],
    ) -> PartitionProduceResponse {
        let partition = PartitionProduceData::default()
            .with_index(partition)
            .with_records(Some(records.to_vec().into()));
        let topic = TopicProduceData::default()
            .with_name(TopicName(topic.to_owned().into()))
            .with_partition_data(vec![partition]);
        let request = ProduceRequest::default()
            .with_acks(-1)
            .with_timeout_ms(PATIENCE.as_millis() as i32)
            .with_topic_data(vec![topic]);
        self.call(PRODUCE_VERSION, &request).responses.remove(0).partition_responses.remove(0)
    }

    /// Gets an ID for an idempotent producer.
    pub fn new_producer_id(&mut self) -> i64 {
        let request = InitProducerIdRequest::default().with_transactional_id(None);
        // A broker refuses until the controller has given it a block of IDs.
        let ask = || self.call(4, &request);
        wait_for("a producer ID", ask, |answer| answer.error_code == 0).producer_id.0
    }
}
