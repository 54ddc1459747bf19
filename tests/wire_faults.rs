//! Fetch responses that are damaged on their way from a real broker.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use kmirror_harness::{
    Action, Isolation, NewRecord, Proxy, Response, assert_mirrored, assert_same_batches,
};

use crate::fixtures::{mirror, source_with};

/// The value that the proxy looks for.
const TARGET: &str = "the record to damage";

/// Lets `damage` at the first `times` responses that hold [`TARGET`], whose position it is given.
fn assert_copy_survives(topic: &str, times: usize, damage: fn(&mut Response, usize) -> Action) {
    let (kafka, source) = source_with(topic, 1);
    let producer = source.producer(&[]);
    // Large enough to be received straight into the segment.
    for value in ["before", TARGET, "after"] {
        producer.send(topic, 0, [NewRecord::value(value).padded(200_000)]);
    }
    let proxy = Proxy::start(&kafka);
    let sightings = Arc::new(AtomicUsize::new(0));
    let counter = sightings.clone();
    proxy.intercept(move |response| match response.find(TARGET) {
        Some(at) if counter.fetch_add(1, Ordering::Relaxed) < times => damage(response, at),
        _ => Action::Forward,
    });
    let node = mirror(proxy.address(), topic).set_mirror("request.timeout.ms", "2000").start();

    assert_mirrored(&source, &node, topic);
    assert!(sightings.load(Ordering::Relaxed) > times, "the record was not fetched again");
    assert_same_batches(&kafka.broker(1).partition_dir(topic, 0), &node.partition_dir(topic, 0), 0);
}

fn flip_bit(response: &mut Response, at: usize) -> Action {
    response.bytes[at] ^= 1;
    Action::Forward
}

#[test]
fn a_batch_with_a_flipped_bit_is_fetched_again() {
    assert_copy_survives("flipped", 1, flip_bit);
}

#[test]
fn a_response_that_is_cut_off_is_fetched_again() {
    assert_copy_survives("cut", 3, |_, at| Action::CutAfter(at));
}

#[test]
fn a_response_that_stalls_halfway_is_fetched_again() {
    assert_copy_survives("stalled", 1, |_, at| Action::StallAfter(at));
}

#[test]
fn a_response_full_of_garbage_is_fetched_again() {
    assert_copy_survives("garbled", 2, |response, _| {
        // The correlation ID stays, so that the parser sees the rest.
        response.bytes[size_of::<i32>()..].fill(0xff);
        Action::Forward
    });
}

#[test]
fn a_batch_that_stays_corrupt_fails_only_its_own_partition_until_recover() {
    let (kafka, source) = source_with("corrupt", 2);
    let producer = source.producer(&[]);
    let proxy = Proxy::start(&kafka);
    proxy.intercept(|response| match response.find(TARGET) {
        Some(at) => flip_bit(response, at),
        None => Action::Forward,
    });
    let node = mirror(proxy.address(), "corrupt").start();
    producer.send("corrupt", 0, ["sound"]);
    node.wait_for_offset("corrupt", 0, 1);

    producer.send("corrupt", 0, [TARGET]);
    let status = node.wait_for_status("corrupt", 0, |status| status.is("FAILED"));
    assert!(status.error_has("CRC") || status.error_has("corrupt batch"), "{status:?}");
    assert_eq!(node.client().read("corrupt", 0, Isolation::Uncommitted).values(), ["sound"]);
    producer.send("corrupt", 1, ["unharmed"]);
    assert!(node.wait_for_offset("corrupt", 1, 1).is("MIRRORING"));

    proxy.heal();
    assert!(node.change("recover --mirror default").of("corrupt", 0).cut.is_none());
    assert_mirrored(&source, &node, "corrupt");
}
