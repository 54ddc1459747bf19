//! The model's brokers on the simulated network. They speak one version of each API that a mirror uses.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult,
};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartitions, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Request};
use kmirror_io::{Stream, memory};

use super::fetch::Session;
use super::{Defect, GROUP, Health, Kafka, Partition};
use crate::protocol::{CONFIG_SOURCE_TOPIC, EARLIEST, frame, string};

pub const BOOTSTRAP: &str = "127.0.0.1:9092,127.0.0.1:9093";
const FIRST_PORT: u16 = 9092;
const VERSIONS: [(ApiKey, i16); 6] = [
    (ApiKey::Metadata, 12),
    (ApiKey::Fetch, 16),
    (ApiKey::ListOffsets, 7),
    (ApiKey::DescribeConfigs, 4),
    (ApiKey::ListGroups, 4),
    (ApiKey::OffsetFetch, 8),
];

/// Starts both brokers.
pub fn serve(kafka: &Rc<RefCell<Kafka>>) {
    for broker in 0..2 {
        let mut links = memory::listen(([127, 0, 0, 1], FIRST_PORT + broker as u16).into());
        let kafka = Rc::clone(kafka);
        tokio::task::spawn_local(async move {
            while let Some(link) = links.recv().await {
                let stream = Stream::adopt(link, Duration::from_secs(600)).unwrap();
                tokio::task::spawn_local(converse(Rc::clone(&kafka), broker, stream));
            }
        });
    }
}

async fn converse(kafka: Rc<RefCell<Kafka>>, broker: usize, mut stream: Stream) -> Option<()> {
    let mut session = Session::default();
    loop {
        let size = stream.read_bytes(frame::SIZE_LEN).await.ok()?.get_u32();
        let mut body = stream.read_bytes(size as usize).await.ok()?;
        let (key, version) = (ApiKey::try_from((&body[..]).get_i16()), (&body[2..]).get_i16());
        let key = key.unwrap();
        let header = RequestHeader::decode(&mut body, key.request_header_version(version)).unwrap();
        let response = if key == ApiKey::Fetch {
            let request = FetchRequest::decode(&mut body, version).unwrap();
            let response = session.fetch(&kafka, broker, request).await;
            frame::response(header.correlation_id, &response, version).unwrap()
        } else {
            kafka.borrow().answer(broker, key, &header, body)
        };
        let health = kafka.borrow().brokers[broker];
        match health {
            Health::Up => stream.send(vec![response]).await.ok()?,
            Health::Down => return None,
            Health::Silent => {}
        }
    }
}

fn reply<R: Request>(
    header: &RequestHeader,
    mut body: Bytes,
    answer: impl FnOnce(R) -> R::Response,
) -> Bytes {
    let response = answer(R::decode(&mut body, header.request_api_version).unwrap());
    frame::response(header.correlation_id, &response, header.request_api_version).unwrap()
}

impl Partition {
    /// Fails unless `broker` leads in the epoch that the client believes.
    pub(super) fn check_leader(&self, broker: usize, epoch: i32) -> Result<(), ResponseError> {
        match self.defect {
            Some(Defect::Storage) => Err(ResponseError::KafkaStorageError),
            _ if epoch < self.epoch() => Err(ResponseError::FencedLeaderEpoch),
            _ if epoch > self.epoch() => Err(ResponseError::UnknownLeaderEpoch),
            _ if broker != self.leader => Err(ResponseError::NotLeaderOrFollower),
            Some(Defect::NoLeader) => Err(ResponseError::NotLeaderOrFollower),
            _ => Ok(()),
        }
    }
}

impl Kafka {
    fn answer(&self, broker: usize, key: ApiKey, header: &RequestHeader, body: Bytes) -> Bytes {
        match key {
            ApiKey::ApiVersions => reply(header, body, |_: ApiVersionsRequest| {
                let apis = VERSIONS.map(|(key, version)| {
                    ApiVersion::default().with_api_key(key as i16).with_max_version(version)
                });
                ApiVersionsResponse::default().with_api_keys(apis.into())
            }),
            ApiKey::Metadata => reply(header, body, |request| self.metadata(request)),
            ApiKey::ListOffsets => reply(header, body, |request| self.offsets(broker, request)),
            ApiKey::DescribeConfigs => reply(header, body, |request| self.configs(request)),
            ApiKey::ListGroups => reply(header, body, |_: ListGroupsRequest| {
                let groups = [("bad", self.has_bad_group), (GROUP, true)].into_iter();
                let groups = groups.filter(|&(_, exists)| exists && broker == 0);
                let groups = groups.map(|(id, _)| ListedGroup::default().with_group_id(string(id)));
                ListGroupsResponse::default().with_groups(groups.collect())
            }),
            ApiKey::OffsetFetch => reply(header, body, |request: OffsetFetchRequest| {
                let groups = request.groups.into_iter().map(|group| self.group(group.group_id));
                OffsetFetchResponse::default().with_groups(groups.collect())
            }),
            other => unreachable!("{other:?} is not offered"),
        }
    }

