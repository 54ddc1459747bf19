//! `client.rack`: records come from a follower, and the truth about the log from the leader.

use kmirror_harness::{Cluster, Release, Signal, assert_mirrored, wait_until};
use rustix::process::{Pid, kill_process};

use crate::fixtures::mirror;

#[test]
fn a_follower_whose_log_starts_later_causes_no_loss() {
    let mut kafka = Cluster::builder(Release::LATEST)
        .brokers(2)
        .property(
            "replica.selector.class",
            "org.apache.kafka.common.replica.RackAwareReplicaSelector",
        )
        .property("log.initial.task.delay.ms", "0")
        .property("log.retention.check.interval.ms", "100")
        .broker_property(1, "broker.rack", "far")
        .broker_property(2, "broker.rack", "near")
        .broker_property(2, "log.retention.bytes", "1")
        .start();
    let source = kafka.client();
    source.create_topic_on("racked", &[&[1, 2]], &[("segment.bytes", "1048576")]);
    let follower_dir = kafka.broker(2).partition_dir("racked", 0);
    let overtake = |offset: i64| {
        source.fill("racked", 4000, 1000);
        wait_until("the follower to delete what the leader keeps", || {
            let names =
                std::fs::read_dir(&follower_dir).unwrap().flatten().map(|entry| entry.file_name());
            let starts = names.filter_map(|name| name.to_str()?.strip_suffix(".log")?.parse().ok());
            starts.min() > Some(offset + 2000)
        });
    };
    overtake(0);
    let mut node = mirror(kafka.address(), "racked").set_mirror("client.rack", "near").start();
    node.wait_for_log("fetching from followers of broker 1");
    source.fill("racked", 10, 10);
    assert_mirrored(&source, &node, "racked");
    source.delete_records("racked", 0, 5);
    assert_mirrored(&source, &node, "racked");

    // The follower's log moves past the copy's end while the node is still fetching from it.
    let pid = Pid::from_raw(node.pid() as i32).unwrap();
    kill_process(pid, Signal::STOP).unwrap();
    overtake(4010);
    kill_process(pid, Signal::CONT).unwrap();
    assert_mirrored(&source, &node, "racked");

    node.kill_and_start();
    node.wait_for_log("fetching from followers of broker 1");
    kafka.broker_mut(2).stop();
    source.fill("racked", 10, 10);
    assert_eq!(node.wait_for_offset("racked", 0, 8020).lost_ranges, []);
    assert_eq!(node.client().start_offset("racked", 0), 5);
}
