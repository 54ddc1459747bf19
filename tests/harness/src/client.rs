//! The stock Java admin client and consumer, aimed at a broker or at a node.

use serde::Deserialize;
use serde_json::json;

use crate::driver::{Session, to_object};
use crate::wait::{wait_for, wait_until};
use crate::{Load, Producer, Settings};

/// A consumer's `isolation.level`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// Up to the last stable offset, without aborted records.
    Committed,
    /// Everything up to the high watermark.
    Uncommitted,
}

impl Isolation {
    /// Both levels.
    pub const BOTH: [Self; 2] = [Self::Committed, Self::Uncommitted];

    /// Kafka's spelling.
    pub fn name(self) -> &'static str {
        match self {
            Self::Committed => "read_committed",
            Self::Uncommitted => "read_uncommitted",
        }
    }
}

/// Everything that a consumer can see of a record.
///
/// Bytes appear as Latin-1 text. Anything over 200 bytes appears as its length and SHA-256.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// Its offset.
    pub offset: i64,
    /// Milliseconds since the epoch.
    pub timestamp: i64,
    /// `CreateTime` or `LogAppendTime`.
    pub timestamp_type: String,
    /// Its key.
    pub key: Option<String>,
    /// Its value.
    pub value: Option<String>,
    /// Its headers, in order.
    pub headers: Vec<(String, Option<String>)>,
    /// The leader epoch of its batch.
    pub leader_epoch: Option<i32>,
}

/// What a consumer sees of a partition, from its beginning to its end.
#[derive(Debug, Deserialize)]
pub struct View {
    /// The log start offset.
    pub start: i64,
    /// The last stable offset or the high watermark, by isolation level.
    pub end: i64,
    /// The records in between.
    pub records: Vec<Record>,
}

impl View {
    /// The offsets of the records.
    pub fn offsets(&self) -> Vec<i64> {
        self.records.iter().map(|record| record.offset).collect()
    }

    /// The values of the records, without the null ones.
    pub fn values(&self) -> Vec<&str> {
        self.records.iter().filter_map(|record| record.value.as_deref()).collect()
    }
}

/// A question for ListOffsets.
#[derive(Clone, Copy, Debug)]
pub enum OffsetSpec {
    /// The log start offset.
    Earliest,
    /// The end at an isolation level.
    Latest(Isolation),
    /// The record with the greatest timestamp.
    MaxTimestamp,
    /// The first record at or after a time.
    Time(i64),
}

/// An answer from ListOffsets.
#[derive(Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedOffset {
    /// The offset, or -1.
    pub offset: i64,
    /// The timestamp there, or -1.
    pub timestamp: i64,
    /// The leader epoch there.
    pub leader_epoch: Option<i32>,
}

/// Where a partition lives.
#[derive(Debug, Deserialize)]
pub struct Placement {
    /// The leader, if it has one.
    pub leader: Option<i32>,
    /// The replicas, preferred leader first.
    pub replicas: Vec<i32>,
    /// The replicas that are in sync.
    pub isr: Vec<i32>,
}

/// Stock Java clients for one bootstrap address. Calls return once their effect is visible.
pub struct Client {
    address: String,
    pub(crate) session: Session,
}

impl Client {
    /// Makes a client for `HOST:PORT`.
    pub fn connect(address: &str) -> Self {
        Self::connect_with(address, &[])
    }

    /// Like [`Self::connect`], with settings for the admin client.
    pub fn connect_with(address: &str, config: Settings) -> Self {
        Self { address: address.to_owned(), session: Session::open("admin", address, config) }
    }

    /// The bootstrap address.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The IDs of the brokers that are up.
    pub fn live_brokers(&self) -> Vec<i32> {
        self.session.call("liveBrokers", json!({}))
    }

    /// The cluster's ID.
    pub fn cluster_id(&self) -> String {
        self.session.call("clusterId", json!({}))
    }

    /// The names of the topics that are not internal, sorted.
    pub fn topics(&self) -> Vec<String> {
        self.session.call("listTopics", json!({}))
    }

    /// Asks for a topic by its size, as most users do. An error is the exception as text.
    pub fn try_create_topic(
        &self,
        topic: &str,
        partitions: i32,
        replication_factor: i16,
        config: Settings,
    ) -> Result<(), String> {
        let arguments = json!({
            "topic": topic,
            "partitions": partitions,
            "factor": replication_factor,
            "config": to_object(config),
        });
        self.session.try_call("createTopic", arguments)
    }

