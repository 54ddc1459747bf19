//! Chooses ACLs for DescribeAcls and DeleteAcls.

use super::{Acl, Matching, Operation, Permission, Resource};

/// What is `None` matches anything.
pub struct Filter {
    resource: Option<Resource>,
    name: Option<String>,
    matching: Option<Matching>,
    /// Whether `name` is a resource's, and every pattern that covers it is wanted.
    covering: bool,
    principal: Option<String>,
    host: Option<String>,
    operation: Option<Operation>,
    permission: Option<Permission>,
}

impl Filter {
    /// The code that stands for any value of a field.
    pub const ANY: i8 = 1;
    const MATCH: i8 = 2;

    /// The fields are in the order of [`Acl::from_wire`].
    pub fn from_wire(
        (resource, name, matching): (i8, Option<&str>, i8),
        (principal, host, operation, permission): (Option<&str>, Option<&str>, i8, i8),
    ) -> Result<Self, String> {
        fn one<T: TryFrom<i8, Error = String>>(code: i8) -> Result<Option<T>, String> {
            (code != Filter::ANY).then(|| code.try_into()).transpose()
        }
        let covering = matching == Self::MATCH;
        Ok(Self {
            resource: one(resource)?,
            name: name.map(Into::into),
            matching: if covering { None } else { one(matching)? },
            covering,
            principal: principal.map(Into::into),
            host: host.map(Into::into),
            operation: one(operation)?,
            permission: one(permission)?,
        })
    }

    pub fn matches(&self, acl: &Acl) -> bool {
        let is_named = |name| if self.covering { acl.covers(name) } else { *acl.name == *name };
        self.resource.is_none_or(|resource| resource == acl.resource)
            && self.name.as_deref().is_none_or(is_named)
            && self.matching.is_none_or(|matching| matching == acl.matching)
            && self.principal.as_deref().is_none_or(|principal| *principal == *acl.principal)
            && self.host.as_deref().is_none_or(|host| *host == *acl.host)
            && self.operation.is_none_or(|operation| operation == acl.operation)
            && self.permission.is_none_or(|permission| permission == acl.permission)
    }
}
