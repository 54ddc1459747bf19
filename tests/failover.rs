//! Failover: without the source, from any state, and for good.

use kmirror_harness::Isolation::{Committed, Uncommitted};
use kmirror_harness::{
    AbortedTransaction, Client, Cluster, Node, OffsetSpec, Proxy, RawBatch, Release, Wire,
    assert_mirrored, assert_same_records, kcat_read, kcat_write, read_batches, wait_for,
};

use crate::checks::{
    assert_read_only, committed_values, cut_with_consent, mirrored_topics, write_once,
};
use crate::fixtures::{self, blank_node, mirror, numbered, small_copy, source_with};

/// Writes to a partition that ends at `end` with both kinds of client.
fn write_with_both_clients(node: &Node, topic: &str, partition: i32, end: i64) {
    let java = node.client().producer(&[("retries", "1")]);
    assert_eq!(java.send(topic, partition, ["java"]), [end]);
    let idempotent = [("enable.idempotence", "true")];
    kcat_write(node.address(), topic, partition, &["kcat"], &idempotent).success();
}

#[test]
fn a_source_killed_under_load_is_replaced_and_no_later_write_is_lost() {
    let mut kafka = Cluster::builder(Release::LATEST).start();
    let source = kafka.client();
    source.create_topic("loaded", 3, &[]);
    source.create_topic("pending", 2, &[]);
    let [open, _] = fixtures::write_unfinished(&source, "pending");
    open.send("pending", 1, ["held back", "held back"]);
    let load = source.start_load("loaded", 3000, 100);
    let mut node = mirror(kafka.address(), "loaded,pending").start();
    node.wait_for_offset("pending", 0, 9);
    node.wait_for_status("pending", 1, |status| status.lag == Some(2));
    node.wait_for_status("loaded", 2, |status| status.destination_offset > Some(500));
    kafka.broker_mut(1).kill();
    drop(load);

    let report = node.change("failover --mirror default --all");
    assert_eq!(report.partitions.len(), 5);
    for entry in &report.partitions {
        assert_eq!(entry.state, "STOPPED");
        assert!(entry.known_lag.is_some() && entry.last_contact_age_ms.is_some(), "{entry:?}");
    }
    let summaries = [0, 1].map(|partition| report.of("pending", partition)).map(|entry| {
        (entry.last_mirrored_offset, entry.known_lag, entry.aborted_transactions.len())
    });
    assert_eq!(summaries, [(Some(7), Some(2), 2), (Some(0), Some(2), 0)]);

    let ends = [0, 1, 2].map(|n| (n, report.of("loaded", n).last_mirrored_offset.unwrap()));
    for (partition, end) in ends {
        write_with_both_clients(&node, "loaded", partition, end);
    }
    node.kill_and_start();
    for (partition, end) in ends {
        let view = node.client().read("loaded", partition, Committed);
        let (mirrored, _) = view.records.split_at(end as usize);
        let keys =
            mirrored.iter().map(|record| record.key.as_ref().unwrap().parse::<i64>().unwrap());
        assert!(keys.eq((0..end).map(|offset| 3 * offset + i64::from(partition))));
        assert_eq!(view.values()[end as usize..], ["java", "kcat"]);
    }
}

#[test]
fn a_new_producer_with_the_id_of_a_mirrored_one_is_not_taken_for_it() {
    let (kafka, source) = source_with("same-id", 1);
    let node = blank_node().start();
    // The source's producers get the very IDs that the node will hand out next.
    let next = Wire::connect(node.address()).new_producer_id() + 1;
    let ids = next..next + 4;
    let mut wire = Wire::connect(kafka.address());
    for id in ids.clone() {
        let batch = RawBatch::of(&["mirrored"]).by(id, 0, 0).encode();
        assert_eq!(wire.produce("same-id", 0, &batch).error_code, 0);
    }
    fixtures::attach(&node, "default", kafka.address(), "same-id");
    assert_mirrored(&source, &node, "same-id");

    node.change("failover --mirror default --all");
    write_with_both_clients(&node, "same-id", 0, 4);
    assert_eq!(committed_values(&node, "same-id")[4..], ["java", "kcat"]);
    let written = read_batches(&node.partition_dir("same-id", 0)).split_off(4);
    assert!(written.iter().all(|batch| ids.contains(&batch.producer_id)), "{written:#?}");
}

