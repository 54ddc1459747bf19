//! All the ACLs of a cluster, and what they allow.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Acl, Operation, Permission, Resource, WILDCARD};

/// Who asks, and from where.
#[derive(Clone, Debug)]
pub struct Requester {
    /// With its type, as in `User:alice`.
    pub principal: String,
    pub host: IpAddr,
}

/// An ACL, and one of those who want it. It is in force while anyone does.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Claim {
    pub acl: Acl,
    /// The mirror that has copied it. Without one, a client has created it.
    pub mirror: Option<Arc<str>>,
}

/// An immutable snapshot.
#[derive(Debug, Default)]
pub struct Acls {
    claims: BTreeSet<Claim>,
    /// By their prefix, or else their name.
    index: HashMap<String, Vec<Acl>>,
    prefix_lens: BTreeSet<usize>,
    by_host: Vec<Acl>,
}

impl Acls {
    pub fn new(claims: BTreeSet<Claim>) -> Self {
        let (mut index, mut prefix_lens) = (HashMap::<_, Vec<_>>::new(), BTreeSet::new());
        for Claim { acl, .. } in &claims {
            prefix_lens.extend(acl.prefix().map(str::len));
            index.entry(acl.prefix().unwrap_or(&acl.name).into()).or_default().push(acl.clone());
        }
        let by_host = claims
            .iter()
            .map(|claim| &claim.acl)
            .filter(|acl| &*acl.host != WILDCARD)
            .cloned()
            .collect();
        Self { claims, index, prefix_lens, by_host }
    }

    /// The ACLs that are not about every host.
    pub fn by_host(&self) -> impl Iterator<Item = &Acl> {
        self.by_host.iter()
    }

    /// In the order of their ACLs.
    pub fn claims(&self) -> &BTreeSet<Claim> {
        &self.claims
    }

    /// Each ACL once, in order.
    pub fn iter(&self) -> impl Iterator<Item = &Acl> {
        let mut last = None;
        self.claims
            .iter()
            .map(|claim| &claim.acl)
            .filter(move |&acl| last.replace(acl) != Some(acl))
    }

    /// The ACLs about one resource.
    pub fn covering(&self, resource: Resource, name: &str) -> impl Iterator<Item = &Acl> {
        let prefixes = self.prefix_lens.range(..name.len()).filter_map(|&len| name.get(..len));
        (prefixes.chain([name]).filter_map(|key| self.index.get(key)).flatten())
            .filter(move |acl| acl.resource == resource && acl.covers(name))
    }

    /// It takes a grant, and any denial outweighs them all.
    pub fn allows(
        &self,
        requester: &Requester,
        operation: Operation,
        resource: Resource,
        name: &str,
    ) -> bool {
        let verdicts =
            self.covering(resource, name).filter(|acl| acl.concerns(requester, operation));
        verdicts.map(|acl| acl.permission).min() == Some(Permission::Allow)
    }

    /// Whether there could be a resource of this type on which `operation` is allowed.
    pub fn allows_some(
        &self,
        requester: &Requester,
        operation: Operation,
        resource: Resource,
    ) -> bool {
        let says = |acl: &Acl, permission| {
            acl.permission == permission && acl.concerns(requester, operation)
        };
        let mut grants =
            self.iter().filter(|acl| acl.resource == resource && says(acl, Permission::Allow));
        grants.any(|grant| {
            // The denial of one name leaves the others that a pattern covers.
            !self.covering(resource, grant.prefix().unwrap_or(&grant.name)).any(|acl| {
                says(acl, Permission::Deny) && (acl.prefix().is_some() || grant.prefix().is_none())
            })
        })
    }
}

#[cfg(test)]
impl Acls {
    /// As if a client had created `lines`. See [`Acl::parse`].
    pub fn of(lines: &[&str]) -> Self {
        Self::new(lines.iter().map(|line| Claim { acl: Acl::parse(line), mirror: None }).collect())
    }
}

#[cfg(test)]
impl Acl {
    /// Reads `PERMISSION USER OPERATION TYPE NAME [HOST]`. A name that ends in `+` is a prefix.
    pub fn parse(line: &str) -> Self {
        let words: Vec<_> = line.split(' ').collect();
        let acl = serde_json::json!({
            "permission": words[0], "principal": format!("User:{}", words[1]), "operation": words[2],
            "resource": words[3], "name": words[4].trim_end_matches('+'),
            "matching": if words[4].ends_with('+') { "PREFIXED" } else { "LITERAL" },
            "host": words.get(5).unwrap_or(&"*"),
        });
        serde_json::from_value(acl).unwrap()
    }
}