    fn metadata(&self, request: MetadataRequest) -> MetadataResponse {
        let describe = |name: &str| {
            let answer = MetadataResponseTopic::default().with_name(Some(string(name)));
            let topic = &self.topics[name];
            let Some(id) = topic.id else {
                return answer.with_error_code(ResponseError::UnknownTopicOrPartition.code());
            };
            let partitions = (0..).zip(&topic.partitions).map(|(index, log)| {
                let is_led = self.brokers[log.leader] != Health::Down
                    && log.defect != Some(Defect::NoLeader);
                MetadataResponsePartition::default()
                    .with_partition_index(index)
                    .with_leader_id(BrokerId(if is_led { log.leader as i32 } else { -1 }))
                    .with_leader_epoch(log.epoch())
            });
            answer.with_topic_id(id).with_partitions(partitions.collect())
        };
        let existing = self.topics.iter().filter(|(_, topic)| topic.id.is_some());
        let topics = match request.topics {
            Some(asked) => {
                asked.iter().flat_map(|one| &one.name).map(|one| describe(one)).collect()
            }
            None => existing.map(|(name, _)| describe(name)).collect(),
        };
        let brokers = (0..2).filter(|&id| self.brokers[id as usize] != Health::Down).map(|id| {
            MetadataResponseBroker::default()
                .with_node_id(BrokerId(id))
                .with_host(string("127.0.0.1"))
                .with_port(i32::from(FIRST_PORT) + id)
        });
        MetadataResponse::default()
            .with_cluster_id(Some(string("kafka")))
            .with_brokers(brokers.collect())
            .with_topics(topics)
    }

    fn offsets(&self, broker: usize, request: ListOffsetsRequest) -> ListOffsetsResponse {
        let topics = request.topics.into_iter().map(|asked| {
            let topic = &self.topics[asked.name.as_str()];
            let partitions = asked.partitions.iter().map(|asked| {
                let log = &topic.partitions[asked.partition_index as usize];
                let exists = topic.id.ok_or(ResponseError::UnknownTopicOrPartition);
                let error = exists.and(log.check_leader(broker, asked.current_leader_epoch)).err();
                ListOffsetsPartitionResponse::default()
                    .with_partition_index(asked.partition_index)
                    .with_error_code(error.map_or(0, |error| error.code()))
                    .with_offset(if asked.timestamp == EARLIEST { log.start } else { log.end })
            });
            let answer = ListOffsetsTopicResponse::default().with_partitions(partitions.collect());
            answer.with_name(asked.name)
        });
        ListOffsetsResponse::default().with_topics(topics.collect())
    }

    fn configs(&self, request: DescribeConfigsRequest) -> DescribeConfigsResponse {
        let results = request.resources.into_iter().map(|asked| {
            let life = self.topics[asked.resource_name.as_str()].tombstone_life;
            let settings = [
                ("segment.bytes", self.has_small_segments.then(|| "1024".to_owned())),
                ("cleanup.policy", life.map(|_| "compact".into())),
                ("delete.retention.ms", life.map(|life| life.as_millis().to_string())),
            ];
            let configs = settings.into_iter().filter_map(|(key, value)| {
                let entry = DescribeConfigsResourceResult::default().with_name(string(key));
                Some(
                    entry.with_value(Some(string(&value?))).with_config_source(CONFIG_SOURCE_TOPIC),
                )
            });
            let result = DescribeConfigsResult::default().with_configs(configs.collect());
            result.with_resource_name(asked.resource_name)
        });
        DescribeConfigsResponse::default().with_results(results.collect())
    }

    fn group(&self, id: GroupId) -> OffsetFetchResponseGroup {
        let answer = OffsetFetchResponseGroup::default().with_group_id(id);
        if answer.group_id.as_str() != GROUP {
            return answer.with_error_code(ResponseError::GroupAuthorizationFailed.code());
        }
        let numbered = self.commits.iter().enumerate();
        let latest: BTreeMap<_, _> = numbered.map(|(number, one)| (one.place, number)).collect();
        let topics = latest.into_iter().map(|(place, number)| {
            let partition = OffsetFetchResponsePartitions::default()
                .with_partition_index(place.1 as i32)
                .with_committed_offset(self.commits[number].ends[&place])
                .with_metadata(Some(string(&number.to_string())));
            let topic = OffsetFetchResponseTopics::default().with_name(string(place.0));
            topic.with_partitions(vec![partition])
        });
        answer.with_topics(topics.collect())
    }
}