    /// Creates a topic whose partitions all live on broker 1 alone.
    pub fn create_topic(&self, topic: &str, partitions: usize, config: Settings) {
        self.create_topic_on(topic, &vec![&[1][..]; partitions], config);
    }

    /// Creates a topic with a list of replicas, leader first, for each partition.
    pub fn create_topic_on(&self, topic: &str, replicas: &[&[i32]], config: Settings) {
        let arguments =
            json!({ "topic": topic, "replicas": replicas, "config": to_object(config) });
        self.session.call::<()>("createTopic", arguments);
        self.wait_for_leaders(topic, replicas.len());
    }

    /// Grows a topic to `total` partitions.
    pub fn grow_topic(&self, topic: &str, total: usize) {
        self.session.call::<()>("growTopic", json!({ "topic": topic, "total": total }));
        self.wait_for_leaders(topic, total);
    }

    /// Deletes a topic.
    pub fn delete_topic(&self, topic: &str) {
        self.try_delete_topic(topic).expect("the topic is deleted");
        wait_until("the topic to go", || self.partition_count(topic).is_none());
    }

    /// Asks for a topic to be deleted. An error is the exception as text.
    pub fn try_delete_topic(&self, topic: &str) -> Result<(), String> {
        self.session.try_call("deleteTopic", json!({ "topic": topic }))
    }

    /// Adds or removes an ACL that denies everyone everything on a topic.
    pub fn set_topic_denied(&self, topic: &str, denied: bool) {
        self.session.call::<()>("setTopicDenied", json!({ "topic": topic, "denied": denied }));
        wait_until("the ACL to apply", || self.partition_count(topic).is_none() == denied);
    }

    /// Sets one of a topic's configs.
    pub fn set_topic_config(&self, topic: &str, key: &str, value: &str) {
        let arguments = json!({ "topic": topic, "key": key, "value": value });
        self.session.call::<()>("setTopicConfig", arguments);
        self.wait_for_topic_config(topic, key, value);
    }

    /// Puts one of a topic's configs back to its default. Unlike the other calls, it does not wait.
    pub fn delete_topic_config(&self, topic: &str, key: &str) {
        self.session.call("setTopicConfig", json!({ "topic": topic, "key": key }))
    }

    /// The value in effect for one of a topic's configs, if the key is known.
    pub fn topic_config(&self, topic: &str, key: &str) -> Option<String> {
        self.session.call("topicConfig", json!({ "topic": topic, "key": key }))
    }

    /// Waits until `value` is in effect for one of a topic's configs.
    #[track_caller]
    pub fn wait_for_topic_config(&self, topic: &str, key: &str, value: &str) {
        let what = format!("{key}={value} on {topic}");
        wait_for(&what, || self.topic_config(topic, key), |found| found.as_deref() == Some(value));
    }

    /// Moves a partition's log start up to `offset`.
    pub fn delete_records(&self, topic: &str, partition: i32, offset: i64) {
        self.try_delete_records(topic, partition, offset).expect("the records are deleted");
    }

    /// Like [`Self::delete_records`], but returns the exception as text.
    pub fn try_delete_records(
        &self,
        topic: &str,
        partition: i32,
        offset: i64,
    ) -> Result<(), String> {
        let arguments = json!({ "topic": topic, "partition": partition, "offset": offset });
        self.session.try_call("deleteRecords", arguments)
    }

    /// Limits what each of these client IDs may fetch, or with `None` lifts the limit.
    pub fn set_fetch_quota(&self, client_ids: &[String], bytes_per_second: Option<u64>) {
        self.session.call("setFetchQuota", json!({ "ids": client_ids, "rate": bytes_per_second }))
    }

    /// Where each partition of a topic lives.
    pub fn placements(&self, topic: &str) -> Vec<Placement> {
        self.session.call("describeTopic", json!({ "topic": topic }))
    }

    /// Starts moving a partition to `replicas`. Unlike the other calls, it does not wait.
    pub fn reassign(&self, topic: &str, partition: i32, replicas: &[i32]) {
        self.try_reassign(topic, partition, replicas).expect("the reassignment is accepted");
    }

    /// Like [`Self::reassign`], but returns the exception as text.
    pub fn try_reassign(
        &self,
        topic: &str,
        partition: i32,
        replicas: &[i32],
    ) -> Result<(), String> {
        let arguments = json!({ "topic": topic, "partition": partition, "replicas": replicas });
        self.session.try_call("reassign", arguments)
    }

