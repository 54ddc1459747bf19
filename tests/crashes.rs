//! A node that is killed, or loses files, goes on to an exact copy.

use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use kmirror_harness::{
    Action, PATIENCE, Proxy, assert_mirrored, assert_same_batches, read_batches,
};

use crate::checks::assert_read_only;
use crate::fixtures::{mirror, source_with};

/// A Fetch response above this size carries records.
const EMPTY_FETCH_BYTES_MAX: usize = 2000;

#[test]
fn fifty_kills_during_a_copy_leave_it_exact() {
    let (kafka, source) = source_with("killed", 3);
    let producers = ["killed-a", "killed-b"].map(|id| source.transactional_producer(id));
    for round in 0..10 {
        for (producer, partition) in producers.iter().zip([round % 3, 0]) {
            producer.send("killed", partition, ["in a transaction"]);
        }
        source.fill("killed", 1000, 5000);
        producers[0].commit();
        producers[1].abort();
    }
    // However fast the node is, there is always more to copy.
    let load = source.start_load("killed", 100, 5000);

    let proxy = Proxy::start(&kafka);
    let (announce, responses) = mpsc::channel();
    proxy.intercept(move |response| {
        if response.is_fetch() && response.bytes.len() > EMPTY_FETCH_BYTES_MAX {
            thread::sleep(Duration::from_millis(5));
            let _ = announce.send(());
        }
        Action::Forward
    });
    let mut node = mirror(proxy.address(), "killed")
        .set("log.segment.bytes", "1000000")
        .set("log.flush.interval.ms", "10")
        .set_mirror("fetch.max.bytes", "200000")
        .start();

    for kill in 0..50 {
        responses.try_iter().for_each(drop);
        for _ in 0..fastrand::u32(1..8) {
            responses.recv_timeout(PATIENCE).expect("the copy goes on");
        }
        thread::sleep(Duration::from_micros(fastrand::u64(..3000)));
        node.kill();
        if kill % 5 == 0 {
            // Recovery is interrupted too.
            node.spawn();
            thread::sleep(Duration::from_micros(fastrand::u64(..20_000)));
            node.kill();
        }
        node.start();
    }
    load.stop();
    proxy.heal();

    assert_mirrored(&source, &node, "killed");
    node.stop();
    for partition in 0..3 {
        let source_dir = kafka.broker(1).partition_dir("killed", partition);
        assert_same_batches(&source_dir, &node.partition_dir("killed", partition), 0);
    }
}

/// At the kill, the node has received whole batches with the source's producer ID and a valid CRC.
#[test]
fn recovery_accepts_no_batch_of_a_half_received_response() {
    let (kafka, source) = source_with("half", 1);
    source.fill("half", 10, 100);
    let proxy = Proxy::start(&kafka);
    let mut node = mirror(proxy.address(), "half").start();
    assert_mirrored(&source, &node, "half");
    node.stop();

    source.fill("half", 1000, 1000);
    let (announce, stalled) = mpsc::channel();
    proxy.intercept(move |response| {
        if !response.is_fetch() || response.bytes.len() <= EMPTY_FETCH_BYTES_MAX {
            return Action::Forward;
        }
        let _ = announce.send(());
        Action::StallAfter(response.bytes.len() - 100)
    });
    node.start();
    stalled.recv_timeout(PATIENCE).expect("the node fetches");
    // Nothing outside the node shows when it has taken in the bytes.
    thread::sleep(Duration::from_millis(300));
    node.kill();

    node.start();
    node.wait_for_status("half", 0, |status| status.destination_offset >= Some(10));
    node.stop();
    let kept = read_batches(&node.partition_dir("half", 0));
    assert!(kept.iter().all(|batch| batch.producer_id < -1), "{kept:#?}");

    proxy.heal();
    node.start();
    assert_mirrored(&source, &node, "half");
    assert_same_batches(
        &kafka.broker(1).partition_dir("half", 0),
        &node.partition_dir("half", 0),
        0,
    );
}

#[test]
fn a_deleted_partition_directory_is_copied_again_from_the_start() {
    let (kafka, source) = source_with("wiped", 2);
    source.fill("wiped", 200, 100);
    let mut node = mirror(kafka.address(), "wiped").start();
    assert_mirrored(&source, &node, "wiped");
    node.stop();

    fs::remove_dir_all(node.partition_dir("wiped", 0)).unwrap();
    node.start();
    assert_read_only(&node, "wiped");
    assert_mirrored(&source, &node, "wiped");
    let report = node.change("failover --mirror default --all");
    assert_eq!(report.of("wiped", 0).last_mirrored_offset, Some(100));
}
