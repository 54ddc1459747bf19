//! Nodes that have joined a stock cluster. The fixtures are here, and the tests in the modules.

mod copying;
mod embedded;
mod failback;
mod faults;
mod nodes;
mod runbooks;
mod security;
mod verify;

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use kafka_protocol::messages::DescribeClusterRequest;
use kmirror_harness::{
    Action, Client, Cluster, ClusterBuilder, Isolation, Node, NodeBuilder, Placement, Proxy,
    Release, Wire, assert_same_records, assert_same_replica, read_batches, wait_for, wait_until,
};

use crate::fixtures::blank_node;

/// The ID of a test's first node.
const NODE: i32 = 900;
const STOCK: [i32; 3] = [1, 2, 3];

/// A cluster of `count` brokers that puts a replica on each.
fn cluster(release: Release, count: usize) -> ClusterBuilder {
    Cluster::builder(release)
        .brokers(count)
        .property("default.replication.factor", &count.to_string())
        .property("offsets.topic.replication.factor", &count.to_string())
        .property("transaction.state.log.replication.factor", &count.to_string())
        .property("broker.session.timeout.ms", "4000")
        // A small log makes for snapshots, which a node then has to start from.
        .property("metadata.log.max.record.bytes.between.snapshots", "20000")
}

/// The turn of one test on the cluster of three brokers and three controllers, with a min ISR of 2.
/// A cluster has one set of mirrors, so its tests cannot run side by side.
struct Site(MutexGuard<'static, Option<Cluster>>);

impl Site {
    fn take() -> Self {
        static CLUSTER: Mutex<Option<Cluster>> = Mutex::new(None);
        let mut turn = CLUSTER.lock().unwrap_or_else(PoisonError::into_inner);
        turn.get_or_insert_with(|| {
            cluster(Release::LATEST, 3).controllers(3).property("min.insync.replicas", "2").start()
        });
        Self(turn)
    }
}

impl Deref for Site {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        self.0.as_ref().unwrap()
    }
}

impl DerefMut for Site {
    fn deref_mut(&mut self) -> &mut Cluster {
        self.0.as_mut().unwrap()
    }
}

impl Drop for Site {
    /// The test's nodes are gone by now.
    fn drop(&mut self) {
        if thread::panicking() {
            return drop(self.0.take());
        }
        self.start_all();
        let client = self.client();
        wait_for(
            "only the stock brokers to be live",
            || live_brokers(&client),
            |live| *live == STOCK,
        );
        client.topics().iter().for_each(|topic| client.delete_topic(topic));
        for broker in self.brokers() {
            wait_until("every broker to know", || {
                Client::connect(broker.address()).topics().is_empty()
            });
        }
    }
}

/// A way to a source that counts the bytes of its Fetch responses.
struct Meter {
    proxy: Proxy,
    bytes: Arc<AtomicUsize>,
}

impl Meter {
    fn before(source: &Cluster) -> Self {
        let (proxy, bytes) = (Proxy::start(source), Arc::new(AtomicUsize::new(0)));
        let counter = Arc::clone(&bytes);
        proxy.intercept(move |response| {
            let len = if response.is_fetch() { response.bytes.len() } else { 0 };
            counter.fetch_add(len, Ordering::Relaxed);
            Action::Forward
        });
        Self { proxy, bytes }
    }

    /// The bytes since the last call.
    fn take(&self) -> usize {
        self.bytes.swap(0, Ordering::Relaxed)
    }
}

fn live_brokers(client: &Client) -> Vec<i32> {
    sorted(client.live_brokers())
}

fn sorted(mut ids: Vec<i32>) -> Vec<i32> {
    ids.sort_unstable();
    ids
}

/// Those that are down included.
fn registered_brokers(kafka: &Cluster) -> Vec<i32> {
    brokers_at(kafka.address(), true)
}

/// The brokers that the one at `address` knows.
fn brokers_at(address: &str, with_fenced: bool) -> Vec<i32> {
    let request = DescribeClusterRequest::default().with_include_fenced_brokers(with_fenced);
    let brokers = Wire::connect(address).call(2, &request).brokers;
    sorted(brokers.iter().map(|broker| broker.broker_id.0).collect())
}

/// A node for `kafka` that has no mirror yet.
fn guest(kafka: &Cluster, id: i32) -> NodeBuilder {
    blank_node().join(kafka, id).set("broker.heartbeat.interval.ms", "300")
}

/// Waits until every partition of `topic` satisfies `accept`.
#[track_caller]
fn wait_for_placements(
    client: &Client,
    topic: &str,
    accept: impl Fn(&Placement) -> bool,
) -> Vec<Placement> {
    wait_until("the topic", || client.topics().iter().any(|known| known == topic));
    wait_for(
        &format!("the placements of {topic}"),
        || client.placements(topic),
        |all| all.iter().all(&accept),
    )
}

fn is_healthy(placement: &Placement) -> bool {
    placement.leader.is_some() && placement.isr.len() == placement.replicas.len()
}

fn is_stock_only(placement: &Placement) -> bool {
    is_healthy(placement) && placement.replicas.iter().all(|&id| id < NODE)
}

/// Waits for the copy, and compares what consumers see and what each stock replica has on its disk.
#[track_caller]
fn assert_replicated(source: &Cluster, kafka: &Cluster, node: &Node, topic: &str) {
    let (origin, copy) = (source.client(), kafka.client());
    let placements =
        wait_for_placements(&copy, topic, |one| is_healthy(one) && one.leader >= Some(NODE));
    assert_same_records(&origin, node, topic);
    for (partition, placement) in (0..).zip(placements) {
        assert_eq!(placement.replicas.len(), kafka.brokers().len() + 1);
        let (expected, start) = (
            source.broker(1).partition_dir(topic, partition),
            origin.start_offset(topic, partition),
        );
        let end = origin.end_offset(topic, partition, Isolation::Uncommitted);
        for broker in kafka.brokers() {
            let directory = broker.partition_dir(topic, partition);
            wait_until("a replica", || {
                start == end
                    || read_batches(&directory)
                        .last()
                        .is_some_and(|last| last.last_offset + 1 == end)
            });
            assert_same_replica(&expected, &directory, start);
        }
    }
}

/// Asserts that no broker has cut its log of `topic` below its high watermark, or emptied it.
#[track_caller]
fn assert_nothing_cut(kafka: &Cluster, topic: &str) {
    for broker in kafka.brokers() {
        let log = broker.log();
        let is_cut = |line: &&str| {
            line.contains(topic)
                && (line.contains("below high watermark") || line.contains("Truncate and start at"))
        };
        assert_eq!(log.lines().find(is_cut), None);
    }
}
