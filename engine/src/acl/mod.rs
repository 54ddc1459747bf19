//! Access control lists as plain data, and Kafka's rules for them. There is no I/O.

mod filter;
mod include;
mod set;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::sync::Arc;

pub use filter::Filter;
pub use include::Include;
use serde::{Deserialize, Serialize};
pub use set::{Acls, Claim, Requester};

use crate::protocol::STRING_LEN_MAX;

/// The name of the one resource of the type [`Resource::Cluster`].
pub const CLUSTER: &str = "kafka-cluster";
/// As a literal name, every resource of the type. As a host, every host.
pub const WILDCARD: &str = "*";
const EVERY_USER: &str = "User:*";

/// An enum whose numbers are those of Kafka's protocol.
macro_rules! coded {
    ($name:ident, $what:literal: $($variant:ident = $code:literal),*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(rename_all = "SCREAMING_SNAKE_CASE")]
        pub enum $name {
            $($variant = $code),*
        }

        impl TryFrom<i8> for $name {
            type Error = String;

            fn try_from(code: i8) -> Result<Self, String> {
                match code {
                    $($code => Ok(Self::$variant),)*
                    _ => Err(format!("an ACL cannot have the {} {code}", $what)),
                }
            }
        }
    };
}

coded!(Resource, "resource type": Topic = 2, Group = 3, Cluster = 4, TransactionalId = 5,
    DelegationToken = 6, User = 7);
coded!(Matching, "pattern type": Literal = 3, Prefixed = 4);
coded!(Permission, "permission type": Deny = 2, Allow = 3);
coded!(Operation, "operation": All = 2, Read = 3, Write = 4, Create = 5, Delete = 6, Alter = 7,
    Describe = 8, ClusterAction = 9, DescribeConfigs = 10, AlterConfigs = 11, IdempotentWrite = 12,
    CreateTokens = 13, DescribeTokens = 14, TwoPhaseCommit = 15);

/// One rule. The order keeps the rules of a resource together.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Acl {
    pub resource: Resource,
    pub name: Arc<str>,
    pub matching: Matching,
    pub principal: Arc<str>,
    pub host: Arc<str>,
    pub operation: Operation,
    pub permission: Permission,
}

impl Acl {
    /// From the fields of a message: the type, name and pattern type of the resource, and the
    /// principal, host, operation and permission of the entry.
    pub fn from_wire(
        (resource, name, matching): (i8, &str, i8),
        (principal, host, operation, permission): (&str, &str, i8, i8),
    ) -> Result<Self, String> {
        let acl = Self {
            resource: resource.try_into()?,
            name: name.into(),
            matching: matching.try_into()?,
            principal: principal.into(),
            host: host.into(),
            operation: operation.try_into()?,
            permission: permission.try_into()?,
        };
        if name.is_empty() || [name, principal, host].iter().any(|text| text.len() > STRING_LEN_MAX)
        {
            Err(format!("the names in an ACL have 1 to {STRING_LEN_MAX} bytes"))
        } else if acl.resource == Resource::Cluster && name != CLUSTER {
            Err(format!("the only name of the cluster resource is {CLUSTER}"))
        } else if !principal.contains(':') {
            Err(format!("the principal {principal:?} has no type; write User:NAME"))
        } else {
            Ok(acl)
        }
    }

    /// What the names that it covers start with, unless it covers only its own.
    pub fn prefix(&self) -> Option<&str> {
        match self.matching {
            Matching::Prefixed => Some(&self.name),
            Matching::Literal => (&*self.name == WILDCARD).then_some(""),
        }
    }

    /// Whether it is about the resource of its type that is called `name`.
    pub fn covers(&self, name: &str) -> bool {
        self.prefix().map_or(&*self.name == name, |prefix| name.starts_with(prefix))
    }

    /// What keeps every producer from `topic`, but for the super users.
    pub fn write_denial(topic: &str) -> Self {
        Self {
            resource: Resource::Topic,
            name: topic.into(),
            matching: Matching::Literal,
            principal: EVERY_USER.into(),
            host: WILDCARD.into(),
            operation: Operation::Write,
            permission: Permission::Deny,
        }
    }

    /// Whether it could let a request from `one` through and not the same from `other`.
    pub fn favours_host(&self, one: IpAddr, other: IpAddr) -> bool {
        let names = |address| is_within(address, &self.host) == Some(true);
        match self.permission {
            Permission::Allow => names(one) && !names(other),
            Permission::Deny => names(other) && !names(one),
        }
    }

    pub fn is_about(&self, principal: &str) -> bool {
        *self.principal == *principal || &*self.principal == EVERY_USER
    }

    /// Whether it has a say when `requester` asks for `operation`. Only a grant implies others.
    fn concerns(&self, requester: &Requester, operation: Operation) -> bool {
        use Operation::{All, Alter, AlterConfigs, Delete, Describe, DescribeConfigs, Read, Write};
        let implies = matches!(
            (self.operation, operation),
            (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
        );
        (self.operation == operation
            || self.operation == All
            || (implies && self.permission == Permission::Allow))
            && self.is_about(&requester.principal)
            && (&*self.host == WILDCARD || is_within(requester.host, &self.host) == Some(true))
    }
}

/// Whether `address` is the one that `host` spells, or is in its CIDR range.
fn is_within(address: IpAddr, host: &str) -> Option<bool> {
    let (network, length) = match host.split_once('/') {
        Some((network, length)) => (network, Some(length.parse::<u32>().ok()?)),
        None => (host, None),
    };
    let (difference, width) = match (address.to_canonical(), network.parse().ok()?) {
        (IpAddr::V4(one), IpAddr::V4(other)) => ((one.to_bits() ^ other.to_bits()).into(), 32),
        (IpAddr::V6(one), IpAddr::V6(other)) => (one.to_bits() ^ other.to_bits(), 128),
        _ => return None,
    };
    let free_bits = u32::checked_sub(width, length.unwrap_or(width))?;
    Some(u128::checked_shr(difference, free_bits).unwrap_or(0) == 0)
}
