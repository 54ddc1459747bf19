//! A joined node in the test's own process.

use kmirror_engine::admin::DescribeMirrors;
use kmirror_engine::{PartitionState, ReadError};
use kmirror_harness::{Port, Scratch};

use super::*;
use crate::embedding::{attach, call, config, done, failover};
use crate::fixtures::node_with;

#[test]
fn without_its_own_listener_it_keeps_the_clusters_and_tells_when_a_topic_takes_writes() {
    const TOPIC: &str = "embedded";
    let (source, origin) = node_with(TOPIC, 1);
    origin.producer(&[]).send(TOPIC, 0, ["before"]);
    let (kafka, home, port) = (Site::take(), Scratch::create(), Port::reserve());
    let listener = format!("{}://{}", kafka.listener_names().next().unwrap(), port.address());
    let settings = [
        ("node.id", &*NODE.to_string()),
        ("controller.quorum.bootstrap.servers", &kafka.controller_addresses()),
        ("listeners", &listener),
    ];
    let node = kmirror_engine::Node::start(config(&home, &settings).without_listeners(), None);
    let (node, client) = (node.unwrap(), kafka.client());
    assert_eq!((node.address(), node.reader(TOPIC, 0).err()), (None, Some(ReadError::Joined)));

    let mut states = node.watch_states();
    let mut wait_for_state = |state| while done(states.changed()).unwrap().state != state {};
    attach(&node, source.address(), TOPIC);
    wait_for_state(PartitionState::Mirroring);
    let describe = || call(&node, &DescribeMirrors::default());
    wait_for("the copy", describe, |rows| rows[0].destination_offset == Some(1));

    thread::scope(|scope| {
        scope.spawn(|| call(&node, &failover()));
        wait_for_state(PartitionState::Stopped);
        client.producer(&[]).send(TOPIC, 0, ["after"]);
    });
    assert_eq!(client.read(TOPIC, 0, Isolation::Committed).values(), ["before", "after"]);
    node.stop().unwrap();
}
