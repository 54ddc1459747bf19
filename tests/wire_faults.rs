//! Fetch responses that are damaged on their way from a real broker.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use kafka_protocol::messages::ApiKey;
use kmirror_harness::{
    Action, Isolation, NewRecord, Proxy, Response, assert_mirrored, assert_same_batches,
};

use crate::fixtures::{mirror, numbered, source_with};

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

/// The last byte of `numbers`, if they follow each other in a response.
fn find_numbers(response: &Response, numbers: &[i64]) -> Option<usize> {
    let bytes: Vec<_> = numbers.iter().flat_map(|number| number.to_be_bytes()).collect();
    let start = response.bytes.windows(bytes.len()).position(|window| window == bytes);
    start.map(|start| start + bytes.len() - 1)
}

/// Flips the lowest bit of the first byte that `locate` finds, while batches of ten records are copied:
/// three at once, and then two more one by one.
fn assert_flipped_offset_is_harmless(topic: &str, locate: fn(&Response) -> Option<usize>) {
    let (kafka, source) = source_with(topic, 1);
    // A producer's ID and sequence number could be taken for an offset.
    let producer = source.producer(&[("enable.idempotence", "false")]);
    let write = |count| (0..count).for_each(|_| _ = producer.send(topic, 0, numbered(10)));
    write(3);
    let (proxy, is_flipped) = (Proxy::start(&kafka), Arc::new(AtomicBool::new(false)));
    let flag = is_flipped.clone();
    proxy.intercept(move |response| match locate(response) {
        Some(at) if !flag.swap(true, Ordering::Relaxed) => flip_bit(response, at),
        _ => Action::Forward,
    });
    let node = mirror(proxy.address(), topic).start();
    for end in [30, 40] {
        node.wait_for_offset(topic, 0, end);
        write(1);
    }
    assert_mirrored(&source, &node, topic);
    assert!(is_flipped.load(Ordering::Relaxed));
}

#[test]
fn a_flipped_log_start_in_a_fetch_hides_nothing() {
    // It follows the high watermark and the last stable offset.
    assert_flipped_offset_is_harmless("flipped-start", |response| {
        find_numbers(response, &[40, 40, 0])
    });
}

#[test]
fn a_flipped_log_start_before_the_first_copy_skips_nothing() {
    // It follows a timestamp of -1.
    assert_flipped_offset_is_harmless("flipped-first", |response| {
        find_numbers(response, &[-1, 0]).filter(|_| response.api_key == ApiKey::ListOffsets as i16)
    });
}

#[test]
fn a_flipped_base_offset_misplaces_nothing() {
    assert_flipped_offset_is_harmless("flipped-base", |response| {
        find_numbers(response, &[10]).filter(|_| response.is_fetch())
    });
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
