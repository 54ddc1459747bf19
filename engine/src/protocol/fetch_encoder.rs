//! Encodes a Fetch response around its record sets, which stay in the mapped segments.
//!
//! kafka-protocol's encoder would copy them. A test holds this one to the same bytes.

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::FetchResponse;
use kafka_protocol::messages::fetch_response::PartitionData;

use super::frame::SIZE_LEN;
use super::{FETCH_FLEXIBLE, FETCH_TOPIC_IDS};

/// The frame of `response`, in parts to be sent one after the other.
///
/// Of the tagged fields only the diverging epoch is written: a single node has no other leader or
/// snapshot to point to.
pub fn encode_fetch_response(
    correlation_id: i32,
    response: &FetchResponse,
    version: i16,
) -> Vec<Bytes> {
    let mut out = Parts { done: vec![Bytes::new()], open: BytesMut::with_capacity(512), version };
    out.open.put_i32(correlation_id);
    out.no_tags();
    out.open.put_i32(response.throttle_time_ms);
    if version >= 7 {
        out.open.put_i16(response.error_code);
        out.open.put_i32(response.session_id);
    }
    out.len(Some(response.responses.len()));
    for topic in &response.responses {
        if version >= FETCH_TOPIC_IDS {
            out.open.put_slice(topic.topic_id.as_bytes());
        } else {
            match out.flexible() {
                true => out.len(Some(topic.topic.len())),
                false => out.open.put_u16(topic.topic.len() as u16),
            }
            out.open.put_slice(topic.topic.as_bytes());
        }
        out.len(Some(topic.partitions.len()));
        topic.partitions.iter().for_each(|partition| out.partition(partition));
        out.no_tags();
    }
    out.no_tags();

    let Parts { mut done, open, .. } = out;
    done.push(open.freeze());
    let size: [u8; SIZE_LEN] = (done.iter().map(Bytes::len).sum::<usize>() as u32).to_be_bytes();
    done[0] = Bytes::copy_from_slice(&size);
    done
}

struct Parts {
    done: Vec<Bytes>,
    open: BytesMut,
    version: i16,
}

impl Parts {
    fn flexible(&self) -> bool {
        self.version >= FETCH_FLEXIBLE
    }

    fn partition(&mut self, partition: &PartitionData) {
        self.open.put_i32(partition.partition_index);
        self.open.put_i16(partition.error_code);
        self.open.put_i64(partition.high_watermark);
        self.open.put_i64(partition.last_stable_offset);
        if self.version >= 5 {
            self.open.put_i64(partition.log_start_offset);
        }
        self.len(partition.aborted_transactions.as_ref().map(Vec::len));
        for aborted in partition.aborted_transactions.iter().flatten() {
            self.open.put_i64(aborted.producer_id.0);
            self.open.put_i64(aborted.first_offset);
            self.no_tags();
        }
        if self.version >= 11 {
            self.open.put_i32(partition.preferred_read_replica.0);
        }
        self.len(partition.records.as_ref().map(Bytes::len));
        if let Some(records) = partition.records.as_ref().filter(|records| !records.is_empty()) {
            self.done.extend([self.open.split().freeze(), records.clone()]);
        }
        let diverging = &partition.diverging_epoch;
        if self.flexible() && diverging.end_offset >= 0 {
            // One field, with tag 0 and 13 bytes.
            self.open.put_slice(&[1, 0, 13]);
            self.open.put_i32(diverging.epoch);
            self.open.put_i64(diverging.end_offset);
        }
        // This ends either the diverging epoch or the partition.
        self.no_tags();
    }

    fn len(&mut self, len: Option<usize>) {
        if !self.flexible() {
            return self.open.put_i32(len.map_or(-1, |len| len as i32));
        }
        let mut value = len.map_or(0, |len| len + 1);
        while value >= 0x80 {
            self.open.put_u8(value as u8 | 0x80);
            value >>= 7;
        }
        self.open.put_u8(value as u8);
    }

    fn no_tags(&mut self) {
        if self.flexible() {
            self.open.put_u8(0);
        }
    }
}
