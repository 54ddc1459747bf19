//! Nodes and stock brokers that die, freeze or lose their disks.

use std::fs;

use kmirror_harness::{SharedCluster, Signal, assert_same_topic};

use super::*;
use crate::fixtures::{numbered, source_with};

/// A node that has copied `topic` into `kafka`.
fn copied(kafka: &Cluster, topic: &str, node: NodeBuilder) -> (SharedCluster, Client, Meter, Node) {
    let (source, origin) = source_with(topic, 2);
    origin.fill(topic, 2000, 100);
    let meter = Meter::before(&source);
    let node = node.mirror(meter.proxy.address(), topic).start();
    assert_replicated(&source, kafka, &node, topic);
    (source, origin, meter, node)
}

#[test]
fn a_killed_node_leaves_the_topics_read_only_and_goes_on_without_a_copy() {
    let (kafka, topic) = (Site::take(), "joined-killed");
    let (source, origin, meter, mut node) = copied(&kafka, topic, guest(&kafka, NODE));
    let copy = kafka.client();
    for is_empty in [false, true] {
        let open = origin.transactional_producer(topic);
        let load = origin.start_load(topic, 2000, 100);
        let before = origin.end_offset(topic, 0, Isolation::Uncommitted);
        node.wait_for_status(topic, 0, |row| row.destination_offset > Some(before));
        node.kill();
        load.stop();
        wait_for_placements(&copy, topic, |one| one.leader.is_some_and(|leader| leader < NODE));
        let refusal = copy.producer(&[]).try_send(topic, 0, ["no"]).unwrap_err();
        assert!(refusal.contains("RecordTooLarge"), "{refusal}");
        assert!(copy.read(topic, 0, Isolation::Committed).end > before);

        open.send(topic, 0, ["while it was down"]);
        open.commit();
        if is_empty {
            fs::remove_dir_all(node.data_dir()).unwrap();
        }
        meter.take();
        node.start_without_source();
        assert_replicated(&source, &kafka, &node, topic);
        let size = |partition| {
            fs::metadata(
                source.broker(1).partition_dir(topic, partition).join(format!("{:020}.log", 0)),
            )
            .unwrap()
            .len()
        };
        assert!(
            meter.take() as u64 + 200_000 < size(0) + size(1),
            "what the replicas had was copied again"
        );
    }
    assert_nothing_cut(&kafka, topic);
    node.stop();
}

#[test]
fn a_node_that_was_the_last_in_sync_learns_the_log_from_the_replicas() {
    let (mut kafka, topic) = (Site::take(), "joined-last");
    let (source, origin, _meter, mut node) = copied(&kafka, topic, guest(&kafka, NODE));
    let copy = kafka.client();
    // Broker 1 is left with less than the others.
    kafka.broker_mut(1).stop();
    origin.fill(topic, 100, 100);
    let end = origin.end_offset(topic, 0, Isolation::Committed);
    node.wait_for_offset(topic, 0, end);
    [2, 3].into_iter().for_each(|id| kafka.broker_mut(id).kill());
    node.wait_for_status(topic, 0, |row| row.error_has("0 stock replicas are in sync"));
    node.kill();
    fs::remove_dir_all(node.data_dir()).unwrap();
    origin.fill(topic, 100, 100);
    node.spawn();
    kafka.start_all();
    node.wait_for_log("listening on ");
    assert_replicated(&source, &kafka, &node, topic);
    assert_nothing_cut(&kafka, topic);
    assert!(copy.end_offset(topic, 0, Isolation::Committed) >= end);
    node.stop();
}

#[test]
fn a_broker_with_a_new_disk_catches_up_through_the_node() {
    let (mut kafka, topic) = (Site::take(), "joined-rebuilt");
    let (source, origin, meter, mut node) = copied(&kafka, topic, guest(&kafka, NODE));
    origin.delete_records(topic, 1, 7.min(origin.end_offset(topic, 1, Isolation::Committed)));
    // Over several epochs, and more than one fetch can hold.
    origin.fill(topic, 5000, 1000);
    assert_replicated(&source, &kafka, &node, topic);
    kafka.broker_mut(3).stop();
    kafka.replace_disk(3);
    meter.take();
    node.stop();
    node.start();
    origin.fill(topic, 100, 100);
    assert_same_records(&origin, &node, topic);
    kafka.start_all();
    assert_replicated(&source, &kafka, &node, topic);
    assert!(meter.take() < 1 << 20, "the history has come from the source");
    node.stop();
}

