//! A source that is down, or is not Kafka: the node names the cause and keeps trying.

use kmirror_harness::{FakePeer, Isolation, Port, Proxy, assert_mirrored, assert_same_view};

use crate::fixtures::{mirror, source_with};

fn assert_cause_is_named(address: &str, cause: &str) {
    let mut node = mirror(address, ".*").set_mirror("request.timeout.ms", "2000").start();
    let status = node.wait_for_row(cause, |status| status.error_has(cause));
    assert_eq!((status.topic, status.lag), (None, None));
    node.wait_for_log(cause);
    node.stop();
}

#[test]
fn a_closed_port_is_named() {
    assert_cause_is_named(Port::reserve().address(), "refused");
}

#[test]
fn an_unknown_host_is_named() {
    // The empty label makes the resolver give up without asking the network.
    assert_cause_is_named("nowhere..invalid:9092", "resolve");
}

#[test]
fn an_http_port_is_named() {
    let peer = FakePeer::replying(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n");
    assert_cause_is_named(peer.address(), "HTTP");
}

#[test]
fn a_tls_port_is_named() {
    let fatal_alert = [0x15, 0x03, 0x03, 0x00, 0x02, 0x02, 0x50];
    assert_cause_is_named(FakePeer::replying(&fatal_alert).address(), "TLS");
}

#[test]
fn a_peer_that_is_not_kafka_is_named() {
    let replies: [&[u8]; 3] = [b"SSH-2.0-OpenSSH_9.2\r\n", &[0xff; 64], b"\0\0\0\x08nonsense"];
    for reply in replies {
        assert_cause_is_named(FakePeer::replying(reply).address(), "not Kafka");
    }
}

#[test]
fn a_peer_that_never_answers_is_named() {
    assert_cause_is_named(FakePeer::silent().address(), "no answer");
}

#[test]
fn a_source_that_is_down_at_the_first_start_is_retried() {
    let (kafka, source) = source_with("awaited", 1);
    source.fill("awaited", 10, 10);
    let mut proxy = Proxy::start(&kafka);
    proxy.close();
    let node = mirror(proxy.address(), "awaited").start();
    node.wait_for_row("the refusal", |status| status.error_has("refused"));

    proxy.open(&kafka);
    assert_mirrored(&source, &node, "awaited");
}

#[test]
fn the_copy_stays_readable_after_a_restart_with_the_source_down() {
    let (kafka, source) = source_with("outage", 1);
    source.fill("outage", 100, 100);
    let mut proxy = Proxy::start(&kafka);
    let mut node = mirror(proxy.address(), "outage").start();
    assert_mirrored(&source, &node, "outage");
    proxy.close();
    node.wait_for_status("outage", 0, |status| status.error_has("refused"));

    node.stop();
    node.start();
    let status = node.wait_for_status("outage", 0, |status| status.error_has("refused"));
    assert!(status.is("MIRRORING"), "{status:?}");
    assert_eq!((status.destination_offset, status.lag), (Some(100), None));
    assert_same_view(&source, &node.client(), "outage", 0, Isolation::Committed);

    source.fill("outage", 100, 100);
    proxy.open(&kafka);
    assert_mirrored(&source, &node, "outage");
    node.wait_for_status("outage", 0, |status| status.error_message.is_none());
}