/// The source commits a transaction just after the node has lost it.
fn assert_only_the_reported_transactions_are_missing(topic: &str, isolation: &str) {
    let (kafka, source) = source_with(topic, 1);
    let [late, begun] = fixtures::write_unfinished(&source, topic);
    let mut proxy = Proxy::start(&kafka);
    let mut node = mirror(proxy.address(), topic).set_mirror("isolation.level", isolation).start();
    node.wait_for_offset(topic, 0, 9);
    proxy.close();
    late.commit();
    begun.abort();
    let whole = wait_for("the markers", || source.read(topic, 0, Committed), |view| view.end == 11);
    let batches = read_batches(&kafka.broker(1).partition_dir(topic, 0));

    let report = node.change("failover --mirror default --all");
    let entry = report.of(topic, 0);
    assert_eq!(entry.last_mirrored_offset, Some(7));
    let aborted = [2, 8].map(|first_offset| {
        let first = batches.iter().find(|batch| batch.base_offset == first_offset).unwrap();
        AbortedTransaction { producer_id: first.producer_id, first_offset }
    });
    assert_eq!(entry.aborted_transactions, aborted);
    let saved = read_batches(&entry.cut.as_ref().expect("the open tail is cut").saved_in);
    assert_eq!(Vec::from_iter(saved.iter().map(|batch| batch.base_offset)), [7, 8]);

    let mut expected = whole.values();
    expected.retain(|&value| value != "unfinished");
    assert_eq!((whole.records.len(), expected.len()), (5, 2));
    assert_eq!(node.client().producer(&[]).send(topic, 0, ["new"]), [8]);
    expected.push("new");
    for _ in 0..2 {
        let view = node.client().read(topic, 0, Committed);
        assert_eq!((view.values(), view.end), (expected.clone(), 9));
        assert_eq!(kcat_read(node.address(), topic, 0, Committed).len(), expected.len());
        node.kill_and_start();
    }
}

#[test]
fn a_transaction_whose_marker_was_not_copied_is_aborted_whole_and_reported() {
    assert_only_the_reported_transactions_are_missing("unmarked", "read_committed");
}

#[test]
fn open_transactions_that_were_copied_on_purpose_are_aborted_too() {
    assert_only_the_reported_transactions_are_missing("unmarked-open", "read_uncommitted");
}

#[test]
fn a_failed_partition_fails_over_twice_without_its_source() {
    let (kafka, source) = source_with("twice", 1);
    source.producer(&[]).send("twice", 0, ["mirrored"]);
    let mut proxy = Proxy::start(&kafka);
    let mut node = mirror(proxy.address(), "twice").start();
    assert_mirrored(&source, &node, "twice");
    fixtures::fail_by_recreating(&source, &mut node, "twice");
    proxy.close();
    node.kill_and_start();

    for (offset, value) in [(1, "first"), (2, "second")] {
        let report = node.change("failover --mirror default --all");
        let entry = report.of("twice", 0);
        assert_eq!((&*entry.state, entry.last_mirrored_offset), ("STOPPED", Some(1)));
        assert_eq!(write_once(&node, "twice", value), Ok(offset));
    }
    assert_eq!(committed_values(&node, "twice"), ["mirrored", "first", "second"]);
}

