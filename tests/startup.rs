//! Starting, refusing to start, stopping and starting again.

use std::process::Command;

use kmirror_harness::{
    FakePeer, Node, Outcome, Port, Scratch, Signal, assert_mirrored, run_briefly,
};

use crate::fixtures::{BINARY, mirror, source_with};

fn kmirror(arguments: &[&str]) -> Outcome {
    let scratch = Scratch::create();
    run_briefly(Command::new(BINARY).current_dir(scratch.path()).args(arguments))
}

#[test]
fn port_zero_picks_a_port_that_clients_can_use() {
    let (kafka, source) = source_with("any-port", 1);
    source.fill("any-port", 10, 10);
    let node = mirror(kafka.address(), "any-port").listen("127.0.0.1:0").start();
    assert_mirrored(&source, &node, "any-port");
}

#[test]
fn describe_shows_a_mirror_that_has_caught_up() {
    let (kafka, source) = source_with("described", 1);
    source.fill("described", 42, 10);
    let node = mirror(kafka.address(), "described").start();
    let status = node.wait_for_status("described", 0, |status| {
        status.lag == Some(0) && status.recovery_point_age_ms.is_some()
    });
    assert!(status.mirror == "default" && status.is("MIRRORING"), "{status:?}");
    assert_eq!((status.source_offset, status.destination_offset), (Some(42), Some(42)));
    assert!(status.error_message.is_none() && status.last_contact_age_ms.is_some(), "{status:?}");

    let table = node.command(&["describe"]).success();
    let rows: Vec<Vec<_>> =
        table.lines().map(|row| row.split_whitespace().take(7).collect()).collect();
    assert_eq!(
        rows[0].join(" "),
        "MIRROR TOPIC PARTITION SOURCE-OFFSET DESTINATION-OFFSET LAG STATE"
    );
    assert_eq!(rows[1].join(" "), "default described 0 42 42 0 MIRRORING");
}

#[test]
fn a_stopped_node_goes_on_with_or_without_its_source_argument() {
    let (kafka, source) = source_with("resumed", 2);
    let load = source.start_load("resumed", 500, 100);
    let mut node = mirror(kafka.address(), "resumed").start();
    let restarts: [(_, fn(&mut Node)); 2] =
        [(Signal::TERM, Node::start), (Signal::INT, Node::start_without_source)];
    for (signal, start) in restarts {
        let before =
            node.wait_for_status("resumed", 0, |status| status.destination_offset.is_some());
        node.wait_for_status("resumed", 0, |now| {
            now.destination_offset > before.destination_offset
        });
        node.stop_with(signal);
        start(&mut node);
    }
    load.stop();
    source.fill("resumed", 10, 100);
    assert_mirrored(&source, &node, "resumed");
}

#[test]
fn a_directory_in_use_is_refused_and_left_alone() {
    let (kafka, source) = source_with("locked", 1);
    source.fill("locked", 10, 10);
    let node = mirror(kafka.address(), "locked").start();
    assert_mirrored(&source, &node, "locked");

    let directory = node.data_dir().display().to_string();
    let second = kmirror(&["run", "--listen", "127.0.0.1:0", "--data-dir", &directory]);
    second.assert_failure(1, "in use");
    second.assert_failure(1, &directory);
    source.fill("locked", 10, 10);
    assert_mirrored(&source, &node, "locked");
}

#[test]
fn a_port_in_use_is_refused() {
    let other = FakePeer::silent();
    kmirror(&["run", "--listen", other.address()]).assert_failure(1, other.address());
}

#[test]
fn a_listener_beyond_loopback_is_refused() {
    kmirror(&["run", "--listen", "0.0.0.0:0"]).assert_failure(1, "loopback");
}

#[test]
fn wrong_usage_exits_with_status_two() {
    kmirror(&["run", "--no-such-flag"]).assert_failure(2, "--no-such-flag");
    kmirror(&["run", "--topic", "orders"]).assert_failure(2, "--source");
}

#[test]
fn describe_names_the_node_that_it_cannot_reach() {
    let port = Port::reserve();
    let outcome = kmirror(&["describe", "--bootstrap-server", port.address()]);
    outcome.assert_failure(1, port.address());
    outcome.assert_failure(1, "refused");
}
