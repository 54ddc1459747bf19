//! DescribeAcls, CreateAcls and DeleteAcls. A change is durable, and in force, when it is acknowledged.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_response::{
    DeleteAclsFilterResult, DeleteAclsMatchingAcl,
};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse,
    DescribeAclsRequest, DescribeAclsResponse,
};

use super::topics::on_the_wire;
use super::{Denial, Endpoint, Request, storage};
use crate::acl::{Acl, Claim, Filter, Operation};
use crate::protocol::string;

/// A filter has the same fields in both requests.
macro_rules! filter {
    ($asked:expr) => {
        Filter::from_wire(
            (
                $asked.resource_type_filter,
                $asked.resource_name_filter.as_deref(),
                $asked.pattern_type_filter,
            ),
            (
                $asked.principal_filter.as_deref(),
                $asked.host_filter.as_deref(),
                $asked.operation,
                $asked.permission_type,
            ),
        )
        .map_err(invalid)
    };
}

fn invalid(reason: String) -> Denial {
    (ResponseError::InvalidRequest, reason)
}

async fn store(endpoint: &Endpoint, changes: Vec<(Claim, bool)>) -> Result<(), Denial> {
    if changes.is_empty() {
        return Ok(());
    }
    match endpoint.coordinator.ask(|reply| Request::Acls(changes, reply)).await {
        Ok(stored) => stored.map_err(|error| storage(&error)),
        Err(_) => Err(super::stopping()),
    }
}

pub(super) async fn describe(
    endpoint: &Endpoint,
    request: DescribeAclsRequest,
    _: i16,
) -> DescribeAclsResponse {
    let rights = endpoint.rights();
    let filter = rights.cluster(Operation::Describe).map_err(Denial::from).and(filter!(request));
    let is_wanted = |acl: &&Acl| filter.as_ref().is_ok_and(|filter| filter.matches(acl));
    let found: Vec<_> = rights.acls.iter().filter(is_wanted).collect();
    let entry = |acl: &&Acl| {
        AclDescription::default()
            .with_principal(string(&acl.principal))
            .with_host(string(&acl.host))
            .with_operation(acl.operation as i8)
            .with_permission_type(acl.permission as i8)
    };
    let resources = found.chunk_by(|one, other| {
        (one.resource, &one.name, one.matching) == (other.resource, &other.name, other.matching)
    });
    let resources = resources.map(|acls| {
        DescribeAclsResource::default()
            .with_resource_type(acls[0].resource as i8)
            .with_resource_name(string(&acls[0].name))
            .with_pattern_type(acls[0].matching as i8)
            .with_acls(acls.iter().map(entry).collect())
    });
    let (code, message) = on_the_wire(&filter);
    DescribeAclsResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_resources(resources.collect())
}

pub(super) async fn create(
    endpoint: &Endpoint,
    request: CreateAclsRequest,
    _: i16,
) -> CreateAclsResponse {
    let allowed = endpoint.rights().cluster(Operation::Alter).map_err(Denial::from);
    let acls = request.creations.iter().map(|asked| {
        allowed.clone()?;
        let pattern = (asked.resource_type, &*asked.resource_name, asked.resource_pattern_type);
        let entry = (&*asked.principal, &*asked.host, asked.operation, asked.permission_type);
        Acl::from_wire(pattern, entry).map_err(invalid)
    });
    let acls: Vec<_> = acls.collect();
    let claims = acls.iter().flatten().map(|acl| (Claim { acl: acl.clone(), mirror: None }, true));
    let stored = store(endpoint, claims.collect()).await;
    let results = acls.into_iter().map(|acl| {
        let (code, message) = on_the_wire(&acl.and(stored.clone()));
        AclCreationResult::default().with_error_code(code).with_error_message(message)
    });
    CreateAclsResponse::default().with_results(results.collect())
}

pub(super) async fn delete(
    endpoint: &Endpoint,
    request: DeleteAclsRequest,
    _: i16,
) -> DeleteAclsResponse {
    let rights = endpoint.rights();
    let allowed = rights.cluster(Operation::Alter).map_err(Denial::from);
    let filters: Vec<_> =
        request.filters.iter().map(|asked| allowed.clone().and(filter!(asked))).collect();
    // Each ACL goes to the first filter that matches, so a request cannot multiply the answer.
    let search = move || {
        let mut found = vec![Vec::new(); filters.len()];
        for claim in rights.acls.claims().iter().take_while(|_| allowed.is_ok()) {
            let matches = |filter: &Result<Filter, _>| {
                filter.as_ref().is_ok_and(|filter| filter.matches(&claim.acl))
            };
            if let Some(index) = filters.iter().position(matches) {
                found[index].push(claim.clone());
            }
        }
        (filters, found)
    };
    let (filters, found) = endpoint.pool.run(search).await;
    let stored =
        store(endpoint, found.iter().flatten().map(|claim| (claim.clone(), false)).collect()).await;
    let results = filters.into_iter().zip(found).map(|(filter, mut claims)| {
        let (code, message) = on_the_wire(&filter.and(stored.clone()));
        claims.dedup_by(|one, other| one.acl == other.acl);
        DeleteAclsFilterResult::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_matching_acls(claims.iter().filter(|_| code == 0).map(deleted).collect())
    });
    DeleteAclsResponse::default().with_filter_results(results.collect())
}

fn deleted(Claim { acl, .. }: &Claim) -> DeleteAclsMatchingAcl {
    DeleteAclsMatchingAcl::default()
        .with_error_message(None)
        .with_resource_type(acl.resource as i8)
        .with_resource_name(string(&acl.name))
        .with_pattern_type(acl.matching as i8)
        .with_principal(string(&acl.principal))
        .with_host(string(&acl.host))
        .with_operation(acl.operation as i8)
        .with_permission_type(acl.permission as i8)
}
