//! ListGroups, DescribeGroups and DeleteGroups. A group exists while it has members or offsets.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse,
    GroupId, ListGroupsRequest, ListGroupsResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::code;
use super::membership::Group;
use super::offsets::store;
use crate::acl::Operation;
use crate::destination::OffsetKey;
use crate::protocol::string;
use crate::server::Endpoint;

const GROUP_TYPE: &str = "classic";
/// What a group without members is taken to be.
const CONSUMER: &str = "consumer";

pub(in crate::server) async fn list(
    endpoint: &Endpoint,
    request: ListGroupsRequest,
    _: i16,
) -> ListGroupsResponse {
    let (live, idle) = (endpoint.groups.lock(), Group::default());
    let committed: Vec<_> = endpoint.groups.offsets.lock().groups().cloned().collect();
    let all: BTreeMap<_, _> =
        committed.iter().map(|name| (name, &idle)).chain(live.iter()).collect();
    let passes = |filter: &[StrBytes], value: &str| {
        filter.is_empty() || filter.iter().any(|wanted| wanted.eq_ignore_ascii_case(value))
    };
    let rights = endpoint.rights();
    let sees_all = rights.cluster(Operation::Describe).is_ok();
    let wanted = all.into_iter().filter(|(name, group)| {
        (sees_all || rights.group(Operation::Describe, name).is_ok())
            && passes(&request.states_filter, group.state())
            && passes(&request.types_filter, GROUP_TYPE)
    });
    let listed = wanted.map(|(name, group)| {
        ListedGroup::default()
            .with_group_id(string(name))
            .with_protocol_type(string(group.protocol_type().unwrap_or(CONSUMER)))
            .with_group_state(group.state().into())
            .with_group_type(GROUP_TYPE.into())
    });
    ListGroupsResponse::default().with_groups(listed.collect())
}

pub(in crate::server) async fn describe(
    endpoint: &Endpoint,
    request: DescribeGroupsRequest,
    version: i16,
) -> DescribeGroupsResponse {
    let (live, mut seen) = (endpoint.groups.lock(), HashSet::new());
    let rights = endpoint.rights();
    let describe = |name: GroupId| {
        let described = match live.get(name.as_str()) {
            _ if let Err(forbidden) = rights.group(Operation::Describe, &name) => {
                DescribedGroup::default().with_error_code(forbidden.code())
            }
            Some(group) => describe_group(group),
            None if endpoint.groups.offsets.lock().of(&name).is_some() => {
                describe_group(&Group::default())
            }
            None if version >= 6 => {
                let missing = DescribedGroup::default()
                    .with_error_code(ResponseError::GroupIdNotFound.code())
                    .with_group_state("Dead".into());
                missing.with_error_message(Some(string(&format!(
                    "Group {} not found.",
                    name.as_str()
                ))))
            }
            None => DescribedGroup::default().with_group_state("Dead".into()),
        };
        described.with_group_id(name)
    };
    DescribeGroupsResponse::default().with_groups(
        request.groups.into_iter().filter(|name| seen.insert(name.clone())).map(describe).collect(),
    )
}

fn describe_group(group: &Group) -> DescribedGroup {
    // During a rebalance, the protocol and the assignments are about to change.
    let protocol = (group.state() == "Stable").then_some(group.protocol.as_str());
    let members = group.members.iter().map(|(id, member)| {
        DescribedGroupMember::default()
            .with_member_id(string(id))
            .with_group_instance_id(member.profile.instance_id.as_deref().map(string))
            .with_client_id(string(&member.profile.client_id))
            .with_client_host(string(&member.profile.client_host))
            .with_member_metadata(
                protocol
                    .and_then(|protocol| member.metadata(protocol))
                    .cloned()
                    .unwrap_or_default(),
            )
            .with_member_assignment(protocol.map(|_| member.assignment.clone()).unwrap_or_default())
    });
    DescribedGroup::default()
        .with_group_state(group.state().into())
        .with_protocol_type(string(group.protocol_type().unwrap_or(CONSUMER)))
        .with_protocol_data(string(protocol.unwrap_or_default()))
        .with_members(members.collect())
}

pub(in crate::server) async fn delete(
    endpoint: &Endpoint,
    request: DeleteGroupsRequest,
    _: i16,
) -> DeleteGroupsResponse {
    let mut results = Vec::new();
    for name in request.groups_names {
        let group: Arc<str> = name.as_str().into();
        let removal = |partition: &_| {
            (OffsetKey { group: Arc::clone(&group), partition: Clone::clone(partition) }, None)
        };
        let removals = endpoint
            .groups
            .offsets
            .lock()
            .of(&group)
            .map(|offsets| offsets.keys().map(removal).collect());
        let is_live = endpoint.groups.lock().contains_key(&group);
        let outcome = match removals {
            _ if let Err(forbidden) = endpoint.rights().group(Operation::Delete, &group) => {
                Err(forbidden.into())
            }
            _ if is_live => Err(ResponseError::NonEmptyGroup),
            None => Err(ResponseError::GroupIdNotFound),
            Some(removals) => store(endpoint, removals).await,
        };
        results.push(
            DeletableGroupResult::default().with_group_id(name).with_error_code(code(&outcome)),
        );
    }
    DeleteGroupsResponse::default().with_results(results)
}
