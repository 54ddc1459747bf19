//! A topic on the source, and the requests that steer and watch its copy.
//!
//! These are single requests for all partitions. Starting a tool for each would burn more CPU than
//! the copy being measured, and a request a partition would stagger the follower's start.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, FetchRequest, ListOffsetsRequest, TopicName,
};
use kmirror_harness::{Broker, Client, PATIENCE, Settings, Wire};

use crate::workload::Shape;

/// Kafka's `DEBUGGING_REPLICA_ID`, which lets a follower answer too, with its log end offset.
const DEBUGGING_REPLICA: BrokerId = BrokerId(-2);
pub const LATEST: i64 = -1;
pub const EARLIEST: i64 = -2;

/// A topic whose partitions are all led by broker 1.
#[derive(Clone)]
pub struct Topic {
    pub name: String,
    pub partitions: i32,
    /// How many partitions, from the first, get records. Only they are watched.
    pub active: i32,
    pub codec: String,
}

impl Topic {
    pub fn of(shape: &Shape) -> Self {
        Self {
            name: shape.name.to_owned(),
            partitions: shape.partitions + shape.idle_partitions,
            active: shape.partitions,
            codec: shape.codec.clone(),
        }
    }

    /// One that is not described by a [`Shape`], and is watched whole.
    pub fn named(name: &str, partitions: i32) -> Self {
        Self { name: name.to_owned(), partitions, active: partitions, codec: "none".to_owned() }
    }

    pub fn create(&self, server: &Client, config: Settings) {
        server.create_topic(&self.name, self.partitions as usize, config);
    }

    /// The directories of the active partitions in a broker's or a node's directory.
    pub fn dirs(&self, data_dir: &Path) -> Vec<PathBuf> {
        (0..self.active).map(|index| data_dir.join(format!("{}-{index}", self.name))).collect()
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
            .with_partitions((0..self.partitions).map(partition).collect());
        let request = AlterPartitionReassignmentsRequest::default().with_topics(vec![topic]);
        let response = Wire::connect(brokers[0].address()).call(0, &request);
        let answers = response.responses.iter().flat_map(|topic| &topic.partitions);
        let mut codes = answers.map(|answer| answer.error_code).chain([response.error_code]);
        match codes.find_map(ResponseError::try_from_code) {
            Some(error) => bail!("reassigning {}: {error}", self.name),
            None => Ok(()),
        }
    }

    /// The [`LATEST`] or [`EARLIEST`] offset of each active partition that `server` has so far.
    pub fn offsets(&self, server: &mut Wire, which: i64) -> BTreeMap<i32, u64> {
        let partition = |index| {
            ListOffsetsPartition::default().with_partition_index(index).with_timestamp(which)
        };
        let topic = ListOffsetsTopic::default()
            .with_name(self.wire_name())
            .with_partitions((0..self.active).map(partition).collect());
        let request = ListOffsetsRequest::default()
            .with_replica_id(DEBUGGING_REPLICA)
            .with_topics(vec![topic]);
        let answers =
            server.call(5, &request).topics.into_iter().flat_map(|topic| topic.partitions);
        answers
            .filter(|answer| answer.error_code == 0)
            .filter_map(|answer| Some((answer.partition_index, answer.offset.try_into().ok()?)))
            .collect()
    }

    /// How many records `server` has so far, if the topic starts at offset 0.
    pub fn records(&self, server: &mut Wire) -> u64 {
        self.offsets(server, LATEST).values().sum()
    }

    /// Whether `server` answers for every active partition.
    pub fn is_served(&self, server: &mut Wire) -> bool {
        self.offsets(server, LATEST).len() == self.active as usize
    }

    /// Whether `server` hands out the record at an offset.
    pub fn can_read(&self, server: &mut Wire, partition: i32, offset: u64) -> bool {
        self.read(server, partition, offset, Duration::ZERO)
    }

    /// The same for a record that may still be on its way.
    pub fn comes(&self, server: &mut Wire, partition: i32, offset: u64) -> bool {
        self.read(server, partition, offset, PATIENCE / 2)
    }

    fn read(&self, server: &mut Wire, partition: i32, offset: u64, wait: Duration) -> bool {
        let partition = FetchPartition::default()
            .with_partition(partition)
            .with_fetch_offset(offset.cast_signed())
            .with_partition_max_bytes(1);
        let topic =
            FetchTopic::default().with_topic(self.wire_name()).with_partitions(vec![partition]);
        let request = FetchRequest::default()
            .with_max_wait_ms(wait.as_millis() as i32)
            .with_min_bytes(1)
            .with_isolation_level(1)
            .with_topics(vec![topic]);
        let response = server.call(11, &request);
        let mut answers = response.responses.into_iter().flat_map(|topic| topic.partitions);
        answers.any(|answer| answer.records.is_some_and(|records| !records.is_empty()))
    }

    pub fn wire_name(&self) -> TopicName {
        TopicName(self.name.clone().into())
    }
}
