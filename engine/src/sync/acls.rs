//! Reads a source's ACLs, and plans which of them the destination gets.

use std::collections::BTreeSet;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::{DescribeAclsRequest, DescribeAclsResponse};

use crate::acl::{Acl, Acls, Claim, Filter, Include, Matching, Permission, Resource};
use crate::client::{Cause, ClientError, Connection};
use crate::protocol::error_name;

/// A source's ACLs, or why they are unknown. A source without an authorizer has `None`.
pub type Reading = Result<Option<Vec<Acl>>, String>;

/// The one reason that waiting does not cure.
pub const FORBIDDEN: &str = "the mirror's principal needs DESCRIBE on the source's cluster";

pub(super) async fn read(connection: &mut Connection) -> Result<Reading, ClientError> {
    let everything = DescribeAclsRequest::default()
        .with_resource_type_filter(Filter::ANY)
        .with_resource_name_filter(None)
        .with_pattern_type_filter(Filter::ANY)
        .with_principal_filter(None)
        .with_host_filter(None)
        .with_operation(Filter::ANY)
        .with_permission_type(Filter::ANY);
    match connection.call(&everything).await {
        Err(ClientError { cause: Cause::Unsupported(_), .. }) => Ok(Ok(None)),
        answer => Ok(interpret(&answer?)),
    }
}

fn interpret(response: &DescribeAclsResponse) -> Reading {
    match response.error_code.err() {
        None => {}
        Some(ResponseError::SecurityDisabled) => return Ok(None),
        Some(ResponseError::ClusterAuthorizationFailed) => {
            return Err(FORBIDDEN.into());
        }
        Some(error) => return Err(format!("the source answers {}", error_name(error))),
    }
    let acls = response.resources.iter().flat_map(|resource| {
        // One that this version cannot express is about nothing that it serves.
        resource.acls.iter().filter_map(|entry| {
            let pattern = (resource.resource_type, &*resource.resource_name, resource.pattern_type);
            let entry = (&*entry.principal, &*entry.host, entry.operation, entry.permission_type);
            Acl::from_wire(pattern, entry).ok()
        })
    });
    Ok(Some(acls.collect()))
}

/// What a mirror's ACLs are for. The lists are sorted.
pub struct Scope<'a> {
    pub mirror: &'a Arc<str>,
    pub mirrored: &'a [Arc<str>],
    pub failed_over: &'a [Arc<str>],
    pub include: Option<&'a Include>,
}

/// Those of the sorted `topics` that `acl` covers.
fn covered<'a>(acl: &'a Acl, topics: &'a [Arc<str>]) -> impl Iterator<Item = &'a Arc<str>> {
    let first = topics.partition_point(|topic| **topic < *acl.prefix().unwrap_or(&acl.name));
    topics[first..].iter().take_while(|topic| acl.covers(topic))
}

impl Scope<'_> {
    /// What the source's `acl` becomes here.
    fn copies(&self, acl: &Acl) -> Vec<Acl> {
        let denies = acl.permission == Permission::Deny;
        let mut topics = covered(acl, self.mirrored);
        let mut copies = match acl.resource {
            Resource::Group | Resource::TransactionalId => vec![acl.clone()],
            Resource::Topic if denies => topics.next().map(|_| acl.clone()).into_iter().collect(),
            Resource::Topic => topics
                .map(|name| Acl {
                    name: Arc::clone(name),
                    matching: Matching::Literal,
                    ..acl.clone()
                })
                .collect(),
            Resource::Cluster | Resource::DelegationToken | Resource::User => Vec::new(),
        };
        copies.retain(|copy| denies || self.include.is_none_or(|include| include.matches(copy)));
        copies
    }

    /// Whether `acl` still follows the source. One that guards a failed-over topic is that topic's own.
    fn follows(&self, acl: &Acl) -> bool {
        acl.resource != Resource::Topic
            || (covered(acl, self.mirrored).next().is_some()
                && covered(acl, self.failed_over).next().is_none())
    }
}

/// Such a copy names one topic.
pub fn is_topic_grant(acl: &Acl) -> bool {
    acl.resource == Resource::Topic && acl.permission == Permission::Allow
}

/// The claims that the mirror must make (`true`) and give up (`false`) to match `source`.
pub fn plan(scope: &Scope<'_>, source: &[Acl], destination: &Acls) -> Vec<(Claim, bool)> {
    if scope.mirrored.is_empty() {
        return Vec::new();
    }
    let claim = |acl| Claim { acl, mirror: Some(Arc::clone(scope.mirror)) };
    let wanted: BTreeSet<_> = source.iter().flat_map(|acl| scope.copies(acl)).map(claim).collect();
    let stale = destination.claims().difference(&wanted).filter(|claim| match &claim.mirror {
        Some(mirror) if mirror == scope.mirror => scope.follows(&claim.acl),
        // A topic is in one mirror at a time, so another's grant on it is left from an earlier life.
        Some(_) => is_topic_grant(&claim.acl) && scope.follows(&claim.acl),
        None => false,
    });
    (wanted.difference(destination.claims()).map(|claim| (claim.clone(), true)))
        .chain(stale.map(|claim| (claim.clone(), false)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The plan of the mirror `east`, which copies `a1` and `a2` and has failed `b` over.
    fn planned(source: &[&str], held: &[(&str, Option<&str>)], include: &str) -> Vec<(Acl, bool)> {
        let held = held
            .iter()
            .map(|&(line, mirror)| Claim { acl: Acl::parse(line), mirror: mirror.map(Into::into) });
        let scope = Scope {
            mirror: &"east".into(),
            mirrored: &["a1".into(), "a2".into()],
            failed_over: &["b".into()],
            include: Some(&include.parse().unwrap()),
        };
        let source: Vec<_> = source.iter().map(|line| Acl::parse(line)).collect();
        let changes = plan(&scope, &source, &Acls::new(held.collect()));
        changes.into_iter().map(|(claim, holds)| (claim.acl, holds)).collect()
    }

    #[test]
    fn grants_are_narrowed_denials_are_kept_whole_and_the_cluster_is_left_out() {
        let source = [
            "ALLOW x WRITE TOPIC *",
            "ALLOW x READ TOPIC b",
            "DENY y ALL TOPIC a+",
            "DENY y ALL TOPIC c+",
            "ALLOW x READ GROUP g+",
            "ALLOW x ALL CLUSTER kafka-cluster",
        ];
        let made = |line| (Acl::parse(line), true);
        let [denial, one, two, group] =
            [source[2], "ALLOW x WRITE TOPIC a1", "ALLOW x WRITE TOPIC a2", source[4]].map(made);
        assert_eq!(planned(&source, &[], "*"), [denial.clone(), one, two.clone(), group]);
        assert_eq!(planned(&source, &[], "topic;.*2;write;allow;User:x"), [denial, two]);
    }

    #[test]
    fn only_copied_acls_on_what_is_still_mirrored_are_deleted() {
        let held = [
            ("ALLOW kept READ TOPIC a1", Some("east")),
            ("ALLOW gone READ TOPIC a1", Some("east")),
            ("ALLOW x READ TOPIC a1", Some("west")),
            ("DENY x READ TOPIC a+", Some("west")),
            ("ALLOW x READ GROUP g", Some("west")),
            ("ALLOW y READ TOPIC a1", None),
            ("ALLOW x READ TOPIC b", Some("east")),
            ("DENY x READ TOPIC *", Some("east")),
        ];
        assert_eq!(
            planned(&[held[0].0], &held, "*"),
            [1, 2].map(|at| (Acl::parse(held[at].0), false))
        );
    }
}