#[test]
fn a_frozen_follower_holds_the_source_back_then_leaves_the_isr_and_never_leads() {
    let (kafka, topic) = (Site::take(), "joined-frozen");
    let (_source, origin, meter, mut node) =
        copied(&kafka, topic, guest(&kafka, NODE).set("replica.lag.time.max.ms", "2000"));
    // It would lead a partition after a failover.
    let frozen = kafka.client().placements(topic).iter().map(|one| one.replicas[1]).max().unwrap();
    let other = STOCK.into_iter().rfind(|&id| id != frozen).unwrap();
    let ends = || node.describe().iter().map(|row| row.destination_offset).collect::<Vec<_>>();

    [frozen, other].into_iter().for_each(|id| kafka.broker(id).signal(Signal::STOP));
    let before = ends();
    origin.fill(topic, 80_000, 1000);
    node.wait_for_status(topic, 0, |row| row.error_has("min.insync.replicas needs 2"));
    assert_eq!(ends(), before, "only what enough replicas have counts as copied");
    assert!(meter.take() < 40 << 20);
    kafka.broker(other).signal(Signal::CONT);
    // A client that knows the frozen broker may ask it, and wait for good.
    let awake = kafka.broker(other).address();
    wait_until("the frozen broker to be fenced", || !brokers_at(awake, false).contains(&frozen));
    let copy = Client::connect(awake);
    wait_for_placements(&copy, topic, |one| one.isr.contains(&other) && !one.isr.contains(&frozen));
    kmirror_harness::wait_for_copy(&origin, &node, topic);

    node.change("failover --mirror default --all");
    let handed_over =
        wait_for_placements(&copy, topic, |one| sorted(one.replicas.clone()) == STOCK);
    assert!(handed_over.iter().all(|one| one.leader != Some(frozen) && one.isr.len() == 2));
    let end = origin.end_offset(topic, 0, Isolation::Committed);
    assert_eq!(copy.producer(&[]).send(topic, 0, ["after"]), [end]);
    node.stop();
    kafka.broker(frozen).signal(Signal::CONT);
    wait_for_placements(&copy, topic, is_stock_only);
}

#[test]
fn a_write_past_a_lifted_fence_fails_the_partition_and_is_saved_before_it_is_cut() {
    let (kafka, topic) = (Site::take(), "joined-foreign");
    let (source, origin, _meter, mut node) = copied(&kafka, topic, guest(&kafka, NODE));
    let copy = kafka.client();
    node.stop();
    copy.set_topic_config(topic, "max.message.bytes", "1000");
    let write = || copy.producer(&[]).try_send(topic, 0, ["not the mirror's"]);
    let offset = wait_for("the leader to know", write, Result::is_ok).unwrap()[0];
    origin.producer(&[]).send(topic, 0, numbered(5));
    node.start();
    assert!(node.wait_for_state(topic, 0, "FAILED").error_has(&format!("from offset {offset} on")));
    assert_eq!(copy.topic_config(topic, "max.message.bytes").unwrap(), "0");

    node.ask("recover --mirror default").assert_failure(1, "would cut 1 records");
    let report = node.change("recover --mirror default --truncate");
    assert!(crate::checks::is_on_disk(
        &report.of(topic, 0).cut.as_ref().unwrap().saved_in,
        "not the mirror's"
    ));
    assert_replicated(&source, &kafka, &node, topic);
    node.change("failover --mirror default --all");
    assert_same_topic(&origin, &copy, topic);
    node.stop();
}

#[test]
fn a_reassignment_that_kafka_can_never_finish_does_not_hold_up_a_failover() {
    let (mut kafka, topic) = (Site::take(), "joined-jammed");
    let (source, origin) = source_with(topic, 1);
    origin.fill(topic, 10, 10);
    let node = guest(&kafka, NODE).set("default.replication.factor", "2");
    let (mut node, copy) = (node.mirror(source.address(), topic).start(), kafka.client());
    node.wait_for_offset(topic, 0, 10);
    node.stop();
    let stock =
        wait_for_placements(&copy, topic, |one| one.leader < Some(NODE))[0].replicas[1..].to_vec();
    let other = STOCK.into_iter().find(|id| !stock.contains(id)).unwrap();
    kafka.broker_mut(other).stop();
    // Kafka now has the third broker both among those to add and among those to remove.
    copy.reassign(topic, 0, &[stock[0], stock[1], other]);
    copy.reassign(topic, 0, &stock);

    node.start();
    node.change("failover --mirror default --all");
    wait_for_placements(&copy, topic, |one| one.replicas == stock);
    assert_same_topic(&origin, &copy, topic);
    node.stop();
}
