//! One of the demo's nodes, and just enough of a Kafka client to use its topic.

use anyhow::{Context, bail, ensure};
use bytes::{Bytes, BytesMut};
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{
    CreateTopicsRequest, FetchRequest, MetadataRequest, OffsetCommitRequest, OffsetFetchRequest,
    ProduceRequest, TopicName,
};
use kafka_protocol::protocol::StrBytes;
use kafka_protocol::records::{
    Compression, Record, RecordBatchDecoder, RecordBatchEncoder, RecordEncodeOptions, TimestampType,
};
use kmirror_engine::{Address, AdminClient, Node, NodeConfig, Properties};
use tempfile::TempDir;

pub const TOPIC: &str = "orders";
pub const GROUP: &str = "billing";

const TIMEOUT_MS: i32 = 10_000;
const FETCH_BYTES: i32 = 1 << 20;
const ACKS_ALL: i16 = -1;

/// A record, as a consumer sees it.
#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    pub offset: i64,
    pub timestamp: i64,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
}

/// A node on a free loopback port. Dropping it leaves nothing behind.
pub struct Site {
    pub address: Address,
    pub client: AdminClient,
    node: Node,
    // Last, so that the node has stopped when its files go.
    directory: TempDir,
}

impl Site {
    pub async fn start() -> anyhow::Result<Self> {
        let directory = TempDir::with_prefix("kmirror-demo-")
            .context("cannot make a temporary directory; set TMPDIR")?;
        let path = directory.path().to_str().context("TMPDIR is not UTF-8")?;
        let settings = [("log.dirs", path), ("listeners", "127.0.0.1:0"), ("mirror.shards", "1")];
        let node = Node::start(NodeConfig::new(&Properties::from_iter(settings))?, None)?;
        let address =
            Address { host: node.address().ip().to_string(), port: node.address().port() };
        Ok(Self { client: AdminClient::connect(&address).await?, address, node, directory })
    }

    /// Stops the node and removes its files.
    pub fn stop(self) -> anyhow::Result<()> {
        self.node.stop()?;
        Ok(self.directory.close()?)
    }

    pub async fn create_topic(&mut self, partitions: usize) -> anyhow::Result<()> {
        let topic = CreatableTopic::default()
            .with_name(name())
            .with_num_partitions(partitions as i32)
            .with_replication_factor(1);
        let request =
            CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(TIMEOUT_MS);
        let answer = only(self.client.request(&request).await?.topics)?;
        check(answer.error_code, answer.error_message).context("cannot create the topic")
    }

    /// Produce and Fetch name a topic by its ID.
    async fn topic(&mut self) -> anyhow::Result<MetadataResponseTopic> {
        let asked = MetadataRequestTopic::default().with_name(Some(name()));
        let request = MetadataRequest::default().with_topics(Some(vec![asked]));
        let topic = only(self.client.request(&request).await?.topics)?;
        check(topic.error_code, None).context("cannot find the topic")?;
        Ok(topic)
    }

    /// Sends `entries` as one batch. The answer may be a refusal.
    pub async fn produce(
        &mut self,
        partition: i32,
        entries: &[Entry],
    ) -> anyhow::Result<PartitionProduceResponse> {
        let data = PartitionProduceData::default()
            .with_index(partition)
            .with_records(Some(encode(entries)?));
        let topic = TopicProduceData::default()
            .with_topic_id(self.topic().await?.topic_id)
            .with_partition_data(vec![data]);
        let request = ProduceRequest::default()
            .with_acks(ACKS_ALL)
            .with_timeout_ms(TIMEOUT_MS)
            .with_topic_data(vec![topic]);
        only(only(self.client.request(&request).await?.responses)?.partition_responses)
    }

    /// Stores the offset at which the group goes on in a partition.
    pub async fn commit(&mut self, partition: i32, offset: i64) -> anyhow::Result<()> {
        let position = OffsetCommitRequestPartition::default()
            .with_partition_index(partition)
            .with_committed_offset(offset);
        let topic = OffsetCommitRequestTopic::default()
            .with_name(name())
            .with_topic_id(self.topic().await?.topic_id)
            .with_partitions(vec![position]);
        let request = OffsetCommitRequest::default()
            .with_group_id(StrBytes::from_static_str(GROUP).into())
            .with_topics(vec![topic]);
        let answer = only(only(self.client.request(&request).await?.topics)?.partitions)?;
        check(answer.error_code, None).context("a commit failed")
    }

