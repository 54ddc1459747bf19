//! A copy has the settings of its source, as far as they are about the data.

use kmirror_harness::{Cluster, NewRecord, Proxy, Release, assert_mirrored};

use crate::checks::wait_for_syncs;
use crate::fixtures::{blank_node, mirror, small_copy, source_with};

#[test]
fn overrides_are_set_changed_and_removed() {
    let (_kafka, source, node) = small_copy("tuned");
    let copy = node.client();
    for (key, values, default) in [
        ("compression.type", ["zstd", "lz4"], "producer"),
        // Without an override it is the source broker's default that counts, not the node's.
        ("retention.ms", ["123456789", "987654321"], "-1"),
    ] {
        for value in values {
            source.set_topic_config("tuned", key, value);
            copy.wait_for_topic_config("tuned", key, value);
        }
        source.delete_topic_config("tuned", key);
        copy.wait_for_topic_config("tuned", key, default);
    }
}

#[test]
fn a_topic_has_its_effective_settings_by_the_time_it_has_records() {
    for release in [Release::V2_8, Release::LATEST] {
        let kafka = Cluster::shared(release);
        let source = kafka.client();
        let config = [
            ("cleanup.policy", "compact"),
            ("segment.ms", "7654321"),
            ("min.insync.replicas", "2"),
            ("unclean.leader.election.enable", "true"),
            ("leader.replication.throttled.replicas", "0:1"),
        ];
        source.create_topic("preset", 1, &config);
        let one_ack = [("enable.idempotence", "false"), ("acks", "1")];
        source.producer(&one_ack).send("preset", 0, [NewRecord::value("value").key("key")]);
        // With the default interval, no second round can make up for the first.
        let node = mirror(kafka.address(), "preset").start();
        node.wait_for_offset("preset", 0, 1);

        let copy = node.client();
        for (key, value) in [
            ("cleanup.policy", "compact"),
            ("segment.ms", "7654321"),
            ("retention.ms", "-1"),
            ("min.insync.replicas", "1"),
            ("unclean.leader.election.enable", "false"),
            ("mirror.name", "default"),
        ] {
            assert_eq!(copy.topic_config("preset", key).as_deref(), Some(value), "{key}");
        }
        let throttled = copy.topic_config("preset", "leader.replication.throttled.replicas");
        assert_eq!(throttled.unwrap_or_default(), "");
    }
}

#[test]
fn excluded_keys_are_not_copied() {
    let kafka = Cluster::shared(Release::LATEST);
    let source = kafka.client();
    let config = [("segment.ms", "7654321"), ("retention.ms", "123456789"), ("flush.ms", "5000")];
    source.create_topic("narrowed", 1, &config);
    let node = blank_node()
        .mirror(kafka.address(), "narrowed")
        .set_mirror("mirror.topic.properties.exclude", "segment.*,retention.ms")
        .start();
    wait_for_syncs(&node, "narrowed");
    let copy = node.client();
    let values = config.map(|(key, _)| copy.topic_config("narrowed", key).unwrap());
    assert_eq!(values, ["604800000", "604800000", "5000"]);
}

#[test]
fn copied_settings_apply_after_a_failover_and_the_source_no_longer_changes_them() {
    let (_kafka, source, mut node) = small_copy("capped");
    source.create_topic("capped-not", 1, &[]);
    node.change("add --mirror default --topic capped-not");
    let copy = node.client();
    source.set_topic_config("capped", "max.message.bytes", "2000");
    copy.wait_for_topic_config("capped", "max.message.bytes", "2000");
    assert_mirrored(&source, &node, "capped");
    node.change("failover --mirror default --topic capped");
    node.kill_and_start();

    for topic in ["capped", "capped-not"] {
        source.set_topic_config(topic, "max.message.bytes", "9000");
    }
    copy.wait_for_topic_config("capped-not", "max.message.bytes", "9000");
    let large = [NewRecord::value("large").padded(5000)];
    let error = copy.producer(&[]).try_send("capped", 0, large).unwrap_err();
    assert!(error.contains("RecordTooLargeException"), "{error}");
}

#[test]
fn every_sync_shows_its_age_and_its_error_while_the_source_is_away() {
    let (kafka, _source) = source_with("outdated", 1);
    let mut proxy = Proxy::start(&kafka);
    let node = blank_node().mirror(proxy.address(), "outdated").start();
    wait_for_syncs(&node, "outdated");
    proxy.close();
    node.wait_for_status("outdated", 0, |row| {
        row.sync_error.is_some() && row.sync_ages_ms().iter().all(|&age| age > Some(1500))
    });
    proxy.open(&kafka);
    wait_for_syncs(&node, "outdated");
    node.wait_for_status("outdated", 0, |row| row.sync_error.is_none());
}
