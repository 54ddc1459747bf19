//! Several nodes in one cluster, and controllers that die.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kafka_protocol::messages::DescribeClusterRequest;
use kmirror_harness::{Signal, assert_same_topic};

use super::*;
use crate::fixtures::{attach, source_with};

const PARTITIONS: usize = 300;

fn leaders(client: &Client, topic: &str) -> Vec<Option<i32>> {
    client.placements(topic).iter().map(|one| one.leader).collect()
}

/// Waits until `nodes` lead every partition, and `asked` knows each to be mirroring as of now.
#[track_caller]
fn wait_for_mirroring(
    client: &Client,
    topic: &str,
    asked: &Node,
    nodes: &[i32],
) -> Vec<Option<i32>> {
    let since = Instant::now();
    let is_spread = |all: &Vec<Option<i32>>| {
        all.iter().all(|leader| leader.is_some_and(|id| nodes.contains(&id)))
            && nodes.iter().all(|&id| all.contains(&Some(id)))
    };
    wait_for("the nodes to lead", || leaders(client, topic), is_spread);
    let behind = || {
        let age_max = since.elapsed().as_millis() as u64;
        let mut rows = asked.describe();
        assert_eq!(rows.len(), PARTITIONS);
        rows.retain(|row| {
            !(row.is("MIRRORING")
                && row.error_message.is_none()
                && row.recovery_point_age_ms.is_some_and(|ms| ms < age_max))
        });
        rows.pop()
    };
    wait_for("every partition to be mirroring", behind, Option::is_none);
    leaders(client, topic)
}

#[test]
fn nodes_share_the_partitions_adopt_those_of_a_dead_one_and_a_new_one_fails_over() {
    let (kafka, topic) = (Site::take(), "joined-shared");
    let (source, origin) = source_with(topic, PARTITIONS);
    let (copy, ids @ [first, second, third]) = (kafka.client(), [NODE, NODE + 1, NODE + 2]);
    let mut nodes = ids.map(|id| guest(&kafka, id).set("mirror.shards", "1").monitored().start());
    wait_until("the nodes", || copy.live_brokers().len() == 6);
    attach(&nodes[0], "east", source.address(), topic);
    let load = origin.start_load(topic, 200, 100);
    let before = wait_for_mirroring(&copy, topic, &nodes[1], &ids);
    let mut shares = BTreeMap::<_, usize>::new();
    before.iter().for_each(|leader| *shares.entry(leader).or_default() += 1);
    assert!(shares.values().all(|share| (75..=125).contains(share)), "{shares:?}");
    for (node, id) in nodes.iter().zip(ids) {
        // Each reports all the partitions, and its own traffic.
        let has = |series: &str, accept: fn(&f64) -> bool| {
            wait_for(series, || node.metric(series), accept)
        };
        has(r#"kmirror_partitions{mirror="east",state="MIRRORING"}"#, |&it| {
            it == PARTITIONS as f64
        });
        has(r#"kmirror_rpo_seconds{mirror="east"}"#, |it| it.is_finite());
        has(r#"kmirror_bytes_total{mirror="east"}"#, |&it| it > 0.0);
        assert!(node.get("/").body.contains(&format!("joined node {id}")));
        wait_for("readiness", || node.ask("ready"), |outcome| outcome.code == Some(0));
    }
    nodes[2].change("alter --set mirror.replication.throttled.rate=100000000");
    let secret = [("bootstrap.servers", source.address()), ("ssl.key.password", "inline")];
    nodes[1].create(&["--mirror", "west"], &secret).assert_failure(1, "the cluster has several");

    nodes[0].kill();
    let killed = Instant::now();
    let after = wait_for_mirroring(&copy, topic, &nodes[2], &[second, third]);
    eprintln!("from the kill until every partition was mirroring again: {:?}", killed.elapsed());
    assert!(
        before.iter().zip(&after).all(|(was, is)| was == is || *was == Some(first)),
        "only its own partitions move"
    );
    origin.commit("joined-shared", topic, 0);
    copy.wait_for_commit("joined-shared", topic, 0, 0);

    nodes[1].signal(Signal::STOP);
    wait_for_mirroring(&copy, topic, &nodes[2], &[third]);
    nodes[2].change("pause --mirror east");
    let state_end = || copy.end_offset("__mirror_state", 0, Isolation::Uncommitted);
    let ends = || {
        nodes[2]
            .describe()
            .iter()
            .map(|row| (row.state.clone(), row.destination_offset))
            .collect::<Vec<_>>()
    };
    let settled = || (ends(), ends());
    let paused = wait_for("the replicas", settled, |(one, other)| one == other).0;
    let written = state_end();
    nodes[1].signal(Signal::CONT);
    wait_until("it to lead again", || leaders(&copy, topic) == after);
    wait_for("the same partitions", ends, |now| {
        now.iter().zip(&paused).all(|(is, was)| is.0 == was.0 && is.1 >= was.1)
    });
    let records = copy.read("__mirror_state", 0, Isolation::Uncommitted).records;
    let is_mark = |record: &&kmirror_harness::Record| {
        record.key.as_ref().is_some_and(|key| key.contains("\"mark\""))
    };
    assert_eq!(
        records.iter().filter(|record| record.offset >= written).find(|record| !is_mark(record)),
        None
    );
    nodes[1].change("resume --mirror east");
    load.stop();
    wait_for_mirroring(&copy, topic, &nodes[1], &[second, third]);

    nodes[1..].iter_mut().for_each(Node::kill);
    let mut heir = guest(&kafka, NODE + 3).start();
    heir.change("failover --mirror east --all");
    heir.stop();
    assert_eq!(
        wait_for("no node to be left", || registered_brokers(&kafka), |ids| ids.len() == 3),
        STOCK
    );
    wait_for_placements(&copy, topic, is_stock_only);
    for partition in 0..PARTITIONS as i32 {
        let [expected, found] =
            [&origin, &copy].map(|side| side.end_offset(topic, partition, Isolation::Committed));
        assert_eq!(expected, found, "the end of partition {partition}");
        assert_same_replica(
            &source.broker(1).partition_dir(topic, partition),
            &kafka.broker(1 + partition % 3).partition_dir(topic, partition),
            0,
        );
    }
    origin.delete_topic(topic);
}

fn active_controller(kafka: &Cluster) -> i32 {
    let address = kafka.controller_addresses().split(',').next().unwrap().to_owned();
    let ask = || {
        Wire::connect(&address)
            .call(1, &DescribeClusterRequest::default().with_endpoint_type(2))
            .controller_id
            .0
    };
    wait_for("an active controller", ask, |&id| id > 0)
}

#[test]
fn a_failover_outlasts_the_active_controller() {
    let (mut kafka, topic) = (Site::take(), "joined-election");
    let (source, origin) = source_with(topic, 3);
    origin.fill(topic, 300, 10);
    let mut node = guest(&kafka, NODE).mirror(source.address(), topic).start();
    assert_replicated(&source, &kafka, &node, topic);
    let (active, started) = (active_controller(&kafka), Instant::now());
    // The command has been stored by then, and no partition handed over.
    assert!(
        node.hold_during("failover --mirror default --all", 1, || kafka.broker_mut(active).kill())
    );
    node.wait_for_row("the failover", |row| row.is("STOPPED"));
    assert!(started.elapsed() < Duration::from_secs(50));
    let copy = kafka.client();
    wait_for_placements(&copy, topic, is_stock_only);
    assert_same_topic(&origin, &copy, topic);
    copy.producer(&[]).send(topic, 0, ["after"]);
    node.stop();
}
