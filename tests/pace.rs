//! The node neither spins nor stalls. These tests count requests and answers, and time nothing.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kmirror_harness::{Action, Cluster, Isolation, Proxy, Release, assert_mirrored, wait_for};

use crate::fixtures::{mirror, source_with};

#[test]
fn a_copy_that_is_past_the_lso_waits_in_long_polls() {
    let (kafka, source) = source_with("past-lso", 1);
    let [first, second] = ["past-lso-a", "past-lso-b"].map(|id| source.transactional_producer(id));
    first.send("past-lso", 0, ["first"]);
    second.send("past-lso", 0, ["second"]);
    first.commit();
    let (proxy, fetches, surveys) =
        (Proxy::start(&kafka), Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let counters = (Arc::clone(&fetches), Arc::clone(&surveys));
    proxy.intercept(move |response| {
        let counter = if response.is_fetch() { &counters.0 } else { &counters.1 };
        counter.fetch_add(1, Ordering::Relaxed);
        Action::Forward
    });
    // The node's other requests, ten a second or so, are the clock.
    let node = mirror(proxy.address(), "past-lso")
        .set("mirror.metadata.refresh.interval.ms", "300")
        .start();
    node.wait_for_offset("past-lso", 0, 3);
    [&fetches, &surveys].iter().for_each(|counter| counter.store(0, Ordering::Relaxed));
    wait_for("a few surveys", || surveys.load(Ordering::Relaxed), |&count| count >= 15);
    assert!(fetches.load(Ordering::Relaxed) < 50, "{fetches:?} fetches");
    second.abort();
}

#[test]
fn records_that_are_newer_than_their_answers_high_watermark_are_no_error() {
    let (kafka, source) = source_with("racing", 1);
    let node = mirror(kafka.address(), "racing").start();
    node.wait_for_status("racing", 0, |status| status.lag == Some(0));
    let loads = [(); 4].map(|()| source.start_load("racing", 5000, 20));
    for _ in 0..100 {
        assert_eq!(node.describe()[0].error_message, None);
    }
    loads.into_iter().for_each(|load| _ = load.stop());
    assert_mirrored(&source, &node, "racing");
}

#[test]
fn a_consumer_that_wants_more_than_fits_is_not_kept_waiting() {
    let (kafka, source) = source_with("min-bytes", 1);
    source.fill("min-bytes", 5000, 1000);
    let node = mirror(kafka.address(), "min-bytes").start();
    node.wait_for_offset("min-bytes", 0, 5000);
    // Only the last fetch has a reason to wait, and the reader gives up long before fifty have.
    let config = [
        ("fetch.min.bytes", "100000"),
        ("max.partition.fetch.bytes", "100000"),
        ("fetch.max.wait.ms", "2000"),
    ];
    assert_eq!(node.client().read_with("min-bytes", 0, &config).records.len(), 5000);
}

#[test]
fn a_backlog_that_gives_way_to_a_live_reader_is_still_copied_whole() {
    let (kafka, source) = source_with("polite-live", 1);
    source.create_topic("polite-backlog", 6, &[]);
    source.fill("polite-backlog", 2400, 16 << 10);
    let node = mirror(kafka.address(), "polite-live").start();
    let load = source.start_load("polite-live", 200, 20);
    node.wait_for_state("polite-live", 0, "MIRRORING");
    let reader = node.client().join("polite", "polite-live", &[]);
    reader.receive(reader.receive(1).len() + 50);
    node.change("add --mirror default --topic polite-backlog");
    (0..6).for_each(|partition| _ = node.wait_for_offset("polite-backlog", partition, 400));
    load.stop();
    assert_eq!(node.verify("--mirror default --topic polite-backlog").len(), 6);
}

#[test]
fn a_hot_partition_among_a_thousand_idle_ones_crosses_a_long_link_in_few_round_trips() {
    const BACKLOG_MIB: usize = 64;
    let kafka = Cluster::builder(Release::LATEST).start();
    let source = kafka.client();
    source.create_topic("hot", 1, &[]);
    source.create_topic("idle", 1000, &[]);
    let (proxy, sizes) = (Proxy::start(&kafka), Arc::new(Mutex::new(Vec::new())));
    let answers = Arc::clone(&sizes);
    proxy.intercept(move |response| {
        std::thread::sleep(Duration::from_millis(50));
        if response.is_fetch() {
            answers.lock().unwrap().push(response.bytes.len());
        }
        Action::Forward
    });
    // If the hot partition had to sit out one long poll of the idle ones, the test would give up.
    let node = mirror(proxy.address(), "hot,idle").set_mirror("fetch.max.wait.ms", "60000").start();
    let current = || node.describe().iter().filter(|row| row.lag == Some(0)).count();
    wait_for("every partition to be fetched", current, |&count| count == 1001);

    // The lock holds the answers back, so that all of this is a backlog.
    let mut held = sizes.lock().unwrap();
    source.fill("hot", BACKLOG_MIB as u64 * 64, 16 << 10);
    held.clear();
    drop(held);
    let copy = node.client();
    let end = || copy.end_offset("hot", 0, Isolation::Committed);
    wait_for("the copy", end, |&end| end == BACKLOG_MIB as i64 * 64);

    // With Kafka's usual 1 MiB for a partition it would take 64.
    let sizes = sizes.lock().unwrap();
    let round_trips = sizes.iter().filter(|&&size| size > 1000).count();
    assert!(round_trips <= 12, "{sizes:?}");
    assert!(sizes.iter().sum::<usize>() < (BACKLOG_MIB << 20) * 9 / 8, "{sizes:?}");
}
