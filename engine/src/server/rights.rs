//! What one client may do, and the error that it gets otherwise.

use std::sync::Arc;

use kafka_protocol::ResponseError;

use super::Denial;
use crate::acl::{Acls, CLUSTER, Operation, Requester, Resource};
use crate::protocol::admin::{
    AdminCall, DescribeMirrors, DescribeNode, LastMirroredOffsets, ListMirrors, Refusal,
    SummarizeMirrors,
};
use crate::protocol::{RESOURCE_TOPIC, error_name};

/// In the calls about settings.
const RESOURCE_GROUP: i8 = 32;

/// A client's rights as of one moment.
#[derive(Clone)]
pub(super) struct Rights {
    pub(super) acls: Arc<Acls>,
    /// `None` may do anything: a super user, or anyone on a node without authentication.
    pub(super) requester: Option<Arc<Requester>>,
}

/// The ACLs do not allow this operation on a resource of this type.
#[derive(Clone, Copy)]
pub(super) struct Forbidden(Operation, Resource);

impl Forbidden {
    pub(super) fn code(self) -> i16 {
        ResponseError::from(self).code()
    }
}

impl From<Forbidden> for ResponseError {
    fn from(Forbidden(_, resource): Forbidden) -> Self {
        match resource {
            Resource::Topic => Self::TopicAuthorizationFailed,
            Resource::Group => Self::GroupAuthorizationFailed,
            Resource::TransactionalId => Self::TransactionalIdAuthorizationFailed,
            _ => Self::ClusterAuthorizationFailed,
        }
    }
}

impl From<Forbidden> for Denial {
    fn from(forbidden @ Forbidden(operation, resource): Forbidden) -> Self {
        (forbidden.into(), format!("the ACLs do not allow {operation:?} on this {resource:?}"))
    }
}

impl Rights {
    pub(super) fn check(
        &self,
        operation: Operation,
        resource: Resource,
        name: &str,
    ) -> Result<(), Forbidden> {
        let allows = |requester| self.acls.allows(requester, operation, resource, name);
        self.requester
            .as_deref()
            .is_none_or(allows)
            .then_some(())
            .ok_or(Forbidden(operation, resource))
    }

    pub(super) fn topic(&self, operation: Operation, name: &str) -> Result<(), Forbidden> {
        self.check(operation, Resource::Topic, name)
    }

    pub(super) fn group(&self, operation: Operation, name: &str) -> Result<(), Forbidden> {
        self.check(operation, Resource::Group, name)
    }

    pub(super) fn cluster(&self, operation: Operation) -> Result<(), Forbidden> {
        self.check(operation, Resource::Cluster, CLUSTER)
    }

    /// For the settings of a resource of the type `kind`.
    pub(super) fn settings(
        &self,
        operation: Operation,
        kind: i8,
        name: &str,
    ) -> Result<(), Forbidden> {
        match kind {
            RESOURCE_TOPIC => self.topic(operation, name),
            RESOURCE_GROUP => self.group(operation, name),
            _ => self.cluster(operation),
        }
    }

    /// Whoever may write to some topic may have a producer ID.
    pub(super) fn producer_id(&self) -> Result<(), Forbidden> {
        let writes =
            |requester| self.acls.allows_some(requester, Operation::Write, Resource::Topic);
        self.cluster(Operation::IdempotentWrite).or_else(|forbidden| {
            self.requester.as_deref().is_some_and(writes).then_some(()).ok_or(forbidden)
        })
    }

    /// A call that is not named here counts as a change.
    pub(super) fn admin_call(&self, key: i16, body: &[u8]) -> Result<(), Refusal> {
        let Some(requester) = &self.requester else { return Ok(()) };
        let allowed = match key {
            DescribeMirrors::KEY | ListMirrors::KEY | SummarizeMirrors::KEY | DescribeNode::KEY => {
                self.cluster(Operation::Describe)
            }
            LastMirroredOffsets::KEY => {
                let call: LastMirroredOffsets = serde_json::from_slice(body)
                    .map_err(|error| Refusal(format!("the request is malformed: {error}")))?;
                call.topics.iter().try_for_each(|topic| self.topic(Operation::Describe, topic))
            }
            _ => self.cluster(Operation::Alter),
        };
        allowed.map_err(|forbidden| {
            let (code, reason) = forbidden.into();
            Refusal(format!("{}: {reason} for {}", error_name(code), requester.principal))
        })
    }
}
