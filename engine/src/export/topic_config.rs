//! A topic's settings, in a form that Kafka starts with. It does not check those in its first
//! metadata, and dies on one that is out of range.

use std::ops::RangeInclusive;

use super::partition::Extremes;
use crate::config::{Properties, TopicConfig, TopicKey};

/// From Kafka 4.0 on.
const SEGMENT_BYTES_MIN: i64 = 1 << 20;
/// Of the time index, whose entries are the larger.
const INDEX_ENTRY_BYTES: i64 = 12;
const INT_MAX: i64 = i32::MAX as i64;

/// `overrides`, with each value that Kafka could not work with moved to the nearest that it can.
pub(super) fn for_kafka(overrides: &Properties, extremes: Extremes) -> Properties {
    let is_valid = |&(name, value): &(&str, &str)| {
        TopicKey::find(name).is_some_and(|key| key.check(value).is_ok())
    };
    let mut config: Properties = overrides.iter().filter(is_valid).collect();
    // A node has no limit on an index, while Kafka fails if it cannot rebuild one within its own.
    let entries = extremes.segment_size as i64 / (number(&config, "index.interval.bytes") + 1);
    let index_bytes = (entries.min(extremes.batches_in_segment as i64) + 2) * INDEX_ENTRY_BYTES;
    clamp(&mut config, "segment.index.bytes", index_bytes.min(INT_MAX)..=INT_MAX);
    // A follower refuses a batch that is larger than a segment.
    let segment_bytes = SEGMENT_BYTES_MIN.max(extremes.batch_size as i64);
    clamp(&mut config, "segment.bytes", segment_bytes.min(INT_MAX)..=INT_MAX);
    clamp(&mut config, "compression.lz4.level", 1..=17);
    clamp(&mut config, "compression.zstd.level", i64::MIN..=22);
    if number(&config, "compression.gzip.level") != -1 {
        clamp(&mut config, "compression.gzip.level", 1..=9);
    }
    if let Some(policy) = config.get("cleanup.policy") {
        let known: Vec<_> =
            ["compact", "delete"].into_iter().filter(|item| policy.contains(item)).collect();
        // Kafka 4.4 allows neither a repeated item nor an empty one.
        if policy.split(',').count() != known.len() {
            config.set("cleanup.policy", &known.join(","));
        }
    }
    config
}

fn number(config: &Properties, name: &str) -> i64 {
    let key = TopicKey::find(name).expect("the key is in the table");
    TopicConfig::value(config, key).parse().expect("the value has been checked")
}

fn clamp(config: &mut Properties, name: &str, range: RangeInclusive<i64>) {
    let value = number(config, name);
    if !range.contains(&value) {
        config.set(name, &value.clamp(*range.start(), *range.end()).to_string());
    }
}

/// The keys whose values differ.
pub(super) fn changed_keys<'a>(
    before: &'a Properties,
    after: &'a Properties,
) -> impl Iterator<Item = &'a str> {
    let added = after.iter().filter(|(key, _)| before.raw(key).is_none());
    let changed = before.iter().filter(|&(key, value)| after.raw(key) != Some(value));
    changed.chain(added).map(|(key, _)| key)
}
