//! Clients that ask for much, or many at once, and do a node no harm.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{DeleteRecordsRequest, GroupId, OffsetCommitRequest, TopicName};
use kmirror_harness::{Wire, files_with_extension};

use crate::checks::write_once;
use crate::fixtures::{blank_node, node_with};

fn orders() -> TopicName {
    TopicName("orders".into())
}

#[test]
fn a_commit_counts_each_partition_once_and_is_refused_if_it_is_still_huge() {
    let (node, _client) = node_with("orders", 600);
    let commit = |partitions: Vec<i32>| {
        let partitions = partitions
            .into_iter()
            .map(|index| OffsetCommitRequestPartition::default().with_partition_index(index));
        let topic = OffsetCommitRequestTopic::default()
            .with_name(orders())
            .with_partitions(partitions.collect());
        let request = OffsetCommitRequest::default()
            .with_group_id(GroupId("g".repeat(32_000).into()))
            .with_topics(vec![topic]);
        Wire::connect(node.address()).call(7, &request).topics[0].partitions[0].error_code
    };
    assert_eq!(commit(vec![0; 4000]), 0);
    assert_eq!(commit((0..600).collect()), ResponseError::InvalidCommitOffsetSize.code());
    let segments = files_with_extension(&node.partition_dir("__consumer_offsets", 0), "log");
    let bytes: u64 = segments.iter().map(|path| path.metadata().unwrap().len()).sum();
    assert!((32_000..64_000).contains(&bytes), "{bytes}");
}

#[test]
fn more_deletions_at_once_than_the_node_has_threads_do_not_stop_a_writer() {
    let node = blank_node().start();
    let client = node.client();
    client.create_topic("orders", 1, &[("segment.bytes", "1024")]);
    let _load = client.start_load("orders", 500, 600);
    let topic = DeleteRecordsTopic::default()
        .with_name(orders())
        .with_partitions(vec![DeleteRecordsPartition::default().with_offset(-1)]);
    let request = DeleteRecordsRequest::default().with_topics(vec![topic]);
    let mut wires: Vec<_> = (0..100).map(|_| Wire::connect(node.address())).collect();
    for _ in 0..20 {
        wires.iter_mut().for_each(|wire| wire.send(1, &request));
        for wire in &mut wires {
            assert_eq!(
                wire.receive::<DeleteRecordsRequest>(1).topics[0].partitions[0].error_code,
                0
            );
        }
    }
    write_once(&node, "orders", "after").unwrap();
}