    /// Has a partition's first replica lead. Kafka refuses until that is in sync, and once it leads.
    pub fn try_elect(&self, topic: &str, partition: i32) -> Result<(), String> {
        let arguments = json!({ "topic": topic, "partition": partition });
        self.session.try_call("electPreferredLeader", arguments)
    }

    /// Makes `leader`, which must be a replica, lead a partition.
    pub fn move_leader(&self, topic: &str, partition: i32, leader: i32) {
        let placement = || self.placements(topic).swap_remove(partition as usize);
        let mut replicas = placement().replicas;
        replicas.sort_by_key(|&replica| replica != leader);
        self.reassign(topic, partition, &replicas);
        let elect = || (self.try_elect(topic, partition).err(), placement());
        wait_for("the leader to move", elect, |(_, now)| now.leader == Some(leader));
    }

    /// Asks ListOffsets.
    pub fn list_offset(&self, topic: &str, partition: i32, spec: OffsetSpec) -> ListedOffset {
        self.try_list_offset(topic, partition, spec).expect("the offset is listed")
    }

    /// Like [`Self::list_offset`], but returns the exception as text.
    pub fn try_list_offset(
        &self,
        topic: &str,
        partition: i32,
        spec: OffsetSpec,
    ) -> Result<ListedOffset, String> {
        let (time, isolation) = match spec {
            OffsetSpec::Latest(isolation) => (-1, isolation),
            OffsetSpec::Earliest => (-2, Isolation::Uncommitted),
            OffsetSpec::MaxTimestamp => (-3, Isolation::Uncommitted),
            OffsetSpec::Time(time) => (time, Isolation::Uncommitted),
        };
        let isolation = isolation.name();
        let arguments =
            json!({ "topic": topic, "partition": partition, "time": time, "isolation": isolation });
        self.session.try_call("listOffset", arguments)
    }

    /// A partition's log start offset.
    pub fn start_offset(&self, topic: &str, partition: i32) -> i64 {
        self.list_offset(topic, partition, OffsetSpec::Earliest).offset
    }

    /// A partition's last stable offset or high watermark.
    pub fn end_offset(&self, topic: &str, partition: i32, isolation: Isolation) -> i64 {
        self.list_offset(topic, partition, OffsetSpec::Latest(isolation)).offset
    }

    /// Reads a whole partition with a new consumer.
    pub fn read(&self, topic: &str, partition: i32, isolation: Isolation) -> View {
        self.read_with(topic, partition, &[("isolation.level", isolation.name())])
    }

    /// Reads a whole partition with a new consumer that has these settings.
    pub fn read_with(&self, topic: &str, partition: i32, config: Settings) -> View {
        let arguments =
            json!({ "topic": topic, "partition": partition, "config": to_object(config) });
        self.session.call("read", arguments)
    }

    /// A new producer: idempotent, unless `config` says otherwise.
    pub fn producer(&self, config: Settings) -> Producer {
        self.try_producer(config).expect("the producer starts")
    }

    /// Like [`Self::producer`], but returns the exception as text.
    pub fn try_producer(&self, config: Settings) -> Result<Producer, String> {
        Producer::open(&self.address, config)
    }

    /// A new transactional producer.
    pub fn transactional_producer(&self, id: &str) -> Producer {
        self.producer(&[("transactional.id", id), ("transaction.timeout.ms", "600000")])
    }

    /// Writes `count` records of `record_bytes` each, spread over all partitions.
    pub fn fill(&self, topic: &str, count: u64, record_bytes: usize) {
        Load::fill(&self.address, topic, count, record_bytes);
    }

    /// Keeps writing records, spread over all partitions, until [`Load::stop`].
    pub fn start_load(&self, topic: &str, records_per_second: u64, record_bytes: usize) -> Load {
        Load::start(&self.address, topic, records_per_second, record_bytes)
    }

    fn partition_count(&self, topic: &str) -> Option<usize> {
        let placements = self.session.try_call("describeTopic", json!({ "topic": topic }));
        placements.ok().as_ref().map(Vec::<Placement>::len)
    }

    fn wait_for_leaders(&self, topic: &str, partitions: usize) {
        let listed = || self.partition_count(topic);
        wait_for("the partitions to be listed", listed, |count| *count == Some(partitions));
        // A leader is listed a moment before it serves.
        let arguments = json!({ "topic": topic, "partitions": partitions });
        let probe = || self.session.try_call::<()>("probeLeaders", arguments.clone()).err();
        wait_for("the leaders to serve", probe, Option::is_none);
    }
}
