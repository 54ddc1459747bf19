//! A source of several brokers, whose leaders move, die and fall silent.

use std::thread;
use std::time::Duration;

use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{OffsetForLeaderEpochRequest, TopicName};
use kmirror_harness::{
    Action, Cluster, Isolation, Node, OffsetSpec, Proxy, Release, Wire, assert_mirrored,
    assert_same_batches, wait_for_copy,
};

use crate::fixtures::{self, mirror, numbered};

/// Waits until the copy of each partition has passed the source's present end.
fn wait_for_progress(kafka: &Cluster, node: &Node, topic: &str) {
    let source = kafka.client();
    for partition in 0..source.placements(topic).len() as i32 {
        let end = source.end_offset(topic, partition, Isolation::Committed);
        node.wait_for_status(topic, partition, |status| status.destination_offset > Some(end));
    }
}

#[test]
fn the_copy_is_exact_while_leaders_move_and_a_broker_is_killed() {
    let mut kafka = Cluster::builder(Release::LATEST).brokers(3).start();
    let source = kafka.client();
    source.create_topic_on("busy", &[&[1, 2, 3], &[2, 3, 1], &[3, 1, 2]], &[]);
    fixtures::write_transactions(&source, "quiet");
    let node = mirror(kafka.address(), "busy,quiet").start();
    let load = source.start_load("busy", 500, 100);
    wait_for_progress(&kafka, &node, "busy");

    // The quiet partition moves to brokers that have never held it.
    source.reassign("quiet", 0, &[3, 2]);
    for (partition, leader) in [(0, 3), (1, 1), (2, 2), (1, 3)] {
        source.move_leader("busy", partition, leader);
        wait_for_progress(&kafka, &node, "busy");
    }
    kafka.broker_mut(3).kill();
    wait_for_progress(&kafka, &node, "busy");
    kafka.broker_mut(3).start();
    source.move_leader("busy", 0, 3);
    wait_for_progress(&kafka, &node, "busy");
    load.stop();

    source.fill("quiet", 10, 10);
    assert_mirrored(&source, &node, "quiet");
    assert_mirrored(&source, &node, "busy");
    for (placement, partition) in source.placements("busy").iter().zip(0..) {
        let source_dir = kafka.broker(placement.leader.unwrap()).partition_dir("busy", partition);
        assert_same_batches(&source_dir, &node.partition_dir("busy", partition), 0);
    }
}

#[test]
fn a_leader_that_moves_back_and_forth_leaves_nothing_missing_or_repeated() {
    let kafka = Cluster::shared_trio();
    let source = kafka.client();
    source.create_topic_on("to-and-fro", &[&[1, 2]], &[]);
    let proxy = Proxy::start(&kafka);
    // Late answers reach the node after the leader has moved on, or even back.
    proxy.intercept(|response| {
        if response.is_fetch() {
            thread::sleep(Duration::from_millis(fastrand::u64(..100)));
        }
        Action::Forward
    });
    let node = mirror(proxy.address(), "to-and-fro").start();
    let load = source.start_load("to-and-fro", 1000, 20);
    for _ in 0..10 {
        source.move_leader("to-and-fro", 0, 2);
        source.move_leader("to-and-fro", 0, 1);
        wait_for_progress(&kafka, &node, "to-and-fro");
    }
    let written = load.stop();

    assert_mirrored(&source, &node, "to-and-fro");
    let records = node.client().read("to-and-fro", 0, Isolation::Committed).records;
    let keys = records.into_iter().map(|record| record.key.unwrap().parse::<u64>().unwrap());
    assert!(keys.eq(0..written));
}

/// The error code, epoch and end offset that OffsetForLeaderEpoch answers for partition 0.
fn epoch_end(address: &str, topic: &'static str, epoch: i32) -> (i16, i32, i64) {
    let partition = OffsetForLeaderPartition::default().with_leader_epoch(epoch);
    let topic = OffsetForLeaderTopic::default()
        .with_topic(TopicName(topic.into()))
        .with_partitions(vec![partition]);
    let request = OffsetForLeaderEpochRequest::default()
        .with_replica_id((-1).into())
        .with_topics(vec![topic]);
    let response = Wire::connect(address).call(4, &request);
    let answer = &response.topics[0].partitions[0];
    (answer.error_code, answer.leader_epoch, answer.end_offset)
}

#[test]
fn leader_epochs_end_at_the_same_offsets_on_both_sides() {
    let kafka = Cluster::shared_trio();
    let source = kafka.client();
    source.create_topic_on("epochs", &[&[1, 2, 3]], &[]);
    let mut node = mirror(kafka.address(), "epochs").start();
    let producer = source.producer(&[]);
    // One of the epochs gets no record.
    for (leader, count) in [(1, 3), (2, 4), (3, 0), (2, 5), (1, 6)] {
        source.move_leader("epochs", 0, leader);
        producer.send("epochs", 0, numbered(count));
    }
    let latest = OffsetSpec::Latest(Isolation::Uncommitted);
    let last_epoch = source.list_offset("epochs", 0, latest).leader_epoch.unwrap();
    assert!(last_epoch >= 4);

    for _ in 0..2 {
        assert_mirrored(&source, &node, "epochs");
        for epoch in 0..=last_epoch + 1 {
            let [expected, copied] =
                [kafka.address(), node.address()].map(|side| epoch_end(side, "epochs", epoch));
            assert_eq!(expected, copied, "the end of epoch {epoch}");
        }
        for spec in [OffsetSpec::Earliest, latest, OffsetSpec::MaxTimestamp] {
            let copied = node.client().list_offset("epochs", 0, spec);
            assert_eq!(source.list_offset("epochs", 0, spec), copied, "{spec:?}");
        }
        node.kill();
        node.start();
    }
}

#[test]
fn a_silent_broker_times_out_and_holds_up_only_its_own_partitions() {
    let kafka = Cluster::shared_trio();
    let source = kafka.client();
    source.create_topic_on("hushed", &[&[1], &[2], &[3]], &[]);
    source.fill("hushed", 30, 10);
    let proxy = Proxy::start(&kafka);
    let node = mirror(proxy.address(), "hushed")
        .set_mirror("request.timeout.ms", "2000")
        .set_mirror("fetch.max.wait.ms", "100")
        .start();
    wait_for_copy(&source, &node, "hushed");

    proxy.intercept(
        |response| if response.broker == 2 { Action::Withhold } else { Action::Forward },
    );
    let status = node.wait_for_status("hushed", 1, |status| status.error_has("no answer"));
    assert!(status.is("MIRRORING") && status.last_contact_age_ms >= Some(1000), "{status:?}");
    source.fill("hushed", 30, 10);
    for (partition, end) in [(0, 20), (2, 20), (1, 10)] {
        node.wait_for_offset("hushed", partition, end);
    }

    proxy.heal();
    assert_mirrored(&source, &node, "hushed");
    node.wait_for_status("hushed", 1, |status| status.error_message.is_none());
}
