//! A node in this process, on a disk whose syncs are watched, and all that its clients can see of it.

use std::collections::BTreeMap;

use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::{
    FetchRequest, GroupId, ListOffsetsRequest, MetadataRequest, OffsetFetchRequest, TopicName,
};
use kafka_protocol::records::RecordBatchDecoder;
use kmirror_engine::admin::{AdminCall, DescribeMirrors};
use kmirror_engine::{Node, NodeConfig, PartitionState, Users, Wait};
use kmirror_harness::{RawBatch, Wire};
use kmirror_io::power::Disk;

use crate::checks::is_on_disk;
use crate::guarded::acls_of;

pub const GROUP: &str = "power-loss";
pub const USER: &str = "reader";
/// What a marker is listed as.
pub const MARKER: &str = "marker";

pub struct Site {
    pub wire: Wire,
    node: Node,
    pub users: Users,
    pub disk: Disk,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    /// The state and the last mirrored offset in each row of `describe`.
    pub mirrors: Vec<(PartitionState, Option<i64>)>,
    /// The offsets and values in each topic's one partition.
    pub topics: BTreeMap<String, Vec<(i64, String)>>,
    pub commits: BTreeMap<String, i64>,
    pub acls: Vec<String>,
    pub users: Vec<String>,
    /// Which of the values that get cut have been saved.
    pub saved: Vec<&'static str>,
}

impl Site {
    pub fn start(disk: Disk) -> Self {
        let directory = disk.path().join("data");
        let settings = [
            ("log.dirs", directory.to_str().unwrap()),
            // Only a node that can tell its clients apart takes ACLs.
            ("listeners", "127.0.0.1:0,SASL_PLAINTEXT://127.0.0.1:0"),
            ("sasl.enabled.mechanisms", "PLAIN"),
            ("super.users", "User:ANONYMOUS"),
            ("mirror.shards", "1"),
            ("log.segment.bytes", "1024"),
            // A routine sync would cover up for one that is missing.
            ("log.flush.interval.ms", "3600000"),
        ];
        let config = NodeConfig::new(&settings.into_iter().collect()).unwrap();
        let users = Users::of(&config);
        let node = Node::start(config, None).expect("the node starts");
        Self { wire: Wire::connect(&node.address().unwrap().to_string()), node, users, disk }
    }

    pub fn call<C: AdminCall>(&self, call: &C) -> C::Response {
        self.node.admin().call(call).wait().unwrap()
    }

    /// Returns the offset, if the write is acknowledged.
    pub fn write(&mut self, topic: &str, value: &str) -> Option<i64> {
        let answer = self.wire.produce(topic, 0, &RawBatch::of(&[value]).encode());
        (answer.error_code == 0).then_some(answer.base_offset)
    }

    pub fn view(&mut self) -> View {
        let rows = self.call(&DescribeMirrors::default());
        let listed = self.wire.call(12, &MetadataRequest::default().with_topics(None)).topics;
        let names = listed.into_iter().filter_map(|topic| topic.name);
        let names = names.filter(|name| !name.starts_with("__"));
        let saved = self.disk.path().join("data/saved");
        View {
            mirrors: rows.iter().map(|row| (row.state, row.last_mirrored_offset)).collect(),
            topics: names.map(|name| (name.to_string(), self.read(&name))).collect(),
            commits: self.commits(),
            acls: acls_of(&mut self.wire, USER),
            users: self.users.list().unwrap(),
            saved: (["just begun", "after failover"].into_iter())
                .filter(|value| saved.exists() && is_on_disk(&saved, value))
                .collect(),
        }
    }

    fn commits(&mut self) -> BTreeMap<String, i64> {
        let group = OffsetFetchRequestGroup::default()
            .with_group_id(GroupId(GROUP.into()))
            .with_topics(None);
        let request = OffsetFetchRequest::default().with_groups(vec![group]);
        let topics = self.wire.call(8, &request).groups.remove(0).topics.into_iter();
        topics.map(|topic| (topic.name.to_string(), topic.partitions[0].committed_offset)).collect()
    }

    fn read(&mut self, topic: &TopicName) -> Vec<(i64, String)> {
        let earliest = ListOffsetsTopic::default()
            .with_name(topic.clone())
            .with_partitions(vec![ListOffsetsPartition::default().with_timestamp(-2)]);
        let listed = self.wire.call(7, &ListOffsetsRequest::default().with_topics(vec![earliest]));
        let (mut next, mut values) = (listed.topics[0].partitions[0].offset, Vec::new());
        loop {
            let partition =
                FetchPartition::default().with_fetch_offset(next).with_partition_max_bytes(1 << 20);
            let asked =
                FetchTopic::default().with_topic(topic.clone()).with_partitions(vec![partition]);
            let mut answer = self.wire.call(12, &FetchRequest::default().with_topics(vec![asked]));
            let bytes = answer.responses.remove(0).partitions.remove(0).records;
            let batches = RecordBatchDecoder::decode_all(&mut bytes.unwrap_or_default()).unwrap();
            if batches.is_empty() {
                return values;
            }
            for record in batches.into_iter().flat_map(|batch| batch.records) {
                let value = record.value.filter(|_| !record.control).unwrap_or(MARKER.into());
                values.push((record.offset, String::from_utf8_lossy(&value).trim().to_owned()));
                next = record.offset + 1;
            }
        }
    }
}
