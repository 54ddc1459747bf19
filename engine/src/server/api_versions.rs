//! ApiVersions, and the one list of what is served.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Request, VersionRange};

use crate::protocol::admin;

/// `max` is written out, so that a newer kafka-protocol does not promise what we have not read.
const fn up_to<R: Request>(max: i16) -> (i16, VersionRange) {
    assert!(max <= R::VERSIONS.max);
    (R::KEY, VersionRange { min: R::VERSIONS.min, max })
}

const SERVED: &[(i16, VersionRange)] = &[
    up_to::<ProduceRequest>(13),
    up_to::<FetchRequest>(18),
    up_to::<ListOffsetsRequest>(11),
    up_to::<MetadataRequest>(13),
    up_to::<ApiVersionsRequest>(4),
    up_to::<OffsetForLeaderEpochRequest>(4),
    up_to::<InitProducerIdRequest>(5),
    up_to::<FindCoordinatorRequest>(6),
    up_to::<CreateTopicsRequest>(7),
    up_to::<DeleteTopicsRequest>(6),
    up_to::<DescribeConfigsRequest>(4),
    up_to::<IncrementalAlterConfigsRequest>(1),
    up_to::<CreatePartitionsRequest>(3),
    up_to::<DeleteRecordsRequest>(2),
    up_to::<DescribeClusterRequest>(2),
    up_to::<JoinGroupRequest>(9),
    up_to::<SyncGroupRequest>(5),
    up_to::<HeartbeatRequest>(4),
    up_to::<LeaveGroupRequest>(5),
    up_to::<OffsetCommitRequest>(9),
    up_to::<OffsetFetchRequest>(9),
    up_to::<OffsetDeleteRequest>(0),
    up_to::<ListGroupsRequest>(5),
    up_to::<DescribeGroupsRequest>(6),
    up_to::<DeleteGroupsRequest>(2),
    up_to::<DescribeAclsRequest>(3),
    up_to::<CreateAclsRequest>(3),
    up_to::<DeleteAclsRequest>(3),
    up_to::<SaslHandshakeRequest>(1),
    up_to::<SaslAuthenticateRequest>(2),
];

fn served() -> impl Iterator<Item = (i16, VersionRange)> {
    SERVED
        .iter()
        .copied()
        .chain(admin::KEYS.iter().map(|&key| (key, VersionRange { min: 0, max: 0 })))
}

pub(super) fn serves(key: i16, version: i16) -> bool {
    served().any(|(known, range)| known == key && (range.min..=range.max).contains(&version))
}

/// The response, and the version to send it in. A client that is too new gets the list in version 0.
pub(super) fn handle(version: i16) -> (ApiVersionsResponse, i16) {
    // As Kafka 4 does: librdkafka compresses only for a broker that lists version 0 of Produce.
    let api = |(key, range): (i16, VersionRange)| {
        ApiVersion::default()
            .with_api_key(key)
            .with_min_version(if key == ProduceRequest::KEY { 0 } else { range.min })
            .with_max_version(range.max)
    };
    let response = ApiVersionsResponse::default().with_api_keys(served().map(api).collect());
    match serves(ApiVersionsRequest::KEY, version) {
        true => (response, version),
        false => (response.with_error_code(ResponseError::UnsupportedVersion.code()), 0),
    }
}
