//! `mirror.acl.include`: which of a source's grants are copied.

use std::str::FromStr;

use regex::Regex;
use serde::de::DeserializeOwned;
use serde::de::value::{Error, StrDeserializer};

use super::{Acl, Operation, Permission, Resource, WILDCARD};

/// Rules of the form `type;name;operation;permission;principal`, with commas between them.
#[derive(Clone, Debug)]
pub struct Include {
    text: String,
    rules: Vec<Rule>,
}

/// A field that is `*`, empty or left out matches anything.
#[derive(Clone, Debug)]
struct Rule {
    resource: Option<Resource>,
    name: Option<Regex>,
    operation: Option<Operation>,
    permission: Option<Permission>,
    principal: Option<Regex>,
}

impl Include {
    pub fn matches(&self, acl: &Acl) -> bool {
        self.rules.iter().any(|rule| {
            rule.resource.is_none_or(|resource| resource == acl.resource)
                && rule.name.as_ref().is_none_or(|name| name.is_match(&acl.name))
                && rule.operation.is_none_or(|operation| operation == acl.operation)
                && rule.permission.is_none_or(|permission| permission == acl.permission)
                && rule.principal.as_ref().is_none_or(|name| name.is_match(&acl.principal))
        })
    }
}

fn word<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    T::deserialize(StrDeserializer::<Error>::new(&text.to_uppercase()))
        .map_err(|error| error.to_string().replace("variant", "word"))
}

fn expression(text: &str) -> Result<Regex, String> {
    Regex::new(text)
        .and_then(|_| Regex::new(&format!("^(?:{text})$")))
        .map_err(|_| format!("{text:?} is not a regular expression"))
}

fn rule(text: &str) -> Result<Rule, String> {
    let mut fields = text.splitn(5, ';').map(str::trim);
    let mut next = || fields.next().filter(|field| !["", WILDCARD].contains(field));
    Ok(Rule {
        resource: next().map(word).transpose()?,
        name: next().map(expression).transpose()?,
        operation: next().map(word).transpose()?,
        permission: next().map(word).transpose()?,
        principal: next().map(expression).transpose()?,
    })
}

impl FromStr for Include {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rules = text.split(',').filter(|item| !item.trim().is_empty()).map(|item| {
            rule(item).map_err(|problem| {
                format!("{item:?} is not type;name;operation;permission;principal: {problem}")
            })
        });
        Ok(Self { text: text.into(), rules: rules.collect::<Result<_, _>>()? })
    }
}

impl PartialEq for Include {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}
