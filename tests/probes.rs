//! A request for each API that ACLs guard. None of them changes what another is answered.

use std::collections::BTreeMap;

use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;
use kmirror_harness::{RawBatch, Wire};

use crate::guarded::{acl, describe_acls};

/// The topic and the group that are asked about. Both must exist.
pub const TOPIC: &str = "probed";
pub const GROUP: &str = "probers";
const MISSING: &str = "probed-never";

/// The authorization errors for a topic, a group, the cluster and a transactional ID.
const FORBIDDEN: [i16; 4] = [29, 30, 31, 53];
/// As an error code, that a list leaves the item out.
const HIDDEN: i16 = -29;

type Codes = Vec<(&'static str, i16)>;

/// A message with these fields, and the defaults for the others.
macro_rules! with {
    ($message:ty $(, $field:ident = $value:expr)*) => {{
        let mut message = <$message>::default();
        $(message.$field = $value;)*
        message
    }};
}

fn name<T: From<StrBytes>>(text: &'static str) -> T {
    StrBytes::from_static_str(text).into()
}

fn shown(is_listed: bool) -> i16 {
    if is_listed { 0 } else { HIDDEN }
}

/// Each request, with the authorization error that it gets, if any.
pub fn refusals(wire: &mut Wire) -> BTreeMap<&'static str, Option<i16>> {
    let codes = [records, topics, settings, members, offsets, cluster].map(|probe| probe(wire));
    let refusal = |code| (code == HIDDEN || FORBIDDEN.contains(&code)).then_some(code);
    codes.into_iter().flatten().map(|(request, code)| (request, refusal(code))).collect()
}

fn records(wire: &mut Wire) -> Codes {
    use {
        delete_records_request::*, fetch_request::*, list_offsets_request::*,
        offset_for_leader_epoch_request::*,
    };
    let fetch = with!(FetchTopic, topic = name(TOPIC), partitions = vec![Default::default()]);
    let list = with!(ListOffsetsTopic, name = name(TOPIC), partitions = vec![Default::default()]);
    let list = with!(ListOffsetsRequest, topics = vec![list], replica_id = BrokerId(-1));
    let epoch =
        with!(OffsetForLeaderTopic, topic = name(TOPIC), partitions = vec![Default::default()]);
    let epoch = with!(OffsetForLeaderEpochRequest, topics = vec![epoch]);
    let delete =
        with!(DeleteRecordsTopic, name = name(TOPIC), partitions = vec![Default::default()]);
    let delete = with!(DeleteRecordsRequest, topics = vec![delete]);
    let producer = |id| with!(InitProducerIdRequest, transactional_id = id);
    vec![
        ("Produce", wire.produce(TOPIC, 0, &RawBatch::of(&["probe"]).encode()).error_code),
        (
            "Fetch",
            wire.call(12, &with!(FetchRequest, topics = vec![fetch])).responses[0].partitions[0]
                .error_code,
        ),
        ("ListOffsets", wire.call(7, &list).topics[0].partitions[0].error_code),
        ("OffsetForLeaderEpoch", wire.call(4, &epoch).topics[0].partitions[0].error_code),
        ("DeleteRecords", wire.call(2, &delete).topics[0].partitions[0].error_code),
        ("InitProducerId", wire.call(4, &producer(None)).error_code),
        ("InitProducerId, transactional", wire.call(4, &producer(Some(name(GROUP)))).error_code),
    ]
}

fn topics(wire: &mut Wire) -> Codes {
    use {create_partitions_request::*, create_topics_request::*, metadata_request::*};
    let metadata = |topic| {
        let topics = vec![with!(MetadataRequestTopic, name = Some(name(topic)))];
        with!(MetadataRequest, topics = Some(topics), allow_auto_topic_creation = false)
    };
    let all = wire.call(12, &with!(MetadataRequest, topics = None)).topics;
    let create =
        with!(CreatableTopic, name = name(MISSING), num_partitions = 1, replication_factor = 1);
    let create = with!(CreateTopicsRequest, topics = vec![create], validate_only = true);
    let created = wire.call(7, &create).topics.remove(0);
    let grow = with!(CreatePartitionsTopic, name = name(TOPIC), count = 2, assignments = None);
    let grow = with!(
        CreatePartitionsRequest,
        topics = vec![grow],
        validate_only = true,
        timeout_ms = 60_000
    );
    let delete = with!(DeleteTopicsRequest, topic_names = vec![name(MISSING)], timeout_ms = 60_000);
    vec![
        ("Metadata", wire.call(12, &metadata(TOPIC)).topics[0].error_code),
        ("Metadata, missing", wire.call(12, &metadata(MISSING)).topics[0].error_code),
        ("Metadata, all", shown(all.iter().any(|topic| topic.name == Some(name(TOPIC))))),
        ("CreateTopics", created.error_code),
        ("CreateTopics, settings", created.topic_config_error_code),
        ("CreatePartitions", wire.call(3, &grow).results[0].error_code),
        ("DeleteTopics, missing", wire.call(5, &delete).responses[0].error_code),
    ]
}

