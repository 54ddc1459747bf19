//! Failback between two nodes, and what is cut on the way.

use kmirror_harness::{Isolation, Node, assert_mirrored, assert_same_logs, assert_same_records};

use crate::checks::{
    assert_read_only, assert_refused, committed_values, cut_with_consent, dump_log, write_once,
};
use crate::fixtures::{self, attach, blank_node, mirror, node_with, numbered, source_with};

const FAIL_BACK: &str = "add --mirror peer --topic orders";

/// Two nodes with each other as the mirror `peer`. The second has copied `orders` from the first.
fn pair() -> (Node, Node) {
    let (home, client) = node_with("orders", 1);
    client.producer(&[]).send("orders", 0, ["shared", "shared"]);
    let away = blank_node().start();
    attach(&away, "peer", home.address(), "orders");
    assert_mirrored(&client, &away, "orders");
    home.create_mirror("peer", away.address());
    (home, away)
}

#[test]
fn after_writes_on_both_sides_the_logs_are_equal_and_the_cut_tail_can_be_read() {
    let (home, away) = pair();
    away.change("failover --mirror peer --all");
    let stranded = ["stranded-1", "stranded-2", "stranded-3"];
    home.client().producer(&[("compression.type", "zstd")]).send("orders", 0, stranded);
    away.client().producer(&[]).send("orders", 0, ["away"]);

    let cut = cut_with_consent(&home, FAIL_BACK, "orders", 2, 3);
    assert_read_only(&home, "orders");
    away.client().producer(&[]).send("orders", 0, ["away"]);
    home.change("promote --mirror peer --all --quiet-period 200ms");
    assert_same_logs(&away, &home, "orders");

    assert_eq!(home.client().producer(&[]).send("orders", 0, ["home"]), [4]);
    assert_eq!(committed_values(&home, "orders"), ["shared", "shared", "away", "away", "home"]);
    let dump = dump_log(&cut.saved_in, "--print-data-log");
    assert!(
        stranded.iter().all(|value| dump.contains(value)) && !dump.contains("shared"),
        "{dump}"
    );
}

#[test]
fn a_side_that_took_no_writes_fails_back_without_truncate() {
    let (home, away) = pair();
    away.change("promote --mirror peer --all --quiet-period 200ms");
    write_once(&away, "orders", "away").unwrap();
    assert!(home.change(FAIL_BACK).of("orders", 0).cut.is_none());
    assert_same_logs(&away, &home, "orders");
}

#[test]
fn the_last_mirrored_offset_outlives_its_mirror_and_a_restart() {
    let (home, mut away) = pair();
    away.change("failover --mirror peer --all");
    away.change("delete --mirror peer");
    away.kill_and_start();
    home.client().producer(&[]).send("orders", 0, numbered(3));
    cut_with_consent(&home, FAIL_BACK, "orders", 2, 3);
    assert_same_logs(&away, &home, "orders");
}

#[test]
fn a_topic_made_anew_under_the_same_name_shares_nothing_with_the_old_copy() {
    let (home, away) = pair();
    away.change("failover --mirror peer --all");
    let client = home.client();
    client.delete_topic("orders");
    client.create_topic("orders", 1, &[]);
    let producer = client.producer(&[]);
    producer.send("orders", 0, numbered(2));
    producer.send("orders", 0, numbered(2));
    cut_with_consent(&home, FAIL_BACK, "orders", 0, 4);
    assert_same_logs(&away, &home, "orders");
}

#[test]
fn a_failback_that_would_hide_the_first_records_needs_consent() {
    let (home, away) = pair();
    away.change("failover --mirror peer --all");
    away.client().delete_records("orders", 0, 1);
    assert_refused(&home, FAIL_BACK, &["orders-0 from offset 0 to 0", "--truncate"]);
    home.change(&format!("{FAIL_BACK} --truncate"));
}

#[test]
fn a_compacted_topic_is_copied_afresh() {
    let home = blank_node().start();
    home.client().create_topic("orders", 1, &[("cleanup.policy", "compact")]);
    for value in ["first", "second"] {
        write_once(&home, "orders", value).unwrap();
    }
    let away = mirror(home.address(), "orders").start();
    away.wait_for_offset("orders", 0, 2);
    away.change("failover --mirror default --all");
    home.create_mirror("peer", away.address());
    cut_with_consent(&home, FAIL_BACK, "orders", 0, 2);
    assert_same_logs(&away, &home, "orders");
}

#[test]
fn three_round_trips_with_transactions_in_the_log_leave_both_sides_equal() {
    let topic = "round-trips";
    let (kafka, source) = source_with(topic, 1);
    let _open = fixtures::write_unfinished(&source, topic);
    let uncommitted = ("isolation.level", "read_uncommitted");
    let home = mirror(kafka.address(), topic).set_mirror(uncommitted.0, uncommitted.1).start();
    home.wait_for_offset(topic, 0, 9);
    let away = blank_node().start();
    away.create(&["--mirror", "peer"], &[("bootstrap.servers", home.address()), uncommitted])
        .success();
    let add = format!("add --mirror peer --topic {topic}");
    away.change(&add);
    away.wait_for_offset(topic, 0, 9);
    home.create_mirror("peer", away.address());
    // Each side aborts the open transaction itself, so the other's marker has to fit it later.
    away.change("failover --mirror peer --all");
    home.change("failover --mirror default --all");
    home.change(&format!("{add} --truncate"));

    let mut expected = vec!["committed".to_owned(), "plain".to_owned()];
    let (mut live, mut standby) = (away, home);
    for turn in 0..6 {
        assert_same_logs(&live, &standby, topic);
        let report = standby.change("failover --mirror peer --all");
        let end = report.of(topic, 0).last_mirrored_offset.unwrap();
        assert_eq!(report.of(topic, 0).aborted_transactions, []);
        live.client().producer(&[]).send(topic, 0, ["stranded", "stranded"]);
        expected.push(format!("turn {turn}"));
        assert_eq!(
            standby.client().producer(&[]).send(topic, 0, [&*format!("turn {turn}")]),
            [end]
        );
        cut_with_consent(&live, &add, topic, end, 2);
        (live, standby) = (standby, live);
    }
    assert_same_logs(&live, &standby, topic);
    assert_eq!(committed_values(&standby, topic), expected);
}

#[test]
fn a_local_topic_with_other_records_is_replaced_only_with_truncate() {
    let (kafka, source) = source_with("occupied", 1);
    source.fill("occupied", 10, 10);
    let (node, client) = node_with("occupied", 1);
    client.producer(&[]).send("occupied", 0, numbered(7));
    node.create_mirror("main", kafka.address());
    let add = "add --mirror main --topic occupied";
    assert_refused(&node, add, &["MirrorMaker"]);
    assert_eq!(write_once(&node, "occupied", "still writable"), Ok(7));

    cut_with_consent(&node, add, "occupied", 0, 8);
    assert_same_records(&source, &node, "occupied");
}

#[test]
fn an_empty_local_topic_is_taken_over_and_grown() {
    let (kafka, source) = source_with("vacant", 3);
    source.fill("vacant", 30, 10);
    let (node, client) = node_with("vacant", 1);
    attach(&node, "main", kafka.address(), "vacant");
    assert_read_only(&node, "vacant");
    assert_same_records(&source, &node, "vacant");
    assert_eq!(client.end_offset("vacant", 2, Isolation::Committed), 10);
}
