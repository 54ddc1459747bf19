//! JoinGroup, SyncGroup, Heartbeat and LeaveGroup, on the wire.

use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    HeartbeatRequest, HeartbeatResponse, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest,
    LeaveGroupResponse, SyncGroupRequest, SyncGroupResponse,
};
use tokio::sync::oneshot;

use super::membership::{Identity, Joined, Profile};
use super::{as_member, code};
use crate::acl::Operation;
use crate::protocol::string;
use crate::server::Endpoint;

const SESSION_TIMEOUTS_MS: RangeInclusive<i32> = 1000..=1_800_000;
/// Clients offer two or three.
const PROTOCOLS_MAX: usize = 32;
/// A member's ID starts with this much of its client's name.
const NAME_CHARS_MAX: usize = 200;

/// Who is at the other end of a connection.
pub(in crate::server) struct Caller {
    pub(in crate::server) client_id: String,
    pub(in crate::server) host: String,
}

async fn outcome<T>(
    asked: Result<(), ResponseError>,
    answer: oneshot::Receiver<Result<T, ResponseError>>,
) -> Result<T, ResponseError> {
    asked?;
    answer.await.unwrap_or(Err(ResponseError::RebalanceInProgress))
}

pub(in crate::server) async fn join(
    endpoint: &Endpoint,
    request: JoinGroupRequest,
    version: i16,
    caller: Caller,
) -> JoinGroupResponse {
    let refusal = |error: ResponseError, member_id: &str| {
        JoinGroupResponse::default().with_error_code(error.code()).with_member_id(string(member_id))
    };
    if !SESSION_TIMEOUTS_MS.contains(&request.session_timeout_ms) {
        return refusal(ResponseError::InvalidSessionTimeout, &request.member_id);
    } else if request.protocols.len() > PROTOCOLS_MAX {
        return refusal(ResponseError::InconsistentGroupProtocol, &request.member_id);
    }
    let millis = |ms: i32| {
        Duration::from_millis(if ms > 0 { ms } else { request.session_timeout_ms } as u64)
    };
    let profile = Profile {
        instance_id: request.group_instance_id.as_deref().map(Into::into),
        client_id: caller.client_id,
        client_host: caller.host,
        session_timeout: millis(request.session_timeout_ms),
        rebalance_timeout: millis(request.rebalance_timeout_ms),
        protocol_type: request.protocol_type.to_string(),
        protocols: request
            .protocols
            .iter()
            .map(|protocol| (protocol.name.to_string(), protocol.metadata.clone()))
            .collect(),
    };
    let is_new = request.member_id.is_empty();
    let name: String = profile
        .instance_id
        .as_ref()
        .unwrap_or(&profile.client_id)
        .chars()
        .take(NAME_CHARS_MAX)
        .collect();
    let member_id = if is_new {
        format!("{name}-{}", uuid::Uuid::new_v4())
    } else {
        request.member_id.to_string()
    };
    let groups = &endpoint.groups;
    if is_new && version >= 4 && profile.instance_id.is_none() {
        return match as_member(endpoint, &request.group_id, |group, now| {
            group.promise(&member_id, &profile, now)
        })
        .flatten()
        {
            Ok(()) => refusal(ResponseError::MemberIdRequired, &member_id),
            Err(error) => refusal(error, ""),
        };
    }
    let (waiter, answer) = oneshot::channel();
    let asked = as_member(endpoint, &request.group_id, |group, now| {
        group.join(&member_id, is_new, profile, groups.initial_delay, now, waiter)
    });
    match outcome(asked, answer).await {
        Ok(joined) => welcome(joined, version).with_protocol_type(Some(request.protocol_type)),
        Err(error) => refusal(error, &request.member_id),
    }
}

fn welcome(mut joined: Joined, version: i16) -> JoinGroupResponse {
    // Before version 9, the only way to keep a leader from assigning is to say that another leads.
    if let Some(former) = joined.former_leader.take_if(|_| version < 9) {
        (joined.leader, joined.members) = (former, Vec::new());
    }
    let member = |(id, instance_id, metadata): (String, Option<String>, Bytes)| {
        JoinGroupResponseMember::default()
            .with_member_id(id.into())
            .with_group_instance_id(instance_id.map(Into::into))
            .with_metadata(metadata)
    };
    JoinGroupResponse::default()
        .with_generation_id(joined.generation)
        .with_protocol_name(Some(joined.protocol.into()))
        .with_leader(joined.leader.into())
        .with_skip_assignment(joined.former_leader.is_some())
        .with_member_id(joined.member_id.into())
        .with_members(joined.members.into_iter().map(member).collect())
}

pub(in crate::server) async fn sync(
    endpoint: &Endpoint,
    request: SyncGroupRequest,
    _: i16,
) -> SyncGroupResponse {
    let identity = Identity {
        member_id: &request.member_id,
        instance_id: request.group_instance_id.as_deref(),
    };
    let assignments = request
        .assignments
        .iter()
        .map(|entry| (entry.member_id.to_string(), entry.assignment.clone()))
        .collect();
    let (waiter, answer) = oneshot::channel();
    let asked = as_member(endpoint, &request.group_id, |group, now| {
        group.sync(identity, request.generation_id, assignments, now, waiter)
    });
    let assignment = outcome(asked, answer).await;
    SyncGroupResponse::default()
        .with_error_code(code(&assignment))
        .with_protocol_type(request.protocol_type)
        .with_protocol_name(request.protocol_name)
        .with_assignment(assignment.unwrap_or_default())
}

pub(in crate::server) async fn heartbeat(
    endpoint: &Endpoint,
    request: HeartbeatRequest,
    _: i16,
) -> HeartbeatResponse {
    let identity = Identity {
        member_id: &request.member_id,
        instance_id: request.group_instance_id.as_deref(),
    };
    let heard = as_member(endpoint, &request.group_id, |group, now| {
        group.heartbeat(identity, request.generation_id, now)
    });
    HeartbeatResponse::default().with_error_code(code(&heard.flatten()))
}

pub(in crate::server) async fn leave(
    endpoint: &Endpoint,
    request: LeaveGroupRequest,
    version: i16,
) -> LeaveGroupResponse {
    let leave = |identity: Identity<'_>| {
        code(
            &as_member(endpoint, &request.group_id, |group, now| group.leave(identity, now))
                .flatten(),
        )
    };
    if let Err(forbidden) = endpoint.rights().group(Operation::Read, &request.group_id) {
        return LeaveGroupResponse::default().with_error_code(forbidden.code());
    } else if version < 3 {
        return LeaveGroupResponse::default()
            .with_error_code(leave(Identity { member_id: &request.member_id, instance_id: None }));
    }
    let members = request.members.iter().map(|member| {
        let error_code = leave(Identity {
            member_id: &member.member_id,
            instance_id: member.group_instance_id.as_deref(),
        });
        MemberResponse::default()
            .with_member_id(member.member_id.clone())
            .with_group_instance_id(member.group_instance_id.clone())
            .with_error_code(error_code)
    });
    LeaveGroupResponse::default().with_members(members.collect())
}
