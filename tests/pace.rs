//! The node neither spins nor stalls. These tests count requests and answers, and time nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use kmirror_harness::{Action, Proxy, assert_mirrored, wait_for};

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
