//! A topic on the source, and the requests that steer and watch its copy.
//!
//! These are single requests for all partitions. Starting a tool for each would burn more CPU than
//! the copy being measured, and a request a partition would stagger the follower's start.

use std::ops::Range;

use anyhow::{Result, bail};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, ListOffsetsRequest, TopicName,
};
use kmirror_harness::{Broker, Client, Wire};

pub const PARTITIONS: Range<i32> = 0..16;

/// Kafka's `DEBUGGING_REPLICA_ID`, which lets a follower answer too, with its log end offset.
const DEBUGGING_REPLICA: BrokerId = BrokerId(-2);
const LATEST_TIMESTAMP: i64 = -1;

/// A topic whose partitions are all led by broker 1.
pub struct Topic {
    pub name: String,
}

impl Topic {
    pub fn create(source: &Broker, name: &str) -> Self {
        Client::connect(source.address()).create_topic(name, PARTITIONS.len(), &[]);
        Self { name: name.to_owned() }
    }

    /// Starts moving every partition to exactly these brokers, the source first.
    pub fn reassign(&self, brokers: &[&Broker]) -> Result<()> {
        let replicas: Vec<_> = brokers.iter().map(|broker| BrokerId(broker.id())).collect();
        let partition = |index| {
            ReassignablePartition::default()
                .with_partition_index(index)
                .with_replicas(Some(replicas.clone()))
        };
        let topic = ReassignableTopic::default()
            .with_name(self.wire_name())
            .with_partitions(PARTITIONS.map(partition).collect());
        let request = AlterPartitionReassignmentsRequest::default().with_topics(vec![topic]);
        let response = Wire::connect(brokers[0].address()).call(0, &request);
        let answers = response.responses.iter().flat_map(|topic| &topic.partitions);
        let mut codes = answers.map(|answer| answer.error_code).chain([response.error_code]);
        match codes.find_map(ResponseError::try_from_code) {
            Some(error) => bail!("reassigning {}: {error}", self.name),
            None => Ok(()),
        }
    }

    /// The end offset of each partition that `server` has so far.
    pub fn end_offsets(&self, server: &mut Wire) -> Vec<u64> {
        let partition = |index| {
            ListOffsetsPartition::default()
                .with_partition_index(index)
                .with_timestamp(LATEST_TIMESTAMP)
        };
        let topic = ListOffsetsTopic::default()
            .with_name(self.wire_name())
            .with_partitions(PARTITIONS.map(partition).collect());
        let request = ListOffsetsRequest::default()
            .with_replica_id(DEBUGGING_REPLICA)
            .with_topics(vec![topic]);
        let answers =
            server.call(5, &request).topics.into_iter().flat_map(|topic| topic.partitions);
        answers
            .filter(|answer| answer.error_code == 0)
            .filter_map(|answer| answer.offset.try_into().ok())
            .collect()
    }

    fn wire_name(&self) -> TopicName {
        TopicName(self.name.clone().into())
    }
}
