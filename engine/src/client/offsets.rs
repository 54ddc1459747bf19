//! ListOffsets, for many partitions of one leader.

use std::collections::{BTreeMap, HashMap};

use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{ListOffsetsRequest, ListOffsetsResponse};

use super::{ClientError, Connection, Leader, explain};
use crate::id::TopicPartition;
use crate::protocol::{CONSUMER, string};

/// An answer for each partition, or why there is none.
pub struct Answers<T>(HashMap<TopicPartition, Result<T, String>>);

impl<T: Clone> Answers<T> {
    /// From each partition's topic, number, error code and answer.
    pub fn collect<'a>(answers: impl Iterator<Item = (&'a str, i32, i16, T)>) -> Self {
        let entry = |(topic, partition, error_code, answer): (&str, _, i16, _)| {
            (
                TopicPartition { topic: topic.into(), partition },
                error_code.err().map_or(Ok(answer), |code| Err(explain(code))),
            )
        };
        Self(answers.map(entry).collect())
    }

    pub fn get(&self, partition: &TopicPartition) -> Result<T, String> {
        self.0
            .get(partition)
            .cloned()
            .unwrap_or_else(|| Err("the source leaves the partition out of its answer".into()))
    }
}

impl Answers<i64> {
    /// For each partition, the lesser of two answers.
    pub fn least(self, other: &Self) -> Self {
        let both = self.0.into_iter().map(|(partition, offset)| {
            let least = offset.and_then(|offset| Ok(offset.min(other.get(&partition)?)));
            (partition, least)
        });
        Self(both.collect())
    }
}

/// `items` under the names of their topics, as requests list them.
pub fn by_topic<'a, T>(
    items: impl Iterator<Item = (&'a TopicPartition, T)>,
) -> BTreeMap<&'a str, Vec<T>> {
    let mut topics: BTreeMap<_, Vec<_>> = BTreeMap::new();
    items.for_each(|(partition, item)| topics.entry(&*partition.topic).or_default().push(item));
    topics
}

impl Connection {
    /// The offset that `timestamp` stands for in each partition.
    pub async fn list_offsets(
        &mut self,
        asked: &[(TopicPartition, Leader)],
        timestamp: i64,
    ) -> Result<Answers<i64>, ClientError> {
        let response = self.list_offsets_as(CONSUMER, asked, timestamp).await?;
        Ok(Answers::collect(response.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|answer| {
                (topic.name.as_str(), answer.partition_index, answer.error_code, answer.offset)
            })
        })))
    }

    /// As [`Connection::list_offsets`], with the whole response that `replica_id` gets.
    pub async fn list_offsets_as(
        &mut self,
        replica_id: i32,
        asked: &[(TopicPartition, Leader)],
        timestamp: i64,
    ) -> Result<ListOffsetsResponse, ClientError> {
        let partitions = asked.iter().map(|(partition, leader)| {
            let ask = ListOffsetsPartition::default().with_partition_index(partition.partition);
            (partition, ask.with_current_leader_epoch(leader.epoch).with_timestamp(timestamp))
        });
        let topics = by_topic(partitions).into_iter().map(|(name, asks)| {
            ListOffsetsTopic::default().with_name(string(name)).with_partitions(asks)
        });
        let request = ListOffsetsRequest::default()
            .with_replica_id(replica_id.into())
            .with_timeout_ms(self.request_timeout.as_millis() as i32)
            .with_topics(topics.collect());
        self.call(&request).await
    }
}
