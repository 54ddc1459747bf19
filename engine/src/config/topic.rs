//! A topic's settings, with Kafka's keys and defaults.

use super::Properties;
use super::properties::list;

/// The values that a key can have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Boolean,
    /// At least this.
    Int(i32),
    /// At least this.
    Long(i64),
    /// From 0 to 1.
    Ratio,
    Choice(&'static [&'static str]),
    Choices(&'static [&'static str]),
}

/// What a mirror does with the source's value of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copied {
    /// Even if it is only the broker's default, since that differs between clusters.
    Always,
    /// If the topic sets it.
    Override,
    /// It is about the source's brokers, not about the data.
    Never,
}

#[derive(Clone, Copy, Debug)]
pub struct TopicKey {
    pub name: &'static str,
    pub default: &'static str,
    pub kind: Kind,
    pub copied: Copied,
}

const fn key(name: &'static str, default: &'static str, kind: Kind, copied: Copied) -> TopicKey {
    TopicKey { name, default, kind, copied }
}

/// The setting that keeps a stock broker from taking writes, and its value for that.
pub const FENCE: (&str, &str) = ("max.message.bytes", "0");
/// A smaller segment would cost more in files than it holds.
pub(super) const SEGMENT_BYTES_MIN: usize = 1024;
const FOREVER: &str = "9223372036854775807";
const CODECS: &[&str] = &["uncompressed", "zstd", "lz4", "snappy", "gzip", "producer"];

/// Every key that a topic can have, as in Kafka 4.
#[rustfmt::skip]
pub const TOPIC_KEYS: &[TopicKey] = {
    use {Copied::*, Kind::*};
    &[
        key("cleanup.policy", "delete", Choices(&["compact", "delete"]), Always),
        key("compression.gzip.level", "-1", Int(-1), Override),
        key("compression.lz4.level", "9", Int(1), Override),
        key("compression.type", "producer", Choice(CODECS), Override),
        key("compression.zstd.level", "3", Int(-131_072), Override),
        key("delete.retention.ms", "86400000", Long(0), Always),
        key("file.delete.delay.ms", "60000", Long(0), Override),
        key("flush.messages", FOREVER, Long(1), Override),
        key("flush.ms", FOREVER, Long(0), Override),
        key("index.interval.bytes", "4096", Int(0), Override),
        key("max.compaction.lag.ms", FOREVER, Long(1), Always),
        key("max.message.bytes", "1048588", Int(0), Always),
        key("message.timestamp.after.max.ms", "3600000", Long(0), Always),
        key("message.timestamp.before.max.ms", FOREVER, Long(0), Always),
        key("message.timestamp.type", "CreateTime", Choice(&["CreateTime", "LogAppendTime"]), Always),
        key("min.cleanable.dirty.ratio", "0.5", Ratio, Always),
        key("min.compaction.lag.ms", "0", Long(0), Always),
        key("min.insync.replicas", "1", Int(1), Never),
        key("preallocate", "false", Boolean, Override),
        key("retention.bytes", "-1", Long(i64::MIN), Always),
        key("retention.ms", "604800000", Long(-1), Always),
        key("segment.bytes", "1073741824", Int(14), Always),
        key("segment.index.bytes", "10485760", Int(4), Override),
        key("segment.jitter.ms", "0", Long(0), Override),
        key("segment.ms", "604800000", Long(1), Always),
        key("unclean.leader.election.enable", "false", Boolean, Never),
    ]
};

impl TopicKey {
    pub fn find(name: &str) -> Option<&'static Self> {
        TOPIC_KEYS.iter().find(|key| key.name == name)
    }

    /// Why the key cannot have `value`, if it cannot.
    pub fn check(&self, value: &str) -> Result<(), String> {
        let at_least =
            |min: i64, max: i64| value.parse().is_ok_and(|number| (min..=max).contains(&number));
        let (valid, expected) = match self.kind {
            Kind::Boolean => {
                (["true", "false"].contains(&&*value.to_lowercase()), "true or false".into())
            }
            Kind::Int(min) => {
                (at_least(min.into(), i32::MAX.into()), format!("a 32-bit number from {min} up"))
            }
            Kind::Long(min) => (at_least(min, i64::MAX), format!("a number from {min} up")),
            Kind::Ratio => (
                value.parse().is_ok_and(|ratio| (0.0..=1.0).contains(&ratio)),
                "a number from 0 to 1".into(),
            ),
            Kind::Choice(names) => (names.contains(&value), format!("one of {}", names.join(", "))),
            Kind::Choices(names) => (
                list(value).all(|item| names.contains(&item)),
                format!("a list of {}", names.join(" and ")),
            ),
        };
        valid
            .then_some(())
            .ok_or_else(|| format!("{} must be {expected}, not {value:?}", self.name))
    }
}

