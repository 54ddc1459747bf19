//! Transactions that are still open, and markers that lie beyond them.

use kmirror_harness::Isolation::{Committed, Uncommitted};
use kmirror_harness::{Node, Producer, assert_mirrored, assert_same_view, wait_for};

use crate::fixtures::{mirror, source_with};

#[test]
fn an_open_transaction_holds_the_copy_back_and_status_says_so() {
    let (kafka, source) = source_with("held", 1);
    let (plain, open) = (source.producer(&[]), source.transactional_producer("held"));
    plain.send("held", 0, ["before"]);
    open.send("held", 0, ["open"]);
    plain.send("held", 0, ["after"]);

    let node = mirror(kafka.address(), "held").start();
    node.wait_for_offset("held", 0, 1);
    let status = node.wait_for_status("held", 0, |status| status.note_has("open transaction"));
    assert!(status.is("MIRRORING") && status.error_message.is_none(), "{status:?}");
    assert_eq!(
        (status.source_offset, status.destination_offset, status.lag),
        (Some(3), Some(1), Some(2))
    );
    assert_same_view(&source, &node.client(), "held", 0, Committed);

    open.commit();
    assert_mirrored(&source, &node, "held");
    node.wait_for_status("held", 0, |status| status.note.is_none() && status.lag == Some(0));
}

/// Ends a transaction while a later one is open, so that its marker lies past the LSO.
fn assert_marker_past_the_lso_is_copied(topic: &str, end: fn(&Producer), visible: &[&str]) {
    let (kafka, source) = source_with(topic, 1);
    let [first, second] =
        ["a", "b"].map(|id| source.transactional_producer(&format!("{topic}-{id}")));
    first.send(topic, 0, ["first"]);
    second.send(topic, 0, ["second"]);
    end(&first);

    let node = mirror(kafka.address(), topic).start();
    node.wait_for_offset(topic, 0, 3);
    let copy = node.client();
    let view = wait_for("the copy's LSO", || copy.read(topic, 0, Committed), |view| view.end == 1);
    assert_eq!(view.values(), visible);
    assert_same_view(&source, &copy, topic, 0, Committed);

    second.abort();
    assert_mirrored(&source, &node, topic);
    assert_eq!(copy.read(topic, 0, Committed).values(), visible);
}

#[test]
fn a_commit_whose_marker_lies_past_the_lso_becomes_visible() {
    assert_marker_past_the_lso_is_copied("late-commit", Producer::commit, &["first"]);
}

#[test]
fn an_abort_whose_marker_lies_past_the_lso_stays_hidden() {
    assert_marker_past_the_lso_is_copied("late-abort", Producer::abort, &[]);
}

#[test]
fn open_and_aborted_transactions_are_remembered_across_restarts() {
    let (kafka, source) = source_with("remembered", 1);
    let producer = source.transactional_producer("remembered");
    producer.send("remembered", 0, ["aborted"]);
    producer.abort();
    producer.send("remembered", 0, ["open"]);
    // Enough to leave the open transaction's start in a closed segment.
    source.fill("remembered", 100, 1000);
    let mut node = mirror(kafka.address(), "remembered")
        .set("log.segment.bytes", "20000")
        .set_mirror("isolation.level", "read_uncommitted")
        .start();

    for stop in [Node::kill, Node::stop] {
        node.wait_for_offset("remembered", 0, 103);
        stop(&mut node);
        node.start();
        node.wait_for_offset("remembered", 0, 103);
        let copy = node.client();
        assert_eq!(copy.end_offset("remembered", 0, Committed), 2);
        assert_same_view(&source, &copy, "remembered", 0, Committed);
        assert_same_view(&source, &copy, "remembered", 0, Uncommitted);
    }
    producer.abort();
    assert_mirrored(&source, &node, "remembered");
}