fn settings(wire: &mut Wire) -> Codes {
    use {describe_configs_request::*, incremental_alter_configs_request::*};
    let describe = |kind, resource| {
        let resource =
            with!(DescribeConfigsResource, resource_type = kind, resource_name = name(resource));
        with!(DescribeConfigsRequest, resources = vec![resource])
    };
    let alter = with!(AlterConfigsResource, resource_type = 2, resource_name = name(TOPIC));
    let alter =
        with!(IncrementalAlterConfigsRequest, resources = vec![alter], validate_only = true);
    vec![
        ("DescribeConfigs", wire.call(4, &describe(2, TOPIC)).results[0].error_code),
        ("DescribeConfigs, broker", wire.call(4, &describe(4, "1")).results[0].error_code),
        ("IncrementalAlterConfigs", wire.call(1, &alter).responses[0].error_code),
    ]
}

fn members(wire: &mut Wire) -> Codes {
    let find =
        |kind| with!(FindCoordinatorRequest, key_type = kind, coordinator_keys = vec![name(GROUP)]);
    let listed = wire.call(4, &ListGroupsRequest::default()).groups;
    let delete = with!(DeleteGroupsRequest, groups_names = vec![name("probers-never")]);
    vec![
        ("FindCoordinator", wire.call(4, &find(0)).coordinators[0].error_code),
        ("FindCoordinator, transactional", wire.call(4, &find(1)).coordinators[0].error_code),
        (
            "JoinGroup",
            wire.call(
                7,
                &with!(
                    JoinGroupRequest,
                    group_id = name(GROUP),
                    session_timeout_ms = 10_000,
                    member_id = name("stranger")
                ),
            )
            .error_code,
        ),
        ("SyncGroup", wire.call(4, &with!(SyncGroupRequest, group_id = name(GROUP))).error_code),
        ("Heartbeat", wire.call(4, &with!(HeartbeatRequest, group_id = name(GROUP))).error_code),
        ("LeaveGroup", wire.call(4, &with!(LeaveGroupRequest, group_id = name(GROUP))).error_code),
        ("ListGroups", shown(listed.iter().any(|group| group.group_id.as_str() == GROUP))),
        (
            "DescribeGroups",
            wire.call(5, &with!(DescribeGroupsRequest, groups = vec![name(GROUP)])).groups[0]
                .error_code,
        ),
        ("DeleteGroups", wire.call(2, &delete).results[0].error_code),
    ]
}

/// Commits offset 0, and so makes the group. Returns the error code.
pub fn commit(wire: &mut Wire) -> i16 {
    use offset_commit_request::*;
    let topic =
        with!(OffsetCommitRequestTopic, name = name(TOPIC), partitions = vec![Default::default()]);
    let request = with!(OffsetCommitRequest, group_id = name(GROUP), topics = vec![topic]);
    wire.call(8, &request).topics[0].partitions[0].error_code
}

fn offsets(wire: &mut Wire) -> Codes {
    use {offset_delete_request::*, offset_fetch_request::*};
    let mut fetch = |topics| {
        let group = with!(OffsetFetchRequestGroup, group_id = name(GROUP), topics = topics);
        wire.call(8, &with!(OffsetFetchRequest, groups = vec![group])).groups.remove(0)
    };
    let topic = with!(OffsetFetchRequestTopics, name = name(TOPIC), partition_indexes = vec![0]);
    let (one, all) = (fetch(Some(vec![topic])), fetch(None));
    let topic = with!(
        OffsetDeleteRequestTopic,
        name = name(MISSING),
        partitions = vec![Default::default()]
    );
    let deleted =
        wire.call(0, &with!(OffsetDeleteRequest, group_id = name(GROUP), topics = vec![topic]));
    vec![
        ("OffsetCommit", commit(wire)),
        (
            "OffsetFetch",
            one.topics.first().map_or(one.error_code, |topic| topic.partitions[0].error_code),
        ),
        ("OffsetFetch, all", shown(!all.topics.is_empty())),
        (
            "OffsetDelete",
            deleted
                .topics
                .first()
                .map_or(deleted.error_code, |topic| topic.partitions[0].error_code),
        ),
    ]
}

fn cluster(wire: &mut Wire) -> Codes {
    let create =
        with!(CreateAclsRequest, creations = vec![acl("nobody", "ALLOW READ TOPIC nothing")]);
    let filter = with!(
        delete_acls_request::DeleteAclsFilter,
        resource_type_filter = 2,
        operation = 1,
        permission_type = 1
    );
    vec![
        ("DescribeCluster", wire.call(0, &DescribeClusterRequest::default()).error_code),
        ("DescribeAcls", wire.call(3, &describe_acls("nobody")).error_code),
        ("CreateAcls", wire.call(3, &create).results[0].error_code),
        (
            "DeleteAcls",
            wire.call(3, &with!(DeleteAclsRequest, filters = vec![filter])).filter_results[0]
                .error_code,
        ),
    ]
}
