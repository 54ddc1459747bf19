//! Reads a small topic whole.

use bytes::Bytes;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};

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
            let partition = FetchPartition::default()
                .with_current_leader_epoch(leader.epoch)
                .with_fetch_offset(from)
                .with_partition_max_bytes(FETCH_BYTES);
            let asked =
                FetchTopic::default().with_topic(string(topic)).with_partitions(vec![partition]);
            let request =
                FetchRequest::default().with_max_bytes(FETCH_BYTES).with_topics(vec![asked]);
            let response = self
                .call_at(&request, self.version::<FetchRequest>()?.min(FETCH_TOPIC_IDS - 1))
                .await?;
            let answer = response.responses.into_iter().flat_map(|topic| topic.partitions).next();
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

    /// What a response says about its one partition, given with its error code.
    pub fn answered<T>(&self, answer: Option<(i16, T)>) -> Result<T, ClientError> {
        let (code, answer) =
            answer.ok_or_else(|| self.error(Malformed("it has no partition".into())))?;
        code.err().map_or(Ok(answer), |code| Err(self.error(Cause::Code(code))))
    }
}
