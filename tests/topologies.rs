//! Several sources, both directions, and chains.

use kmirror_harness::{Cluster, Isolation, Listing, Release, assert_mirrored};

use crate::checks::{assert_read_only, assert_refused, committed_values, write_once};
use crate::fixtures::{self, attach, blank_node, mirror, node_with, source_with};

#[test]
fn mirrors_of_different_sources_share_a_node_and_fail_over_apart() {
    let (kafka, east) = source_with("fan-in-east", 2);
    let (origin, west) = node_with("fan-in-west", 1);
    let mut node = blank_node().start();
    let sources = [("east", &east, "fan-in-east"), ("west", &west, "fan-in-west")];
    attach(&node, "east", kafka.address(), "fan-in-.*");
    attach(&node, "west", origin.address(), "fan-in-.*");
    node.kill_and_start();
    for (_, source, topic) in sources {
        source.fill(topic, 10, 10);
        assert_mirrored(source, &node, topic);
    }
    let listings = sources.map(|(name, source, _)| Listing {
        mirror: name.to_owned(),
        topics: 1,
        source_cluster_id: Some(source.cluster_id()),
        source_bootstrap: source.address().to_owned(),
    });
    assert_eq!(node.list(), listings);
    let table = node.ask("describe --mirror west").success();
    assert!(table.contains("fan-in-west") && !table.contains("east"), "{table}");

    node.change("failover --mirror east --all");
    assert_eq!(write_once(&node, "fan-in-east", "local"), Ok(5));
    assert_read_only(&node, "fan-in-west");
    west.fill("fan-in-west", 10, 10);
    assert_mirrored(&west, &node, "fan-in-west");
}

#[test]
fn two_nodes_mirror_different_topics_from_each_other() {
    let (left, right) = (node_with("left", 2), node_with("right", 2));
    let directions = [(&left, &right.0, "left"), (&right, &left.0, "right")];
    for ((origin, _), copy, topic) in directions {
        attach(copy, "peer", origin.address(), topic);
    }
    for ((_, source), copy, topic) in directions {
        source.fill(topic, 100, 100);
        assert_mirrored(source, copy, topic);
        assert_read_only(copy, topic);
    }
}

#[test]
fn a_chain_is_exact_at_its_end_and_follows_a_failover_in_its_middle() {
    let kafka = Cluster::shared(Release::LATEST);
    let source = kafka.client();
    fixtures::write_transactions(&source, "chained");
    let middle = mirror(kafka.address(), "chained").start();
    assert_mirrored(&source, &middle, "chained");
    let last = mirror(middle.address(), "chained").start();
    source.fill("chained", 10, 10);
    assert_mirrored(&source, &last, "chained");

    middle.change("failover --mirror default --all");
    let offset = write_once(&middle, "chained", "from the middle").unwrap();
    assert_eq!(offset, source.end_offset("chained", 0, Isolation::Committed));
    assert_mirrored(&middle.client(), &last, "chained");
    assert_eq!(committed_values(&last, "chained").last().unwrap(), "from the middle");
    assert_read_only(&last, "chained");
}

#[test]
fn a_loop_through_one_node_or_two_is_refused() {
    let (first, source) = node_with("circular", 1);
    source.fill("circular", 10, 10);
    let second = mirror(first.address(), "circular").start();
    assert_mirrored(&source, &second, "circular");
    let third = mirror(second.address(), "circular").start();
    assert_mirrored(&source, &third, "circular");

    for (name, downstream) in [("near", &second), ("far", &third)] {
        first.create_mirror(name, downstream.address());
        assert_refused(
            &first,
            &format!("add --mirror {name} --topic circular --truncate"),
            &["loop"],
        );
    }
    assert_eq!(write_once(&first, "circular", "still writable"), Ok(10));
}
