//! The fuzz target for frames and requests, with the guard on their size.

use bytes::{Buf, Bytes};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Request};

use super::api_versions;
use super::budget::{Lease, Need};
use super::limits::{HANDSHAKE, Shape};
use super::request::{REQUEST_SIZE_MIN, Raw};
use crate::fuzz::Target;
use crate::protocol::admin;
use crate::protocol::frame::{self, SIZE_LEN};

/// A frame. With an odd correlation ID, it is from a client that has not logged in.
pub const REQUESTS: Target = Target { name: "requests", run, seeds, memory_max: 16 << 20 };

/// Calls `$function::<R>` for the request `R` that has `$key`, unless it is an admin call.
macro_rules! for_key {
    ($key:expr, $function:ident $arguments:tt) => {
        for_key!($key, $function $arguments: ProduceRequest FetchRequest ListOffsetsRequest
            MetadataRequest ApiVersionsRequest OffsetForLeaderEpochRequest InitProducerIdRequest
            FindCoordinatorRequest CreateTopicsRequest DeleteTopicsRequest DescribeConfigsRequest
            IncrementalAlterConfigsRequest CreatePartitionsRequest DeleteRecordsRequest
            DescribeClusterRequest JoinGroupRequest SyncGroupRequest HeartbeatRequest
            LeaveGroupRequest OffsetCommitRequest OffsetFetchRequest OffsetDeleteRequest
            ListGroupsRequest DescribeGroupsRequest DeleteGroupsRequest DescribeAclsRequest
            CreateAclsRequest DeleteAclsRequest SaslHandshakeRequest SaslAuthenticateRequest)
    };
    ($key:expr, $function:ident $arguments:tt: $($request:ident)*) => {
        match $key {
            $($request::KEY => Some($function::<$request> $arguments),)*
            key if admin::KEYS.contains(&key) => None,
            key => panic!("API {key} is served, and missing from this list"),
        }
    };
}

fn run(input: &[u8]) {
    let Some(mut start) = input.get(SIZE_LEN..SIZE_LEN + REQUEST_SIZE_MIN) else { return };
    let (key, version, correlation_id) = (start.get_i16(), start.get_i16(), start.get_i32());
    let Some(shape) = Shape::if_served(key, version) else { return };
    let Shape { size_max, fields_max } = if correlation_id % 2 == 0 { shape } else { HANDSHAKE };
    // The rest goes on with a false size too, since few changes would keep it right.
    if let Some(size) = frame::size(input, size_max) {
        assert!(size <= size_max && frame::foreign_protocol(input).is_none());
    }
    let raw = Raw::new(Bytes::copy_from_slice(&input[SIZE_LEN..]), fields_max, Lease::default());
    if let Ok((client_id, body)) = raw.split(1) {
        assert!(input.ends_with(&[client_id.as_bytes(), &body].concat()));
    }
    for_key!(key, decode(&raw, fields_max));
}

/// The guard changes no request, and refuses none that has fewer bytes than it allows fields.
fn decode<R: Request + PartialEq>(raw: &Raw, fields_max: usize) {
    let mut frame = raw.frame();
    let is_small = frame.len() <= fields_max;
    let unguarded = RequestHeader::decode(&mut frame, R::header_version(raw.version))
        .and_then(|_| R::decode(&mut frame, raw.version));
    match raw.parse::<R>() {
        Ok((request, need)) => {
            assert!(unguarded.is_ok_and(|unguarded| unguarded == request));
            assert!(matches!(need, Need::Fields(fields) if fields <= fields_max));
        }
        Err(_) => assert!(unguarded.is_err() || !is_small),
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let apis = api_versions::handle(0).0.api_keys.into_iter();
    let versions =
        apis.flat_map(|api| [api.min_version, api.max_version].map(|at| (api.api_key, at)));
    versions.filter_map(|(key, version)| for_key!(key, empty(version))?).collect()
}

fn empty<R: Request + Default>(version: i16) -> Option<Vec<u8>> {
    let header =
        RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version);
    frame::request(&header, &R::default()).ok().map(Vec::from)
}
