//! Chooses topics by name.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use regex::RegexSet;
use serde::{Deserialize, Serialize};

/// A comma-separated list of names or regular expressions, each of which matches a whole name.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Pattern {
    text: String,
    /// `orders.eu` is a name. As an expression it would also choose `orders-eu`.
    names: BTreeSet<String>,
    /// Compiling even none takes long, and a start does it for each stored record of a mirror.
    expressions: Option<RegexSet>,
}

impl Pattern {
    /// The pattern that matches every name.
    pub fn all() -> Self {
        ".*".parse().expect("it is a valid expression")
    }

    /// The items that are plain names.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        items(&self.text).filter(|item| crate::id::is_legal_name(item))
    }

    /// Whether one of the items matches all of `name`.
    pub fn matches(&self, name: &str) -> bool {
        self.names.contains(name) || self.expressions.as_ref().is_some_and(|set| set.is_match(name))
    }
}

/// Splits at commas, but not at those of a repetition such as `{1,3}` or of a class.
fn items(text: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    let separates = move |letter| {
        depth += i32::from(matches!(letter, '{' | '[')) - i32::from(matches!(letter, '}' | ']'));
        letter == ',' && depth <= 0
    };
    text.split(separates).map(str::trim).filter(|item| !item.is_empty())
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let anchored = |item: &str| {
            regex::Regex::new(item).map(|_| format!("^(?:{item})$")).map_err(|error| {
                let cause = error.to_string().lines().last().unwrap_or_default().replace("error: ", "");
                format!("{item:?} is neither a name nor a regular expression ({cause}); `.*` matches any text")
            })
        };
        let (names, others): (Vec<_>, _) =
            items(text).partition(|item| crate::id::is_legal_name(item));
        let expressions = others.into_iter().map(anchored).collect::<Result<Vec<_>, _>>()?;
        if names.is_empty() && expressions.is_empty() {
            return Err("the pattern is empty; `.*` matches every topic".into());
        }
        let expressions = (!expressions.is_empty()).then(|| RegexSet::new(expressions));
        Ok(Self {
            text: text.into(),
            names: names.into_iter().map(Into::into).collect(),
            expressions: expressions.transpose().map_err(|error| error.to_string())?,
        })
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.text
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.text)
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}
