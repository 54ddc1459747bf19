//! Keys and values as the user wrote them, and the reader that turns them into settings.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::security::{SettingError, TlsSettings, is_secret};

/// Why settings cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The file cannot be opened, or is not a `.properties` file.
    #[error("cannot read {}: {cause}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// A key has a value that it cannot have, or lacks one.
    #[error("{key}: {problem}")]
    Value {
        /// The key.
        key: &'static str,
        /// What is wrong, and what would be right.
        problem: String,
    },
}

/// Keys and their values, without the spaces around them.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "BTreeMap<String, String>")]
pub struct Properties(BTreeMap<String, String>);

/// Keys from the network are trimmed before anything checks them, or a blank would hide one.
impl From<BTreeMap<String, String>> for Properties {
    fn from(entries: BTreeMap<String, String>) -> Self {
        entries.into_iter().collect()
    }
}

impl fmt::Debug for Properties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = |(key, value)| (key, if is_secret(key, value) { "[hidden]" } else { value });
        f.debug_map().entries(self.iter().map(shown)).finish()
    }
}

impl From<SettingError> for ConfigError {
    fn from(SettingError { key, problem }: SettingError) -> Self {
        Self::Value { key, problem }
    }
}

impl Properties {
    /// Reads a Java `.properties` file.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let failed =
            |cause: &dyn Display| ConfigError::File { path: path.into(), cause: cause.to_string() };
        let contents = std::fs::read(path).map_err(|error| failed(&error))?;
        if matches!(contents[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
            return Err(failed(&"it starts with the byte-order mark of UTF-16; save it as UTF-8"));
        }
        // Kafka reads ISO 8859-1.
        let contents = contents.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&contents);
        let text: String = contents.iter().copied().map(char::from).collect();
        Self::parse(&text).map_err(|cause| failed(&cause))
    }

    /// Reads the text of such a file. An error never quotes it.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        Ok(super::syntax::entries(text.trim_start_matches('\u{feff}'))?.into_iter().collect())
    }

    /// Sets `key`, over any earlier value.
    pub fn set(&mut self, key: &str, value: &str) {
        self.0.insert(key.trim_ascii().into(), value.trim_ascii().into());
    }

    /// The value of `key`. An empty one counts as none.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.raw(key).filter(|value| !value.is_empty())
    }

    /// The value of `key`, even if it is empty.
    pub(crate) fn raw(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    /// The entries, sorted by key.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }
}

impl<K: AsRef<str>, V: AsRef<str>> Extend<(K, V)> for Properties {
    fn extend<I: IntoIterator<Item = (K, V)>>(&mut self, entries: I) {
        entries.into_iter().for_each(|(key, value)| self.set(key.as_ref(), value.as_ref()));
    }
}

impl<K: AsRef<str>, V: AsRef<str>> FromIterator<(K, V)> for Properties {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut properties = Self::default();
        properties.extend(entries);
        properties
    }
}

/// Takes typed values out of properties, and so learns which keys are known.
pub(super) struct Reader<'a> {
    properties: &'a Properties,
    known: Vec<&'static str>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(properties: &'a Properties) -> Self {
        Self { properties, known: Vec::new() }
    }

    pub(super) fn parse<T>(
        &mut self,
        key: &'static str,
        parse: impl FnOnce(&'a str) -> Result<T, String>,
    ) -> Result<Option<T>, ConfigError> {
        self.known.push(key);
        self.properties
            .get(key)
            .map(parse)
            .transpose()
            .map_err(|problem| ConfigError::Value { key, problem })
    }

    /// The value of a key for which an empty one may mean something.
    pub(super) fn raw(&mut self, key: &'static str) -> Option<&'a str> {
        self.known.push(key);
        self.properties.raw(key)
    }

    pub(super) fn number<T>(
        &mut self,
        key: &'static str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>, ConfigError>
    where
        T: FromStr + PartialOrd + Display,
    {
        self.parse(key, |text| {
            let number = text.parse().ok().filter(|number| range.contains(number));
            number.ok_or_else(|| {
                format!("{text:?} is not a whole number from {} to {}", range.start(), range.end())
            })
        })
    }

    /// Kafka's protocol carries times as 32-bit milliseconds.
    pub(super) fn millis(
        &mut self,
        key: &'static str,
        default: u64,
    ) -> Result<Duration, ConfigError> {
        Ok(Duration::from_millis(self.number(key, 1..=i32::MAX as u64)?.unwrap_or(default)))
    }

    /// One of `choices`, in any letter case.
    pub(super) fn choice<T: Copy>(
        &mut self,
        key: &'static str,
        choices: &[(&str, T)],
    ) -> Result<Option<T>, ConfigError> {
        self.parse(key, |text| {
            let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            found
                .map(|&(_, value)| value)
                .ok_or_else(|| format!("{text:?} is not supported; use {}", names.join(" or ")))
        })
    }

    /// The entries that were read.
    pub(super) fn used(&self) -> Properties {
        self.properties
            .iter()
            .filter(|(key, value)| {
                self.known.contains(key)
                    && (!value.is_empty() || *key == TlsSettings::IDENTIFICATION)
            })
            .collect()
    }

    /// A warning for each key that was not read and is not `ignored`.
    pub(super) fn warnings(&self, ignored: impl Fn(&str) -> bool) -> Vec<String> {
        let unknown =
            self.properties.iter().filter(|(key, _)| !self.known.contains(key) && !ignored(key));
        let warning = |(key, _): (&str, _)| {
            // A line that has lost the backslash before it may be a part of a secret.
            let is_plain = |one: char| one.is_ascii_alphanumeric() || "._-".contains(one);
            if !key.contains('.') || !key.chars().all(is_plain) {
                return "a line has no known key, and no effect; does the one before it lack a backslash at its end?".into();
            }
            let nearest = self
                .known
                .iter()
                .min_by_key(|known| strsim::damerau_levenshtein(&key.to_lowercase(), known));
            format!(
                "the key {key:?} is unknown and has no effect; the nearest is {}",
                nearest.unwrap_or(&"none")
            )
        };
        unknown.map(warning).collect()
    }
}

/// The items of a comma-separated list.
pub(super) fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}
