//! Reads one partition, or a small topic whole.

use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;

use super::{Cause, ClientError, Connection, Leader};
use crate::batch;
use crate::id::TopicPartition;
use crate::protocol::frame::Malformed;
use crate::protocol::{CONSUMER, FETCH_TOPIC_IDS, LATEST, string};

const FETCH_BYTES: i32 = 8 << 20;

impl Connection {
    /// The batches of a topic's first partition from the offset `from` on, with all that has been
    /// acknowledged. Each piece can end in a batch that is cut off.
    pub async fn read_to_end(
        &mut self,
        topic: &str,
        leader: Leader,
        mut from: i64,
    ) -> Result<Vec<Bytes>, ClientError> {
        // Unlike Fetch, this fails while a new leader's high watermark is lower than the old one's.
        let asked = [(TopicPartition { topic: topic.into(), partition: 0 }, leader)];
        let ends = self.list_offsets_as(CONSUMER, &asked, LATEST).await?.topics;
        let end = ends
            .iter()
            .flat_map(|topic| &topic.partitions)
            .next()
            .map(|end| (end.error_code, end.offset));
        let (end, mut pieces) = (self.answered(end)?, Vec::new());
        while from < end {
            let (answer, _) = self.fetch_one(&asked[0].0, leader, from, FETCH_BYTES).await?;
            let records = self
                .answered(answer.map(|answer| (answer.error_code, answer.records)))?
                .unwrap_or_default();
            let last = batch::batches(&records).map_while(Result::ok).last();
            from = last
                .ok_or_else(|| self.error(Malformed(format!("it has no batch at offset {from}"))))?
                .header
                .next_offset();
            pieces.push(records);
        }
        Ok(pieces)
    }

    /// Fetches as a `read_uncommitted` consumer, without a session or a wait. Also returns for how long the
    /// broker wants to be left alone.
    pub async fn fetch_one(
        &mut self,
        name: &TopicPartition,
        leader: Leader,
        offset: i64,
        max_bytes: i32,
    ) -> Result<(Option<PartitionData>, Duration), ClientError> {
        let partition = FetchPartition::default()
            .with_partition(name.partition)
            .with_current_leader_epoch(leader.epoch)
            .with_fetch_offset(offset)
            .with_partition_max_bytes(max_bytes);
        let asked =
            FetchTopic::default().with_topic(string(&name.topic)).with_partitions(vec![partition]);
        let request = FetchRequest::default().with_max_bytes(max_bytes).with_topics(vec![asked]);
        let version = self.version::<FetchRequest>()?.min(FETCH_TOPIC_IDS - 1);
        let response = self.call_at(&request, version).await?;
        let wait = Duration::from_millis(response.throttle_time_ms.max(0) as u64);
        Ok((response.responses.into_iter().flat_map(|topic| topic.partitions).next(), wait))
    }

    /// What a response says about its one partition, given with its error code.
    pub fn answered<T>(&self, answer: Option<(i16, T)>) -> Result<T, ClientError> {
        let (code, answer) =
            answer.ok_or_else(|| self.error(Malformed("it has no partition".into())))?;
        code.err().map_or(Ok(answer), |code| Err(self.error(Cause::Code(code))))
    }
}
