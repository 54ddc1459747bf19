//! Just enough of a Kafka client to give a node a topic, records and a group.

use bytes::Bytes;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    CreateTopicsRequest, OffsetCommitRequest, OffsetFetchRequest, ProduceRequest,
};
use kafka_protocol::protocol::{Request, StrBytes};

use super::CallError;
use super::remote::Remote;
use crate::config::{Address, ClientSecurity};
use crate::protocol::admin::Refusal;
use crate::protocol::{error_name, string};
use crate::{batch, clock};

/// Of each request, a version that names its topic and, for OffsetFetch, one group.
const VERSION: i16 = 7;
/// From here on, a refusal has its reason.
const PRODUCE_VERSION: i16 = 8;
const TIMEOUT_MS: i32 = 10_000;
const ACKS_ALL: i16 = -1;

/// Writes to a standalone node as Kafka's clients do, so that it can be a source in a demo or a test.
///
/// It neither batches nor retries. An application wants a real Kafka client.
#[derive(Clone, Debug)]
pub struct KafkaClient(Remote);

impl KafkaClient {
    /// Connects to the node that listens on `address`, without TLS or SASL.
    pub async fn connect(address: &Address) -> Result<Self, CallError> {
        Remote::connect(address, &ClientSecurity::default()).await.map(Self)
    }

    async fn call<R>(&self, request: R) -> Result<R::Response, CallError>
    where
        R: Request<Response: Send> + Send + 'static,
    {
        let version = if R::KEY == ProduceRequest::KEY { PRODUCE_VERSION } else { VERSION };
        self.0.with_connection(async move |node| node.call_at(&request, version).await).await
    }

    /// Creates a topic that takes writes.
    pub async fn create_topic(&self, topic: &str, partitions: i32) -> Result<(), CallError> {
        let topic = CreatableTopic::default()
            .with_name(string(topic))
            .with_num_partitions(partitions)
            .with_replication_factor(1);
        let request = CreateTopicsRequest::default().with_timeout_ms(TIMEOUT_MS);
        let answer = only(self.call(request.with_topics(vec![topic])).await?.topics)?;
        check(answer.error_code, answer.error_message)
    }

    /// Writes keys and values as one batch. It returns the first one's offset once they are synced.
    pub async fn produce(
        &self,
        topic: &str,
        partition: i32,
        records: impl IntoIterator<Item = (impl Into<Vec<u8>>, impl Into<Vec<u8>>)>,
    ) -> Result<i64, CallError> {
        let records = (records.into_iter())
            .map(|(key, value)| (Bytes::from(key.into()), Some(Bytes::from(value.into()))));
        let data = PartitionProduceData::default()
            .with_index(partition)
            .with_records(Some(batch::build(clock::now_ms(), records).into()));
        let topic = TopicProduceData::default().with_name(string(topic));
        let request = ProduceRequest::default()
            .with_acks(ACKS_ALL)
            .with_timeout_ms(TIMEOUT_MS)
            .with_topic_data(vec![topic.with_partition_data(vec![data])]);
        let answer = only(only(self.call(request).await?.responses)?.partition_responses)?;
        check(answer.error_code, answer.error_message).map(|()| answer.base_offset)
    }

    /// Stores the offset at which a group without members goes on in a partition.
    pub async fn commit(
        &self,
        group: &str,
        topic: &str,
        partition: i32,
        offset: i64,
    ) -> Result<(), CallError> {
        let place = OffsetCommitRequestPartition::default().with_partition_index(partition);
        let topic = OffsetCommitRequestTopic::default()
            .with_name(string(topic))
            .with_partitions(vec![place.with_committed_offset(offset)]);
        let request = OffsetCommitRequest::default().with_group_id(string(group));
        let topics = self.call(request.with_topics(vec![topic])).await?.topics;
        check(only(only(topics)?.partitions)?.error_code, None)
    }

    /// The offset at which a group goes on in a partition, if it has one.
    pub async fn committed(
        &self,
        group: &str,
        topic: &str,
        partition: i32,
    ) -> Result<Option<i64>, CallError> {
        let topic = OffsetFetchRequestTopic::default()
            .with_name(string(topic))
            .with_partition_indexes(vec![partition]);
        let request = OffsetFetchRequest::default().with_group_id(string(group));
        let answer = self.call(request.with_topics(Some(vec![topic]))).await?;
        check(answer.error_code, None)?;
        let answer = only(only(answer.topics)?.partitions)?;
        check(answer.error_code, None)?;
        Ok(Some(answer.committed_offset).filter(|&offset| offset >= 0))
    }
}

fn only<T>(answers: Vec<T>) -> Result<T, Refusal> {
    answers.into_iter().next().ok_or_else(|| Refusal("the node's answer is empty".into()))
}

fn check(code: i16, message: Option<StrBytes>) -> Result<(), CallError> {
    let Some(error) = code.err() else { return Ok(()) };
    let reason = message.map_or(String::new(), |reason| format!(": {reason}"));
    Err(Refusal(error_name(error) + &reason).into())
}