#[test]
fn a_paused_copy_fails_over_and_an_unknown_lag_is_not_shown_as_zero() {
    let (kafka, source) = source_with("blind", 1);
    source.fill("blind", 10, 10);
    let mut proxy = Proxy::start(&kafka);
    let mut node = mirror(proxy.address(), "blind").start();
    assert_mirrored(&source, &node, "blind");
    node.change("pause --mirror default");
    node.stop();
    proxy.close();
    node.start();

    let report = node.change("failover --mirror default --all");
    let entry = report.of("blind", 0);
    assert_eq!((entry.last_mirrored_offset, entry.known_lag), (Some(10), None));
    assert_eq!(write_once(&node, "blind", "local"), Ok(10));
}

#[test]
fn the_leader_epoch_jumps_past_any_that_the_source_may_have_reached() {
    let (_kafka, source, mut node) = small_copy("leap");
    let epoch = |side: &Client| {
        side.list_offset("leap", 0, OffsetSpec::Latest(Uncommitted)).leader_epoch.unwrap()
    };
    node.change("failover --mirror default --all");
    node.kill_and_start();
    write_once(&node, "leap", "local").unwrap();
    let copy = node.client();
    assert!(epoch(&copy) >= epoch(&source) + 1000);
    assert_eq!(copy.read("leap", 0, Committed).records[10].leader_epoch, Some(epoch(&copy)));
}

#[test]
fn one_topic_fails_over_while_the_rest_go_on_and_no_restart_attaches_it_again() {
    let (kafka, source) = source_with("split-gone", 1);
    source.create_topic("split-kept", 1, &[]);
    let producer = source.producer(&[]);
    producer.send("split-gone", 0, ["mirrored"]);
    let mut node = blank_node().mirror(kafka.address(), "split-.*").start();
    assert_mirrored(&source, &node, "split-gone");
    assert_eq!(node.change("remove --mirror default --topics split-gone").partitions.len(), 1);

    let restarts: [fn(&mut Node); 3] = [
        Node::start,
        |node| node.start_with_pattern("split-gone,split-.*"),
        Node::start_without_source,
    ];
    for (start, round) in restarts.into_iter().zip(1..) {
        producer.send("split-gone", 0, numbered(5));
        node.kill();
        start(&mut node);
        // Once this is found, the node has looked at the source's topics.
        let new = format!("split-{round}");
        source.create_topic(&new, 1, &[]);
        for topic in ["split-kept", &new] {
            producer.send(topic, 0, ["more"]);
            assert_mirrored(&source, &node, topic);
            assert_read_only(&node, topic);
        }
        assert_eq!(node.wait_for_state("split-gone", 0, "STOPPED").last_mirrored_offset, Some(1));
        assert_eq!(write_once(&node, "split-gone", "local"), Ok(round));
    }
}

#[test]
fn failing_over_everything_ends_discovery_even_across_a_restart() {
    let (kafka, source) = source_with("ended-1", 1);
    let mut node = blank_node().mirror(kafka.address(), r"ended-\d").start();
    assert_mirrored(&source, &node, "ended-1");
    node.change("failover --mirror default --all");
    source.create_topic("ended-2", 1, &[]);
    source.grow_topic("ended-1", 2);
    node.kill_and_start();

    // A second mirror shows that there has been time to look.
    source.create_topic("ended-a", 1, &[]);
    fixtures::attach(&node, "clock", kafka.address(), "ended-[ab]");
    source.create_topic("ended-b", 1, &[]);
    assert_mirrored(&source, &node, "ended-b");
    assert_eq!(mirrored_topics(&node), ["ended-1", "ended-a", "ended-b"]);
    assert_eq!(node.client().placements("ended-1").len(), 1);
}

#[test]
fn adding_a_stopped_topic_again_cuts_only_what_was_written_since() {
    let (_kafka, source, node) = small_copy("drill");
    node.change("failover --mirror default --all");
    node.client().producer(&[]).send("drill", 0, numbered(4));
    source.fill("drill", 10, 10);

    cut_with_consent(&node, "add --mirror default --topic drill", "drill", 10, 4);
    assert_read_only(&node, "drill");
    assert_same_records(&source, &node, "drill");
}