/// When segments are rolled and deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retention {
    pub ms: Option<i64>,
    pub bytes: Option<u64>,
    pub segment_ms: i64,
}

/// When and how a topic is compacted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cleaning {
    pub delete_retention_ms: i64,
    pub lag_ms_min: i64,
    pub lag_ms_max: i64,
    pub dirty_ratio: f64,
}

/// A client's change to one key.
#[derive(Clone, Debug)]
pub enum Edit {
    Set(String),
    Delete,
    Append(String),
    Subtract(String),
}

/// A topic's settings: what is set, and the values that the node acts on.
#[derive(Clone, Debug, PartialEq)]
pub struct TopicConfig {
    pub overrides: Properties,
    /// Whether the cleanup policy has `delete`.
    pub deletes: bool,
    pub retention: Retention,
    /// There if the cleanup policy has `compact`.
    pub cleaning: Option<Cleaning>,
    pub delete_retention_ms: i64,
    /// Without one, the node's `log.segment.bytes` counts.
    pub segment_bytes: Option<usize>,
    pub message_bytes_max: usize,
    pub log_append_time: bool,
    pub timestamp_before_ms_max: i64,
    pub timestamp_after_ms_max: i64,
}

impl TopicConfig {
    /// Checks settings that a client has sent.
    pub fn check(overrides: &Properties) -> Result<(), String> {
        overrides.iter().try_for_each(|(name, value)| match TopicKey::find(name) {
            Some(key) => key.check(value),
            None => Err(format!("{name:?} is not a topic setting that a client can set here")),
        })
    }

    /// `overrides` after a client's `edits`, checked.
    pub fn edit(mut overrides: Properties, edits: &[(String, Edit)]) -> Result<Properties, String> {
        for (name, edit) in edits {
            let list_key = TopicKey::find(name).filter(|key| matches!(key.kind, Kind::Choices(_)));
            let (Edit::Set(given) | Edit::Append(given) | Edit::Subtract(given)) = edit else {
                overrides = overrides.iter().filter(|(key, _)| key != name).collect();
                continue;
            };
            let value = match (edit, list_key) {
                (Edit::Set(_), _) => given.clone(),
                (_, None) => return Err(format!("{name:?} is not a list")),
                (_, Some(key)) => {
                    let others = list(Self::value(&overrides, key))
                        .filter(|item| list(given).all(|named| named != *item));
                    others
                        .chain(list(given).filter(|_| matches!(edit, Edit::Append(_))))
                        .collect::<Vec<_>>()
                        .join(",")
                }
            };
            overrides.set(name, &value);
        }
        Self::check(&overrides).map(|()| overrides)
    }

    /// `overrides` must have been checked.
    pub fn new(overrides: Properties) -> Self {
        let text =
            |name| Self::value(&overrides, TopicKey::find(name).expect("the key is in the table"));
        let number = |name| text(name).parse::<i64>().unwrap_or(i64::MAX);
        let has_policy = |wanted| list(text("cleanup.policy")).any(|policy| policy == wanted);
        let limit = |name| Some(number(name)).filter(|&limit| limit >= 0 && has_policy("delete"));
        let cleaning = has_policy("compact").then(|| Cleaning {
            delete_retention_ms: number("delete.retention.ms"),
            lag_ms_min: number("min.compaction.lag.ms"),
            lag_ms_max: number("max.compaction.lag.ms"),
            dirty_ratio: text("min.cleanable.dirty.ratio").parse().unwrap_or(1.0),
        });
        // Only sealed segments are compacted, so none may stay open for longer than a record may wait.
        let segment_ms =
            number("segment.ms").min(cleaning.map_or(i64::MAX, |cleaning| cleaning.lag_ms_max));
        Self {
            deletes: has_policy("delete"),
            retention: Retention {
                ms: limit("retention.ms"),
                bytes: limit("retention.bytes").map(|bytes| bytes as u64),
                segment_ms,
            },
            cleaning,
            delete_retention_ms: number("delete.retention.ms"),
            segment_bytes: overrides
                .get("segment.bytes")
                .map(|_| (number("segment.bytes") as usize).max(SEGMENT_BYTES_MIN)),
            message_bytes_max: number("max.message.bytes") as usize,
            log_append_time: text("message.timestamp.type") == "LogAppendTime",
            timestamp_before_ms_max: number("message.timestamp.before.max.ms"),
            timestamp_after_ms_max: number("message.timestamp.after.max.ms"),
            overrides: overrides.clone(),
        }
    }

    /// What is set for `key`, or else its default. An empty `cleanup.policy` is a value: no cleanup.
    pub fn value<'a>(overrides: &'a Properties, key: &TopicKey) -> &'a str {
        overrides.iter().find(|&(name, _)| name == key.name).map_or(key.default, |(_, value)| value)
    }
}
