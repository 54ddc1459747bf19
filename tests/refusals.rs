//! Commands that cannot be carried out say why, and change nothing.

use crate::checks::{assert_refused, assert_unchanged_by};
use crate::fixtures::{blank_node, node_with, small_copy};

#[test]
fn a_bad_or_taken_name_is_refused() {
    let (kafka, _source, node) = small_copy("named");
    let create = |name| node.create(&["--mirror", name], &[("bootstrap.servers", kafka.address())]);
    let longest = "n".repeat(249);
    let too_long = "n".repeat(250);
    assert_unchanged_by(&node, || {
        for name in ["", ".", "..", "two words", "a/b", "naïve", "old.removed", &too_long] {
            create(name).assert_failure(1, "name");
        }
        create("default").assert_failure(1, "exists");
    });
    for name in ["Aa0._-", &longest] {
        create(name).success();
    }
}

#[test]
fn every_command_names_a_mirror_that_does_not_exist() {
    let node = blank_node().start();
    let commands = [
        "add --topic any",
        "alter --set fetch.max.bytes=1000",
        "delete",
        "describe",
        "failover --all",
        "pause",
        "promote --all",
        "recover",
        "resume",
    ];
    for command in commands {
        assert_refused(&node, &format!("{command} --mirror absent"), &["no mirror", "absent"]);
    }
}

#[test]
fn a_pattern_that_matches_nothing_is_refused() {
    let (_kafka, _source, node) = small_copy("unmatched");
    for command in ["add", "failover", "pause", "promote", "recover", "resume"] {
        // A pattern has to match a whole name.
        let line = format!("{command} --mirror default --topic unmatch");
        assert_refused(&node, &line, &["matches no topic", "unmatch"]);
    }
}

#[test]
fn a_topic_of_another_mirror_is_refused_with_all_that_was_asked_beside_it() {
    let (kafka, source, node) = small_copy("claimed");
    source.create_topic("claimed-not", 1, &[]);
    node.create_mirror("rival", kafka.address());
    let line = "add --mirror rival --topic claimed,claimed-not --truncate";
    assert_refused(&node, line, &["belongs to the mirror", "default"]);
}

#[test]
fn a_mirror_of_the_node_itself_is_refused() {
    let (node, _) = node_with("own", 1);
    let create = || node.create(&["--mirror", "me"], &[("bootstrap.servers", node.address())]);
    assert_unchanged_by(&node, create).assert_failure(1, "own cluster");
}

#[test]
fn bad_settings_are_refused_by_key() {
    let (_kafka, _source, node) = small_copy("misconfigured");
    let outcome = assert_unchanged_by(&node, || node.create(&["--mirror", "new"], &[]));
    outcome.assert_failure(1, "bootstrap.servers");
    assert_refused(
        &node,
        "alter --mirror default --set isolation.level=some",
        &["isolation.level"],
    );
    assert_refused(
        &node,
        "alter --mirror default --delete bootstrap.servers",
        &["bootstrap.servers"],
    );
}