    /// The offset at which the group goes on in a partition, if it has one.
    pub async fn committed(&mut self, partition: i32) -> anyhow::Result<Option<i64>> {
        let group = OffsetFetchRequestGroup::default()
            .with_group_id(StrBytes::from_static_str(GROUP).into())
            .with_topics(None);
        let request = OffsetFetchRequest::default().with_groups(vec![group]);
        let answer = only(self.client.request(&request).await?.groups)?;
        check(answer.error_code, None).context("cannot read the group's offsets")?;
        let mut commits = answer.topics.iter().flat_map(|topic| &topic.partitions);
        let commit = commits.find(|commit| commit.partition_index == partition);
        Ok(commit.map(|commit| commit.committed_offset))
    }

    /// The records of a partition, from the offset `from` to its end.
    pub async fn read(&mut self, partition: i32, from: i64) -> anyhow::Result<Vec<Entry>> {
        let topic = FetchTopic::default().with_topic_id(self.topic().await?.topic_id);
        let mut entries: Vec<Entry> = Vec::new();
        let next = |entries: &[Entry]| entries.last().map_or(from, |last| last.offset + 1);
        loop {
            let offset = next(&entries);
            let asked = FetchPartition::default()
                .with_partition(partition)
                .with_fetch_offset(offset)
                .with_partition_max_bytes(FETCH_BYTES);
            let request = FetchRequest::default()
                .with_topics(vec![topic.clone().with_partitions(vec![asked])]);
            let answer = only(only(self.client.request(&request).await?.responses)?.partitions)?;
            check(answer.error_code, None).context("a read failed")?;
            let batches = RecordBatchDecoder::decode_all(&mut answer.records.unwrap_or_default())?;
            entries.extend(batches.into_iter().flat_map(|batch| batch.records).map(
                |Record { offset, timestamp, key, value, .. }| Entry {
                    offset,
                    timestamp,
                    key,
                    value,
                },
            ));
            if next(&entries) >= answer.high_watermark {
                // The first batch comes whole.
                entries.retain(|entry| entry.offset >= from);
                return Ok(entries);
            }
            ensure!(next(&entries) > offset, "a read at offset {offset} gave nothing");
        }
    }
}

fn name() -> TopicName {
    StrBytes::from_static_str(TOPIC).into()
}

fn only<T>(answers: Vec<T>) -> anyhow::Result<T> {
    answers.into_iter().next().context("the node's answer is empty")
}

/// Fails if `code` is one of Kafka's errors.
pub fn check(code: i16, message: Option<StrBytes>) -> anyhow::Result<()> {
    match (code.err(), message) {
        (None, _) => Ok(()),
        (Some(error), None) => bail!("{error}"),
        (Some(error), Some(message)) => bail!("{error}: {message}"),
    }
}

/// A batch with no producer ID. The node gives it its offsets.
fn encode(entries: &[Entry]) -> anyhow::Result<Bytes> {
    let record = |(delta, entry): (i32, &Entry)| Record {
        offset: delta.into(),
        timestamp: entry.timestamp,
        key: entry.key.clone(),
        value: entry.value.clone(),
        // Counting from -1 keeps the records in one batch, whose base sequence is "none".
        sequence: delta - 1,
        headers: Default::default(),
        timestamp_type: TimestampType::Creation,
        producer_id: -1,
        producer_epoch: -1,
        partition_leader_epoch: -1,
        transactional: false,
        control: false,
        delete_horizon: false,
    };
    let records: Vec<_> = (0..).zip(entries).map(record).collect();
    let mut bytes = BytesMut::new();
    let options = RecordEncodeOptions { version: 2, compression: Compression::None };
    RecordBatchEncoder::encode(&mut bytes, &records, &options)?;
    Ok(bytes.freeze())
}
